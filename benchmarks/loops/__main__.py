"""Run as `python -m benchmarks.loops PART --shared DIR`. docs/loops.md has the method and the figures."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from harness.replay import read_rows

from . import cost, models, picture
from .peers import PEERS
from .replies import HEADER, SOON, Figures, guard, half, measure, tokenised

PICTURE = Path(__file__).parents[2] / "docs/images/loops.png"
PATIENCES = (0.1, 0.25, 0.5, 0.7, 1)


def replies(tokenizer: Any, arguments: argparse.Namespace) -> None:
    print(f"| half | {HEADER} |")
    for name in arguments.halves:
        figures = measure(guard(tokenizer), half(tokenizer, arguments.shared, name))
        print(f"| {name}: {figures.honest} honest, {len(figures.delays)} looping | {figures.cells()} |", figures.pushed)
    for name in ("keep", "keep_more", "notice"):
        cases = tokenised(tokenizer, read_rows(arguments.shared / f"cases/{name}.jsonl"))
        passed = [case.row["id"] for case in cases if guard(tokenizer)(case) is None]
        print(f"{name}.jsonl: pushed {len(cases) - len(passed)} of {len(cases)}", passed if name == "notice" else "")


def peers(tokenizer: Any, arguments: argparse.Namespace) -> None:
    report = half(tokenizer, arguments.shared, arguments.halves[-1])
    alarms = {picture.OURS: {f"{each}": guard(tokenizer, loop_patience=each) for each in PATIENCES}, **PEERS}
    methods = {method: {name: measure(each[name], report) for name in each} for method, each in alarms.items()}
    print(f"| method | setting | {HEADER} | a patience that is ahead |")
    for method, settings in methods.items():
        for name, figures in settings.items():
            ahead = [patience for patience, ours in methods[picture.OURS].items() if _is_ahead(ours, figures)]
            print(f"| {method} | {name} | {figures.cells()} | {ahead[-1] if ahead else ''} |")
    picture.draw(methods, PICTURE)


def _is_ahead(ours: Figures, theirs: Figures) -> bool:
    is_sooner = statistics.median(ours.delays) <= statistics.median(theirs.delays)
    return is_sooner and len(ours.pushed) <= len(theirs.pushed) and ours.share_within(SOON) > theirs.share_within(SOON)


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
