"""What a GGUF says of itself holds, and a file or a call that cannot give text is an error that says why."""

import functools
import os

import numpy as np
import pytest

import safedecode
from safedecode import PolicyError, SafeDecodeError
from safedecode._base import EngineError
from safedecode._hosts import machine
from tests.hosts.llama_cpp.test_gguf import LOOPING

load = functools.partial(safedecode.load, threads=1)


@pytest.mark.parametrize(
    "amend",
    [
        lambda writer, tensors: writer.add_uint32("llama.pooling_type", 3),
        lambda writer, tensors: writer.add_causal_attention(False),
    ],
    ids=["pooled", "bidirectional"],
)
def test_an_embedding_model_is_refused(write_gguf, amend):
    with pytest.raises(SafeDecodeError, match="is an embedding or ranking model"):
        load(write_gguf(amend=amend))


def test_a_diffusion_model_is_refused(write_gguf):
    def amend(writer, tensors):
        writer.add_string("general.architecture", "dream")
        writer.kv_data[0] = {key.replace("llama.", "dream."): value for key, value in writer.kv_data[0].items()}
        tensors |= {f"blk.{layer}.attn_{name}.bias": np.zeros(32) for layer in range(2) for name in "qkv"}
        for name in [name for name in tensors if name.endswith(".bias")]:
            writer.add_tensor(name, tensors.pop(name).astype(np.float32))

    with pytest.raises(SafeDecodeError, match="is a diffusion model"):
        load(write_gguf(amend=amend))


def test_scores_that_are_not_numbers_are_a_failure(write_gguf):
    gguf = load(write_gguf(amend=lambda writer, tensors: tensors["output"][:9].fill(np.nan)))
    with pytest.raises(EngineError, match="NaN"):
        safedecode.generate(*gguf, "Hi")


def test_a_failed_pass_is_the_engines_and_the_next_call_works(write_gguf, monkeypatch):
    gguf = load(write_gguf(follows=LOOPING))
    with monkeypatch.context() as patch:
        patch.setattr("llama_cpp.llama_decode", lambda context, batch: -2)
        with pytest.raises(EngineError, match="ran out of memory"):
            safedecode.generate(*gguf, "Hi")
    assert safedecode.generate(*gguf, "Hi", max_new_tokens=3).text == "Hi."


def test_a_larger_context_does_not_take_a_model_past_its_training(write_gguf):
    with pytest.raises(SafeDecodeError, match="context holds 2,048"):
        safedecode.generate(*load(write_gguf(), context=8192), "x" * 3000)


def test_slots_need_a_token_each(write_gguf):
    path = write_gguf(follows=LOOPING)
    with pytest.raises(PolicyError, match="32 tokens cannot be shared by 33 slots"):
        load(path, context=32, slots=33)
    results = safedecode.generate(*load(path, context=32, slots=32), ["Hi"] * 3, max_new_tokens=3)
    assert [result.text for result in results] == ["Hi."] * 3


def test_the_library_is_greedy_until_asked_and_then_samples_as_the_file_says(write_gguf):
    def texts(amend, **options):
        gguf = load(write_gguf(amend=amend))
        return {result.text for result in safedecode.generate(*gguf, ["Hi"] * 4, max_new_tokens=3, **options)}

    def narrow(writer, tensors):
        writer.add_int32("general.sampling.top_k", 1)

    def hot(writer, tensors):
        writer.add_float32("general.sampling.temp", 5.0)

    assert len(texts(hot)) == 1
    assert len(texts(hot, do_sample=True, seed=1)) == 4
    assert len(texts(narrow, do_sample=True, seed=1)) == 1
    assert len(texts(narrow, do_sample=True, seed=1, top_k=0, temperature=5)) == 4


def test_suppressed_tokens_are_never_written(write_gguf):
    (period,) = load(write_gguf())[1].encode(".")
    table = {"Ċ": [".", "H"], "H": ["<|im_end|>"], ".": ["<|im_end|>"]}

    def suppress(writer, tensors):
        writer.add_array("tokenizer.ggml.suppress_tokens", [period])

    texts = [safedecode.generate(*load(write_gguf(follows=table, amend=each)), "Hi").text for each in (None, suppress)]
    assert texts == [".", "H"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs processor affinity")
@pytest.mark.parametrize(("quota", "count"), [("max 100000", 6), ("250000 100000", 3)])
def test_threads_follow_the_processors_that_may_be_used(monkeypatch, tmp_path, quota, count):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(machine, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)))
    assert machine.usable_processors() == count
