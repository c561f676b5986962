"""A call gives what transformers' `generate` would, whichever way it goes, and a model is packed only if it may be."""

import copy
import platform

import pytest
import torch
from transformers import AutoModelForCausalLM

import safedecode
from harness.tiny_model import save_tiny_model
from safedecode import SafeDecodeError
from safedecode._api.answering import Batch, host_of
from safedecode._hosts.transformers.packing import PackedLinear
from safedecode._hosts.transformers.routing import route_of
from tests.support import repetitive, scripted_model, tiny_llama, token

PROMPT = [{"role": "user", "content": "Hi"}]


def wrapped_reply(model, tokenizer, **way):
    inputs = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True, return_tensors="pt")
    return safedecode.wrap(model, tokenizer).generate(**inputs, **way)[0, inputs.input_ids.shape[1] :].tolist()


def route(model, tokenizer, **options):
    batch = Batch(host_of(model, tokenizer), [PROMPT], options)
    return route_of(model, batch.jobs, batch.decoding.keywords)


@pytest.mark.parametrize("is_configured", [False, True], ids=["keywords", "checkpoint"])
@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ({}, "engine"),
        ({"do_sample": True}, "engine"),
        ({"do_sample": True, "temperature": 2.0, "top_k": 0, "top_p": 0.8}, "engine"),
        ({"do_sample": True, "temperature": 4.0, "top_k": 9, "min_p": 0.2, "typical_p": 0.9}, "engine"),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, "engine"),
        ({"suppress_tokens": list(range(100, 9000))}, "engine"),
        ({"num_beams": 2}, "generate"),
        ({"do_sample": True, "eta_cutoff": 0.1}, "generate"),
        ({"begin_suppress_tokens": list(range(100, 9000))}, "generate"),
    ],
    ids=lambda each: str(each)[:50],
)
def test_each_way_gives_the_reply_of_transformers(tokenizer, way, expected, is_configured):
    model = repetitive(tiny_llama(tokenizer), tokenizer)
    if is_configured:
        vars(model.generation_config).update(way)
        way = {}
    assert route(model, tokenizer, **way) == expected
    result = safedecode.generate(model, tokenizer, PROMPT, max_new_tokens=16, seed=7, **way)
    assert result.token_ids == wrapped_reply(model, tokenizer, max_new_tokens=16, seed=7, **way)


def test_a_hook_that_edits_the_last_position_still_edits_each_token(tokenizer):
    model = tiny_llama(tokenizer)
    rose = token(tokenizer, " rose")

    def steer(module, inputs, logits):
        logits[:, -1, rose] += 100

    model.lm_head.register_forward_hook(steer)
    result = safedecode.generate(model, tokenizer, "rose rose rose rose rose rose", max_new_tokens=6)
    assert result.token_ids == [rose] * 6


@pytest.mark.parametrize("schema", [None, str])
def test_the_templates_end_of_turn_ends_a_reply_though_the_checkpoint_lacks_it(tokenizer, schema):
    turn = [*tokenizer.encode('"Yes"<|im_end|>\n<|im_start|>user\nMore')]
    width = len(tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True)["input_ids"])

    def scores_after(ids, scores):
        scores[:, turn[min(ids.shape[1] - width, len(turn) - 1)]] += 100
        return scores

    model = scripted_model(tokenizer, scores_after)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    result = safedecode.generate(model, tokenizer, PROMPT, schema=schema, max_new_tokens=20)
    assert (result.text, result.finish_reason) == ('"Yes"', "stop")


@pytest.mark.parametrize("way", [{}, {"num_beams": 2}], ids=str)
def test_a_prompt_past_the_context_is_refused(model, tokenizer, way):
    with pytest.raises(SafeDecodeError, match="context holds 2,048"):
        safedecode.generate(model, tokenizer, "word " * 3000, **way)


@pytest.fixture
def checkpoint(tmp_path):
    def save(dtype):
        save_tiny_model(tmp_path)
        copy.deepcopy(AutoModelForCausalLM.from_pretrained(tmp_path)).to(dtype).save_pretrained(tmp_path / "next")
        (tmp_path / "next" / "model.safetensors").replace(tmp_path / "model.safetensors")
        return tmp_path

    return save


@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch packs weights only on x86")
def test_a_packed_model_gives_the_same_scores_and_cannot_be_saved_without_its_weights(checkpoint):
    folder = checkpoint(torch.bfloat16)
    packed, plain = (safedecode.load(folder, packed=each, device="cpu") for each in (True, False))
    assert (type(packed[0].lm_head), type(plain[0].lm_head)) == (PackedLinear, torch.nn.Linear)
    results = [safedecode.generate(*each, "Hi", max_new_tokens=8, logprobs=True) for each in (packed, plain)]
    assert results[0].logprobs == pytest.approx(results[1].logprobs, abs=1e-4)
    for use in (lambda model: model.save_pretrained(folder / "copy"), lambda model: model.to(torch.float16)):
        with pytest.raises(SafeDecodeError, match="can only be run"):
            use(packed[0])


def test_weights_that_would_be_rounded_are_not_packed(checkpoint):
    model, _ = safedecode.load(checkpoint(torch.float32), packed=True)
    assert not any(isinstance(module, PackedLinear) for module in model.modules())
