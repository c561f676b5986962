"""In which orders keys can be written, and that nothing else gives way under any of them."""

import itertools
import json
import pickle

import jsonschema
import pydantic
import pytest

import safedecode
from safedecode import SchemaError
from safedecode._schema import Schema
from tests.schema.driver import ORDERS, begin, can_write, least_budget, random_scores, run, scripted, small_tokenizer
from tests.schema.test_closing import differences

ONE = {"const": 1}
MIXED = {"type": "object", "properties": dict.fromkeys("aBcD", ONE), "required": ["B", "D"]}


class Contact(pydantic.BaseModel):
    name: str
    email: str | None = None
    phone: str | None = None
    age: int | None = None


ANN = {"name": "Ann Lee", "age": 34, "phone": "555-0142", "email": "ann@example.org"}


def is_in_order(keys, order):
    """x is not listed."""
    ranked = {"any": "", "required": "BDx", "schema": "aBcDx"}[order]
    return [key for key in keys if key in ranked] == [key for key in ranked if key in keys]


@pytest.mark.parametrize("order", ORDERS)
def test_exactly_the_orders_that_the_option_names_can_be_written(order):
    for keys in (keys for count in range(6) for keys in itertools.permutations("aBcDx", count)):
        expected = {"B", "D"} <= set(keys) and is_in_order(keys, order)
        assert can_write(MIXED, small_tokenizer(), dict.fromkeys(keys, 1), key_order=order) == expected, keys


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("again", ['"a"', '"B"', '"x"', r'"\u0061"', r'"\u0078"'])
def test_no_key_comes_twice(order, again):
    text = f'{{"a": 1, "B": 1, "D": 1, "x": 1, {again}: 1}}'
    assert not can_write(MIXED, small_tokenizer(), None, text=text, key_order=order)


def test_by_default_an_optional_key_is_not_lost_to_a_later_one(tokenizer):
    model = scripted(tokenizer, json.dumps(ANN))
    assert run(Contact, tokenizer, 99, model).outcome.data == Contact(**ANN)
    assert run(Contact, tokenizer, 99, model, key_order="schema").outcome.data.email is None


@pytest.mark.parametrize("order", ORDERS[:2])
@pytest.mark.parametrize("required", [0, 3, 69])
@pytest.mark.parametrize("is_open", [False, True])
def test_past_64_keys_all_can_be_written_once_and_the_required_must(order, required, is_open):
    keys = [f"k{number}" for number in range(70)]
    schema = {"properties": dict.fromkeys(keys, ONE), "required": keys[:required], "additionalProperties": is_open}
    written = keys[required:][::-1] + keys[:required]

    def takes(keys):
        text = "{" + ",".join(f'"{key}":1' for key in keys) + "}"
        return can_write(schema, small_tokenizer(), None, text=text, key_order=order)

    assert takes(written)
    assert not takes(["k69", *written])
    assert takes(written[:-1]) == (not required)
    stubborn = scripted(small_tokenizer(), json.dumps(dict.fromkeys(written, 1))[:-1] + ', "k69": 1}')
    assert is_open or run(schema, small_tokenizer(), None, stubborn, steps=900, key_order=order).outcome.valid


@pytest.mark.parametrize("order", ORDERS)
def test_a_count_of_keys_leaves_space_for_the_required(order):
    schema = {**MIXED, "minProperties": 3, "maxProperties": 3}
    for seed in range(8):
        scores = random_scores(small_tokenizer(), seed, punctuation=0.5)
        jsonschema.validate(run(schema, small_tokenizer(), 60, scores, key_order=order).outcome.data, schema)


@pytest.mark.parametrize("order", ORDERS[:2])
def test_a_key_that_the_budget_left_out_is_told_of(order):
    tokenizer, schema = small_tokenizer(), Contact.model_json_schema()
    own = ANN if order == "required" else dict(reversed(ANN.items()))
    for budget in range(least_budget(schema, tokenizer), len(json.dumps(own)), 9):
        outcome = run(schema, tokenizer, budget, scripted(tokenizer, json.dumps(own)), key_order=order).outcome
        assert outcome.valid
        assert set(differences(own, outcome.data)) <= set(outcome.forced), outcome


def test_a_prefill_must_keep_to_the_order(tokenizer):
    options = {"prefill": '{"D": 1, "a'}
    assert run(MIXED, tokenizer, 8, scripted(tokenizer, '": 1}'), key_order="any", **options).outcome.valid
    with pytest.raises(SchemaError, match="key_order"):
        begin(MIXED, tokenizer, 99, **options)


@pytest.mark.parametrize("order", ORDERS)
def test_beams_end_valid(model, tokenizer, order):
    options = {"schema": Contact, "key_order": order, "num_beams": 3, "max_new_tokens": 14}
    assert isinstance(safedecode.generate(model, tokenizer, "Who?", **options).data, Contact)


def test_a_schema_keeps_its_order_until_it_is_given_another(tokenizer):
    free, backwards = Schema.parse(MIXED, key_order="any"), {"D": 1, "B": 1}
    assert can_write(pickle.loads(pickle.dumps(free)), tokenizer, backwards)
    assert not can_write(free, tokenizer, backwards, key_order="required")
