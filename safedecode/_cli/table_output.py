"""A batch's output as a table, which is written last. A run resumes from the JSON Lines beside it."""

import json
from collections import Counter
from pathlib import Path

from safedecode._base import SafeDecodeError
from safedecode._core import request_of
from safedecode._tables.writing import doubts, write_table
from .settings import Settings


class TableOutput:
    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.results = path.with_name(f"{path.name}.jsonl")
        self._path = path
        self._overwrite = overwrite

    def begin(self, *, is_finished: bool) -> None:
        """Refuses to replace a table that is not this run's. One that is may have been corrected since, and stays."""
        if self._path.exists() and not (is_finished or self._overwrite):
            raise SafeDecodeError(f"{self._path} is there already: choose another file, or give --overwrite")

    def finish(self, settings: Settings, delimiter: str) -> str:
        """Writes the table, and returns a line that counts what is to be checked in it."""
        with self.results.open(encoding="utf-8") as file:
            rows = [json.loads(line) for line in file if line.strip()]
        if self._overwrite or not self._path.exists():
            write_table(self._path, rows, _fields(settings), self._delimiter(delimiter))
        found = [list(doubts(row)) for row in rows]
        kinds = Counter(doubt.kind for own in found for doubt in own)
        summary = f"{len(rows):,} rows are in {self._path}; {sum(map(bool, found)):,} of them have something to check"
        if not kinds:
            return summary
        return f"{summary}: " + ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items()))

    def _delimiter(self, of_input: str) -> str:
        """A spreadsheet that saves semicolons also expects them."""
        if self._path.suffix.lower() != ".csv":
            return "\t"
        return ";" if of_input == ";" else ","


def _fields(settings: Settings) -> list[str]:
    (schema,) = request_of({"schema": settings.guide.get("schema")}).schemas
    if schema is None or schema.bare:
        return []
    root = json.loads(schema.json_schema)
    return list(root.get("properties", ())) if isinstance(root, dict) else []
