"""What clients send is honoured."""

import copy
import math

import numpy as np
import openai
import pytest
import torch

import safedecode
from safedecode._hosts.decoding.settings import Sampling
from safedecode._hosts.transformers.host import TransformersHost
from safedecode._hosts.transformers.sampler import TorchSampler
from safedecode._server.completions.chat import ChatTranslator
from safedecode._server.served import Served
from tests.chat.families import tokenizer_of
from tests.server.conftest import hermes_tokenizer, saying
from tests.server.test_deltas import HARMONY, texts, writing
from tests.server.test_protocol import HI, both_ways
from tests.support import encode, scripted_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls raw completions
THOUGHT = "<think>\nOne and one, and then some more.\n</think>\n\nTwo."
SWITCHED = (
    "{{ enable_thinking }} {{ reasoning_effort }} {{ verbosity }}{% for m in messages %}{{ m.content }}{% endfor %}"
)


def prompt_of(serve, tokenizer, **fields):
    """Returns the text that the model is given for a chat's fields."""
    prompts = []

    def scores_after(ids, scores):
        prompts.append(tokenizer.decode(ids[0]))
        return scores

    client = serve(TransformersHost(scripted_model(tokenizer, scores_after), tokenizer))
    client.chat.completions.create(**HI, max_tokens=1, extra_body=fields)
    return prompts[0]


def test_the_switches_of_reasoning_reach_the_template(serve):
    tokenizer = copy.deepcopy(tokenizer_of("qwen"))
    tokenizer.chat_template = SWITCHED
    cases = [
        ({"enable_thinking": False}, "False  Hi"),
        ({"reasoning": {"enabled": False}}, "False  Hi"),
        ({"thinking": {"type": "enabled"}}, "True  Hi"),
        ({"reasoning": {"effort": "low"}}, "True low Hi"),
        ({"reasoning_effort": "max", "verbosity": "low"}, "True max lowHi"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "True none Hi"),
    ]
    assert [prompt_of(serve, tokenizer, **fields) for fields, _ in cases] == [prompt for _, prompt in cases]


def test_a_setting_that_the_template_lacks_gives_a_warning(serve):
    choice = serve(saying("Hello.")).chat.completions.create(**HI, verbosity="low").choices[0]
    assert "verbosity has no effect" in choice.safedecode["warnings"][0]


def test_reasoning_is_switched_off_though_the_template_has_no_switch(serve):
    client = serve(writing("gpt-oss", HARMONY))
    message = (
        client.chat.completions.create(**HI, max_tokens=40, extra_body={"enable_thinking": False}).choices[0].message
    )
    assert "So." not in getattr(message, "reasoning_content", "")


@pytest.mark.parametrize(
    "fields", [{"thinking_budget_tokens": 4}, {"thinking_token_budget": 4}, {"reasoning": {"max_tokens": 4}}]
)
def test_a_budget_ends_the_reasoning(serve, fields):
    choice = serve(saying(THOUGHT)).chat.completions.create(**HI, extra_body=fields).choices[0]
    assert choice.message.reasoning_content.startswith("One")
    assert "more" not in choice.message.reasoning_content
    assert choice.safedecode["changes"][0]["pointer"] == "reasoning"


def test_reasoning_may_be_hidden_or_left_in_the_content(serve):
    client = serve(saying(THOUGHT))
    assert texts(client, extra_body={"reasoning_format": "none"}) == ("", THOUGHT)
    for hiding in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}, {"reasoning_format": "hidden"}):
        assert texts(client, extra_body=hiding) == ("", "Two.")
    usage = client.chat.completions.create(**HI).usage
    assert (
        len(encode(hermes_tokenizer(), "One and one, and then some more."))
        < usage.completion_tokens_details.reasoning_tokens
    )
    assert usage.completion_tokens_details.reasoning_tokens <= usage.completion_tokens - 3


@pytest.mark.parametrize(("family", "opener"), [("qwen", "<think>\n"), ("gpt-oss", "<|channel|>analysis<|message|>")])
def test_a_last_turn_of_only_reasoning_stays_open(serve, family, opener):
    messages = [*HI["messages"], {"role": "assistant", "reasoning_content": "One and"}]
    prompt = prompt_of(serve, tokenizer_of(family), messages=messages)
    assert prompt.endswith(f"{opener}One and")
    assert prompt.count(opener) == 1


def test_the_model_goes_on_from_unfinished_reasoning(serve):
    messages = [*HI["messages"], {"role": "assistant", "content": "", "reasoning_content": "One and one,"}]
    assert texts(serve(saying(THOUGHT)), messages=messages) == ("and then some more.", "Two.")


