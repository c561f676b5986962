"""Writes a batch's results as a table: the input's columns, the reply's, and one that says what to check."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safedecode._base.text_files import write_text
from .template import cell_text

ResultRow = Mapping[str, Any]  # as `batch` writes it in JSON Lines

_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?%?")
_OBJECT_START = re.compile(r'\{ ?"')
_FORMULA_STARTS = ("=", "+", "-", "@")
_CHANGED_BECAUSE = {"budget": "cut to fit the budget", "loop": "cut by the loop guard"}
_LONGEST_QUOTE = 80  # characters
_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read UTF-8


class Doubt(NamedTuple):
    kind: str
    text: str


def write_table(path: Path, rows: Sequence[ResultRow], fields: Iterable[str], delimiter: str) -> None:
    """Writes the table whole, or not at all. Each of the schema's `fields` has a column, even if no reply has it."""
    given = [row.get("columns") or _origin(row) for row in rows]
    replies = [_reply_cells(row) for row in rows]
    given_names = _names(given)
    reply_names = _names([dict.fromkeys(fields), *replies])
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_inert, _distinct([*given_names, *reply_names, "check"])))
    for row, own, reply in zip(rows, given, replies, strict=True):
        check = "; ".join(doubt.text for doubt in doubts(row))
        cells = [*map(own.get, given_names), *map(reply.get, reply_names), check]
        writer.writerow(_inert(cell_text(cell)) for cell in cells)
    printable = text.getvalue().encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    write_text(path, _BYTE_ORDER_MARK + printable)


def doubts(row: ResultRow) -> Iterator[Doubt]:
    """Yields each thing in a row that a person should check."""
    if "error" in row:
        yield Doubt("failed", f"failed: {row['error']}")
    if row.get("valid") is False:
        yield Doubt("invalid", f"invalid: {row['invalid_because']}")
    elif row.get("finish_reason") == "length":
        yield Doubt("cut off", "cut off: the reply ran out of tokens")
    for change in row.get("changes", ()):
        yield Doubt("changed", f"{_field(change['pointer'])}: changed, {_reason(change)}")
    for pointer in row.get("ungrounded", ()):
        yield Doubt("ungrounded", f"{_field(pointer)}: ungrounded, the source does not hold it")


def _field(pointer: str) -> str:
    return pointer.removeprefix("/").replace("~1", "/").replace("~0", "~") or "the reply"


def _reason(change: ResultRow) -> str:
    if change["cause"] in _CHANGED_BECAUSE:
        return _CHANGED_BECAUSE[change["cause"]]
    wanted = " ".join((change["wanted"] or "").split())
    if len(wanted) > _LONGEST_QUOTE:
        wanted = wanted[:_LONGEST_QUOTE] + "…"
    if _OBJECT_START.match(wanted):
        return f"the model wrote a whole object in its place: {wanted}"
    return f'the model wrote "{wanted}"'


def _origin(row: ResultRow) -> ResultRow:
    return {name: row[name] for name in ("line", "id") if name in row}


def _reply_cells(row: ResultRow) -> ResultRow:
    if isinstance(data := row.get("data"), dict):
        return data
    if calls := row.get("tool_calls"):
        return {"tool_calls": [{"name": call["name"], "arguments": call["arguments"]} for call in calls]}
    if data is not None:
        return {"reply": data}
    if row.get("valid") or "error" in row:
        return {}
    return {"reply": row["message"].get("content")}


def _names(rows: Iterable[ResultRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _distinct(names: list[str]) -> list[str]:
    """Marks each name that an earlier column has taken, as when the input has a `date` of its own."""
    taken: list[str] = []
    for name in names:
        while name in taken:
            name += " (reply)"
        taken.append(name)
    return taken


def _inert(cell: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would take for a formula."""
    if cell.lstrip().startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(cell.strip()):
        return f"'{cell}"
    return cell
