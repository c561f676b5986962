"""The options with which a model is loaded, and that a call means the same on both engines."""

import json

import numpy as np
import pytest

import safedecode
from safedecode import PolicyError, SafeDecodeError
from safedecode._cli import main

TEMPLATE = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
GIGABYTE = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model, tokenizer):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(params=["transformers", "gguf"])
def name(request):
    if request.param == "gguf":
        return request.getfixturevalue("write_gguf")()
    return request.getfixturevalue("folder")


def test_a_call_means_the_same_on_both_engines(name):
    loaded = safedecode.load(name)
    greedy = safedecode.generate(*loaded, "Hi", max_new_tokens=6).text
    for temperature in (0, 1e-38):
        assert (
            safedecode.generate(*loaded, "Hi", max_new_tokens=6, do_sample=True, temperature=temperature).text == greedy
        )
    with pytest.raises(SafeDecodeError, match="the model's context holds"):
        safedecode.generate(*loaded, "word " * 3000)
    with pytest.raises(PolicyError, match="top_p must be"):
        safedecode.generate(*loaded, "Hi", top_p=2)


def test_a_chat_template_replaces_the_models_own(name, tmp_path, capsys):
    file = tmp_path / "template.jinja"
    file.write_text(TEMPLATE)
    _, tokenizer = safedecode.load(name, chat_template=file)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<Hi>"
    flags = ["--model", str(name), "--chat-template", str(file), "--max-new-tokens", "1", "--json"]
    assert main(["generate", "Hi", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["prompt_tokens"] == len(tokenizer.encode("<Hi>"))


@pytest.mark.parametrize(
    ("text", "complaint"), [("a\n{% for %}", "line 2: this is no Jinja"), ("chatml", "no chat template")]
)
def test_a_file_that_is_no_template_is_refused(tmp_path, text, complaint):
    (tmp_path / "file").write_text(text)
    with pytest.raises(PolicyError, match=complaint):
        safedecode.load(tmp_path, chat_template=tmp_path / "file")


def first_logprob(path, **options):
    loaded = safedecode.load(path, threads=1, **options)
    return safedecode.generate(*loaded, "A question of some length", max_new_tokens=1, logprobs=True).logprobs[0]


def test_the_caches_type_and_flash_attention_reach_llama_cpp(write_gguf, monkeypatch):
    monkeypatch.setattr("harness.tiny_gguf.WIDTH", 64)  # a head must fill a block of the quantised type
    path = write_gguf()
    plain = first_logprob(path)
    for options in ({"cache_type_k": "q8_0"}, {"cache_type_v": "q8_0", "flash_attn": "on"}):
        assert 0 < abs(first_logprob(path, **options) - plain) < 0.5
    with pytest.raises(SafeDecodeError, match=r"cannot make a context.*flash_attn"):
        safedecode.load(path, cache_type_v="q8_0", flash_attn="off")


def test_experts_are_kept_on_the_cpu(write_gguf, monkeypatch):
    import gguf
    import llama_cpp

    from safedecode._hosts.llama_cpp import tokenizer

    with pytest.raises(PolicyError, match="has no experts"):
        safedecode.load(write_gguf(), cpu_moe=True)
    add_tensor = gguf.GGUFWriter.add_tensor

    def as_experts(writer, name, values):
        if name == "output.weight":
            writer.add_expert_count(2)
            writer.add_expert_used_count(1)
        if name.endswith("ffn_up.weight"):
            add_tensor(writer, name.replace("ffn_up", "ffn_gate_inp"), values[:2].copy())
        if "ffn" in name and values.ndim == 2:
            add_tensor(writer, name.replace(".weight", "_exps.weight"), np.stack([values, -values]))
        else:
            add_tensor(writer, name, values)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", as_experts)
    path = write_gguf()
    log = []
    listener = llama_cpp.llama_log_callback(lambda level, text, data: log.append(text))
    with monkeypatch.context() as patch:
        patch.setattr(tokenizer, "_log", listener)
        for options, count in (({}, 0), ({"n_cpu_moe": 1}, 3), ({"cpu_moe": True}, 6)):
            log.clear()
            first_logprob(path, **options)
            assert sum(b"_exps" in line and b"overridden" in line for line in log) == count
    llama_cpp.llama_log_set(tokenizer._log, None)


@pytest.mark.parametrize(
    ("trained", "gigabytes", "expected"),
    [(2048, 64, 8192), (32_768, 64, 32_768), (10**6, 64, 131_072), (131_072, 15, 40_960), (131_072, 6, 16_384)],
)
def test_the_default_context_is_as_large_as_the_model_and_the_memory_allow(monkeypatch, trained, gigabytes, expected):
    pytest.importorskip("llama_cpp", reason="needs the llama extra")
    from safedecode._hosts.llama_cpp import memory

    monkeypatch.setattr(memory, "available_memory", lambda: gigabytes * GIGABYTE)
    assert memory.default_context(trained, 4, bytes_per_token=2**17, bytes_of_weights=5 * GIGABYTE) == expected
