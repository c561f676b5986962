import math

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import safedecode
from safedecode import PolicyError, SafeDecodeError
from tests.support import STRONG, load_tokenizer, tiny_llama

MIXED = 'The garden has a garden gate for Kowalczyk, 猫 Kowalczyk.\n```python\nx = x\n```\n{"a": 1, "b": 1}'


def last(explanation, text):
    return [token for token in explanation.tokens if token.text == text][-1]


@pytest.mark.parametrize(
    "decoding", [{}, {"do_sample": True, "top_k": 3}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_explaining_changes_nothing(model, tokenizer, decoding):
    options = {"max_new_tokens": 16, **STRONG, **decoding}
    torch.manual_seed(0)
    result = safedecode.generate(model, tokenizer, "Hi", **options)
    torch.manual_seed(0)
    explanation = safedecode.explain(model, tokenizer, "Hi", **options)
    assert explanation.result == result
    assert "".join(token.text for token in explanation.tokens) == result.text


def test_the_probabilities_are_those_that_generate_used(scripted, tokenizer):
    model, options = scripted(" red fox red"), {"max_new_tokens": 8, "frequency_penalty": 0.2}
    explanation = safedecode.explain(model, tokenizer, "Hi", **options)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = safedecode.wrap(model, tokenizer).generate(
        **inputs, **options, return_dict_in_generate=True, output_scores=True, output_logits=True
    )
    for token, logits, scores in zip(explanation.tokens, output.logits, output.scores, strict=True):
        assert token.before == pytest.approx(logits.double().softmax(-1)[0, token.id].item(), rel=1e-5)
        assert token.after == pytest.approx(scores.double().softmax(-1)[0, token.id].item(), rel=1e-5)
    assert [token.paid for token in explanation.tokens] == pytest.approx([0, 0, 0.2, 0.2, 0.4, 0.4, 0, 0.6], abs=1e-5)
    given = safedecode.explain(model, tokenizer, "Hi", [token.id for token in explanation.tokens], **options)
    assert given.tokens == explanation.tokens


def test_a_changed_choice_names_what_it_displaced(scripted, tokenizer):
    explanation = safedecode.explain(scripted(" red fox red"), tokenizer, "Hi", max_new_tokens=3, presence_penalty=1)
    assert [token.marks for token in explanation.tokens] == [(), (), ("changed",)]
    token = explanation.tokens[2]
    assert (token.text, token.displaced.piece, token.displaced.count, token.displaced.paid) == (" maybe", " red", 1, 1)
    assert token.alternatives == (token.displaced,)
    assert token.after > token.before
    assert explanation.summary["changed"] == 1


def test_a_given_reply_has_modes_roles_and_reasons(any_tokenizer):
    explanation = safedecode.explain(tiny_llama(any_tokenizer), any_tokenizer, "Ask Kowalczyk.\n", MIXED, **STRONG)
    assert "".join(token.text for token in explanation.tokens) == explanation.result.text == MIXED
    garden = last(explanation, " garden")
    assert (garden.mode, garden.role, garden.count, garden.verdict) == ("prose", "content", 1, "paid")
    assert (last(explanation, " x").mode, last(explanation, " x").reason) == ("code", "protected: code")
    assert (last(explanation, "1").mode, last(explanation, "1").role, last(explanation, "1").seen) == (
        "json",
        "number",
        1,
    )
    assert [token for token in explanation.tokens if token.paid] == [garden]


@pytest.mark.parametrize(
    ("options", "verdict", "reason"),
    [
        ({}, "paid", "lost 1.00: counted 1× before"),
        ({"exempt": ["fox"]}, "exempt", "protected: listed in exempt"),
        ({"exempt": {"fox": 0.75}}, "paid", "lost 0.25: counted 1× before; exempt waives 75%"),
        ({"window": 1}, "free", "not counted before"),
        ({"presence_penalty": 0}, "free", "no penalty is set here"),
        ({"presence_penalty": -1}, "paid", "gained 1.00: counted 1× before"),
        ({"presence_penalty": 0, "no_repeat_ngram_size": 2}, "paid", "lost all: counted 1× before"),
        (
            {"exempt": ["fox"], "logit_bias": {"fox": -2}},
            "exempt",
            "protected: listed in exempt; lost 2.00 to logit_bias",
        ),
    ],
)
def test_the_reason_follows_the_policy(model, tokenizer, options, verdict, reason):
    token = safedecode.explain(model, tokenizer, "Hi", " a fox, a fox", **{"presence_penalty": 1} | options).tokens[-1]
    assert (token.verdict, token.reason) == (verdict, reason)


def test_the_loop_guard_is_marked_where_the_result_says(scripted, tokenizer):
    explanation = safedecode.explain(scripted(" and a and"), tokenizer, "Hi", max_new_tokens=90, repetition_penalty=1.0)
    first = next(at for at, token in enumerate(explanation.tokens) if "loop" in token.marks)
    assert len("".join(token.text for token in explanation.tokens[:first])) == explanation.result.loops[0].start
    assert "changed" in explanation.tokens[first].marks


def test_the_schema_and_the_budget_are_told_apart(scripted, tokenizer):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    options = {"schema": schema, "max_new_tokens": 24, "repetition_penalty": 1.0, "loop_guard": False}
    explanation = safedecode.explain(scripted(" red fox red"), tokenizer, "Hi", **options)
    assert explanation.result.forced == ["/a"]
    assert (explanation.tokens[0].marks, explanation.tokens[0].displaced.paid) == (("schema",), math.inf)
    assert last(explanation, " fox").marks == ()
    assert next(token for token in reversed(explanation.tokens) if '"' in token.text).marks == ("budget",)


def test_a_block_opened_for_the_answer_is_the_budgets_doing(scripted, tokenizer):
    options = {"schema": {"type": "integer"}, "schema_scope": "block", "answer_tokens": 20, "max_new_tokens": 24}
    explanation = safedecode.explain(scripted(" red fox red"), tokenizer, "Hi", **options)
    assert last(explanation, "json").marks == ("budget",)


def test_a_given_reply_is_checked_against_its_schema(model, tokenizer):
    result = safedecode.explain(model, tokenizer, "Hi", "42", schema={"type": "integer"}).result
    assert (result.data, result.finish_reason) == (42, "stop")
    wrong = safedecode.explain(model, tokenizer, "Hi", "no", schema={"type": "integer"})
    assert wrong.result.valid is False
    assert wrong.tokens[0].reason.endswith("lost all to the schema")


def test_an_encoder_decoder_model():
    tokenizer = load_tokenizer("t5")
    config = T5Config(vocab_size=len(tokenizer), d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    explanation = safedecode.explain(model, tokenizer, "Hi", "the garden, the garden", presence_penalty=1)
    assert (explanation.result.text, explanation.tokens[-1].verdict) == ("the garden, the garden", "paid")


@pytest.mark.parametrize(
    ("reply", "options", "error", "message"),
    [
        ("", {}, SafeDecodeError, "the reply is empty"),
        ([10**9], {}, SafeDecodeError, "list of token ids"),
        ("a<|im_end|>b", {}, SafeDecodeError, "after an end-of-sequence token"),
        ("one two three", {"max_new_tokens": 2}, PolicyError, "has 3 tokens"),
        (None, {"num_return_sequences": 2, "do_sample": True}, PolicyError, "num_return_sequences must be 1"),
    ],
)
def test_what_cannot_be_explained_is_refused(model, tokenizer, reply, options, error, message):
    with pytest.raises(error, match=message):
        safedecode.explain(model, tokenizer, "Hi", reply, **options)
