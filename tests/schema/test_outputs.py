"""Python types, functions and outlines' terms as schemas."""

import dataclasses
import datetime
import decimal
import enum
import json
import pickle
import re
import threading
from typing import Annotated, Literal, NotRequired, TypedDict

import pydantic
import pytest
from outlines import types

from safedecode import SchemaError, SchemaWarning
from safedecode._schema import Schema
from tests.schema.driver import can_write, random_scores, run, scripted
from tests.support import load_tokenizer

pytestmark = pytest.mark.filterwarnings("error::safedecode.SchemaWarning")


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Box(pydantic.BaseModel):
    kind: Literal["box"]
    holds: list[Annotated["Cat | Box", pydantic.Field(discriminator="kind")]]


@dataclasses.dataclass
class Point:
    x: int
    size: Size = Size.SMALL


class Tree(TypedDict):
    name: str
    children: NotRequired[list["Tree"]]


def order(item: str, size: Size, count: int = 1):
    raise AssertionError("a function's signature is a schema; the function is never called")


CASES = [
    (
        Box,
        '{"kind": "box", "holds": [{"kind": "cat", "born": "2020-01-02"}]}',
        Box(kind="box", holds=[Cat(kind="cat", born=datetime.date(2020, 1, 2))]),
    ),
    (Point, '{"x": 1, "size": "large"}', Point(1, Size.LARGE)),
    (list[Point], '[{"x": 2}]', [Point(2)]),
    (Tree, '{"name": "a", "children": [{"name": "b"}]}', {"name": "a", "children": [{"name": "b"}]}),
    (list[Tree] | None, "null", None),
    (Size, '"large"', Size.LARGE),
    (Literal["yes", "no"], '"no"', "no"),
    (set[int], "[1, 2]", {1, 2}),
    (tuple[int, str], '[1, "a"]', (1, "a")),
    (dict[Size, bool], '{"large": true}', {Size.LARGE: True}),
    (float, "1.5", 1.5),
    (order, '{"item": "tea", "size": "small"}', {"item": "tea", "size": Size.SMALL}),
    (types.JsonSchema({"type": "boolean"}), "true", True),
    (types.Choice(["yes", "no, thanks"]), "no, thanks", "no, thanks"),
    (types.Choice([1, 12]), "12", 12),
    (types.Regex(r'"\\[é-ü]+z'), '"\\éz', '"\\éz'),
    (types.either("a", "b") + types.digit.exactly(2), "b07", "b07"),
    (types.email, "a@example.org", "a@example.org"),
    (re.compile("ab+", re.IGNORECASE), "aBb", "aBb"),
]


@pytest.mark.parametrize(("kind", "reply", "data"), CASES, ids=[case[1] for case in CASES])
def test_data_has_the_type_that_was_asked_for(tokenizer, kind, reply, data):
    outcome = run(kind, tokenizer, 200, scripted(tokenizer, reply)).outcome
    assert (outcome.valid, outcome.data, type(outcome.data), outcome.forced) == (True, data, type(data), [])
    assert run(kind, tokenizer, 18, random_scores(tokenizer, 0)).outcome.valid


@pytest.mark.parametrize(
    "kind", [decimal.Decimal, pydantic.HttpUrl, pydantic.UUID4, pydantic.IPvAnyAddress, dict[int, bool]]
)
def test_strings_that_pydantic_parses_are_written_so_that_it_can(tokenizer, kind):
    assert run(kind, tokenizer, 30, scripted(tokenizer, '"none"')).outcome.valid
    assert run(kind, tokenizer, 30, random_scores(tokenizer, 1)).outcome.valid


@pytest.mark.parametrize(("kind", "reply", "data"), CASES, ids=[case[1] for case in CASES])
def test_a_schema_survives_pickling(kind, reply, data):
    assert pickle.loads(pickle.dumps(Schema.parse(kind))).read(reply) == data


LEVEL = {"type": "object", "properties": {"schema": {"maximum": 10}}, "required": ["schema"]}
NAMED = {"name": "level", "strict": True, "schema": LEVEL}


