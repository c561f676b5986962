"""Run as `python -m benchmarks.schemas [--shared DIR] [--suite DIR] [--only PART...]`."""

import argparse
import os
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode
from benchmarks.schemas import models, timing, validity
from harness.replay import read_rows

PARTS = ["startup", "instances", "suite", "closing", "speed", "stalls", "model", "extraction"]
TIMED_SCHEMAS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument(
        "--suite", type=Path, help="a checkout of the JSON-Schema-Test-Suite; without one it is skipped"
    )
    parser.add_argument("--only", choices=PARTS, nargs="+")
    parser.add_argument("--rows", type=int, help="use only the first rows of schemas.jsonl")
    parser.add_argument("--compiled", action="store_true", help="also time llguidance's torch.compile kernel")
    arguments = parser.parse_args()
    parts = arguments.only or [part for part in PARTS if part != "suite" or arguments.suite]
    if "suite" in parts and not (arguments.suite and (arguments.suite / "tests").is_dir()):
        parser.error("--suite must be the folder that holds the suite's tests/")
    torch.set_num_threads(1)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    warnings.simplefilter("ignore", safedecode.SchemaWarning)
    warnings.simplefilter("ignore", safedecode.BudgetWarning)
    for part in parts:
        run(part, arguments)


def run(part: str, arguments: argparse.Namespace) -> None:
    tokenizer, qwen = AutoTokenizer.from_pretrained(models.SMOLLM2), arguments.shared / "tokenizers/qwen"
    if part in ("startup", "model"):
        model = AutoModelForCausalLM.from_pretrained(models.SMOLLM2, dtype=torch.float32)
        (timing.startup if part == "startup" else models.real_model)(model, tokenizer)
    elif part == "extraction":
        models.extraction()
    elif part == "suite":
        validity.suite(arguments.suite, tokenizer)
    elif part == "stalls":
        timing.stalls(AutoTokenizer.from_pretrained(qwen))
    else:
        rows = read_rows(arguments.shared / "data/schemas.jsonl")[: arguments.rows]
        if part == "speed":
            for each in (tokenizer, AutoTokenizer.from_pretrained(qwen)):
                timing.speed(rows[:TIMED_SCHEMAS], each, arguments.compiled)
        else:
            (validity.closing if part == "closing" else validity.instances)(rows, tokenizer)


if __name__ == "__main__":
    main()
