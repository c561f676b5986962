"""Values that a mask overruled are reported, and those that were only spelt another way are asked for again."""

import datetime
import decimal
import json
import math
import re
import warnings
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field, create_model

import safedecode
from safedecode import Change, SchemaWarning
from safedecode._schema.changes import MaskedToken, is_respelling, overruled_values
from safedecode._vocabulary import Vocabulary
from tests.support import scripted_model

HINT = "Write "


def speaker(tokenizer, first, second=None, prompts=None):
    """Writes `first`, or `second` once it has been told how. Put off its text, it ends the value and takes up again."""
    vocabulary, header = Vocabulary.of(tokenizer), "<|im_start|>assistant\n"
    ways_out = [vocabulary.ids[text] for text in (b'"', b",", b"}", b"]", b"1")]

    def scores_after(ids, scores):
        scores = -torch.linspace(20, 21, scores.shape[1]).repeat(len(ids), 1)
        scores[:, ways_out] = -torch.linspace(8, 12, len(ways_out))
        for row, tokens in enumerate(ids.tolist()):
            prompt, _, written = vocabulary.join(tokens).decode(errors="replace").rpartition(header)
            reply = second if second and HINT in prompt else first
            if prompts is not None and not written:
                prompts.append(prompt)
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


def ask(tokenizer, kind, first, second=None, prompt="Read it.", **options):
    replies = [text and f'{{"value": {text}}}' for text in (first, second)]
    options = {"schema": one_field(kind), "max_new_tokens": 40, **options}
    return safedecode.generate(speaker(tokenizer, *replies), tokenizer, prompt, **options)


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
    result = ask(tokenizer, kind, said, retry_overruled=False)
    assert (result.valid, result.finish_reason, result.forced) == (True, "stop", ["/value"])
    assert result.changes == (Change("/value", "schema", wanted),)


def test_a_thousands_separator_is_no_punctuation(tokenizer):
    class Sums(BaseModel):
        net: float
        count: int

    model = speaker(tokenizer, '{"net": 1,200.50, "count": 3}')
    result = safedecode.generate(model, tokenizer, "Read it.", schema=Sums, retry_overruled=False, max_new_tokens=40)
    assert result.changes[0] == Change("/net", "schema", "1,2")
    assert ask(tokenizer, float, "1,200.50", prompt="It is 1,200.50.", retry_overruled=False).forced == ["/value"]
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
    assert overruled_values(b'{"a": "12"}', masked, None, "") == []


@pytest.mark.parametrize(("piece", "paths"), [(b"[{", [()]), (b"null", [()]), (b"Sure", []), (b"[THINK]", [])])
def test_other_json_in_place_of_the_document_is_no_wrapping(piece, paths):
    assert [value.path for value in overruled_values(b'{"a": 1}', [MaskedToken(0, piece, 0)], None, "")] == paths


def test_a_model_that_is_merely_unsure_is_not_overruled(tokenizer):
    sure = speaker(tokenizer, '{"value": 7}')
    ids = Vocabulary.of(tokenizer).ids

    def doubt(module, inputs, output):
        if output.logits[0, -1].argmax() == ids[b"7"]:
            output.logits[0, -1, ids[b"null"]] = 1

    sure.register_forward_hook(doubt)
    assert safedecode.generate(sure, tokenizer, "Hi", schema=one_field(int)).changes == ()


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


def test_a_stream_and_ids_alone_report_it_too(tokenizer):
    model, schema = speaker(tokenizer, '{"value": "JPY"}'), one_field(Literal["USD", "EUR"])
    changes = (Change("/value", "schema", "J"),)
    assert list(safedecode.stream(model, tokenizer, "Hi", schema=schema))[-1].result.changes == changes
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


@pytest.mark.parametrize(
    ("kind", "first", "second", "words"),
    [
        (datetime.date, '"12/25/2024"', '"2024-12-25"', "YYYY-MM-DD"),
        (datetime.date, '"March 3, 2025"', '"2025-03-03"', "YYYY-MM-DD"),
        (decimal.Decimal, '"$1,200.50"', "1200.50", "thousands separators"),
        ((str, Field(pattern=r"^[A-Z]{2}-\d{3}$")), '"AB 123"', '"AB-123"', "^[A-Z]{2}-"),
    ],
)
def test_spelling_is_repaired(tokenizer, kind, first, second, words):
    prompts = []
    model = speaker(tokenizer, f'{{"value": {first}, "n": 1}}', f'{{"value": {second}, "n": 1}}', prompts)
    schema = create_model("Row", value=kind, n=int)
    result = safedecode.generate(model, tokenizer, "Read it.", schema=schema, max_new_tokens=40)
    assert (json.loads(result.text)["value"], result.changes, result.attempts) == (json.loads(second), (), 2)
    note = prompts[1].partition("Read it.")[2]
    assert (words in note, '"value"' in note, '"n"' in note) == (True, True, False)
    assert safedecode.explain(model, tokenizer, "Read it.", schema=schema, max_new_tokens=40).result == result


