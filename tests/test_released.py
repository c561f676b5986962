"""A program written against either release of 0.1 keeps working. Files and flags are in tests/policy and tests/cli."""

import dataclasses
import json
import re

import pytest
import torch

import safedecode
from safedecode import Policy, Span
from tests.released import program
from tests.support import ROOT

OPTIONS = {
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "repetition_form": "logprob",
    "no_repeat_ngram_size": 4,
    "dry_multiplier": 0.5,
    "dry_base": 2,
    "dry_allowed_length": 3,
    "window": 64,
    "count_prompt": "assistant",
    "exempt": {"Acme": 0.5, 13: 1, re.compile("^gard"): 1},
    "penalize": ["very"],
    "protect": {
        "special",
        "number",
        "syntax",
        "schema",
        "key",
        "code",
        "word_piece",
        "stopword",
        "name",
        "copy",
        "label",
    },
    "languages": ("en", "de", "fr", "es", "pt", "it", "nl", "ru", "zh", "ja"),
    "stopwords": ["the"],
    "logit_bias": {"apple": float("-inf"), 17: 1},
    "mode": "auto",
    "modes": {"json": {"frequency_penalty": 0.1}, "code": Policy(loop_guard=False)},
    "loop_guard": True,
    "loop_patience": 2,
    "loop_exit": "close",
}
SCHEMA_OPTIONS = {"schema_scope": "block", "answer_tokens": 12, "on_budget": "close", "strict_schema": True}
SCHEMA = {"type": "array", "maxItems": 0}


def test_a_program_gives_what_it_gave_on_ec77c91():
    assert program.run() == json.loads(program.RECORD.read_text())


def test_errors_and_warnings():
    assert {safedecode.SafeDecodeError, ValueError} <= set(safedecode.PolicyError.mro()) & set(
        safedecode.SchemaError.mro()
    )
    assert issubclass(safedecode.SchemaWarning, UserWarning)


def test_a_policy_and_a_span_are_dataclasses():
    policy = dataclasses.replace(Policy(**OPTIONS), window=9)
    assert policy.options.keys() == OPTIONS.keys() <= dataclasses.asdict(policy).keys()
    assert (policy.window, hash(policy)) == (9, hash(Policy(**OPTIONS | {"window": 9})))
    span = Span("code", 0, 1, "python")
    assert dataclasses.asdict(span) == {"mode": "code", "start": 0, "end": 1, "language": "python"}
    assert safedecode.classify(text="`a`") == [Span("code", 0, 3)]


@pytest.mark.parametrize("name", ["chat", "creative", "technical", "summary", "code", "json", "faithful"])
def test_presets(name, tmp_path):
    Policy.preset(name=name).save(path=str(tmp_path / "policy.toml"))
    assert Policy.load(path=str(tmp_path / "policy.toml")) == Policy.preset(name)


@pytest.mark.filterwarnings("ignore::safedecode.BudgetWarning")
def test_every_way_in_takes_every_keyword(model, tokenizer):
    keywords, ids = {**OPTIONS, **SCHEMA_OPTIONS, "policy": "chat"}, torch.tensor([[504, 1296]])
    length = {"max_new_tokens": 24}
    processor = safedecode.SafeLogitsProcessor(
        tokenizer=tokenizer, min_new_tokens=0, eos_token_id=[2], schemas=[SCHEMA], **length, **keywords
    )
    processor.reset()
    expected = model.generate(ids, logits_processor=[processor], **length)
    assert "```json" in tokenizer.decode(expected[0])
    wrapped = safedecode.wrap(model=model, tokenizer=tokenizer, schema=SCHEMA, **keywords)
    assert torch.equal(wrapped.generate(ids, **length), expected)
    assert torch.equal(
        safedecode.wrap(model, tokenizer, "json").generate(ids, schema=SCHEMA, **length, **keywords), expected
    )

    named = {"model": model, "tokenizer": tokenizer, "prompt": "Hi", "schema": SCHEMA, **length, **keywords}
    result = safedecode.generate(**named, chat_template_kwargs={"enable_thinking": False}, stop_strings=["@@@"])
    assert (result.valid, result.data) == (True, [])
    assert safedecode.explain(**named, reply=None, stop_strings=["@@@"]).result == result


def test_an_explanation(model, tokenizer, tmp_path):
    explanation = safedecode.explain(model, tokenizer, "Hi", "An old, old tram", presence_penalty=1)
    paid = next(token for token in explanation.tokens if token.verdict == "paid")
    fields = "id piece text mode role count seen verdict reason paid before after marks displaced alternatives"
    assert dataclasses.asdict(paid).keys() >= set(fields.split())
    assert explanation.summary.keys() >= {"tokens", "repeats_spared", "paid", "changed", "loop", "schema", "budget"}
    explanation.save_html(path=tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == explanation.to_html()
    with (tmp_path / "view.txt").open("w", encoding="utf-8") as file:
        explanation.show(file=file, every_token=True)
    assert "tram" in (tmp_path / "view.txt").read_text(encoding="utf-8")
    assert explanation.prompt == "Hi"


def test_a_policy_file_with_the_options_that_ec77c91_added():
    added = {"max_penalty": 2.5, "half_life": 64, "vary": {"/*/city": ["Paris"]}, "loop_rewind": False}
    expected = Policy(**added, max_repeated_calls=2, languages=["tr", "vi"])
    assert Policy.load(ROOT / "tests/policy/released/ec77c91.toml") == expected
