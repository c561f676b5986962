"""Run the quality benchmark: `python -m benchmarks.quality [--quick | --tune] [--shared DIR]`."""

import argparse
import json
import os
import platform
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

from . import methods, picture, tables
from .figures import GREEDY_PROSE, STRUCTURED, Figures, Runs, figures
from .methods import Setting
from .model import precision
from .perplexity import perplexity
from .replies import CACHE, replies
from .tasks import Task, all_tasks

ROOT = Path(__file__).parent.parent.parent
PAGE = ROOT / "docs/quality.md"
RESULTS = ROOT / "benchmarks/results"
QUICK_CASES = 4


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--quick", action="store_true", help="a few prompts and settings; leaves docs/ alone")
    which.add_argument("--tune", action="store_true", help="candidate defaults, on the tuning prompts")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the folder with data/")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where raw replies are kept")
    options = parser.parse_args()
    try:
        tasks = all_tasks(options.shared)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: give --shared the folder that holds data/")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    (_quick if options.quick else _tune if options.tune else _full)(tasks, options.cache)


def _full(tasks: list[Task], cache: Path) -> None:
    results = _measure([task.part("report") for task in tasks], methods.settings_for, cache)
    _save(results, RESULTS / "quality.json")
    picture.draw(results, ROOT / "docs/images/tradeoff.png")
    blocks = tables.report_tables(results)
    _write_page(blocks | {"machine": _machine()})
    print(blocks["summary"], blocks["targets"], f"All the tables are in {PAGE}", sep="\n\n")


def _quick(tasks: list[Task], cache: Path) -> None:
    results = _measure([task.part("report", QUICK_CASES) for task in tasks], methods.quick_settings_for, cache)
    picture.draw(results, cache / "quick.png")
    blocks = tables.report_tables(results)
    print(*(blocks[name] for name in ("structured", "schema", "prose", "summary")), sep="\n\n")
    print(f"\nOnly {QUICK_CASES} prompts a task, so only large gaps mean much. Picture: {cache / 'quick.png'}")


def _tune(tasks: list[Task], cache: Path) -> None:
    tasks = [task.part("tune") for task in tasks if task.name in (*STRUCTURED, *GREEDY_PROSE)]
    results = figures(_run(tasks, methods.tuning_settings_for, cache))
    _save(results, RESULTS / "quality-tuning.json")
    table = tables.tuning_table(results)
    _write_page({"tuning": table})
    print(table)


def _run(tasks: list[Task], settings_for: Callable[[Task], list[Setting]], cache: Path) -> Runs:
    return {task.name: (task, replies(task, settings_for(task), cache)) for task in tasks}


def _measure(tasks: list[Task], settings_for: Callable[[Task], list[Setting]], cache: Path) -> Figures:
    runs = _run(tasks, settings_for, cache)
    results = figures(runs)
    prose, by_setting = runs["prose"]
    for setting, texts in by_setting.items():
        results[setting.name]["prose"]["perplexity"] = perplexity(prose, texts, cache)
    return results


def _save(results: Figures, path: Path) -> None:
    """One line a setting, to four decimal places, so that a rerun gives a readable diff."""
    rounded = json.loads(json.dumps(results), parse_float=lambda number: round(float(number), 4))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rounded.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{{\n{lines}\n}}\n")


def _write_page(blocks: dict[str, str]) -> None:
    PAGE.write_text(tables.fill(PAGE.read_text(encoding="utf-8"), blocks), encoding="utf-8")


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "outlines"))
    cpu = f"{os.cpu_count()} vCPU {named[1] if named else platform.machine()}"
    return f"Measured on {cpu}, one thread, no GPU, with SmolLM2 in {precision()}, GPT-2 in float32, {libraries}."


if __name__ == "__main__":
    main()
