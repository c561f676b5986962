"""Prose and JSON in one reply."""

import json
import re

import pytest

from safedecode import SchemaError
from tests.chat.families import tokenizer_of
from tests.schema.driver import begin, least_budget, random_scores, run, scripted
from tests.support import ROOT

VERDICT = ROOT / "schemas" / "verdict.json"
ANSWER = {"answer": "Paris", "confidence": "high"}
JSON = json.dumps(ANSWER)


@pytest.mark.parametrize(
    "reply",
    [
        f"See [1] and {{name}}.\n```json\n{JSON}\n```\nThat is all.",
        f"1. Like so:\n   ```json\n   {JSON}\n   ```\n",
        f"```python\nx = {{'a': 1}}\n```\nSo:\n~~~\n{JSON}\n~~~",
        f"[Note] I think:\n{json.dumps(ANSWER, indent=2)}\nDone.",
        f"The answer is {JSON}, I think.",
        f"Let me call it.\n<tool_call>\n{JSON}\n</tool_call>",
        f'<think>Draft:\n```json\n{{"draft": 1}}\n```\n</think>\n\n```json\n{JSON}\n```',
    ],
)
def test_a_reply_that_keeps_to_the_schema_is_left_alone(any_tokenizer, reply):
    result = run(VERDICT, any_tokenizer, 200, scripted(any_tokenizer, reply), scope="block")
    assert (result.text, result.outcome.data, result.outcome.forced) == (reply, ANSWER, [])


@pytest.mark.parametrize("opening", ["So:\n```json\n", "So:\n", "So: ", "<tool_call>\n"])
def test_the_block_that_the_model_opens_is_bound(tokenizer, opening):
    result = run(VERDICT, tokenizer, 60, scripted(tokenizer, opening + '{"city": "Paris"}'), scope="block")
    assert result.outcome.valid
    assert result.text.startswith(opening + '{"answer"')


@pytest.mark.parametrize("start", ["", "<think>", "```python\n", "<think>\n```\n"])
def test_endless_prose_gives_way_to_a_block(any_tokenizer, start):
    result = run(
        VERDICT, any_tokenizer, 80, scripted(any_tokenizer, start + " more" * 99), scope="block", answer_tokens=45
    )
    assert json.loads(re.search(r"\n```json\n(.*)\n\s*```", result.text, re.DOTALL)[1]) == result.outcome.data
    assert result.text.count("</think>") == result.text.count("<think>")
    assert result.text.count("```") % 2 == 0
    free = any_tokenizer.decode(result.tokens[:35])
    assert free.endswith(" more")
    assert not any_tokenizer.decode(result.tokens[:36]).endswith(" more")


@pytest.mark.parametrize("answer_tokens", range(53, 58))
def test_a_fence_that_the_model_has_begun_is_not_opened_again(tokenizer, answer_tokens):
    reply = f"So:\n```json\n{JSON}\n```"
    result = run(VERDICT, tokenizer, 60, scripted(tokenizer, reply), scope="block", answer_tokens=answer_tokens)
    assert result.text.count("```") == 2


def test_a_reply_cannot_end_without_its_block(tokenizer):
    result = run(VERDICT, tokenizer, 60, scripted(tokenizer, "Paris."), scope="block")
    assert result.text.startswith("Paris.")
    assert result.outcome.valid


@pytest.mark.parametrize("prompt", ["", "<think>\n", "```json\n"])
@pytest.mark.parametrize("scope", ["reply", "block"])
def test_every_budget_from_the_least_gives_a_valid_document(tokenizer, prompt, scope):
    least = least_budget(VERDICT, tokenizer, scope=scope, prompt=prompt)
    for budget in range(least, least + 25, 3):
        scores = random_scores(tokenizer, budget, punctuation=budget % 2)
        result = run(VERDICT, tokenizer, budget, scores, scope=scope, prompt=prompt)
        assert result.outcome.valid, result.text
        assert scope == "reply" or re.search(r"\}\s*\n\s*```", result.text), result.text


