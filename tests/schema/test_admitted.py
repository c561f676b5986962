"""The mask admits what the user's type admits, and the data holds what the model wrote."""

import datetime
import json
import re
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AwareDatetime, BaseModel, Field, NaiveDatetime, create_model

import safedecode
from safedecode._schema import Schema
from safedecode._vocabulary import Vocabulary
from tests.chat.families import tokenizer_of
from tests.schema.driver import begin, can_write, least_budget, random_scores, replay, run, scripted, small_tokenizer
from tests.schema.test_overruled import speaker

pytestmark = pytest.mark.filterwarnings("error::safedecode.SchemaWarning")


def data_of(spec, reply):
    tokenizer = small_tokenizer()
    done = run(spec, tokenizer, 200, scripted(tokenizer, reply), overrules=True)
    assert (done.text, done.outcome.valid, done.outcome.changes) == (reply, True, ())
    return done.outcome.data


@pytest.mark.parametrize("draft", ["draft/2020-12", "draft-07"])
@pytest.mark.parametrize(
    "kind",
    [
        {"type": "string"},
        {"type": "string", "enum": ["a", "b"]},
        {"const": "a"},
        {"$ref": "#/definitions/text"},
        {"allOf": [{"$ref": "#/definitions/text"}]},
        {"oneOf": [{"type": "string"}, {"type": "array"}]},
    ],
)
def test_nullable_admits_null_and_nothing_else(kind, draft):
    def schema(nullable):
        parts = {"items": {**kind, "nullable": nullable}, "definitions": {"text": {"type": "string"}}}
        return {"$schema": f"https://json-schema.org/{draft}/schema", "type": "array", **parts}

    assert data_of(schema(True), '[null, "a"]') == [None, "a"]
    for spec, value in [(schema(True), [1]), (schema(False), [None])]:
        assert not can_write(spec, small_tokenizer(), value)
        with pytest.raises(ValueError, match="fails the schema"):
            Schema.parse(spec).read(json.dumps(value))


def test_what_is_not_a_nullable_string_is_not_null():
    schema = {"not": {"type": "string", "nullable": True}}
    assert [can_write(schema, small_tokenizer(), value) for value in (None, "a", True)] == [False, False, True]


@pytest.mark.parametrize(
    ("kind", "text", "zoneless", "zoned"),
    [
        (datetime.datetime, "2025-03-01T09:30:00", True, True),
        (NaiveDatetime, "2025-03-01T09:30:00", True, False),
        (AwareDatetime, "2025-03-01T09:30:00", False, True),
        (datetime.time, "09:30:00", True, True),
        ({"type": "string", "format": "date-time"}, "2025-03-01T09:30:00", True, True),
        ({"type": "string", "format": "time"}, "09:30:00", True, True),
    ],
)
def test_a_time_has_a_zone_as_its_type_says(kind, text, zoneless, zoned):
    for written, is_admitted in [(text, zoneless), (text + "+02:00", zoned)]:
        assert can_write(kind, small_tokenizer(), written) == is_admitted
        if is_admitted:
            data = data_of(kind, f'"{written}"')
            assert (data if isinstance(kind, dict) else data.isoformat()) == written


@pytest.mark.parametrize("kind", [str, (str, Field(max_length=40)), (str, Field(pattern="^text"))])
@pytest.mark.parametrize("marker", ["</think>", "<think>", "</tool_call>", "<tool_call>"])
def test_a_string_may_mention_a_marker_in_its_own_token(kind, marker):
    tokenizer, code = tokenizer_of("qwen"), f"text.split('{marker}')"
    reply = json.dumps({"code": code})
    model = speaker(tokenizer, reply)
    result = safedecode.generate(model, tokenizer, "Go.", schema=create_model("Row", code=kind), max_new_tokens=60)
    assert tokenizer.convert_tokens_to_ids(marker) in result.token_ids
    assert (result.text, result.data.code, result.changes) == (reply, code, ())


def test_a_marker_is_admitted_only_in_a_json_string_with_space_for_it_and_no_end_ever_is():
    tokenizer = tokenizer_of("qwen")
    vocabulary = Vocabulary.of(tokenizer)

    def controls_after(spec, text, **options):
        guide, reader = begin(spec, tokenizer, 50, **options)
        mask = replay(guide, reader, vocabulary, vocabulary.spell(text)).allowed()
        return {vocabulary.piece(token).decode() for token in vocabulary.special if mask[token]}

    in_string = controls_after(list[str], '["a')
    assert "</think>" in in_string
    assert not in_string & {"<|im_end|>", "<|im_start|>", "</s>"}
    ending = frozenset([tokenizer.convert_tokens_to_ids("</think>")])
    assert controls_after(list[str], '["a', eos_ids=ending) == in_string - {"</think>"}
    assert controls_after(list[str], "[") == set()
    assert controls_after({"type": "string", "maxLength": 8}, '"a') == {"<think>"}
    assert controls_after(re.compile(".{20,}"), "a") == set()


class Cat(BaseModel):
    lives: int = 9
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    spare: Cat | None = None


@pytest.mark.parametrize("spec", [Home, Home.model_json_schema()])
def test_the_tag_of_a_discriminated_union_is_written_though_it_has_a_default(spec):
    tokenizer = small_tokenizer()
    assert not can_write(spec, tokenizer, {"pet": {"lives": 3}})
    assert can_write(spec, tokenizer, {"pet": {"lives": 3, "kind": "cat"}, "spare": {}})
    for seed in range(4):
        closed = run(spec, tokenizer, least_budget(spec, tokenizer) + 3 * seed, random_scores(tokenizer, seed))
        assert closed.outcome.valid
        assert json.loads(closed.text)["pet"]["kind"] in ("cat", "dog")


@pytest.mark.parametrize(
    ("pattern", "fitting", "other"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[+-\d]+$", "+1-2", "1.2"),
        (r"^[\d-\s]+$", "1- 2", "a"),
        (r"^[\p{Lu}-_]+$", "É-_", "é"),
        (r"^[^\w-.]+$", "!,", "-"),
        (r"^[\\w-y]+$", "\\x", "-"),
        (r"^\d-\d\cJ\z", "1-2\n", "1-2"),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(pattern, fitting, other):
    schema = {"type": "string", "pattern": pattern}
    assert data_of(schema, json.dumps(fitting, ensure_ascii=False)) == fitting
    assert not can_write(schema, small_tokenizer(), other)


@pytest.mark.parametrize("text", ["1.000000000000000001", "3.10", "12345678901234567890.12", "1" * 30, "1.10E+40"])
@pytest.mark.parametrize("kind", [Decimal, Decimal | None, Annotated[Decimal, Field(strict=True, decimal_places=20)]])
def test_a_decimal_keeps_every_digit(kind, text):
    row = data_of(create_model("Row", sums=list[kind], ratio=float), f'{{"sums": [{text}], "ratio": 0.50}}')
    assert (str(row.sums[0]), row.ratio) == (text, 0.5)


def test_a_decimal_with_bounds_keeps_every_digit_and_a_union_keeps_its_type():
    assert str(data_of(Annotated[Decimal, Field(ge=0)], "1.000000000000000001")) == "1.000000000000000001"
    assert data_of(Decimal | str, "1.5") == Decimal("1.5")
    assert data_of({"type": "number", "format": "decimal"}, "1.5") == 1.5
