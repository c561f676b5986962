"""Run the quality benchmark: `python -m benchmarks.quality [--quick | --tune] [--shared DIR]`."""

import argparse
import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

from . import picture, plan, tables
from .figures import Figures, figures, tradeoff
from .replies import CACHE, replies
from .tasks import Task, all_tasks

ROOT = Path(__file__).parent.parent.parent
PAGE = ROOT / "docs/quality.md"
RESULTS = ROOT / "benchmarks/results"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--quick", action="store_true", help="a few prompts and settings; leaves docs/ alone")
    which.add_argument("--tune", action="store_true", help="candidate defaults, on the tuning prompts")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the folder with data/")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where replies and logits are kept")
    options = parser.parse_args()
    try:
        tasks = all_tasks(options.shared)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: give --shared the folder that holds data/")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    if options.quick:
        results = measure(plan.QUICK, tasks, "report", options.cache)
        blocks = {"prose": tables.prose_table(results), "answers": tables.answers_table(results)}
    elif options.tune:
        results = measure(plan.TUNING, tasks, "tune", options.cache)
        blocks = {"tuning": tables.tuning_table(results)}
        _save(results, RESULTS / "quality-tuning.json")
    else:
        results = measure(plan.REPORT, tasks, "report", options.cache)
        blocks = tables.report_tables(results) | {"machine": _machine()}
        _save(results, RESULTS / "quality.json")
        picture.draw(tradeoff(results), ROOT / "docs/images/tradeoff.png")
        PAGE.write_text(tables.fill(PAGE.read_text(encoding="utf-8"), blocks), encoding="utf-8")
    print(*blocks.values(), sep="\n\n")


def measure(runs: list[plan.Run], tasks: dict[str, Task], part: str, cache: Path) -> Figures:
    return {
        model: figures({task.name: task for task, _ in work}, replies(model, work, cache))
        for model, work in plan.by_model(runs, tasks, part).items()
    }


def _save(results: Figures, path: Path) -> None:
    """One line a model and setting, to four decimal places, so that a rerun gives a readable diff."""
    rounded = json.loads(json.dumps(results), parse_float=lambda number: round(float(number), 4))
    rows = (json.dumps({"model": model, **row}) for model, by_name in rounded.items() for row in by_name.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[\n" + ",\n".join(rows) + "\n]\n")


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    cpu = f"{os.cpu_count()} vCPU {named[1] if named else platform.machine()}"
    return f"Measured on {cpu}, one thread, float32, no GPU, {libraries}."


if __name__ == "__main__":
    main()
