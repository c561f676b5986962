"""A stream gives the message of the whole response, in any chat format and wherever the reply ends."""

import pytest
import torch

from safedecode._hosts.transformers.host import TransformersHost
from tests.chat.families import tokenizer_of
from tests.server.test_protocol import CALL, HI, TOOLS, both_ways
from tests.support import encode, scripted_model

HARMONY = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Yes."


def writing(family, reply, *, controls=True):
    """A host whose model writes the reply's tokens, whatever it is asked."""
    tokenizer = tokenizer_of(family, controls)
    tokens = encode(tokenizer, reply) if isinstance(reply, str) else reply
    script, lengths = [*tokens, tokenizer.eos_token_id], []

    def scores_after(ids, scores):
        lengths.append(ids.shape[1])
        scores = torch.full_like(scores, -30)
        scores[0, script[min(lengths[-1] - lengths[0], len(script) - 1)]] = 0
        return scores

    return TransformersHost(scripted_model(tokenizer, scores_after), tokenizer)


def texts(client, **request):
    """The reasoning and the content, which are the same both ways."""
    messages = [choice.message for choice in both_ways(client, **request)]
    whole, streamed = ((getattr(each, "reasoning_content", ""), each.content or "") for each in messages)
    assert whole == streamed
    return whole


@pytest.mark.parametrize(
    ("family", "reply"), [("gpt-oss", HARMONY), ("gemma", "<|channel>thought\nSo.\n<channel|>Yes.")]
)
def test_no_part_of_a_marker_of_several_tokens_is_sent(serve, family, reply):
    client = serve(writing(family, reply))
    for budget in range(1, len(encode(tokenizer_of(family), reply)) + 1):
        reasoning, content = texts(client, max_tokens=budget)
        assert ("So.".startswith(reasoning), "Yes.".startswith(content)) == (True, True)
    assert (reasoning, content) == ("So.", "Yes.")


def test_a_marker_may_begin_in_the_prefill(serve):
    messages = [*HI["messages"], {"role": "assistant", "content": "<think>\nSo. </th"}]
    assert texts(serve(writing("qwen", "ink>Yes.", controls=False)), messages=messages) == ("", "Yes.")


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_what_follows_does_not_change_the_start_of_the_content(serve, tools):
    client = serve(writing("qwen", f" see.\n{CALL % 'Oslo'}\n<think>\nSo.\n</think>"))
    assert texts(client, tools=tools)[1].startswith(" see.")


def test_an_unfinished_call_is_not_content(serve):
    client = serve(writing("qwen", f"Let me see.\n{CALL % 'Oslo'}"))
    assert texts(client, tools=TOOLS, stop="slo") == ("", "Let me see.")


def test_half_a_character_at_the_budget_is_the_replacement_character(serve):
    assert texts(serve(writing("qwen", "日本")), max_tokens=5) == ("", "日\ufffd")


def test_half_a_character_does_not_hide_the_end_of_the_reasoning(serve):
    thought, answer = (encode(tokenizer_of("qwen"), text) for text in ("<think>\n日本", "</think>Yes."))
    assert texts(serve(writing("qwen", thought[:-1] + answer)), stop="s") == ("日\ufffd", "Ye")


@pytest.mark.parametrize(("rest", "is_made"), [("", True), ("\nOr not.\n</think>", False)])
def test_a_draft_is_not_sent_as_reasoning_while_it_may_become_a_call(serve, rest, is_made):
    reasoning, _ = texts(serve(writing("qwen", f"<think>\nSo.\n{CALL % 'Oslo'}{rest}")), tools=TOOLS)
    assert (reasoning == "So.", "Oslo" in reasoning) == (is_made, not is_made)
