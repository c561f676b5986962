"""What the guard costs for a token and for a fork, in processor time."""

import argparse
import time
from typing import Any

from harness.guarding import Guarded
from harness.loop_cases import answers_to, lists_of
from harness.replay import read_rows

CHUNK = 200  # tokens that are timed together


def seconds(guarded: Guarded, tokens: list[int]) -> float:
    """The guard's own time for these tokens. The reader goes first, and leaves a copy of itself for each."""
    total, guard, vocabulary = 0.0, guarded.guard, guarded.vocabulary
    for start in range(0, len(tokens), CHUNK):
        steps = []
        for token in tokens[start : start + CHUNK]:
            guarded.reader.feed(vocabulary.piece(token), token)
            steps.append((vocabulary.piece(token), guarded.reader.fork()))
        begun = time.thread_time()
        for piece, reader in steps:
            guard.accept(piece, reader)
        total += time.thread_time() - begun
    return total


def run(tokenizer: Any, arguments: argparse.Namespace) -> None:
    encode = Guarded(tokenizer).vocabulary.encode
    answers = [encode(row["reply"]) for row in read_rows(arguments.shared / "data/honest.jsonl")[::4]]
    total = sum(seconds(Guarded(tokenizer), tokens) for tokens in answers)
    print(f"honest replies: {total / sum(map(len, answers)) * 1e6:.1f} µs a token")
    rows = encode(answers_to(200)["numbered rows"])
    print(f"200 labelled rows: {seconds(Guarded(tokenizer, lists_of(200)['numbered']), rows) / len(rows) * 1e6:.1f} µs")
    guarded, word = Guarded(tokenizer), encode(" very")
    for tenth in range(1, 11):
        each = seconds(guarded, word * 10_000) / 10_000
        begun = time.thread_time()
        for _ in range(1000):
            guarded.guard.fork()
        fork = (time.thread_time() - begun) / 1000
        if tenth in (1, 2, 10):
            print(f"up to {tenth * 10_000:,} equal tokens: {each * 1e6:.1f} µs a token, {fork * 1e6:.1f} µs a fork")