def test_whether_the_last_message_goes_on(serve):
    prefilled = [*HI["messages"], {"role": "assistant", "content": "One"}]
    cases = [
        ({"messages": prefilled, "continue_final_message": True, "add_generation_prompt": False}, "assistant\nOne"),
        ({"messages": prefilled, "add_generation_prompt": True}, "One<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "user\nHi<|im_end|>\n"),
        ({"continue_final_message": True}, "user\nHi"),
    ]
    for fields, ending in cases:
        assert prompt_of(serve, hermes_tokenizer(), **fields).endswith(ending)


def test_special_tokens_may_be_kept(serve):
    client = serve(writing("qwen", "a<|im_start|>b"))
    assert texts(client) == ("", "ab")
    assert texts(client, extra_body={"skip_special_tokens": False}) == ("", "a<|im_start|>b")


def test_samplers_that_are_left_out_are_off():
    served = Served(saying(""), "tiny", {"do_sample": True, "top_k": 40, "top_p": 0.9, "min_p": 0.05})
    fields = {"samplers": ["top_p", "temperature"], "min_p": 0.2, "xtc_probability": 1, "repeat_penalty": 1.5}
    order = ChatTranslator(HI | fields, served).submission.order
    assert (order.decoding.top_k, order.decoding.top_p, order.decoding.min_p) == (0, 0.9, 0)
    assert (order.decoding.xtc_probability, order.request.policy.options) == (None, {})


def test_xtc_on_llama_cpp_leaves_the_least_likely_of_the_likely(serve, write_gguf):
    client = serve(safedecode.load(write_gguf(follows={"Ċ": ["a", "b"]}), threads=1)[0])

    def firsts(**fields):
        reply = client.chat.completions.create(**HI, max_tokens=1, n=4, seed=1, extra_body=fields)
        return {choice.message.content for choice in reply.choices}

    assert firsts(xtc_probability=0, temperature=0.1) == {"a"}
    assert firsts(xtc_probability=1, xtc_threshold=0.001, temperature=0.1) == {"b"}


def test_xtc_and_the_place_of_the_temperature_on_transformers(serve):
    scores = np.log(np.array([0.6, 0.3, 0.06, 0.04], np.float32))

    def drawn(**settings):
        sample = TorchSampler(Sampling(**settings), seed=0)
        return {sample(scores.copy()) for _ in range(200)}

    assert drawn(xtc_probability=1) == {1, 2, 3}
    assert drawn(temperature=50, min_p=0.3) == {0, 1, 2, 3}
    assert drawn(temperature=50, min_p=0.3, temperature_last=True) == {0, 1}
    usual = {"samplers": "penalties;dry;top_k;top_p;min_p;xtc;temperature", "xtc_probability": 0.5}
    for choice in both_ways(serve(saying("Hello.")), n=1, temperature=0.5, extra_body=usual):
        assert choice.message.content == "Hello."


def test_a_suffix_asks_for_the_middle_and_is_read_as_code(serve):
    tokenizer = copy.deepcopy(tokenizer_of("qwen"))
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"], special_tokens=True)
    script = encode(tokenizer, "a + a + a<|fim_pad|>!")
    prompts = []

    def scores_after(ids, scores):
        prompts.append(ids[0].tolist())
        scores = torch.full_like(scores, -30)
        scores[0, encode(tokenizer, "z")] = 0.99  # which wins wherever the script's token is penalised
        scores[0, script[len(prompts[-1]) - len(prompts[0])]] = 1
        return scores

    client = serve(TransformersHost(scripted_model(tokenizer, scores_after), tokenizer))
    choice = client.completions.create(model="any", prompt="x = ", suffix="\n# <|fim_middle|>", max_tokens=20).choices[
        0
    ]
    assert tokenizer.decode(prompts[0]) == "<|fim_prefix|>x = <|fim_suffix|>\n# <|fim_middle|><|fim_middle|>"
    assert prompts[0].count(tokenizer.convert_tokens_to_ids("<|fim_middle|>")) == 1
    assert (choice.text, choice.finish_reason) == ("a + a + a", "stop")
    with pytest.raises(openai.BadRequestError, match="no tokens for that") as refusal:
        serve(saying("")).completions.create(model="any", prompt="a", suffix="b")
    assert refusal.value.param == "suffix"


def test_echo_scores_the_prompt_as_the_model_does(serve, model, tokenizer):
    client = serve(TransformersHost(model, tokenizer))
    text = "One, one, one.<|im_end|>Two"
    tokens = encode(tokenizer, text)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = [logprobs[at, token].item() for at, token in enumerate(tokens[1:])]
    reply = client.completions.create(model="any", prompt=[text, "A"], echo=True, logprobs=1, max_tokens=0)
    scored = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens, scored.token_logprobs[0]) == (text, 0, None)
    assert scored.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert all(map(text.startswith, scored.tokens, scored.text_offset))
    assert reply.choices[1].logprobs.token_logprobs == [None]


def test_echo_with_a_reply_on_llama_cpp(serve, write_gguf):
    client = serve(safedecode.load(write_gguf(sentencepiece=True), threads=1)[0])
    request = {"model": "any", "logprobs": 1, "logit_bias": {"300": 100}}
    written = client.completions.create(**request, prompt="ab", max_tokens=2, echo=True).choices[0]
    scored = client.completions.create(**request, prompt=written.text, max_tokens=0, echo=True).choices[0]
    assert scored.logprobs.text_offset == written.logprobs.text_offset
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(written.logprobs.token_logprobs[1:], abs=0.05)
    assert all(-math.inf < value < 0 for value in scored.logprobs.token_logprobs[1:])
    chunks = client.completions.create(**request, prompt="ab", max_tokens=2, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == written.text


def test_a_default_that_needs_a_schema_does_not_refuse_other_requests(serve):
    client = serve(saying("Hello."), defaults={"locale": "en_GB"})
    assert client.chat.completions.create(**HI).choices[0].message.content == "Hello."
    with pytest.raises(openai.BadRequestError, match="locale would have no effect"):
        client.chat.completions.create(**HI, extra_body={"safedecode": {"locale": "en_GB"}})
