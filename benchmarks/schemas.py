"""Schema-guided generation: how many real schemas end valid, what a step costs, and real-model runs.

Run as `python -m benchmarks.schemas [--shared DIR] [--only closing|speed|startup|model]`.
"""

import argparse
import json
import os
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jsonschema
import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode
from harness.replay import STRONG, read_rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMAS = Path(__file__).parent.parent / "schemas"
SPARE_TOKENS = 16
REQUESTS = {
    "invoice": "Invoice INV-2041 of 2024-03-05 from Acme to Bolt Ltd, in EUR: 2 hammers at 12.5 and 1 saw at 30.",
    "meeting": "Plan a 30-minute online review on 2024-05-06 at 09:00 UTC with ann@example.org and bo@example.org.",
    "outline": "Outline a short guide to baking bread.",
    "people": "Ann Lee, 34, and Bo Lee, 36, are both nurses in Oslo. List the people.",
    "ticket_triage": "Triage this ticket: I was charged twice for March, and now I cannot log in on my phone.",
    "tool_call": "Call a tool to write a two-line poem about rain to poem.txt.",
    "verdict": "What is the capital of France?",
}
QUESTIONS = [
    *(f"What is the capital of {place}?" for place in ("Japan", "Peru", "Kenya", "Norway", "Canada")),
    *(f"What is {a} plus {b}?" for a, b in ((2, 3), (17, 25), (100, 41), (8, 9), (60, 60))),
    *(f"Is a {thing} an animal?" for thing in ("whale", "fern", "spider", "cloud", "sparrow")),
    *(f"Why does {event}?" for event in ("ice float", "iron rust", "bread rise", "the moon shine", "rain fall")),
]

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Llguidance:
    """The engine on its own, as lenient as it can be made: one matcher, its mask, and its own application."""

    def __init__(self, engine: Any, schema: Any, apply: Callable[[torch.Tensor, np.ndarray], None]) -> None:
        options = {"lenient": True, "coerce_one_of": True, "json_allow_general_unicode_escapes": True}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)
        self.matcher, self.apply = llguidance.LLMatcher(engine, grammar, log_level=0), apply
        self.bits = llguidance.numpy.allocate_token_bitmask(1, engine.vocab_size)
        if self.matcher.is_error():
            raise ValueError(self.matcher.get_error())

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] > 1:
            self.matcher.consume_token(int(ids[0, -1]))
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.bits)
        self.apply(scores, self.bits)
        return scores


def apply_with_numpy(scores: torch.Tensor, bits: np.ndarray) -> None:
    llguidance.numpy.apply_token_bitmask_inplace(scores.numpy(), bits)


def apply_compiled(scores: torch.Tensor, bits: np.ndarray) -> None:
    import llguidance.torch

    llguidance.torch.apply_token_bitmask_inplace(scores, torch.from_numpy(bits))


def encode(tokenizer: Any, value: Any) -> list[int]:
    return [*tokenizer.encode(json.dumps(value), add_special_tokens=False), tokenizer.eos_token_id]


def prefixes(tokenizer: Any, tokens: list[int]) -> Iterator[tuple[torch.Tensor, int]]:
    ids = torch.tensor([tokenizer.encode("\n", add_special_tokens=False)[-1:] + tokens])
    return ((ids[:, : at + 1], token) for at, token in enumerate(tokens))


