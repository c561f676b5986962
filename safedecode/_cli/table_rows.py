"""The rows of a batch, from a table or from any JSON Lines, with a prompt made of each by `--prompt`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safedecode._base import SafeDecodeError
from safedecode._base.text_files import name_of
from safedecode._tables.reading import Table, TableRow, is_table, read_table
from safedecode._tables.template import PromptTemplate, cell_text
from .input_rows import Line, read_lines, read_row
from .settings import WHOLE_PROMPT

EXAMPLE_ROW = '{"prompt": "..."}'
_LISTED_COLUMNS = 20


class BatchInput(NamedTuple):
    lines: list[Line]
    delimiter: str = ","


def read_input(path: Path | None, prompt: str | None, source: str | None) -> BatchInput:
    """Reads all rows at once, so that a file which changes later cannot mix two inputs.

    `source` names the column in which the values are to be found.
    """
    if prompt is None and not is_table(path):
        if source not in (None, WHOLE_PROMPT):
            raise SafeDecodeError(f"--source {source} names a column, which needs --prompt")
        return BatchInput(list(read_lines(path, EXAMPLE_ROW)))
    template = PromptTemplate("{prompt}" if prompt is None else prompt)
    table = read_table(path) if path and is_table(path) else _read_objects(path)
    source_columns = [] if source in (None, WHOLE_PROMPT) else [str(source)]
    lines = []
    for record in table.records:
        cells = {column: _cell(path, record, column, "--prompt") for column in template.columns}
        row: dict[str, Any] = {"prompt": template.fill(cells), "columns": record.cells}
        if not any(cell_text(cells[column]).strip() for column in template.columns):
            row["prompt"] = ""  # which fails that row, where the model would make everything up
        for column in source_columns:
            row["source"] = cell_text(_cell(path, record, column, "--source"))
        lines.append(Line(record.line, json.dumps(row, ensure_ascii=False)))
    return BatchInput(lines, table.delimiter)


def _read_objects(path: Path | None) -> Table:
    records = []
    for line in read_lines(path, '{"text": "..."}'):
        try:
            records.append(TableRow(line.number, read_row(line)))
        except SafeDecodeError as error:
            raise SafeDecodeError(f"{name_of(path)}, line {line.number}: {error}") from None
    return Table(records)


def _cell(path: Path | None, record: TableRow, column: str, flag: str) -> Any:
    """Returns the row's cell in the column that a flag names. Case may differ, if only one column then fits."""
    if column in record.cells:
        return record.cells[column]
    alike = [name for name in record.cells if name.casefold() == column.casefold()]
    if len(alike) == 1:
        return record.cells[alike[0]]
    known = ", ".join(map(repr, list(record.cells)[:_LISTED_COLUMNS]))
    missing = f"{flag} names the column {column!r:.80}, but"
    if is_table(path):
        raise SafeDecodeError(f"{missing} the first row of {path} has only {known:.400}")
    raise SafeDecodeError(f"{missing} line {record.line} of {name_of(path)} has only {known:.400}")
