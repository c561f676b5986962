"""Time and memory at a large size and at a tenth of it. Linear growth shows as a ratio near 10, or below.

Run as `python -m benchmarks.scale [--shared DIR]`.
"""

import argparse
import gc
import itertools
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import safedecode
from benchmarks.speed import real_text
from harness.replay import STRONG, chat_text
from safedecode._chat import Prompt
from safedecode._core.sequence import Rules, Sequence, Task
from safedecode._vocabulary import Vocabulary

PHRASES = {"no_repeat_ngram_size": 3, "dry_multiplier": 0.8}


def decode(vocabulary: Vocabulary, prompt: list[int], reply: list[int], **options: Any) -> Sequence:
    """Every step of a reply, less the host's copy of the ids and scores, which any processor makes."""
    rules = Rules.of(safedecode.Policy(**STRONG, **options), vocabulary)
    sequence = Sequence(rules, Prompt(vocabulary, prompt), Task(eos_ids=frozenset()))
    for token in reply:
        sequence.adjustment()
        sequence.accept(token)
    return sequence


def measure(work: Callable[[int], object], size: int) -> tuple[float, float]:
    """Seconds of processor time, and the peak of megabytes, taken in a second run since tracing slows Python."""
    began = time.process_time()
    work(size)
    spent = time.process_time() - began
    tracemalloc.start()
    work(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return spent, peak / 1e6


def growth_over_generations(tokenizer: Any, count: int) -> tuple[float, float]:
    """Kilobytes still held after `count` more generations, each with its own prompt and options."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = safedecode.wrap(LlamaForCausalLM(LlamaConfig(vocab_size=1000, pad_token_id=0, **sizes)), tokenizer)
    held = []
    tracemalloc.start()
    for _ in range(3):  # the first round fills the bounded caches
        for _ in range(count):
            model.generate(torch.randint(3, 1000, (1, 8)), max_new_tokens=4, frequency_penalty=torch.rand(1).item())
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0] / 1e3)
    tracemalloc.stop()
    return held[1] - held[0], held[2] - held[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    shared = parser.parse_args().shared
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(shared / "tokenizers/qwen")
    vocabulary = Vocabulary.of(tokenizer)
    text, ask = vocabulary.encode(real_text(shared)), vocabulary.encode(chat_text(tokenizer, "Go on."))
    words = [piece.decode().strip() + "ia" for piece in vocabulary.pieces if piece[1:].isalpha() and piece[:1] == b" "]

    def real(size: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(text), size))

    cases: dict[str, tuple[int, Callable[[int], object]]] = {
        "reply, tokens": (100_000, lambda n: decode(vocabulary, ask, real(n))),
        "reply of equal tokens": (100_000, lambda n: decode(vocabulary, ask, vocabulary.encode(" la") * n)),
        "reply with n-grams and DRY": (100_000, lambda n: decode(vocabulary, ask, real(n), **PHRASES)),
        "prompt, tokens": (128_000, lambda n: decode(vocabulary, ask[:3] + real(n) + ask[3:], text[:200])),
        "exemptions": (10_000, lambda n: decode(vocabulary, ask, text[:200], exempt=words[:n])),
        "JSON, levels": (1000, lambda n: decode(vocabulary, ask, vocabulary.encode(nested(words[:n])))),
    }
    decode(vocabulary, ask, vocabulary.encode('["a", ' * 200 + " la" * 200))  # builds the tokenizer's tables
    print("| case | size | seconds | a tenth | ratio | MB | a tenth | ratio |\n|---|" + "---:|" * 7)
    for name, (size, work) in cases.items():
        (few_seconds, few_bytes), (seconds, held) = measure(work, size // 10), measure(work, size)
        times = f"{seconds:.3f} | {few_seconds:.3f} | {seconds / few_seconds:.1f}"
        print(f"| {name} | {size:,} | {times} | {held:.2f} | {few_bytes:.2f} | {held / few_bytes:.1f} |", flush=True)
    print(
        "kB gained in each of two rounds of 1,000 generations: {:.0f}, {:.0f}".format(
            *growth_over_generations(tokenizer, 1000)
        )
    )


def nested(keys: list[str]) -> str:
    return "".join(f'{{"{key}": ' for key in keys) + "1" + "}" * len(keys)


if __name__ == "__main__":
    main()
