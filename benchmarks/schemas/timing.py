"""What a step costs beside llguidance's own, the steps that could stall, and the time to the first mask."""

import json
import random
import time
from typing import Any

import llguidance.hf
import numpy as np
import torch
from transformers import AutoTokenizer

import safedecode
from benchmarks.schemas.models import SCHEMAS, SMOLLM2
from benchmarks.schemas.stepping import (
    ORDERS,
    Llguidance,
    apply_compiled,
    apply_with_numpy,
    encode,
    prefixes,
    schema_alone,
)
from harness.replay import STRONG
from safedecode._schema import Schema
from safedecode._schema.follow.tokens import build_schema_tables
from safedecode._vocabulary import Vocabulary

AMPLE = 100_000
OVERRULED = "alone, random scores"
ITEMS, ROUNDS = 60, 3


def speed(rows: list[dict[str, Any]], tokenizer: Any, compiled: bool) -> None:
    """Every processor follows the same valid instances, at each token in a fresh order: one warms the next.

    The scores prefer the instance, but for one processor. Its are random, so it has to weigh what each mask removes.
    """
    engine, times = llguidance.hf.from_tokenizer(tokenizer), {}
    scores, order = torch.randn(1, len(tokenizer)), random.Random(0)
    for row in rows:
        schema, tokens = row["schema"], encode(tokenizer, row["valid"][0])[:200]
        try:
            steps = {
                "llguidance, numpy": Llguidance(engine, schema, apply_with_numpy),
                **({"llguidance, torch.compile": Llguidance(engine, schema, apply_compiled)} if compiled else {}),
                **{
                    f"alone, {name}": schema_alone(tokenizer, schema, key_order=name, max_new_tokens=AMPLE)
                    for name in ORDERS
                },
                OVERRULED: schema_alone(tokenizer, schema, max_new_tokens=AMPLE),
                "schema, penalties, guard": safedecode.SafeLogitsProcessor(
                    tokenizer, schema=schema, max_new_tokens=AMPLE, **STRONG
                ),
            }
        except ValueError:
            continue
        for ids, token in prefixes(tokenizer, tokens):
            allowed = True
            for name, step in order.sample(list(steps.items()), len(steps)):
                fresh = scores.clone()
                fresh[0, token] += 20 * (name != OVERRULED)
                began = time.thread_time()
                result = step(ids, fresh)
                times.setdefault(name, []).append(time.thread_time() - began)
                allowed &= bool(result[0, token].isfinite())
            if not allowed:
                break
    peer = np.median(times["llguidance, numpy"])
    print(f"vocabulary {len(tokenizer):,}, {len(times['alone, any']):,} steps")
    for name, seconds in sorted(times.items()):
        median, tail = np.percentile(seconds, [50, 99])
        print(f"  {name:26} median {median * 1e6:5.0f} µs = {median / peer:.2f}   p99 {tail * 1e6:5.0f} µs")


def stalls(tokenizer: Any) -> None:
    """Each case against the median step in a plain array of strings. The tables are built first, as a server does."""
    build_schema_tables(Vocabulary.of(tokenizer))
    rng, scores = random.Random(0), torch.randn(1, len(tokenizer))
    words = sorted({word for n in range(3000, 30_000) if (word := tokenizer.decode([n]).strip()).isalpha()})
    names = list(dict.fromkeys(" ".join(rng.sample(words, 2))[:20] for _ in range(1000)))
    unique = {"type": "array", "uniqueItems": True}
    cases = {
        "plain": {"type": "array", "items": {"type": "string"}},
        "unique strings, maxLength 20": {**unique, "items": {"type": "string", "maxLength": 20}},
        "unique items of an enum of 1,000": {**unique, "items": {"enum": names}},
    }
    times = {name: [] for name in cases}
    for _ in range(ROUNDS):
        tokens = encode(tokenizer, rng.sample(names, ITEMS))
        for name, schema in cases.items():
            step = schema_alone(tokenizer, schema, max_new_tokens=AMPLE)
            times[name] += [timed(step, ids, scores.clone()) for ids, _ in prefixes(tokenizer, tokens)][1:]
    plain = np.median(times["plain"])
    print(f"vocabulary {len(tokenizer):,}, median step in a plain array {plain * 1e6:.0f} µs")
    for name, seconds in times.items():
        print(f"  {name:40} p99 {np.percentile(seconds, 99) / plain:5.1f} times, worst {max(seconds) / plain:.1f}")

    operand = {"$ref": "#"}
    tagged = [
        {"properties": {"left": operand, "op": {"const": tag}, "right": operand}, "required": ["op"]} for tag in "+-*/"
    ]
    sentence = {"anyOf": [{"pattern": r"^(\w+\s?)+$"}, {"maxLength": 200}]}
    checks = {"a pattern that backtracks": (sentence, "Words follow one another here until a comma stops, it")}
    for depth in (8, 16, 32):
        tree = {"op": "/"}
        for _ in range(depth):
            tree = {"left": tree, "op": "/", "right": {"op": "+"}}
        checks[f"a recursive oneOf, {depth} deep"] = ({"type": "object", "oneOf": tagged}, tree)
    for name, (schema, value) in checks.items():
        seconds = np.median([timed(Schema.parse(schema).read, json.dumps(value)) for _ in range(ROUNDS)])
        print(f"  checking {name:31} {seconds / plain:9.1f} times")


def timed(function: Any, *arguments: Any) -> float:
    began = time.thread_time()
    function(*arguments)
    return time.thread_time() - began


def startup(model: Any, tokenizer: Any) -> None:
    """From a schema to its first masked scores. outlines runs without torch.compile, which would take a minute."""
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
            began = time.process_time()
            try:
                with torch.compiler.set_stance("force_eager"):
                    make(text)(torch.tensor([[1]]), torch.zeros(1, len(tokenizer)))
            except ValueError:
                continue
            times.append((time.process_time() - began) * 1e3)
        first, *rest = times
        summary = f"median {np.median(rest):.0f} ms, slowest {max(rest):.0f} ms, took {len(rest)} of {len(names)}"
        print(f"{name:26} first schema {first:.0f} ms; then {summary}")
