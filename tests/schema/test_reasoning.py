"""A schema lets a model open a block of reasoning by itself, and still gets its document in time."""

import json
import re

import pytest

import safedecode
from harness.calling import Conversation
from harness.calling import scripted as scripted_calls
from tests.chat.families import FAMILIES, tokenizer_of
from tests.schema.driver import least_budget, run, scripted
from tests.support import load_tokenizer, scripted_model
from tests.tools.templates import vocabulary

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
JSON = '{"n": 4}'
OPEN_THEIR_OWN = ["qwen", "gemma", "glm", "mistral", "unheard of"]
every_family = pytest.mark.parametrize("family", OPEN_THEIR_OWN)
both_markers = pytest.mark.parametrize("controls", [True, False])


def thought(family, text):
    return FAMILIES[family].thought.replace("@", text)


@every_family
@both_markers
@pytest.mark.parametrize("lead", ["", "\n"])
def test_the_model_reasons_and_then_writes_its_document(family, controls, lead):
    tokenizer = tokenizer_of(family, controls)
    reply = lead + thought(family, 'Not {"n": 3}.') + JSON
    result = run(SCHEMA, tokenizer, 200, scripted(tokenizer, reply), chat=True, overrules=True)
    assert (result.text, result.outcome.data, result.outcome.changes) == (reply, {"n": 4}, ())


@every_family
@both_markers
def test_every_budget_gives_a_valid_document(family, controls):
    tokenizer = tokenizer_of(family, controls)
    model = scripted(tokenizer, thought(family, "Hm. " * 99))
    least = least_budget(SCHEMA, tokenizer, chat=True)
    for budget in range(least, least + 60, 3):
        result = run(SCHEMA, tokenizer, budget, model, chat=True)
        assert result.outcome.valid, result.text
    assert "Hm." in result.text
    assert result.outcome.changes[0] == safedecode.Change("reasoning", "budget")


@pytest.mark.parametrize(("most", "start"), [(0, r"\s*\{"), (5, r"<think>\nHm\.\n</think>")])
def test_max_reasoning_tokens_holds(most, start):
    tokenizer = tokenizer_of("qwen")
    model = scripted(tokenizer, thought("qwen", "Hm." * 99))
    assert re.match(start, run(SCHEMA, tokenizer, 99, model, chat=True, max_reasoning_tokens=most).text)


@pytest.mark.parametrize("prompt", ["<think>\n\n</think>\n\n", "<think>\nDone.\n</think>\n\n"])
def test_it_does_not_reason_where_the_prompt_has_closed_the_block(prompt):
    tokenizer = tokenizer_of("qwen")
    result = run(SCHEMA, tokenizer, 60, scripted(tokenizer, thought("qwen", "Hm.") + JSON), chat=True, prompt=prompt)
    assert "think" not in result.text


def test_it_does_not_reason_twice_or_inside_the_document():
    tokenizer = tokenizer_of("qwen")
    for reply in (thought("qwen", "A.") * 2, thought("qwen", "A.") + "{" + thought("qwen", "B.")):
        assert run(SCHEMA, tokenizer, 99, scripted(tokenizer, reply), chat=True).text.count("<think>") == 1


@pytest.mark.parametrize(
    ("tag", "source", "is_kept"),
    [("thinking", "Reason in <thinking> tags.", True), ("think", "Use <think>.", True), ("html", "", False)],
)
def test_a_model_with_no_markers_of_its_own_may_use_those_that_it_was_asked_for(tokenizer, tag, source, is_kept):
    reply = f"<{tag}>\nHm.\n</{tag}>\n\n{JSON}"
    result = run(SCHEMA, tokenizer, 60, scripted(tokenizer, reply), chat=True, source=source)
    assert result.text == reply if is_kept else "<" not in result.text


def test_a_fine_tune_may_reason_though_its_template_never_does():
    tokenizer = load_tokenizer("multilingual")
    reply = f"<think>\nHm.\n</think>\n\n{JSON}"
    assert run(SCHEMA, tokenizer, 60, scripted(tokenizer, reply)).text == reply


@both_markers
@pytest.mark.parametrize("answer", [JSON, '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'])
def test_with_tools_it_may_reason_and_then_answer_or_call(controls, answer):
    words = vocabulary("hermes", controls)
    for reply in (answer, f"<think>Hm.</think>\n{answer}"):
        conversation = Conversation(words, [{"name": "get"}], schema=SCHEMA, budget=200)
        conversation.write(scripted_calls(words, reply))
        assert (conversation.text, conversation.guide.outcome().valid) == (reply, True)


def test_a_stream_keeps_the_reasoning_apart():
    import torch

    tokenizer = tokenizer_of("qwen")
    reply = [*tokenizer.encode(thought("qwen", "It is raining.") + JSON), tokenizer.eos_token_id]
    opener = reply[0]

    def scores_after(ids, scores):
        row = ids[0].tolist()
        written = len(row) - row.index(opener) if opener in row else 0
        return torch.zeros_like(scores).index_fill(1, torch.tensor([reply[min(written, len(reply) - 1)]]), 20)

    events = list(safedecode.stream(scripted_model(tokenizer, scores_after), tokenizer, "Hi", schema=SCHEMA))
    result = events[-1].result
    assert (result.reasoning, result.data, result.changes) == ("It is raining.", {"n": 4}, ())
    assert json.loads(result.message["content"]) == {"n": 4}
