"""The prompts of each kind. Even rows of the data are for tuning, and odd rows for the reported figures."""

from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.quality.tasks import all_tasks
from harness.replay import read_rows

_FIELDS = {"name": "string", "age": "integer", "job": "string", "city": "string"}
_PERSON = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
    "additionalProperties": False,
}


class Case(NamedTuple):
    messages: list[dict[str, str]]
    budget: int
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


def cases_by_kind(shared: Path, part: str, count: int) -> dict[str, list[Case]]:
    tasks = all_tasks(shared)
    documents = read_rows(shared / "data/documents.jsonl")
    calls = read_rows(shared / "data/tools.jsonl")
    code = read_rows(shared / "data/humaneval.jsonl")
    people = {"type": "array", "items": _PERSON}
    kinds = {
        "records": [Case(_messages(*case.turns), 260, people) for case in tasks["extraction"].cases],
        "documents": [Case(_messages(row["prompt"]), 200, row["schema"]) for row in documents],
        "tool calls": [Case(_messages(row["question"]), 260, tools=_tools(row)) for row in calls],
        "edits": [_edit(row) for row in code],
        "prose": [Case(_messages(*case.turns), 96) for case in tasks["prose"].cases],
    }
    first = 0 if part == "tune" else 1
    return {kind: cases[first::2][:count] for kind, cases in kinds.items()}


def _messages(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _tools(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function} for function in row["functions"]]


def _edit(row: dict[str, Any]) -> Case:
    source = (row["prompt"] + row["canonical_solution"]).strip()
    request = f"Rename the function `{row['entry_point']}` to `solve`. Reply with the whole code, and nothing else."
    return Case(_messages(f"```python\n{source}\n```\n\n{request}"), 320)