@pytest.mark.parametrize(
    "wrapper",
    [
        NAMED,
        json.dumps(NAMED),
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", **NAMED},
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"type": "function", "function": {"name": "level", "parameters": LEVEL}},
        {"name": "level", "description": "Set it.", "input_schema": LEVEL},
    ],
)
def test_the_wrappers_of_hosted_apis_are_taken_off(wrapper):
    assert json.loads(Schema.parse(wrapper).json_schema) == LEVEL


def test_only_a_wrapper_is_taken_for_one():
    schema = {"type": "string", "schema": {"type": "integer"}}
    assert json.loads(Schema.parse(schema).json_schema) == schema
    assert json.loads(Schema.parse({"type": "json_object"}).json_schema) == {"type": "object"}


def test_a_dict_that_is_no_schema_is_not_taken_in_silence():
    with pytest.warns(SchemaWarning, match=r"allows any JSON: \['name', 'age'\]"):
        Schema.parse({"name": {"type": "string"}, "age": "integer"})
    assert Schema.parse({"title": "Anything", "$comment": "at all"}, strict=True).read("1") == 1


def test_the_members_of_an_object_can_be_bound_apart(tokenizer):
    size = {"anyOf": [{"enum": ["s", 'x"l', None]}, {"type": "string", "pattern": "^[0-9]+$", "maxLength": 2}]}
    members = Schema.parse(
        {"type": "object", "properties": {"size": size, "no": False}, "required": ["size"]}
    ).containers()[0]
    assert (list(members.listed), members.required) == (["size"], ("size",))
    text, rest = members.listed["size"].unquoted(), members.listed["size"].without_strings()
    tries = ['x"l', "42", "421", "null", '"s"']
    assert [each for each in tries if can_write(text, tokenizer, None, text=each)] == ['x"l', "42"]
    assert [each for each in tries if can_write(rest, tokenizer, None, text=each)] == ["null"]
    assert (rest.unquoted(), rest.containers()) == (None, [])


def test_a_class_takes_no_keys_but_its_own(tokenizer):
    assert not can_write(Point, tokenizer, {"x": 1, "y": 2})


def test_text_a_path_and_a_dict_share_their_compiled_work(tmp_path):
    schema, path = {"type": "integer", "minimum": 3}, tmp_path / "schema.json"
    path.write_text(json.dumps(schema, indent=2))
    assert Schema.parse(path) == Schema.parse(json.dumps(schema)) == Schema.parse(schema)
    with pytest.raises(SchemaError, match=r"missing\.json"):
        Schema.parse(tmp_path / "missing.json")


def test_a_validator_of_the_class_has_the_last_word(tokenizer):
    even = Annotated[int, pydantic.AfterValidator(lambda n: {0: n}[n % 2])]
    assert run(even, tokenizer, 9, scripted(tokenizer, "4")).outcome.data == 4
    outcome = run(even, tokenizer, 9, scripted(tokenizer, "3")).outcome
    assert (outcome.valid, outcome.data) == (False, None)


def test_a_match_that_was_cut_short_is_forced(tokenizer):
    outcome = run(types.Regex("[a-z ]+!"), tokenizer, 5, scripted(tokenizer, "one two three four five!")).outcome
    assert (outcome.data, outcome.forced) == ("one two three!", [""])
    assert run(types.Choice(["yes", "no"]), tokenizer, 1, scripted(tokenizer, "no")).outcome.data == "no"


def test_sentencepiece_may_begin_a_choice_with_its_space():
    tokenizer = load_tokenizer("t5")
    reply = run(types.Choice(["positive", "negative"]), tokenizer, 9, scripted(tokenizer, " negative"))
    assert (reply.text, reply.outcome.data) == (" negative", "negative")


@pytest.mark.parametrize(
    ("kind", "message"),
    [(types.CFG("start: 'a'"), "CFG is not supported"), (lambda x: x, "'x' has no type"), (threading.Thread, "Thread")],
)
def test_what_has_no_schema_is_refused(kind, message):
    with pytest.raises(SchemaError, match=message):
        Schema.parse(kind)
