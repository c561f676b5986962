"""GGUF models, tiny and random. Logits differ a little between builds, so no test pins a random model's text."""

import asyncio
import contextlib
import functools
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel

import safedecode
from safedecode import PolicyError, SafeDecodeError
from safedecode._api.answering import Batch
from safedecode._cli import main
from safedecode._vocabulary import Vocabulary

KINDS = {"byte-level": {}, "sentencepiece": {"sentencepiece": True}, "hybrid": {"hybrid": True}}
LONG = {"max_new_tokens": 24, "min_new_tokens": 24}
# After the header's line break it says "Hi." and then " ok." for ever. Its second choice there is "!", and to end.
LOOPING = {
    "Ċ": ["H"],
    "H": ["i"],
    "i": ["."],
    ".": ["Ġ", "!"],
    "Ġ": ["o", "!"],
    "o": ["k"],
    "k": ["."],
    "!": ["<|im_end|>"],
}

load = functools.partial(safedecode.load, threads=1)  # threads that share a core wait for each other


class Order(BaseModel):
    item_description: Literal["tea", "milk"]
    is_already_paid: bool


def get_weather(city: Literal["Oslo", "Rome"]) -> str:
    """Gives the weather."""


@pytest.fixture(scope="module", params=KINDS)
def path(request, write_gguf):
    return write_gguf(**KINDS[request.param])


