"""Right answers and repetition under a penalty: `python -m benchmarks.answers MODEL.gguf [--shared DIR]`."""

import argparse
from pathlib import Path

import torch

from . import methods
from .figures import answers_table, repetition_table
from .replies import Replier
from .tasks import NAMES, load_task

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.answers", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--part", choices=["report", "tune"], default="report", help="which prompts of each task")
    parser.add_argument("--ours", action="store_true", help="leave out the peers, and our settings less `working`")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the folder with data/")
    parser.add_argument("--cache", type=Path, default=ROOT / "benchmarks/.cache/answers", help="where replies are kept")
    options = parser.parse_args()
    try:
        tasks = [load_task(name, options.shared, options.part) for name in options.tasks]
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: give --shared the folder that holds data/")

    torch.set_num_threads(1)
    replier = Replier(options.model, options.cache)
    for task in tasks:
        settings = methods.settings_for(task, only_ours=options.ours)
        replies = replier.replies(task, settings)
        table = answers_table if task.scorer else repetition_table
        print(f"\n{task.name}\n{table(task, replies)}", flush=True)


if __name__ == "__main__":
    main()
