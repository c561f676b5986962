"""Values that a mask overruled are reported, by one token where nothing can look ahead."""

import datetime
import decimal
import math
import re
import warnings
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field, create_model

import safedecode
from safedecode import Change, SchemaWarning
from safedecode._schema.changes import MaskedToken, overruled_values
from safedecode._vocabulary import Vocabulary
from tests.support import scripted_model


def speaker(tokenizer, reply):
    """Writes the reply. Put off its text, it ends the value and takes up again."""
    vocabulary, header = Vocabulary.of(tokenizer), "<|im_start|>assistant\n"
    ways_out = [vocabulary.ids[text] for text in (b'"', b",", b"}", b"]", b"1")]

    def scores_after(ids, scores):
        scores = -torch.linspace(20, 21, scores.shape[1]).repeat(len(ids), 1)
        scores[:, ways_out] = -torch.linspace(8, 12, len(ways_out))
        for row, tokens in enumerate(ids.tolist()):
            written = vocabulary.join(tokens).decode(errors="replace").rpartition(header)[2]
            # After a changed value, it goes on from the last key.
            key = max(re.finditer(r', ?(?:"\w*"?)?|^', written), key=lambda found: found.start())
            at = [0, *(found.start() for found in re.finditer(r', "', reply))][written.count(",") :][:1]
            for start, own in [(0, written), *((start, written[key.start() :]) for start in at)]:
                if reply.startswith(own, start):
                    rest = reply[start + len(own) :]
                    scores[row, vocabulary.spell(rest)[0] if rest else tokenizer.eos_token_id] = 0
                    break
        return scores

    return scripted_model(tokenizer, scores_after)


def one_field(kind):
    return create_model("Row", value=kind)


def ask(tokenizer, kind, said, prompt="Read it."):
    return by_one_token(speaker(tokenizer, f'{{"value": {said}}}'), tokenizer, prompt, one_field(kind))


def by_one_token(model, tokenizer, prompt, schema):
    """A processor that may have state keeps a reply from going back."""
    way = {"logits_processor": [lambda ids, scores: scores], "max_new_tokens": 40}
    return safedecode.generate(model, tokenizer, prompt, schema=schema, **way)


@pytest.mark.parametrize(
    ("kind", "said", "wanted"),
    [
        (datetime.date, '"12/25/2024"', "12/"),
        (datetime.date, '"March 3, 2025"', "March"),
        (decimal.Decimal, '"$1,200.50"', "$"),
        (Literal["USD", "EUR", "GBP"], '"JPY"', "J"),
        (int, "null", "null"),
        (int, "0.46", "0.4"),
        (int, '"N/A"', '"'),
        (float, "12k", "12k"),
        ((int, Field(le=100)), "250", "250"),
        (str, "null", "null"),
        ((list[str], Field(max_length=0)), "null", "null"),
        ((str, Field(max_length=5)), '"Hello there"', "Hello there"),
        ((list[int], Field(max_length=2)), "[4, 5, 6]", ","),
    ],
)
def test_an_overruled_value_is_reported_with_what_the_model_wanted(tokenizer, kind, said, wanted):
    result = ask(tokenizer, kind, said)
    assert (result.valid, result.finish_reason, result.forced) == (True, "stop", ["/value"])
    assert result.changes == (Change("/value", "schema", wanted),)


def test_a_thousands_separator_is_no_punctuation(tokenizer):
    class Sums(BaseModel):
        net: float
        count: int

    model = speaker(tokenizer, '{"net": 1,200.50, "count": 3}')
    result = by_one_token(model, tokenizer, "Read it.", Sums)
    assert result.changes[0] == Change("/net", "schema", "1,2")
    assert ask(tokenizer, float, "1,200.50", prompt="It is 1,200.50.").forced == ["/value"]
    assert ask(tokenizer, float, '1, "more": 2', prompt="It is 1, I think.").forced == []


@pytest.mark.parametrize(
    "reply",
    ['{"value": "USD", "more": 1}', '{"value": "usd"}', '{"value": "USD"} Done.'],
)
def test_keys_punctuation_and_case_are_no_values(tokenizer, reply):
    result = safedecode.generate(speaker(tokenizer, reply), tokenizer, "Hi", schema=one_field(Literal["USD", "usd"]))
    assert (result.data.value.upper(), result.changes, result.attempts) == ("USD", (), 1)


def test_whitespace_and_quotes_are_no_values():
    masked = [
        MaskedToken(0, b"```", 0),
        MaskedToken(5, b"\n\n", 0),
        MaskedToken(5, b" 12", 0),
        MaskedToken(10, b" ,", 0),
    ]
    assert overruled_values(b'{"a": "12"}', masked, "") == []


