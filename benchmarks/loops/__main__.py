"""Run as `python -m benchmarks.loops PART --shared DIR`. docs/benchmarks.md has the method and the figures."""

import argparse
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from harness.replay import read_rows
from . import cost, models
from .peers import PEERS
from .replies import HEADER, Half, guard, loops_at_budget, measure, share_of, tokenised


def replies(tokenizer: Any, arguments: argparse.Namespace) -> None:
    for name in arguments.halves:
        half = Half.read(tokenizer, arguments.shared, name)
        cells, flagged = measure(guard(tokenizer), half)
        print(f"| half | {HEADER} |\n| {name}: {', '.join(str(len(file)) for file in half)} | {cells} |", flagged)
        print("at the budget, loops:", share_of([loops_at_budget(reply) for reply in half.looping]))
        print("honest, cut at two thirds:", share_of([loops_at_budget(reply, 2 / 3) for reply in half.honest]))
    keep, keep_more, notice = (
        tokenised(tokenizer, read_rows(arguments.shared / f"cases/{name}.jsonl"))
        for name in ("keep", "keep_more", "notice")
    )
    print("keep cases flagged:", share_of([guard(tokenizer)(case) is not None for case in keep + keep_more]))
    print("notice cases, at the budget:", share_of([loops_at_budget(case) for case in notice]))


def peers(tokenizer: Any, arguments: argparse.Namespace) -> None:
    half = Half.read(tokenizer, arguments.shared, arguments.halves[-1])
    ours = {f"loop_patience={each}": guard(tokenizer, loop_patience=each) for each in (0.5, 0.25)}
    print(f"| method | setting | {HEADER} |")
    for method, settings in {"safedecode": ours, **PEERS}.items():
        for name, alarm in settings.items():
            print(f"| {method} | {name} | {measure(alarm, half)[0]} |", flush=True)


PARTS = {"replies": replies, "peers": peers, "cost": cost.run, **models.PARTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--shared", type=Path, required=True, help="the folder of public data and tokenizers")
    parser.add_argument("--tokenizer", default="qwen", help="one of its tokenizers")
    parser.add_argument("--halves", nargs="+", choices=["fit", "report"], default=["fit", "report"])
    parser.add_argument("--show", action="store_true", help="print what the models wrote")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.shared / "tokenizers" / arguments.tokenizer)
    for part in arguments.parts:
        PARTS[part](tokenizer, arguments)


if __name__ == "__main__":
    main()
