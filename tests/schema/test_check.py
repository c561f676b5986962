"""The final check, and the count of work that shows that it cannot run away."""

import random
import re

import pytest

from safedecode._schema import Schema, TooMuchWorkError, WorkLimit
from safedecode._schema.compile.search import search
from tests.schema.driver import parse_quietly

SENTENCE = "Words follow one another here until a comma stops, it"


def work_of(function, *arguments):
    with WorkLimit(10**7) as limit:
        function(*arguments)
    return 10**7 - limit.left


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "B", ".", "[^a]", r"\w", r"\b", "^", "$", " ", r"\1", "(?<=a)", "(?<!b)"])
    forms = ["@@", "@@", "(@|@)", "(@)*", "(?:@)+?", "(@){1,2}", "(?=@)", "(?!@)", "(?i:@)", "(?>a+)@", "(?(1)@|@)"]
    return re.sub("@", lambda _: random_pattern(rng, rng.randrange(depth)), rng.choice(forms))


def test_a_search_agrees_with_re():
    rng, found = random.Random(0), []
    for _ in range(600):
        pattern = "(a|b)?" + random_pattern(rng, 4)
        for text in ("".join(rng.choices("aabB \n", k=size)) for size in range(6)):
            found.append(search(pattern, text))
            assert found[-1] == bool(re.search(pattern, text)), (pattern, text)
            assert search(pattern, text, whole=True) == bool(re.fullmatch(pattern, text)), (pattern, text)
    assert 0.2 < sum(found) / len(found) < 0.8


@pytest.mark.parametrize("pattern", [r"^(\w+\s?)+$", r"^(?!x)(\w|\w\w|\s)*$", r"(\w*\s?){2,}!"])
def test_a_pattern_that_backtracks_takes_work_in_proportion_to_the_text(pattern):
    schema, _ = parse_quietly({"anyOf": [{"pattern": pattern}, {"maxLength": 999}]})
    short, long = (work_of(schema.read, f'"{SENTENCE.rjust(size, "a")}"') for size in (100, 400))
    assert long < 5 * short


@pytest.mark.parametrize("rest", ["additionalProperties", "unevaluatedProperties"])
def test_such_a_pattern_may_name_keys_too(rest):
    schema, _ = parse_quietly({"patternProperties": {r"^(\w+\s?)+$": True}, "properties": {SENTENCE: {}}, rest: False})
    assert schema.read(f'{{"{SENTENCE}": 1, "a b": 2}}')
    with pytest.raises(ValueError, match="is not allowed"):
        schema.read(f'{{"{SENTENCE}!": 1}}')


def test_back_references_that_would_take_for_ever_fail_the_check_and_say_so(monkeypatch):
    monkeypatch.setattr("safedecode._schema.compile.search._STEPS", 1000)
    schema, _ = parse_quietly({"pattern": r"(a*)(a*)(a*)\1\2\3b"})
    with pytest.raises(ValueError, match="takes too long to check"):
        schema.read(f'"{"a" * 200}"')


@pytest.mark.parametrize("union", ["oneOf", "anyOf"])
@pytest.mark.parametrize("tag", [lambda op: {"const": op}, lambda op: {"enum": [op]}], ids=["const", "enum"])
def test_a_recursive_union_is_checked_in_linear_work(union, tag):
    branches = [
        {"properties": {"a": {"$ref": "#"}, "b": {"$ref": "#"}, "op": tag(op)}, "required": ["op"]} for op in "+-*/"
    ]
    schema = Schema.parse({"type": "object", union: branches})

    def chain(depth, leaf="/"):
        return '{"a":' * depth + f'{{"op":"{leaf}"}}' + ',"b":{"op":"+"},"op":"/"}' * depth

    assert work_of(schema.read, chain(32)) < 4.2 * work_of(schema.read, chain(8))
    with WorkLimit(10**5), pytest.raises(ValueError, match=f"at '{'/a' * 20}/op'"):
        schema.read(chain(20, leaf="%"))


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"properties": {f"{a}{b}": {"minimum": b}}} for b in range(7)]} for a in range(40)]},
        {"allOf": [{"pattern": f"^(.{{{size}}})+$"} for size in (7, 11, 13, 17)], "type": "string"},
        {"type": "array", "uniqueItems": True, "minItems": 400, "items": {"pattern": "^[a-c]+$", "type": "string"}},
    ],
)
def test_compiling_stops_at_a_limit_on_work(schema):
    with pytest.raises(TooMuchWorkError), WorkLimit(100_000):
        parse_quietly(schema)
