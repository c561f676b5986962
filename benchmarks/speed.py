"""The cost of a step and of starting up, each as a ratio to a peer timed in the same run, on one thread.

Run as `python -m benchmarks.speed [--shared DIR] [--model NAME] [--only steps|beams|startup|model|stream]`.
"""

import argparse
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, RepetitionPenaltyLogitsProcessor, TextIteratorStreamer

import safedecode
from harness.replay import STRONG, chat_text, read_rows
from safedecode._api.events import EventStream
from safedecode._chat import Prompt
from safedecode._core.sequence import Rules, Sequence, Task
from safedecode._vocabulary import Vocabulary

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    work(*arguments, **keywords)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def real_text(shared: Path, *, prose: bool = False) -> str:
    """Chat answers, end to end. Less their code and JSON blocks they are the slow case: code is mostly protected."""
    answers = [row["answer"] for row in read_rows(shared / "data/answers.jsonl")]
    if prose:
        parts = [[(span.mode, text[span.start : span.end]) for span in safedecode.classify(text)] for text in answers]
        answers = ["".join(part for mode, part in each if mode == "prose" or "\n" not in part) for each in parts]
    return "\n\n".join(answers)


def real_rows(tokenizer: Any, text: str, batch: int, length: int) -> tuple[torch.Tensor, int]:
    prompt = tokenizer(chat_text(tokenizer, "Answer each question in turn.")).input_ids
    tokens = tokenizer(text, verbose=False).input_ids
    rows = [
        prompt + list(itertools.islice(itertools.cycle(tokens), 1009 * row, 1009 * row + length))
        for row in range(batch)
    ]
    return torch.tensor(rows, device=DEVICE), len(prompt)


def race(ours: Any, batches: Iterator[torch.Tensor], width: int) -> list[tuple[float, float]]:
    """Both processors take turns on the same rows, so that a busy machine slows them alike."""
    theirs, times, scores = RepetitionPenaltyLogitsProcessor(1.3), [], None
    for ids in batches:
        scores = torch.randn(len(ids), width, device=DEVICE) if scores is None else scores
        times.append((seconds(ours, ids, scores), seconds(theirs, ids, scores)))
    return times[8:]


def summary(times: list[tuple[float, float]]) -> str:
    (median, peer_median), (tail, peer_tail) = np.percentile(times, [50, 99], axis=0) * 1e6
    return (
        f"median {median:7.0f} / {peer_median:6.0f} µs = {median / peer_median:.2f}   "
        f"p99 {tail:7.0f} / {peer_tail:6.0f} µs = {tail / peer_tail:.2f}"
    )


def primed(tokenizer: Any, prompts: torch.Tensor, **options: Any) -> Any:
    processor = safedecode.SafeLogitsProcessor(tokenizer, **STRONG, **options)
    processor(prompts, torch.zeros(len(prompts), len(tokenizer), device=DEVICE))
    return processor


