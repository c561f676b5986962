"""Which documents can be written, and whether a tight budget still ends in a valid one."""

import contextlib
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jsonschema
import llguidance.hf
import torch
from rich.progress import track

import safedecode
from benchmarks.schemas.stepping import (
    ORDERS,
    Llguidance,
    Processor,
    apply_with_numpy,
    can_write,
    encode,
    is_warned_of,
    prefixes,
)
from harness.replay import STRONG
from safedecode._schema import Schema
from safedecode._vocabulary import Vocabulary

SPARE_TOKENS = 16
DRAFTS = {
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}


def ends_valid(step: Processor, tokenizer: Any, schema: Any, budget: int, seed: int) -> bool:
    generator, (ids, _) = torch.Generator().manual_seed(seed), next(prefixes(tokenizer, [0]))
    width = len(tokenizer)
    for _ in range(budget):
        token = step(ids, torch.rand(1, width, generator=generator)).argmax(1, keepdim=True)
        if token == tokenizer.eos_token_id:
            break
        ids = torch.cat([ids, token], 1)
    try:
        jsonschema.validate(json.loads(tokenizer.decode(ids[0, 1:])), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def closing(rows: list[dict[str, Any]], tokenizer: Any) -> None:
    engine, counts = llguidance.hf.from_tokenizer(tokenizer), defaultdict(Counter)
    for seed, row in enumerate(track(rows, "closing")):
        schema = row["schema"]
        budget = min(len(encode(tokenizer, value)) for value in row["valid"]) - 1 + SPARE_TOKENS
        warned = is_warned_of(schema)
        for name in (*ORDERS, "llguidance"):
            try:
                if name in ORDERS:
                    options = {"schema": schema, "key_order": name, "max_new_tokens": budget, **STRONG}
                    step = safedecode.SafeLogitsProcessor(tokenizer, **options)
                else:
                    step, warned = Llguidance(engine, schema, apply_with_numpy), False  # it comes last
            except ValueError:
                continue
            valid = ends_valid(step, tokenizer, schema, budget, seed)
            counts[name].update(taken=1, valid=valid, warned=warned, invalid_unwarned=not (valid or warned))
    report(counts, f"{len(rows)} schemas")


def instances(rows: list[dict[str, Any]], tokenizer: Any) -> None:
    engine, counts = llguidance.hf.from_tokenizer(tokenizer), defaultdict(Counter)
    vocabulary = Vocabulary.of(tokenizer)
    for row in track(rows, "instances"):
        schemas = {order: Schema.parse(row["schema"], key_order=order) for order in ORDERS}
        warned, peer = is_warned_of(row["schema"]), None
        with contextlib.suppress(ValueError):
            peer = Llguidance(engine, row["schema"], apply_with_numpy).matcher
        for kind in ("valid", "invalid"):
            for tokens in (encode(tokenizer, value) for value in row[kind]):
                written = {order: can_write(schema, vocabulary, tokens) for order, schema in schemas.items()}
                written["llguidance"] = peer is not None and peer.validate_tokens(tokens) == len(tokens)
                for name, passes in written.items():
                    is_silent = passes and kind == "invalid" and not (warned and name in ORDERS)
                    counts[name].update({kind: 1, f"{kind}_written": passes, "invalid_unwarned": is_silent})
    report(counts, "all instances")


def suite(folder: Path, tokenizer: Any) -> None:
    """The JSON-Schema-Test-Suite under any key order. Its remote references are refused, and so left out."""
    count, blocked, vocabulary = Counter(), Counter(), Vocabulary.of(tokenizer)
    for path in track([path for draft in DRAFTS for path in sorted(folder.glob(f"tests/{draft}/*.json"))], "suite"):
        for group in json.loads(path.read_text(encoding="utf-8")):
            schema = group["schema"]
            schema = {"$schema": DRAFTS[path.parent.name], **schema} if isinstance(schema, dict) else schema
            try:
                warned = is_warned_of(schema)
            except safedecode.SchemaError:
                count["valid_of_refused_schemas"] += sum(test["valid"] for test in group["tests"])
                continue
            for test in group["tests"]:
                written = can_write(Schema.parse(schema, key_order="any"), vocabulary, encode(tokenizer, test["data"]))
                count["valid" if test["valid"] else "invalid"] += 1
                count["invalid_unwarned"] += written and not (test["valid"] or warned)
                blocked[f"{path.stem}: {group['description']}"] += test["valid"] and not written
    print(dict(count), f"valid ones blocked: {blocked.total()}")
    for name, number in sorted((+blocked).items()):
        print(f"  {number} {name}")


def report(counts: dict[str, Counter], of: str) -> None:
    for name, count in counts.items():
        print(f"{name}, of {of}:", {key: int(number) for key, number in count.items()})
