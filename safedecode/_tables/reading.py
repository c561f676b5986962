"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that it is, so `007` is no 7."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from safedecode._base import SafeDecodeError
from safedecode._base.text_files import read_text

_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_DELIMITERS = ",;\t"  # Excel takes the second where a comma is the decimal sign
_NAMED_DELIMITER = re.compile(r"sep=(.)\n")


class TableRow(NamedTuple):
    line: int  # of the file, on which it begins
    cells: dict[str, Any]


class Table(NamedTuple):
    records: list[TableRow]
    delimiter: str = ","


def is_table(path: Path | None) -> bool:
    """Whether the file's name is that of a table. Refuses a spreadsheet's own format."""
    suffix = path.suffix.lower() if path else ""
    if suffix in _WORKBOOKS:
        raise SafeDecodeError(f"{path} names a workbook, but only CSV, TSV and JSON Lines are read and written")
    return suffix in _SUFFIXES


def read_table(path: Path) -> Table:
    """Reads a table whose first row names its columns. Rows and columns with nothing in them are passed over."""
    text = read_text(path)
    skipped_lines = 0
    if named := _NAMED_DELIMITER.match(text):
        delimiter = named[1]
        text = text[named.end() :]
        skipped_lines = 1
    else:
        delimiter = _delimiter_of(path, text)
    rows = [(line + skipped_lines, cells) for line, cells in _rows(path, text, delimiter) if "".join(cells).strip()]
    if not rows:
        raise SafeDecodeError(f"{path} is empty, but it needs a row of column names")
    (_, header), *body = rows
    names = _column_names(path, header, body)
    records = []
    for line, cells in body:
        padded = cells + [""] * (len(header) - len(cells))
        records.append(TableRow(line, {name: padded[at] for at, name in names.items()}))
    return Table(records, delimiter)


def _delimiter_of(path: Path, text: str) -> str:
    """Returns the delimiter that splits the first row into the most names."""
    if path.suffix.lower() != ".csv":
        return "\t"
    header = re.sub(r'"[^"]*"', "", text.lstrip()[:100_000]).partition("\n")[0]
    return max(_DELIMITERS, key=header.count)


def _rows(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may hold a whole document
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise SafeDecodeError(f"{path}, line {line}: a cell's quotes do not match ({error})") from None
    return rows


def _column_names(path: Path, header: list[str], body: list[tuple[int, list[str]]]) -> dict[int, str]:
    """Returns each column's name by its place. One that has cells but no name is called by its number."""
    for line, cells in body:
        if "".join(cells[len(header) :]).strip():
            raise SafeDecodeError(
                f"{path}, line {line}: the row has {len(cells)} cells, but there are {len(header)} column names; "
                "the first row must name the columns, and a cell that holds the delimiter needs quotes"
            )
    names = {}
    for at, name in enumerate(header):
        if name.strip():
            names[at] = name.strip()
        elif any("".join(cells[at : at + 1]).strip() for _, cells in body):
            names[at] = f"column {at + 1}"
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise SafeDecodeError(f"{path} has two columns that are named {repeated[0]!r}")
    return names