def test_a_prompt_that_opens_reasoning_is_followed_by_a_bare_document(tokenizer):
    reply = f'Maybe {{"x": 1}}.\n</think>\n\n{JSON}'
    result = run(VERDICT, tokenizer, 200, scripted(tokenizer, reply), prompt="<think>\n")
    assert (result.text, result.outcome.data) == (reply, ANSWER)


def test_answer_tokens_ends_endless_reasoning_with_no_schema(tokenizer):
    result = run(None, tokenizer, 40, scripted(tokenizer, "<think>" + " more" * 99), answer_tokens=20)
    assert re.fullmatch(r"<think>( more){17}\n</think>\n\n( more)+", result.text)
    assert result.outcome.valid is None
    assert run(None, tokenizer, 40, scripted(tokenizer, " more" * 99), answer_tokens=20).text == " more" * 40


@pytest.mark.parametrize(
    ("later", "error"),
    [
        (f"\n```json\n{JSON}\n```", None),
        ('\nOr {"confidence": "low", "answer": "Lyon"}, see [1] and ["a"].', None),
        ('\n```python\nx = {"a": 1}\n```', None),
        ('\n```json\n{"answer": "Par', None),
        ('\n```json\n{"answer": "Lyon", "confidence": 50}\n```', "later block.*/confidence"),
        ('\n<tool_call>\n{"answer": "é"}\n</tool_call>', "later block.*required"),
        ('\n{"answer": 1, "confidence": "low"}', "later block.*/answer"),
        ("\n```json\n{'answer': 1}\n```", "not JSON"),
        ('\n```json\n{"answer": "a", "confidence": 5', "unfinished"),
    ],
)
def test_a_later_block_is_left_alone_and_must_fit_too(tokenizer, later, error):
    reply = f"```json\n{JSON}\n```\nAlso:{later}"
    result = run(VERDICT, tokenizer, 200, scripted(tokenizer, reply), scope="block")
    assert (result.text, result.outcome.valid, result.outcome.data) == (reply, not error, None if error else ANSWER)
    assert not error or re.search(error, result.outcome.error)


@pytest.mark.parametrize("controls", [True, False])
@pytest.mark.parametrize("reasoning", ["", '<|channel|>analysis<|message|>Not {"a": 1}.<|end|><|start|>assistant'])
def test_a_channel_header_comes_before_the_document(controls, reasoning):
    tokenizer, reply = tokenizer_of("gpt-oss", controls), f"{reasoning}<|channel|>final<|message|>{JSON}"
    result = run(VERDICT, tokenizer, 400, scripted(tokenizer, reply), chat=True)
    assert (result.text, result.outcome.data, result.outcome.forced) == (reply, ANSWER, [])


@pytest.mark.parametrize("controls", [True, False])
@pytest.mark.parametrize("scope", ["reply", "block"])
def test_a_channel_of_endless_reasoning_gives_way_in_time(controls, scope):
    tokenizer, options = tokenizer_of("gpt-oss", controls), {"chat": True, "scope": scope}
    model = scripted(tokenizer, "<|channel|>analysis<|message|>" + "Hm. " * 99)
    least = least_budget(VERDICT, tokenizer, **options)
    for budget in range(least, least + 90, 6):
        result = run(VERDICT, tokenizer, budget, model, **options)
        assert result.outcome.valid, result.text
        assert result.text.count("<|channel|>final<|message|>") == 1
    assert "Hm." in result.text


def test_options_that_cannot_work_are_refused(tokenizer):
    with pytest.raises(SchemaError, match="needs max_new_tokens"):
        begin(VERDICT, tokenizer, None, scope="block", answer_tokens=5)
    with pytest.raises(SchemaError, match="binds JSON"):
        begin(re.compile("a+"), tokenizer, 50, scope="block")
