import json

import pytest

import safedecode
from tests.support import scores_after, token

RECORD = '[{"city": "Jakarta", "status": "active", "age": 25}, {'
ONLY_VARY = {"repetition_penalty": 1.0, "loop_guard": False}


def pushed(tokenizer, reply, then, vary):
    return 1 - scores_after(tokenizer, reply, vary=vary, **ONLY_VARY)[token(tokenizer, then)].item()


def test_a_past_value_is_penalised_at_its_first_token_in_any_case(any_tokenizer):
    for city in ("Jakarta", "jakarta", " Jakarta"):
        assert pushed(any_tokenizer, RECORD + '"city": "', city, ["/*/city"]) == 30
    assert pushed(any_tokenizer, RECORD + '"city": "', "Oslo", ["/*/city"]) == 0


@pytest.mark.parametrize("rest", ['"', '"status": "', '"home": {"city": "', '"city": "Oslo", "note": "', '"age": 2'])
def test_nothing_else_is_touched(tokenizer, rest):
    assert (scores_after(tokenizer, RECORD + rest, vary=["/*/city"], **ONLY_VARY) == 1).all()


def test_a_word_once_begun_is_not_misspelt_but_the_value_cannot_end_as_a_repeat(tokenizer):
    assert pushed(tokenizer, RECORD + '"city": "Jak', "arta", ["/*/city"]) == 0
    assert pushed(tokenizer, RECORD + '"city": "Jakarta', '",', ["/*/city"]) == 30
    assert pushed(tokenizer, RECORD + '"city": "', '",', ["/*/city"]) == 30


def test_only_the_last_word_is_penalised_firmly_so_a_format_survives(tokenizer):
    taken = {"/id": ["Order 17", "Order 18"]}
    assert pushed(tokenizer, '{"id": "', "Order", taken) == 5
    assert [pushed(tokenizer, '{"id": "Order 1', digit, taken) for digit in "789"] == [30, 30, 0]


def test_numbers_vary_too(tokenizer):
    assert [pushed(tokenizer, RECORD + '"age": 2', digit, ["/*/age"]) for digit in "56"] == [30, 0]
    assert pushed(tokenizer, '{"age": 4', "1", {"/age": [41]}) == 30


@pytest.mark.parametrize(
    ("pointer", "reply"),
    [
        ("/city", '{"city": "Oslo"}\n{"city": "'),
        ("/*/tags", '[{"tags": ["Oslo"]}, {"tags": ["Rome", "'),
        ("/a~1b/*", 'Here:\n```json\n{"a/b": {"x": "\\u004fslo", "y": "'),
    ],
    ids=["across documents", "inside a container", "escaped"],
)
def test_pointers(tokenizer, pointer, reply):
    assert pushed(tokenizer, reply, "Oslo", [pointer]) == 30
    assert pushed(tokenizer, reply, "Oslo", ["/other"]) == 0


def test_a_draft_takes_no_value(tokenizer):
    assert pushed(tokenizer, '<think>{"city": "Oslo"}</think>\n{"city": "', "Oslo", ["/city"]) == 0


def test_an_enum_that_runs_out_goes_round_evenly(tokenizer, model):
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 6, "maxItems": 6}
    colours = json.loads(safedecode.generate(model, tokenizer, "Go.", schema=schema, vary=["/*"]).text)
    assert sorted(colours[:3]) == sorted(colours[3:]) == ["blue", "green", "red"]