@pytest.fixture
def gguf(path):
    return load(path)


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass."""
    llama, sizes = pytest.importorskip("llama_cpp"), []
    decode = llama.llama_decode
    monkeypatch.setattr(
        llama, "llama_decode", lambda context, batch: sizes.append(batch.n_tokens) or decode(context, batch)
    )
    return sizes


def test_the_vocabulary_comes_from_the_file(gguf):
    vocabulary, text = Vocabulary.of(gguf[1]), "a\0é a 🦜\n"
    assert vocabulary.join(vocabulary.spell(text)) == text.encode()
    assert {vocabulary.pieces[token] for token in vocabulary.special} >= {b"<|im_end|>", b"<think>", b"<tool_call>"}
    assert pickle.loads(pickle.dumps(vocabulary)).encode(text) == vocabulary.encode(text)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    prompt = gguf[1].apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert prompt.removeprefix("<s>") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell, "
    assert prompt.startswith("<s>") == vocabulary.prefixes_space


def test_schemas_and_tools(gguf):
    result = safedecode.generate(*gguf, "Hi", schema=Order, max_new_tokens=60, logprobs=True)
    assert isinstance(result.data, Order)
    assert "/item_description" in result.forced
    assert result.confidence["/item_description"] < 0.05
    assert len(result.logprobs) == len(result.token_ids)
    called = safedecode.generate(*gguf, "Hi", tools=[get_weather], tool_choice="required", max_new_tokens=80)
    assert called.withheld_tool_calls[0].arguments["city"] in ("Oslo", "Rome")


def test_a_seed_repeats_a_sample_in_every_way_in(gguf):
    way = {"do_sample": True, "top_k": 20, "temperature": 1.5, **LONG}
    result = safedecode.generate(*gguf, "Hi", seed=1, **way)
    events = list(safedecode.stream(*gguf, "Hi", seed=1, **way))
    assert events[-1].result == result == asyncio.run(safedecode.agenerate(*gguf, "Hi", seed=1, **way))
    assert (
        "".join(event.text for event in events) == result.text != safedecode.generate(*gguf, "Hi", seed=2, **way).text
    )
    greedy = safedecode.generate(*gguf, "Hi", **LONG)
    assert safedecode.generate(*gguf, "Hi", do_sample=True, top_k=1, **LONG) == greedy


def test_prompts_share_their_passes_and_each_gets_its_own_logits(gguf, path, passes):
    prompts = ["Hi", "Another, longer prompt", "A third"]
    together = safedecode.generate(*gguf, prompts, logprobs=True, drafts=False, **LONG)
    assert passes[-3] == len(prompts)
    assert len(passes) <= LONG["max_new_tokens"] + 2
    for prompt, result in zip(prompts, together, strict=True):
        alone = safedecode.explain(*load(path), prompt, result.token_ids, logprobs=True).result
        assert result.logprobs == pytest.approx(alone.logprobs, abs=0.05)


def test_the_next_turn_evaluates_only_its_new_tokens(gguf, path, passes):
    messages = [{"role": "user", "content": "A long question. " * 40}]
    first = safedecode.generate(*gguf, messages, **LONG)
    safedecode.generate(*gguf, "Someone else's", max_new_tokens=1)
    messages += [{"role": "assistant", "content": "Not what it said"}, {"role": "user", "content": "And?"}]
    passes.clear()
    (answer,) = Batch(gguf[0], [messages], {"max_new_tokens": 1, "logprobs": True}).answer()
    assert sum(passes) == answer.result.prompt_tokens - answer.reply.cached_tokens
    assert answer.reply.cached_tokens >= first.prompt_tokens - len("<e>\n<s>assistant\n")
    fresh = safedecode.generate(*load(path), messages, max_new_tokens=1, logprobs=True)
    assert answer.result.logprobs == pytest.approx(fresh.logprobs, abs=0.05)


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_loop_is_rewound_in_generate_and_in_a_stream(write_gguf, hybrid):
    gguf = load(write_gguf(follows=LOOPING, hybrid=hybrid))
    result = safedecode.generate(*gguf, "Go on.", max_new_tokens=600, repetition_penalty=1.0)
    assert (result.text, result.finish_reason) == ("Hi. ok. !", "stop")
    assert " ok. ok." in result.discarded
    events = list(safedecode.stream(*gguf, "Go on.", max_new_tokens=600, repetition_penalty=1.0))
    assert "".join(event.text for event in events) == events[-1].result.text
    assert events[-1].result.discarded
    assert safedecode.generate(*gguf, "Go on.", stop="k. o").text == "Hi. o"


@pytest.mark.parametrize("way", [{}, {"do_sample": True, "seed": 5}])
@pytest.mark.usefixtures("flat_costs")
def test_drafts_save_passes_and_change_nothing(write_gguf, passes, way):
    table = {"Ċ": ["{"], "{": ['"'], ",": ["Ġ"], "Ġ": ['"', "t"], ":": ["Ġ"], "e": ["}", "a"], '"': [":", ",", "t"]}
    model, tokenizer = load(write_gguf(follows=table))
    drafted, count = safedecode.generate(model, tokenizer, "Hi", schema=Order, **way), len(passes)
    assert safedecode.generate(model, tokenizer, "Hi", schema=Order, drafts=False, **way) == drafted
    assert count < (len(passes) - count) / 3


def test_threads_share_a_model_with_few_slots_and_little_context(write_gguf):
    gguf = load(write_gguf(follows=LOOPING), slots=2, context=100)
    paused = safedecode.stream(*gguf, "Hi", max_new_tokens=20)
    begun = next(paused).text
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(
            lambda n: safedecode.generate(*gguf, "x" * n, max_new_tokens=n, loop_guard=False).text, range(20, 32)
        )
    assert list(texts) == [("Hi." + " ok." * 9)[:n] for n in range(20, 32)]
    assert (begun + "".join(event.text for event in paused)).startswith("Hi. ok.")


def test_a_fault_in_another_callers_step_reaches_its_own_caller(write_gguf):
    gguf = load(write_gguf(follows=LOOPING))
    batch, others = Batch(gguf[0], ["Hi"], LONG), []
    batch.jobs = [replace(batch.jobs[0], observer=lambda sequence, *_: 1 / (3 - sequence.length))]
    with pytest.raises(ZeroDivisionError):
        batch.answer(lambda: others.append(safedecode.generate(*gguf, "Go on.", max_new_tokens=7).text))
    assert others == ["Hi. ok."]


def test_the_cache_is_sound_after_ctrl_c(path, monkeypatch):
    gguf, llama = load(path, slots=1), pytest.importorskip("llama_cpp")
    decode = llama.llama_decode

    def interrupted(context, batch):
        decode(context, batch)
        raise KeyboardInterrupt

    monkeypatch.setattr(llama, "llama_decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        safedecode.generate(*gguf, "Hi")
    monkeypatch.undo()
    after, fresh = (safedecode.generate(*each, "Hi", max_new_tokens=1, logprobs=True) for each in (gguf, load(path)))
    assert after.logprobs == pytest.approx(fresh.logprobs, abs=0.05)


def test_a_prompt_that_waited_half_evaluated_has_no_cached_tokens(write_gguf):
    model, _ = load(write_gguf(follows=LOOPING), context=1600)
    answers = Batch(model, ["a" * 20, "b" * 1540], {"max_new_tokens": 9}).answer()
    assert [answer.reply.cached_tokens for answer in answers] == [0, 0]


def test_a_reply_fails_if_another_caller_is_interrupted_in_its_step(write_gguf):
    gguf, interrupts = load(write_gguf(follows=LOOPING)), [KeyboardInterrupt]

    def observer(sequence, *_):
        if sequence.length and interrupts:
            raise interrupts.pop()

    def another_caller():
        with contextlib.suppress(KeyboardInterrupt):
            safedecode.generate(*gguf, "Go on.", max_new_tokens=1)

    batch = Batch(gguf[0], ["Hi"], LONG)
    batch.jobs = [replace(batch.jobs[0], observer=observer)]
    with pytest.raises(SafeDecodeError, match="interrupted"):
        batch.answer(another_caller)


def test_a_full_context(write_gguf):
    gguf = load(write_gguf(), context=64)
    result = safedecode.generate(*gguf, "Hi", min_new_tokens=500, max_new_tokens=500, loop_guard=False)
    assert (result.prompt_tokens + len(result.token_ids), result.finish_reason) == (64, "length")
    with pytest.raises(SafeDecodeError, match="the prompt has 119 tokens, but the model's context holds 64"):
        safedecode.generate(*gguf, "x" * 100)


def test_bad_input_names_its_cause(write_gguf, tmp_path, tokenizer):
    path = write_gguf()
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-9000])
    (tmp_path / "page.gguf").write_text("<html>")
    for name, cause in {
        "cut": "cannot load .*cut.gguf: .*error",
        "page": "no GGUF",
        "lost": "lost.gguf: .*[Nn]o such",
    }.items():
        with pytest.raises(SafeDecodeError, match=cause):
            load(tmp_path / f"{name}.gguf")
    with pytest.raises(SafeDecodeError, match=r"name one GGUF.*cut.gguf, page.gguf"):
        load(tmp_path)
    with pytest.raises(PolicyError, match="dtype is only for a transformers model"):
        load(path, dtype="float16")
    model, own = load(path.parent)
    for keywords, cause in [
        ({"num_beams": 2}, "num_beams is for transformers"),
        ({"top_kk": 2}, "did you mean 'top_k'"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            safedecode.generate(model, own, "Hi", **keywords)
    with pytest.raises(SafeDecodeError, match="its own tokenizer"):
        safedecode.generate(model, tokenizer, "Hi")
    with pytest.raises(SafeDecodeError, match="wrap is for transformers"):
        safedecode.wrap(model, own)


def test_a_repository_on_the_hub(write_gguf, monkeypatch):
    path, fetched = write_gguf(), []
    files = [
        "config.json",
        "m-Q8_0.gguf",
        "m-Q4_K_M-00001-of-00002.gguf",
        "m-Q4_K_M-00002-of-00002.gguf",
        "mmproj-Q8_0.gguf",
    ]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: fetched.append(file) or path)
    for name in ("org/m", "org/m:q8_0", "org/m/m-Q8_0.gguf"):
        assert load(name)[0].context_length == 2048
    assert fetched == [files[2], files[3], files[1], files[1]]


def test_every_command_and_no_torch(write_gguf, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi", "schema": {"type": "boolean"}}\n')
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Hi", "reply": "Hi." + " It is fine." * 200}))
    commands = [["generate", "Hi"], ["compare", "Hi"], ["explain", "Hi"], ["batch", "in.jsonl", "-o", "out.jsonl"]]
    commands = [[*command, "--max-new-tokens", "9", "--threads", "1"] for command in commands] + [
        ["audit", "log.jsonl"]
    ]
    script = f"""
import sys
from safedecode._cli import main
print([main([*command, "--model", {str(write_gguf(follows=LOOPING))!r}]) for command in {commands}])
print({{"torch", "transformers"}} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["[0, 0, 0, 0, 0]", "set()"], done.stderr
    assert done.stdout.startswith("Hi. ok.")
    assert json.loads((tmp_path / "out.jsonl").read_text())["valid"]


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for name in [name for name in sys.modules if name.startswith("safedecode._hosts.llama_cpp")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert main(["generate", "Hi", "--model", str(tmp_path / "model.gguf")]) == 2
    assert "its llama extra" in capsys.readouterr().err
