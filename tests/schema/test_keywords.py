"""What each keyword lets a model write, token by token."""

import json
import socket

import pytest

from safedecode import SchemaError, SchemaWarning
from safedecode._schema import Schema
from tests.schema.driver import can_write, small_tokenizer

pytestmark = pytest.mark.filterwarnings("error::safedecode.SchemaWarning")

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def text(**keywords):
    return {**TEXT, **keywords}


def unique(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


def tagged(tag, **properties):
    return record("kind", *properties, kind={"const": tag}, **properties)


# A name, a schema, values that can be written, and values that cannot.
CASES = [
    ("escapes", text(maxLength=2), ["é\n", '"\\', "😀😀"], ["abc"]),
    ("unanchored pattern", text(pattern=r"\d{2}"), ["a12b"], ["a1b2"]),
    ("anchors in branches", text(pattern=r"^a$|b$|(^c)"), ["a", "xb", "cx"], ["ax", "xc"]),
    ("pattern of another dialect", text(pattern=r"^(?<word>\p{Lu}[\p{Ll}-]+)$"), ["Ab-c"], ["ab"]),
    ("pattern flags", text(pattern=r"(?i)^yes$"), ["YeS"], ["yes!"]),
    ("date", text(format="date"), ["2024-02-29", "2000-02-29"], ["1900-02-29", "2023-04-31", "0000-01-01"]),
    ("date-time", text(format="date-time"), ["2024-05-01T09:30:00.25+02:00", "2024-05-01T09:30:00"], ["2024-05-01"]),
    ("email", text(format="email"), ["a.b+c@mail.example.org"], ["a..b@example.org", "a@b"]),
    ("uri", text(format="uri"), ["https://u@example.org:8/a%20b?c=d#e", "urn:a:b"], ["/a", "http://a b"]),
    ("ipv6", text(format="ipv6"), ["::1", "2001:db8::8a2e:370:7334"], ["1::2::3", "1:2:3"]),
    ("duration", text(format="duration"), ["P1Y2DT3M", "P2W"], ["P", "PT"]),
    ("unknown format", text(format="colour"), ["anything"], [1]),
    ("open bounds", {"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 0}, [-0.5], [-1, 0, -0.0]),
    ("64-bit bounds", {**WHOLE, "minimum": -(2**63), "maximum": 2**63 - 1}, [2**63 - 1, -5], [2**63]),
    ("fractional step", {"type": "number", "multipleOf": 0.25}, [2.5, -0.75, 3], [2.6, 0.251]),
    ("large constant", {"const": 10**20 + 1}, [10**20 + 1], [10**20]),
    ("composite enum", {"enum": [[1, "a"], {"b": None}, 2]}, [[1, "a"], {"b": None}, 2], [[1], {}, True]),
    ("unique strings", unique(TEXT), [["a", "ab", ""]], [["a", "a"], ["", ""], ["é\n", "x", "é\n"]]),
    ("unique numbers", unique({"type": "number"}), [[1, 10, 1.5]], [[1, 1], [1, 1.0]]),
    ("unique mixed", unique({"enum": [1, True, "1"]}), [[1, True, "1"]], [[True, True]]),
    (
        "few keys",
        {"type": "object", "minProperties": 1, "maxProperties": 2},
        [{"a": 1}],
        [{}, {"a": 1, "b": 2, "c": 3}],
    ),
    ("keys in order", record("a", "b", a=WHOLE, b=WHOLE), [{"a": 1, "b": 2, "c": 3}], [{"b": 2, "a": 1}]),
    ("required but unlisted", record("z", a=WHOLE), [{"a": 1, "z": []}], [{"a": 1}]),
    ("key names", {"propertyNames": {"enum": ["x", "y"]}}, [{"x": 1, "y": 2}], [{"z": 1}]),
    (
        "key length",
        {**record("a", a=WHOLE), "propertyNames": {"maxLength": 2}},
        [{"a": 1, "bc": 2}],
        [{"a": 1, "bcd": 2}],
    ),
    (
        "key patterns",
        {"patternProperties": {"^x-": TEXT, r"^\w+$": WHOLE}, "additionalProperties": False},
        [{"x-a": "b", "c": 1}],
        [{"x-a": 1}, {"-": 1}],
    ),
    ("many titled constants", {"oneOf": [{"const": n} for n in range(500)]}, [499], [500]),
    ("unlimited length", text(maxLength=2**63 - 1), ["a"], [1]),
    ("oneOf by type", {"oneOf": [TEXT, WHOLE]}, ["a", 1], [None]),
    (
        "oneOf by tag",
        {"oneOf": [tagged("a", n=WHOLE), tagged("b", n=TEXT)]},
        [{"kind": "b", "n": ""}],
        [{"kind": "b", "n": 1}],
    ),
    (
        "oneOf by keys",
        {**record(a=WHOLE, b=WHOLE), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    ("oneOf of overlapping enums", {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [1, 3], [2]),
    ("allOf", {"allOf": [record("a", a=WHOLE), record(a={"minimum": 5})]}, [{"a": 5}], [{"a": 4}, {}]),
    ("not on an enum", {"enum": ["a", "b"], "not": {"const": "a"}}, ["b"], ["a"]),
    ("not required", {**record(a=WHOLE), "not": {"required": ["a"]}}, [{"b": 1}], [{"a": 1}]),
    ("dependencies", {**record(a=WHOLE, b=WHOLE), "dependencies": {"a": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
    (
        "if",
        {**record("on", on={"type": "boolean"}), "if": record(on={"const": True}), "then": {"required": ["url"]}},
        [{"on": False}, {"on": True, "url": 1}],
        [{"on": True}],
    ),
    ("unevaluated", {"allOf": [record(a=WHOLE)], "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    (
        "evaluated by additionalProperties",
        {"allOf": [{"additionalProperties": True}], "unevaluatedProperties": False},
        [{"b": 1}],
        [],
    ),
    (
        "evaluated by every branch that passes",
        {"anyOf": [record("a", a=WHOLE), record("b", b=WHOLE)], "unevaluatedProperties": False},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1, "b": "x"}, {"a": 1, "c": 1}],
    ),
    (
        "not evaluated by a cousin",
        {"allOf": [record(a=WHOLE), {"unevaluatedProperties": False}]},
        [{}],
        [{"a": 1}],
    ),
    (
        "evaluated by a condition that holds",
        {"if": record("a", a={"const": True}), "else": record(b=WHOLE), "unevaluatedProperties": False},
        [{"a": True}, {"b": 1}],
        [{"a": False}, {"a": True, "b": 1}],
    ),
    ("evaluated by items", {"allOf": [{"items": True}], "unevaluatedItems": False}, [[1, "a"]], []),
    (
        "evaluated by the longest prefix",
        {"anyOf": [{"prefixItems": [WHOLE]}, {"prefixItems": [True, TEXT]}], "unevaluatedItems": False},
        [[1], [1, "a"]],
        [[1, 2], [1, "a", 3]],
    ),
    ("evaluated by contains", {"contains": TEXT, "minContains": 0, "unevaluatedItems": WHOLE}, [["a", 1]], [[None]]),
    ("Unicode properties", text(pattern=r"^\p{Letter}\P{Number}\p{Script=Greek}$"), ["é-λ"], ["1-λ", "é1λ", "é-l"]),
    ("zero fraction", {**WHOLE, "minimum": -15, "exclusiveMaximum": 120}, [1.0, -15.0, 119], [1.5, 120.0, -16]),
    ("zero fraction on a step", {**WHOLE, "multipleOf": 5}, [10.0], [7.0]),
    ("zero fraction in an enum", {"enum": [[0], 2.0, 2.5]}, [[0.0], 2, 2.0, 2.5], [2.1, 0.0]),
    ("zero fraction as a repeat", unique(WHOLE), [[1.0, 10]], [[1, 1.0], [1.0, 1]]),
    ("no zero fraction in draft 4", {"$schema": DRAFT_4, **WHOLE}, [1], [1.0]),
    (
        "prefix and sizes",
        {"prefixItems": [TEXT, WHOLE], "minItems": 1, "maxItems": 3},
        [["a"], ["a", 1, 2]],
        [[], ["a", 1, 2, 3]],
    ),
    ("draft 4 bounds", {"$schema": DRAFT_4, **WHOLE, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    ("undeclared old draft", {"items": [TEXT], "additionalItems": False}, [["a"]], [["a", "b"], [1]]),
    (
        "siblings before 2019",
        {"$schema": DRAFT_7, "definitions": {"n": WHOLE}, "$ref": "#/definitions/n", **TEXT},
        [1],
        ["a"],
    ),
    ("siblings since 2019", {"$defs": {"n": WHOLE}, "$ref": "#/$defs/n", "minimum": 2}, [2], [1]),
    (
        "anchors and ids",
        {"$id": "urn:x", "$defs": {"n": {"$anchor": "n", **WHOLE}}, "items": {"$ref": "urn:x#n"}},
        [[1]],
        [[""]],
    ),
    ("recursion", {"type": "array", "items": {"$ref": "#"}}, [[[], [[]]]], [[[1]]]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), [pytest.param(*case[1:], id=case[0]) for case in CASES])
@pytest.mark.parametrize("budget", [None, 72])
def test_keyword(tokenizer, schema, good, bad, budget):
    tokenizer = small_tokenizer() if budget else tokenizer
    assert [value for value in good if not can_write(schema, tokenizer, value, budget)] == []
    assert [value for value in bad if can_write(schema, tokenizer, value, budget)] == []


@pytest.mark.parametrize(
    "document", ['{"x": 1, "x": 2}', '{"": 1,"": 2}', r'{"é": 1, "\u00e9": 2}', r'{"\u0061": "s"}']
)
def test_a_key_cannot_be_repeated_or_disguised(any_tokenizer, document):
    assert can_write(record(a=WHOLE), any_tokenizer, {"x": 1, "xx": 2, "é": 3, "": 4})
    assert not can_write(record(a=WHOLE), any_tokenizer, None, text=document)


@pytest.mark.parametrize("number", ["1e999", "0.99999999999999999999"])
def test_a_number_must_survive_being_parsed(tokenizer, number):
    schema = {"type": "number"} if "e" in number else {"type": "number", "exclusiveMaximum": 1}
    assert can_write(schema, tokenizer, None, text=number[:4])
    assert not can_write(schema, tokenizer, None, text=number)


@pytest.mark.parametrize(("least", "most"), [(-105, 1203), (7, 7), (90, None), (None, -19), (0, 99), (999, 1001)])
def test_an_integer_keeps_to_its_bounds_exactly(least, most):
    schema = {**WHOLE, **{key: bound for key, bound in (("minimum", least), ("maximum", most)) if bound is not None}}
    for number in (mark + step for mark in (-1000, -100, -20, 0, 7, 90, 100, 1000, 1200) for step in range(-6, 7)):
        expected = (least is None or least <= number) and (most is None or number <= most)
        assert can_write(schema, small_tokenizer(), number) == expected, number


def test_a_whole_number_is_an_int_where_only_an_integer_fits():
    schema = Schema.parse(record(a={"items": WHOLE}, b={"type": "number"}, c={"enum": [1]}, d=TEXT))
    data = schema.read('{"a": [1.0, -2.00], "b": 1.0, "c": 1.0, "d": "1.0"}')
    assert json.dumps(data) == '{"a": [1, -2], "b": 1.0, "c": 1, "d": "1.0"}'


def test_indented_json_can_be_written(any_tokenizer):
    value = {"a": [{"b": [[1, {"c": "é"}]]}]}
    assert can_write({}, any_tokenizer, None, text=" " + json.dumps(value, indent=4, ensure_ascii=False))


@pytest.mark.parametrize(
    ("keyword", "part"),
    [
        ("not", text(**{"not": {"pattern": "x"}})),
        ("uniqueItems", unique({"type": "object"})),
        ("contains", {"type": "array", "contains": WHOLE}),
        ("oneOf", {"oneOf": [text(maxLength=3), text(minLength=2)]}),
        ("oneOf", {"oneOf": [text(format="ipv4"), text(format="ipv6")]}),
        ("pattern", text(pattern="^(?!admin).*")),
        ("multipleOf", {"type": "number", "multipleOf": 0.01}),
        ("patternProperties", {"patternProperties": {"^a": TEXT, "b$": WHOLE}}),
        ("if", text(**{"if": {"const": "a"}, "then": False})),
    ],
)
def test_what_cannot_be_enforced_gives_one_warning_or_an_error(keyword, part):
    schema, place = record(a=part, b=part), f"{keyword} at '/properties/a/{keyword}'"
    with pytest.warns(SchemaWarning, match=place) as caught:
        Schema.parse(Schema.parse(schema))
    assert len(caught) == 1
    with pytest.raises(SchemaError, match=place):
        Schema.parse(schema, strict=True)


def test_an_unused_definition_gives_no_warning(tokenizer):
    assert can_write({"$defs": {"unused": {"contains": WHOLE}}, **WHOLE}, tokenizer, 1)


def test_a_decimal_step_is_checked_in_decimal():
    with pytest.warns(SchemaWarning):
        schema = Schema.parse({"multipleOf": 0.01})
    assert schema.read("19.99") == 19.99
    with pytest.raises(ValueError, match="not a multiple"):
        schema.read("19.995")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a={"type": "strin"}), "'/properties/a/type'"),
        (record(a=text(pattern="(")), "'/properties/a/pattern'"),
        (text(pattern=r"\p{Lettre}"), "no property 'Lettre'"),
        (text(pattern="(?<=a+)b"), "fixed-width"),
        (record(a={"$ref": "#/$defs/missing"}), r"'/properties/a/\$ref'"),
        ({"$ref": "#/x", "x": {"minLength": "3"}}, "'/x/minLength'"),
        (record("a", a=record("b", b=text(minLength=3, maxLength=2))), "unsatisfiable.*'/properties/a/properties/b'"),
        (record("a", a={"$ref": "#"}), "unsatisfiable"),
        (unique({"type": "boolean"}, minItems=3), "unsatisfiable"),
        ({**WHOLE, "minimum": 0.2, "maximum": 0.8}, "unsatisfiable"),
        (False, "unsatisfiable"),
        ({"allOf": [{"$ref": "#"}]}, "refers to itself"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "drafts 4 to"),
        ({"const": float("nan")}, "not JSON"),
        ("invoice.json", "a file is a pathlib.Path"),
        (nested(150), "100 levels"),
        ({"description": "x" * 1_000_000}, "1,000,000"),
        ({"type": "array", "minItems": 10**9}, "100,000 bytes"),
        (text(minLength=10**9), "100,000 bytes"),
        (
            {
                "$ref": "#/$defs/0",
                "$defs": {str(n): {"items": {"$ref": f"#/$defs/{(n + 1) % 400}"}} for n in range(400)},
            },
            "300 nested",
        ),
        (text(pattern="(a?){100000000}"), "10,000 repeats"),
        (["a", "b"], "a schema is a dict"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, message):
    with pytest.raises(SchemaError, match=message):
        Schema.parse(schema)


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(SchemaError, match="never fetched"):
            Schema.parse({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