def ends_valid(step: Processor, tokenizer: Any, schema: Any, budget: int, seed: int) -> bool:
    generator, (ids, _) = torch.Generator().manual_seed(seed), next(prefixes(tokenizer, [0]))
    for _ in range(budget):
        token = step(ids, torch.rand(1, len(tokenizer), generator=generator)).argmax(1, keepdim=True)
        if token == tokenizer.eos_token_id:
            break
        ids = torch.cat([ids, token], 1)
    try:
        jsonschema.validate(json.loads(tokenizer.decode(ids[0, 1:])), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def can_write(step: Processor, tokenizer: Any, tokens: list[int]) -> bool:
    steps = prefixes(tokenizer, tokens)
    return all(step(ids, torch.zeros(1, len(tokenizer)))[0, token].isfinite() for ids, token in steps)


def closing(rows: list[dict[str, Any]], tokenizer: Any) -> None:
    engine, counts = llguidance.hf.from_tokenizer(tokenizer), {"safedecode": Counter(), "llguidance": Counter()}
    for seed, row in enumerate(track(rows, "closing")):
        schema = row["schema"]
        tokens = min((encode(tokenizer, value) for value in row["valid"]), key=len)
        budget = len(tokens) - 1 + SPARE_TOKENS
        for name, count in counts.items():
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always", safedecode.SchemaWarning)
                try:
                    free, scripted = (
                        safedecode.SafeLogitsProcessor(tokenizer, schema=schema, max_new_tokens=budget, **STRONG)
                        if name == "safedecode"
                        else Llguidance(engine, schema, apply_with_numpy)
                        for _ in range(2)
                    )
                except ValueError:
                    continue
            valid = ends_valid(free, tokenizer, schema, budget, seed)
            count.update(taken=1, valid=valid, warned=bool(warned), invalid_unwarned=not (valid or warned))
            count.update(instance_writable=can_write(scripted, tokenizer, tokens))
    for name, count in counts.items():
        print(f"{name}, of {len(rows)} schemas:", {key: int(number) for key, number in count.items()})


def speed(rows: list[dict[str, Any]], tokenizer: Any, compiled: bool) -> None:
    """Every processor follows the same valid instances, at each token in a fresh order: one warms the next."""
    engine, times = llguidance.hf.from_tokenizer(tokenizer), {}
    scores, order = torch.randn(1, len(tokenizer)), random.Random(0)
    for row in rows:
        schema, tokens = row["schema"], encode(tokenizer, row["valid"][0])[:200]
        ours = {"schema": schema, "max_new_tokens": 4096}
        try:
            steps = {
                "llguidance, numpy": Llguidance(engine, schema, apply_with_numpy),
                **({"llguidance, torch.compile": Llguidance(engine, schema, apply_compiled)} if compiled else {}),
                "schema alone": safedecode.SafeLogitsProcessor(tokenizer, "faithful", loop_guard=False, **ours),
                "schema, penalties, guard": safedecode.SafeLogitsProcessor(tokenizer, **ours, **STRONG),
            }
        except ValueError:
            continue
        for ids, token in prefixes(tokenizer, tokens):
            legal = True
            for name, step in order.sample(list(steps.items()), len(steps)):
                fresh, began = scores.clone(), time.perf_counter()
                result = step(ids, fresh)
                times.setdefault(name, []).append(time.perf_counter() - began)
                legal &= bool(result[0, token].isfinite())
            if not legal:
                break
    peer = np.median(times["llguidance, numpy"])
    print(f"vocabulary {len(tokenizer):,}, {len(times['schema alone']):,} steps")
    for name, seconds in sorted(times.items()):
        median, tail = np.percentile(seconds, [50, 99])
        print(f"  {name:26} median {median * 1e6:5.0f} µs = {median / peer:.2f}   p99 {tail * 1e6:5.0f} µs")


def startup(model: Any, tokenizer: Any) -> None:
    """From a schema to its first masked scores. outlines is spared the minute that torch.compile would take."""
    import outlines
    from outlines.backends import get_json_schema_logits_processor as outlines_processor

    host = outlines.from_transformers(model, AutoTokenizer.from_pretrained(SMOLLM2))
    makers = {
        "safedecode": lambda text: safedecode.SafeLogitsProcessor(tokenizer, schema=text, max_new_tokens=512),
        "outlines (outlines_core)": lambda text: outlines_processor("outlines_core", host, text),
        "outlines (llguidance)": lambda text: outlines_processor("llguidance", host, text),
    }
    # outlines_core needs minutes and many gigabytes for a long `maxLength`, so these schemas have none.
    names = ["outline", "people", "tool_call", "verdict"]
    texts = ['{"type": "boolean"}', *((SCHEMAS / f"{name}.json").read_text() for name in names)]
    for name, make in makers.items():
        times = []
        for text in texts:
            began = time.perf_counter()
            try:
                with torch.compiler.set_stance("force_eager"):
                    make(text)(torch.tensor([[1]]), torch.zeros(1, len(tokenizer)))
            except ValueError:
                continue
            times.append((time.perf_counter() - began) * 1e3)
        first, *rest = times
        summary = f"median {np.median(rest):.0f} ms, slowest {max(rest):.0f} ms, took {len(rest)} of {len(names)}"
        print(f"{name:26} first schema {first:.0f} ms; then {summary}")


def real_model(model: Any, tokenizer: Any) -> None:
    prompts = [f"{request} Answer in JSON." for request in REQUESTS.values()]
    options = {"schemas": [SCHEMAS / f"{name}.json" for name in REQUESTS], **STRONG}
    torch.manual_seed(0)
    for name, way in {"greedy": {}, "sampling": {"do_sample": True}, "3 beams": {"num_beams": 3}}.items():
        results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=128, **options, **way)
        closed = sum(result.finish_reason == "closed" for result in results)
        print(f"{name}: {sum(result.valid for result in results)} of {len(results)} valid, {closed} of them closed")

    free, closable = (
        safedecode.generate(model, tokenizer, prompts, max_new_tokens=256, on_budget=way, **options)
        for way in ("cut", "close")
    )
    same = [ours == theirs for ours, theirs in zip(closable, free, strict=True) if theirs.valid]
    print(f"closing on against off: {sum(same)} of the {len(same)} replies that end by themselves are identical")

    asked = [f"{question} Explain your reasoning in words first, then answer in JSON." for question in QUESTIONS]
    options = {"schema": SCHEMAS / "verdict.json", "schema_scope": "block", "answer_tokens": 48, **STRONG}
    results = safedecode.generate(model, tokenizer, asked, max_new_tokens=128, **options)
    both = sum(result.valid and len(result.text.partition("{")[0].split()) >= 5 for result in results)
    closed = sum(result.finish_reason == "closed" for result in results)
    print(f"explain, then answer: {both} of {len(results)} have prose and then a valid block, {closed} closed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--only", choices=["closing", "speed", "startup", "model"])
    parser.add_argument("--rows", type=int, help="use only the first rows of schemas.jsonl")
    parser.add_argument("--compiled", action="store_true", help="also time llguidance's torch.compile kernel")
    arguments = parser.parse_args()
    parts = {arguments.only} if arguments.only else {"closing", "speed", "startup", "model"}
    torch.set_num_threads(1)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    warnings.simplefilter("ignore", safedecode.SchemaWarning)
    warnings.simplefilter("ignore", safedecode.BudgetWarning)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    if parts & {"startup", "model"}:
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    if parts & {"closing", "speed"}:
        rows = read_rows(arguments.shared / "data/schemas.jsonl")[: arguments.rows]
    if "startup" in parts:
        startup(model, tokenizer)
    if "closing" in parts:
        closing(rows, tokenizer)
    if "speed" in parts:
        for each in (tokenizer, AutoTokenizer.from_pretrained(arguments.shared / "tokenizers/qwen")):
            speed(rows[:100], each, arguments.compiled)
    if "model" in parts:
        real_model(model, tokenizer)


if __name__ == "__main__":
    main()
