"""The vLLM plug-in's `apply` on its own, beside transformers' repetition penalty on the same rows, on one thread.

Run as `python -m benchmarks.vllm_apply [--shared DIR] [--rows 256]`. It needs no vLLM: the engine's buffers are
stood in for. Both are timed in this thread's CPU time, so a busy machine does not count.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor

import safedecode
from harness.replay import STRONG, chat_text, read_rows
from tests_vllm.stand_ins import Constraint, Engine, Params, plain_step

STEPS = 64
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


def milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    began = time.thread_time()
    work(*arguments)
    return (time.thread_time() - began) * 1e3


def penalise_in_place(ids: torch.Tensor, scores: torch.Tensor) -> None:
    """Most of transformers' time goes into its copy of the scores. This is its arithmetic alone."""
    seen = scores.gather(1, ids)
    scores.scatter_(1, ids, torch.where(seen < 0, seen * 1.3, seen / 1.3))


def real_prose(shared: Path) -> str:
    """The prose of real chat answers: the slow case, since in code nearly nothing pays."""
    answers = [row["answer"] for row in read_rows(shared / "data/answers.jsonl")]
    spans = ((text, span) for text in answers for span in safedecode.classify(text) if span.mode == "prose")
    return "\n\n".join(text[span.start : span.end] for text, span in spans)


def replies_of(tokenizer: Any, text: str, head: str, rows: int, length: int) -> list[list[int]]:
    tokens, opening = tokenizer(text, verbose=False).input_ids, tokenizer(head).input_ids
    words = [at for at, name in enumerate(tokenizer.convert_ids_to_tokens(tokens)) if name.startswith("Ġ")]
    starts = (words[row * len(words) // rows] for row in range(rows))
    return [opening + list(itertools.islice(itertools.cycle(tokens), at, at + length - len(opening))) for at in starts]


def race(tokenizer: Any, replies: list[list[int]], constraint: Constraint | None, drafts: int) -> str:
    """Each step commits one token of every reply. With drafts, the next few have rows too, and are then rejected."""
    prompt, length = tokenizer(chat_text(tokenizer, "Answer each question in turn.")).input_ids, len(replies[0])
    engine, theirs = Engine(tokenizer, len(replies), len(prompt) + length), RepetitionPenaltyLogitsProcessor(1.3)
    for slot in range(len(replies)):
        engine.add(slot, Params(**STRONG, structured_outputs=constraint))
    scores, times = torch.randn(len(replies) * (1 + drafts), len(tokenizer)), []
    for end in range(length - drafts - STEPS - 1, length - drafts):
        step = plain_step((slot, prompt, reply[:end]) for slot, reply in enumerate(replies))
        step["rows"] = [
            [slot, offset, position + offset, replies[slot][end - 1 + offset]]
            for slot, _, position, _ in step["rows"]
            for offset in range(1 + drafts)
        ]
        ids = torch.tensor([prompt + reply[:end] for reply in replies]).repeat_interleave(1 + drafts, 0)
        # vLLM hands over a fresh copy of the scores at every step.
        ours = milliseconds(engine.host.apply, scores.clone(), engine.context(step))
        times.append((ours, milliseconds(theirs, ids, scores), milliseconds(penalise_in_place, ids, scores.clone())))
    (median, peer_median, bare_median), (worst, peer_worst, _) = np.percentile(times[1:], [50, 100], axis=0)
    return (
        f"median {median:5.1f} / {peer_median:5.1f} ms = {median / peer_median:.2f}   "
        f"worst {worst:5.1f} / {peer_worst:5.1f} ms   {median * 1e3 / len(scores):3.0f} µs a row   "
        f"bare arithmetic {bare_median:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--rows", type=int, default=256)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer, rows = AutoTokenizer.from_pretrained(arguments.shared / "tokenizers/qwen"), arguments.rows
    prose = real_prose(arguments.shared)
    print(f"start-up tables: {milliseconds(Engine, tokenizer):.0f} ms; {rows} rows of {len(tokenizer):,} scores")
    quoted = json.dumps(prose.replace('"', "").replace("\\", "").replace("\n", " "), ensure_ascii=False)[1:-1]
    for name, text, head, length, constraint, drafts in (
        ("prose", prose, "", 256, None, 0),
        ("prose", prose, "", 2048, None, 0),
        ("a string under a schema", quoted, '{"answer": "', 512, Constraint(SCHEMA), 0),
        ("prose, 3 drafts a request", prose, "", 512, None, 3),
    ):
        replies = replies_of(tokenizer, text, head, rows // (1 + drafts), length)
        print(f"{name:26}{length:5} tokens   {race(tokenizer, replies, constraint, drafts)}", flush=True)


if __name__ == "__main__":
    main()
