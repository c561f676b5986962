"""The log tells the operator of each request that the loop guard acts on, or whose values were changed."""

import json
import re

import pytest
import torch

from harness.vllm_engine import Engine, Params, StructuredOutputs, batch_of, plain_step
from tests.hosts.vllm.samples import PROSE
from tests.support import token

LOOP = "It is so. " + "We like the garden. " * 60


def write(engine, prompt, reply, scores, *, ahead=False):
    """Ten tokens a step. Returns the scores of the last."""
    for end in range(0, len(reply), 10):
        context = engine.context(plain_step([(1, prompt, reply[:end])]))
        if ahead:
            engine.host.read_ahead(batch_of(context))
        after = engine.host.apply(scores.clone(), context)
    return after


@pytest.mark.parametrize(("ahead", "name"), [(False, "the request in slot 1"), (True, "request 'chat-1'")])
def test_a_loop_is_logged_once_even_across_a_preemption(tokenizer, prompt, scores, log, ahead, name):
    engine, reply = Engine(tokenizer), tokenizer.encode(LOOP)
    engine.add(1, Params())
    write(engine, prompt, tokenizer.encode(PROSE), scores, ahead=ahead)
    assert not log.records
    engine.add(1, Params())
    write(engine, prompt, reply, scores, ahead=ahead)
    engine.add(2, Params())
    engine.apply(scores, (2, prompt, reply))
    (message,) = log.messages
    assert re.fullmatch(rf"safedecode: the loop guard acts on {name} after \d+0 tokens, in prose", message)


def test_the_models_keys_cannot_break_the_line(tokenizer, prompt, scores, log):
    engine, key = Engine(tokenizer, max_length=1024), "a\nERROR \x1b[31m %s \u2028" + "".join(map(str, range(150)))
    engine.add(1, Params(extra_args={"on_loop": "close"}))
    write(engine, prompt, tokenizer.encode(json.dumps({key: LOOP})[:-2]), scores)
    (message,) = log.messages
    assert r"in JSON at '/a\nERROR \x1b[31m %s \u2028" in message
    assert message.isprintable()
    assert len(message) < 300


def test_only_one_rank_logs_but_all_push_alike(tokenizer, prompt, scores, log):
    pushed = []
    for rank in range(2):
        engine = Engine(tokenizer, rank=rank)
        engine.add(1, Params(extra_args={"presence_penalty": 0}))
        pushed.append(write(engine, prompt, tokenizer.encode(LOOP), scores))
    assert torch.equal(*pushed)
    assert len(log.records) == 1


def test_the_agent_preset_pushes_against_a_repeated_call_and_says_so(served, tokenizer, scores, log):
    call = '<tool_call>\n{"name": "shell", "arguments": {"command": "ls'
    turns = [("assistant", call + '"}}\n</tool_call>'), ("user", "<tool_response>\napp.js\n</tool_response>")] * 3
    messages = [{"role": role, "content": text} for role, text in [("user", "Fix my app."), *turns]]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    opener = token(tokenizer, "<")
    assert served(Params(), "", prompt)[opener] == scores[0, opener]
    assert not log.records
    for xargs in {"policy": "agent"}, {"max_repeated_calls": 3}:
        assert served(Params(extra_args=xargs), "", prompt)[opener] < scores[0, opener]
    assert len(log.records) == 2


def answer(tokenizer, prompt, params, reply, wishes):
    """Where `wishes` has a token for the text so far, the model prefers it, and vLLM's grammar forbids it."""
    engine, tokens = Engine(tokenizer), [*tokenizer.encode(reply), tokenizer.eos_token_id]
    engine.add(1, params)
    for at, chosen in enumerate(tokens):
        scores = torch.zeros(1, len(tokenizer))
        scores[0, chosen] = 20
        wish = [token(tokenizer, text) for begun, text in wishes.items() if tokenizer.decode(tokens[:at]) == begun]
        scores[0, wish] = 30
        engine.host.read_unmasked(scores)
        scores[0, wish] = -torch.inf
        engine.apply(scores, (1, prompt, tokens[:at]))


def test_a_value_that_the_grammar_overruled_is_logged(tokenizer, prompt, log):
    schema = {"type": "object", "properties": {"to": {"type": "string"}, "kg": {"type": "integer"}}}
    params, reply = Params(structured_outputs=StructuredOutputs(schema)), '{"to": "Ana", "kg": 0}'
    answer(tokenizer, prompt, params, reply, {"": "Sure"})
    assert not log.records
    answer(tokenizer, prompt, params, reply, {reply[:-1]: "."})
    assert log.messages == [
        "safedecode: in the request in slot 1, these values are not the model's own: '/kg' (schema)"
    ]


def test_a_value_that_was_closed_is_logged(tokenizer, prompt, log):
    schema, reply = {"type": "object", "properties": {"note": {"type": "string"}}}, '{"note": "It was a long"}'
    closing = {"max_tokens": len(tokenizer.encode(reply)) + 1, "extra_args": {"on_budget": "close"}}
    answer(tokenizer, prompt, Params(structured_outputs=StructuredOutputs(schema), **closing), reply, {})
    assert [message.rpartition(": ")[2] for message in log.messages] == ["'/note' (budget)"]


def test_max_reasoning_tokens_ends_the_reasoning(served, tokenizer):
    scores = served(Params(extra_args={"max_reasoning_tokens": 3}), "<think>Let me see now")
    assert "</think>".startswith(tokenizer.decode(scores.argmax()).strip())
    assert scores.isfinite().sum() == 1