def time_steps(small: Any, large: Any, shared: Path) -> None:
    for kind, options in (("mixed", {}), ("prose", {}), ("prose", {"repetition_form": "logprob"})):
        text = real_text(shared, prose=kind == "prose")
        for tokenizer, batch, length in ((small, 1, 512), (large, 1, 8192), (large, 32, 2048)):
            # One row would be at one place in the text, so several are timed in turn.
            rows, begun = real_rows(tokenizer, text, max(batch, 8), length + STEPS // 2)
            times = []
            for some in rows.split(batch):
                batches = (some[:, :end].contiguous() for end in range(some.shape[1] - STEPS, some.shape[1]))
                times += race(primed(tokenizer, some[:, :begun], **options), batches, len(tokenizer))
            form = options.get("repetition_form", "logit")
            print(f"{batch:2} x {length:4}, {len(tokenizer) // 1000:3}k, {kind} {form:7} {summary(times)}")


def time_beams(large: Any, shared: Path) -> None:
    """Eight beams at their worst: at every step, all descend from one, so seven are forks."""
    rows, begun = real_rows(large, real_text(shared, prose=True), 1, 2048)
    rivals = torch.tensor([large(" " + word).input_ids for word in "the a of and to in is".split()], device=DEVICE)

    def beams(end: int) -> torch.Tensor:
        return torch.cat([rows[:, : end - 1].expand(8, -1), torch.cat([rows[:, end - 1 : end], rivals])], 1)

    batches = map(beams, range(rows.shape[1] - STEPS, rows.shape[1]))
    times = race(primed(large, rows[:, :begun].expand(8, -1)), batches, len(large))
    print(f"8 beams x 2048, 7 forks a step   {summary(times)}")


def time_startup(model: Any, shared: Path) -> None:
    wrap, folder = safedecode.wrap, shared / "tokenizers/qwen"
    loading = min(seconds(AutoTokenizer.from_pretrained, folder) for _ in range(2))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    first, second = seconds(wrap, model, tokenizer), seconds(wrap, model, tokenizer)
    print(f"first wrap {first:.2f} s / loading the tokenizer {loading:.2f} s = {first / loading:.2f}")
    print(f"second wrap {second * 1e3:.2f} ms")
    document = tokenizer.decode(tokenizer(real_text(shared), verbose=False).input_ids[:32_000])
    reply = tokenizer(real_text(shared, prose=True)[:400]).input_ids
    for kind, text in (("in a chat turn", chat_text(tokenizer, document)), ("bare", document)):
        tokenising = min(seconds(tokenizer, text, verbose=False) for _ in range(5))
        ids, scores = torch.tensor([tokenizer(text, verbose=False).input_ids + reply]), torch.zeros(1, len(tokenizer))

        def begin(ids: torch.Tensor = ids, scores: torch.Tensor = scores) -> None:
            """The prompt's indexes are built when first needed, so the start of a reply is timed too."""
            processor = safedecode.SafeLogitsProcessor(tokenizer, **STRONG)
            processor(ids[:, : -len(reply)], scores)
            processor(ids, scores)

        reading = min(seconds(begin) for _ in range(5))
        print(f"32,000 tokens {kind}: {reading:.3f} s / tokenising {tokenising:.3f} s = {reading / tokenising:.2f}")


def time_model(model: Any, tokenizer: Any) -> None:
    inputs = tokenizer(chat_text(tokenizer, "Write a long story about a harbour."), return_tensors="pt").to(DEVICE)
    length = {"max_new_tokens": 64, "min_new_tokens": 64}
    wrapped = safedecode.wrap(model, tokenizer, **STRONG)
    pairs = [
        (seconds(wrapped.generate, **inputs, **length), seconds(model.generate, **inputs, **length)) for _ in range(13)
    ]
    ours, plain = 64 / np.array(pairs[1:]).T
    low, middle, high = np.percentile(ours / plain, [25, 50, 75])
    print(f"tokens a second: {np.median(ours):.1f} / plain {np.median(plain):.1f}")
    print(f"paired ratio {middle:.3f}, quartiles {low:.3f} and {high:.3f}")


def time_first_event(model: Any, tokenizer: Any) -> None:
    prompt = "Write a long story about a harbour."

    def ours() -> float:
        began, events = time.perf_counter(), safedecode.stream(model, tokenizer, prompt, max_new_tokens=3)
        next(events)
        waited = time.perf_counter() - began
        list(events)
        return waited

    def theirs() -> float:
        began, streamer = time.perf_counter(), TextIteratorStreamer(tokenizer, skip_prompt=True)
        inputs = tokenizer(chat_text(tokenizer, prompt), return_tensors="pt").to(DEVICE)
        thread = threading.Thread(target=model.generate, kwargs={**inputs, "max_new_tokens": 3, "streamer": streamer})
        thread.start()
        next(streamer)  # though it is still empty, since that streamer holds a word back
        waited = time.perf_counter() - began
        thread.join()
        return waited

    first, peer = np.median([(ours(), theirs()) for _ in range(16)][1:], axis=0) * 1e3
    print(f"first event {first:.0f} ms / TextIteratorStreamer's first item {peer:.0f} ms = {first / peer:.2f}")


def time_long_stream(tokenizer: Any) -> None:
    """What events add to a token, early and late in one document of 2,000 records."""
    vocabulary = Vocabulary.of(tokenizer)
    records = [{"id": number, "name": f"Parcel {number * 7919}", "tags": ["a", "b"]} for number in range(2000)]
    prompt = Prompt(vocabulary, vocabulary.encode(chat_text(tokenizer, "List the 2000 parcels.")))
    start = Sequence(Rules.of(safedecode.Policy(), vocabulary), prompt, Task(eos_ids=frozenset()))
    stream = EventStream()
    stream.begin(start)

    def read(token: int) -> None:
        stream.add(token, None)
        stream.show(stream.length)
        stream.events.clear()

    times = [seconds(read, token) for token in vocabulary.encode(json.dumps(records))]
    early, late = (np.median(part) * 1e6 for part in (times[:1000], times[-1000:]))
    print(
        f"an event after {len(times):,} tokens {late:.0f} µs / in the first 1,000 {early:.0f} µs = {late / early:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--only", choices=["steps", "beams", "startup", "model", "stream"], nargs="+")
    parser.add_argument("--model", default=SMOLLM2, help="its tokenizer is the small one")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    shared = arguments.shared
    small, large = (
        AutoTokenizer.from_pretrained(arguments.model),
        AutoTokenizer.from_pretrained(shared / "tokenizers/qwen"),
    )
    model = functools.cache(
        lambda: AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(DEVICE)
    )
    parts: dict[str, Callable[[], object]] = {
        "steps": lambda: time_steps(small, large, shared),
        "beams": lambda: time_beams(large, shared),
        "startup": lambda: time_startup(model(), shared),
        "model": lambda: time_model(model(), small),
        "stream": lambda: (time_first_event(model(), small), time_long_stream(small)),
    }
    for name in arguments.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