@pytest.mark.parametrize(("piece", "paths"), [(b"[{", [()]), (b"null", [()]), (b"Sure", []), (b"[THINK]", [])])
def test_other_json_in_place_of_the_document_is_no_wrapping(piece, paths):
    assert [value.path for value in overruled_values(b'{"a": 1}', [MaskedToken(0, piece, 0)], "")] == paths


def test_a_model_that_is_merely_unsure_is_not_overruled(tokenizer):
    sure = speaker(tokenizer, '{"value": 7}')
    ids = Vocabulary.of(tokenizer).ids

    def doubt(module, inputs, output):
        if output.logits[0, -1].argmax() == ids[b"7"]:
            output.logits[0, -1, ids[b"null"]] = 1

    sure.register_forward_hook(doubt)
    assert by_one_token(sure, tokenizer, "Hi", one_field(int)).changes == ()


@pytest.mark.parametrize("way", [{"do_sample": True, "seed": 1}, {"num_beams": 2}], ids=str)
def test_in_a_batch_under_sampling_and_beams(tokenizer, way):
    schemas = [one_field(Literal["USD", "EUR"]), one_field(str)]
    model = speaker(tokenizer, '{"value": "JPY"}')
    results = safedecode.generate(model, tokenizer, ["Hi", "Hello there"], schemas=schemas, max_new_tokens=20, **way)
    assert [result.forced for result in results] == [["/value"], []]


@pytest.mark.parametrize(
    ("kind", "value", "changes"), [(int, 7, (Change("/value", "schema", "4"),)), (float, 4.5, ())], ids=["int", "float"]
)
def test_a_beam_that_wins_because_the_mask_sank_a_likelier_one(tokenizer, kind, value, changes):
    vocabulary = Vocabulary.of(tokenizer)
    chances = {'{"value": 4.5}': 0.9, '{"value": 7}': 0.1}
    replies = {(*vocabulary.encode(text), tokenizer.eos_token_id): chance for text, chance in chances.items()}
    widths = []

    def scores_after(ids, scores):
        widths.append(ids.shape[1])
        mass = torch.full_like(scores, 1e-9)
        for row, written in enumerate(ids[:, widths[0] :].tolist()):
            for reply, chance in replies.items():
                if reply[: len(written)] == tuple(written) and len(reply) > len(written):
                    mass[row, reply[len(written)]] += chance
        return mass.log()

    options = {"schema": one_field(kind), "num_beams": 2, "max_new_tokens": 20}
    result = safedecode.generate(scripted_model(tokenizer, scores_after), tokenizer, "Hi", **options)
    assert (result.data.value, result.changes) == (value, changes)


def test_ids_alone_report_it_too(tokenizer):
    model, schema = speaker(tokenizer, '{"value": "JPY"}'), one_field(Literal["USD", "EUR"])
    changes = (Change("/value", "schema", "J"),)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    processor = safedecode.SafeLogitsProcessor(tokenizer, schema=schema)
    for generator, way in (
        (safedecode.wrap(model, tokenizer, schema=schema), {}),
        (model, {"logits_processor": [processor]}),
    ):
        with warnings.catch_warnings(record=True, action="always", category=SchemaWarning) as caught:
            generator.generate(**inputs, max_new_tokens=20, **way)
        assert [(each.message.row, each.message.changes) for each in caught] == [(0, changes)]
    assert "J" in str(safedecode.explain(model, tokenizer, "Hi", schema=schema))


@pytest.mark.parametrize("has_schema", [True, False])
def test_confidence_is_the_probability_of_each_value(tokenizer, has_schema):
    model, vocabulary = speaker(tokenizer, '{"city": "Oslo", "n": [7]}'), Vocabulary.of(tokenizer)

    def doubt(module, inputs, output):
        if output.logits[0, -1].argmax() == vocabulary.ids[b"7"]:
            output.logits[0, -1, vocabulary.ids[b"8"]] = math.log(1 / 3)

    model.register_forward_hook(doubt)
    schema = create_model("Row", city=str, n=list[int]) if has_schema else None
    assert safedecode.generate(model, tokenizer, "Hi", schema=schema).confidence is None
    confidence = safedecode.generate(model, tokenizer, "Hi", schema=schema, logprobs=True).confidence
    assert confidence == pytest.approx({"/city": 1, "/n/0": 0.75}, abs=0.01)


@pytest.mark.parametrize(
    ("text", "wanted", "is_reported"),
    [("caf", "é", True), ("café", "s", True), ("AB-", "7", True), ("", "7", True), ("是", "。", False)],
)
def test_a_patterns_text_is_stopped_short_whatever_it_ends_in(text, wanted, is_reported):
    masked = [MaskedToken(len(text.encode()), wanted.encode(), 0)]
    changes = [value.change for value in overruled_values(text.encode(), masked, "", bare=True)]
    assert changes == [Change("", "schema", text + wanted)] * is_reported