@pytest.mark.parametrize(
    ("kind", "first", "second", "attempts"),
    [
        (Literal["USD", "EUR"], '"JPY"', '"USD"', 1),
        (int, "null", "123456", 1),
        (int, "0.46", "46", 1),
        (datetime.date, "null", '"2024-01-01"', 1),
        (int, '"N/A"', "123456", 2),
        (datetime.date, '"unknown"', '"2024-01-01"', 2),
        (datetime.date, '"2024-05"', '"2024-05-01"', 2),
    ],
)
def test_a_second_attempt_never_hides_a_value_that_the_schema_cannot_hold(tokenizer, kind, first, second, attempts):
    result = ask(tokenizer, kind, first, second, logprobs=True)
    assert (result.forced, result.attempts) == (["/value"], attempts)
    assert result.confidence["/value"] < 0.05


def test_a_repair_of_one_value_keeps_the_report_of_another(tokenizer):
    schema = create_model("Row", day=datetime.date, unit=Literal["USD", "EUR"])
    model = speaker(tokenizer, '{"day": "3 May 2025", "unit": "JPY"}', '{"day": "2025-05-03", "unit": "USD"}')
    result = safedecode.generate(model, tokenizer, "On 3 May 2025, in JPY.", schema=schema, max_new_tokens=40)
    assert (result.data.day, result.changes) == (datetime.date(2025, 5, 3), (Change("/unit", "schema", "J"),))


@pytest.mark.parametrize(
    ("kind", "first", "second", "is_repaired"),
    [
        (float, "6923.85", "692385", False),
        (str, '"Bolt"', '"Acme"', False),
        (list[str], '["Bolt", "Vega"]', '["Bolt"]', False),
        (float, "6923.85", "6923.850", True),
        (str, '"Bolt"', '"Bolt Ltd"', True),
        (str, '"A sale"', '"Some sale"', True),
    ],
)
def test_a_second_attempt_never_spoils_a_value_that_the_first_had_copied(tokenizer, kind, first, second, is_repaired):
    schema, prompt = create_model("Row", other=kind, day=datetime.date), "Bolt Ltd paid Vega 6,923.85 on 3 May 2025."
    replies = f'{{"other": {first}, "day": "3 May 2025"}}', f'{{"other": {second}, "day": "2025-05-03"}}'
    result = safedecode.generate(speaker(tokenizer, *replies), tokenizer, prompt, schema=schema, max_new_tokens=60)
    assert result.data.other == json.loads(second if is_repaired else first)
    assert (result.forced, result.attempts) == ([] if is_repaired else ["/day"], 2)


@pytest.mark.parametrize(
    ("value", "wanted", "source", "expected"),
    [
        ('"2025-03-03"', "März", "Fällig: März 3, 2025", True),
        ('"2025-03-01"', "March", "Due in March 2025, we think.", False),
        ('"2025-03-03"', "Not", "Due: not given. It was sent on 2025-03-03.", False),
        ('"09:30:00"', '09:30"', "", True),
        ("1200.5", '"', "It costs EUR 1,200.50", True),
        ("123456", '"', "It costs EUR 1,200.50", False),
        ("1200.5", '"$', "It costs 1,200.50 dollars", True),
        ("6923.85", "6,", "Total due: 6,923.85 EUR.", True),
        ("692385.00", "6,", "Total due: 6,923.85 EUR.", False),
        ('"6923.58"', "6,", "Total due: 6,923.85 EUR.", False),
        ("6923.85", "6,", "Bolts 2 6,923.85 13,847.70", True),
        ("-692385", "-6,", "Balance: -6,923.85", False),
        ("1200.5", "1.200,5", "Summe: 1.200,50 EUR", True),
        ("120000", "1,", "It costs 1,20,000 INR", True),
        ("12.5", "12,5", "Gewicht: 12,5 kg", True),
        ("125", "12,5", "Gewicht: 12,5 kg", False),
        ('"5551234567"', "555-", "Call 555-123-4567.", True),
        ("50000", '"$', "An editor is wanted by 2025.", False),
    ],
)
def test_what_counts_as_the_same_value(value, wanted, source, expected):
    assert is_respelling(value, wanted, source) is expected


def test_a_number_of_the_prompt_accounts_for_one_value():
    document = '{"order": 28, "date": "2023-08-28"}'
    assert not is_respelling("28", '"', "Dated 28 August 2023.", document)
    assert is_respelling("28", '"', "Dated 28 August 2023, and it is order 28.", document)


def test_schema_in_prompt_says_it_from_the_start(tokenizer):
    result = ask(tokenizer, datetime.date, '"12/25/2024"', '"2024-12-25"', schema_in_prompt=True)
    assert (result.data.value, result.attempts) == (datetime.date(2024, 12, 25), 1)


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
    changes = [value.change for value in overruled_values(text.encode(), masked, None, "", bare=True)]
    assert changes == [Change("", "schema", text + wanted)] * is_reported
