"""The tasks: their prompts, and what a right reply holds."""

import functools
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.quality.scoring import Score
from benchmarks.quality.tasks import TEXTS, Case, Task
from .execution import runs_to_its_end

NAMES = ("gsm8k", "humaneval", "prose", "long")
_FIRST_ROWS = {"tune": 0, "report": 1}
_LONG_REPLIES = 8
_FENCE = "```"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
_BOXED = re.compile(r"\\boxed\{(.*)")


def load_task(name: str, shared: Path, part: str) -> Task:
    """Returns the task with the prompts that are for tuning ("tune"), or for the reported figures ("report")."""
    if name == "gsm8k":
        cases = tuple(map(_word_problem, _half(shared / "data/gsm8k.jsonl", part)))
        return Task(name, 400, cases, score_number)
    if name == "humaneval":
        cases = tuple(map(_function, _half(shared / "data/humaneval.jsonl", part)))
        return Task(name, 300, cases, score_function, stop_text=_FENCE)

    cases = tuple(Case((prompt,)) for prompt in TEXTS[name])
    prose = Task(name, 320, cases)
    if name == "long":
        return replace(prose, budget=1024).part(part, _LONG_REPLIES)
    return prose.part(part)


def score_number(text: str, wanted: int) -> Score:
    """The answer is the first number of the last box, or else the last number."""
    numbers = _NUMBER.findall(text)[-1:]
    if boxes := _BOXED.findall(text):
        numbers = _NUMBER.findall(boxes[-1].replace("{,}", ","))[:1]
    if not numbers:
        return Score(False, False)
    return Score(True, float(numbers[0].replace(",", "")) == wanted)


def score_function(text: str, row: dict[str, Any]) -> Score:
    """`text` begins with the prefill, and so with the fence's line."""
    code = text.partition("\n")[2].partition(_FENCE)[0]
    passes = _passes(f"{code}\n\n{row['test']}\n\ncheck({row['entry_point']})\n")
    return Score(passes, passes)


_passes = functools.cache(runs_to_its_end)  # most methods write the same program


def _half(path: Path, part: str) -> list[dict[str, Any]]:
    lines = [line for line in path.read_text(encoding="utf-8").split("\n") if line]
    return [json.loads(line) for line in lines[_FIRST_ROWS[part] :: 2]]


def _word_problem(row: dict[str, Any]) -> Case:
    request = f"{row['question']}\n\nSolve this step by step, and end with the answer."
    return Case((request,), expected=row["answer"])


def _function(row: dict[str, Any]) -> Case:
    prefill = f"{_FENCE}python\n{row['prompt'].strip()}"
    return Case(("Complete this Python function.",), prefill, row)
