"""Repetition and right answers, greedy, beside llama.cpp's own penalties. Replies are cached in `benchmarks/.cache`."""

import ctypes
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

import safedecode
from benchmarks.answers.llama import LlamaModel, LlamaProcessor, penalties
from benchmarks.quality.decoding import LogitStore, Processor, Request, decode
from benchmarks.quality.metrics import TextCounts, count_text
from benchmarks.quality.tasks import all_tasks
from safedecode._api.prompts import encode
from safedecode._hosts.llama_cpp.tokenizer import GgufTokenizer, Weights

CACHE = Path(__file__).parents[1] / ".cache" / "gguf"
ROWS = 8
OURS = "safedecode"
METHODS = ["no penalty", "repeat_penalty 1.1", "DRY 0.8", OURS]
SIZES = {"prose": 16, "extraction": 8, "tools": 8, "copy": 6, "edit": 8}
REASONING_BUDGET, ANSWER_TOKENS = 1280, 256
PROBLEMS = {
    "What is the remainder when 7^2024 is divided by 100?": 1,
    "How many times does the letter r occur in 'strawberry preserver'?": 6,
    "A bat and a ball cost 110 cents. The bat costs 100 cents more than the ball. How many cents is the ball?": 5,
    "A farmer and one goat must cross a river, in a boat that holds both. What is the least number of crossings?": 1,
    "How many positive divisors does 360 have?": 24,
    "Alice has 3 brothers and 2 sisters. How many sisters does one of her brothers have?": 3,
    "What is the sum of all three-digit numbers that are divisible by both 12 and 18?": 13500,
    "What is the next number: 2, 3, 5, 9, 17, 33?": 65,
}


def peer(method: str, weights: Weights) -> Processor:
    """With llama-server's defaults: the last 64 tokens for the penalty, and DRY's usual base, length and breakers."""
    if method.startswith("repeat"):
        return penalties(weights, repetition_penalty=1.1)
    if method.startswith("DRY"):
        breakers = (ctypes.c_char_p * 4)(b"\n", b":", b'"', b"*")
        return LlamaProcessor(llama.llama_sampler_init_dry(weights.vocab, 0.8, 1.75, 2, 4096, breakers, 4))
    return lambda _, scores: scores


def peer_replies(path: Path, method: str, prompts: list[Any], budget: int) -> list[dict[str, Any]]:
    weights = Weights(path)
    tokenizer = GgufTokenizer(weights)
    model = LlamaModel(weights, ROWS, ROWS * 2048)

    def stops(tokens: list[int]) -> bool:
        return tokens[-1] in tokenizer.eos_ids

    requests = [
        Request(tuple(encode(tokenizer, each).tokens), peer(method, weights), budget, stops) for each in prompts
    ]
    rows = {}
    for done in decode(requests, lambda: model, LogitStore(Path(":memory:")), max_rows=ROWS):
        tokens = [token for token in done.tokens if token not in tokenizer.eos_ids]
        rows[done] = {"text": tokenizer.decode(tokens), "tokens": len(tokens), "stopped": done.stopped}
    return [rows[request] for request in requests]


def replies(path: Path, method: str, prompts: list[Any], budget: int, **options: Any) -> list[dict[str, Any]]:
    key = json.dumps([path.name, method, prompts, budget, options])
    file = CACHE / f"{re.sub('[^a-z]+', '-', method)}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"
    if not file.exists():
        if method == OURS:
            model, tokenizer = safedecode.load(path, threads=1, slots=ROWS)
            results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=budget, **options)
            rows = [
                {"text": each.text, "tokens": len(each.token_ids), "stopped": each.finish_reason != "length"}
                | {"discarded": each.discarded, "guarded": bool(each.loops)}
                for each in results
            ]
        else:
            rows = peer_replies(path, method, prompts, budget)
        CACHE.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(rows, indent=1))
    return json.loads(file.read_text())


def report(path: Path, shared: Path, only: list[str] | None) -> None:
    for name, size in SIZES.items():
        task, cells, baseline = all_tasks(shared)[name].part("report", size), [], None
        for method in only or METHODS:
            rows = replies(path, method, [case.messages for case in task.cases], task.budget)
            if task.scorer is None:
                counts = TextCounts(*np.sum([count_text(row["text"], row["stopped"]) for row in rows], axis=0))
                cells.append(f"{method}: {counts.repeated_fourgrams / counts.fourgrams:.1%}, {counts.loops} looping")
                continue
            texts = (row["text"].partition(task.stop_text or "\0")[0] for row in rows)
            right = [
                task.scorer(case.prefill + text, case.expected).right
                for case, text in zip(task.cases, texts, strict=True)
            ]
            baseline = baseline or right
            lost = sum(now < before for now, before in zip(right, baseline, strict=True))
            cells.append(f"{method}: {sum(right):.1f} right, {lost} lost")
        print(f"{name} ({len(task.cases)}) | " + " | ".join(cells), flush=True)


def report_reasoning(path: Path, only: list[str] | None) -> None:
    """A reply is right if the last number after its reasoning is."""
    prompts = [f"{problem} Answer briefly, ending with the number." for problem in PROBLEMS]
    for method in only or ("no penalty", OURS, "answer_tokens"):
        if method == "answer_tokens":
            rows = replies(path, OURS, prompts, REASONING_BUDGET, answer_tokens=ANSWER_TOKENS)
        else:
            rows = replies(path, method, prompts, REASONING_BUDGET)
        answers = [re.findall(r"\d+", row["text"].partition("</think>")[2].replace(",", "")) for row in rows]
        right = sum(found[-1:] == [str(wanted)] for found, wanted in zip(answers, PROBLEMS.values(), strict=True))
        loops = sum(count_text(row["text"], row["stopped"]).loops for row in rows)
        print(
            f"{method}: {right} of {len(rows)} right, {sum(row['stopped'] for row in rows)} finished, "
            f"{loops} end in a loop, guard acted on {sum(row.get('guarded', 0) for row in rows)}, "
            f"{sum(row['tokens'] for row in rows):,} tokens",
            flush=True,
        )
