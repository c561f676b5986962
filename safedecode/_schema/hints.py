"""How a value is written, in plain words for a prompt, and whether a second attempt wrote what the first one meant.

A mask overrules a value for its spelling (`March 3` for a date) or for its meaning (`0.46` for an integer, `null`).
Only spelling is worth asking for again. Told how to write what it cannot write, a model would willingly invent.
"""

import calendar
import re
import unicodedata
from collections.abc import Collection, Iterator

from safedecode._reading import JsonPath
from safedecode._schema.compile.formats import format_name
from safedecode._schema.compile.graph import shapes_at
from safedecode._schema.compile.shapes import ArrayShape, Node, NumberShape, ObjectShape, Shape, StringShape
from safedecode._schema.schema import Schema

_MOST_HINTS = 40
_FORMATS = {
    "date": "a date in the form YYYY-MM-DD",
    "time": "a time on the 24-hour clock, in the form HH:MM:SS",
    "date-time": "a date and time in the form YYYY-MM-DDTHH:MM:SS",
    "duration": "an ISO 8601 duration in the form PnDTnHnM",
    "email": "a bare email address",
    "uri": "a whole URL, with its scheme",
}
_NUMBER = "a plain number, with no quotes, thousands separators, currency sign or unit"
_IS_NO_SCALAR = re.compile(r'null|None|true|false|[\[\]{},]|"["\s,}\]]|$')
_IS_PLAIN_NUMBER = re.compile(r"[-+\d.eE]+")
_RUNS = re.compile(r"\d+|[^\W\d_]+")


def how_to_spell(schema: Schema, path: JsonPath, wanted: str) -> str | None:
    """None unless the value that the model began as `wanted` may only have been spelt another way."""
    shapes = shapes_at(schema.compiled.graph.root, path)
    words = _words(shapes)
    is_number = any(isinstance(shape, NumberShape) for shape in shapes)
    has_no_room = _IS_NO_SCALAR.match(wanted) or (is_number and _IS_PLAIN_NUMBER.fullmatch(wanted))
    return None if has_no_room or (wanted == '"' and not is_number) else words


def hint(path: JsonPath, words: str) -> str:
    key = next((step for step in reversed(path) if isinstance(step, str)), None)
    subject = "the answer" if key is None else f'"{key}"'
    return f"Write {'each item of ' * (bool(path) and isinstance(path[-1], int))}{subject} as {words}."


def all_hints(schema: Schema) -> list[str]:
    hints = dict.fromkeys(_hints_below(schema.compiled.graph.root, (), set()))
    return [] if schema.bare else list(hints)[:_MOST_HINTS]


def is_respelling(value: str, wanted: str, source: str) -> bool:
    """Whether `value` is what the model had begun to write as `wanted`, going by that and by the prompt's text."""
    is_whole, wanted, runs = '"' in wanted[1:], wanted.strip('" ').casefold(), _runs(value)
    begun, source, date = _runs(wanted), source.casefold(), re.search(r"\d{4}-(0[1-9]|1[0-2])-(\d\d)", value)
    # A day or an hour that the model never had is made up.
    near = re.findall(rf"(?s).{{0,16}}{re.escape(wanted)}.{{0,16}}", source) if date and wanted else []
    if (is_whole and any(map(int, re.findall(r"\d+", value)[len(begun) :]))) or (
        date and near and date[2].lstrip("0") not in _runs(" ".join(near))
    ):
        return False
    if begun and all(any(run.startswith(part) or (part.isdigit() and part in run) for run in runs) for part in begun):
        return True
    if date and len(wanted) >= len("may") and calendar.month_name[int(date[1])].casefold().startswith(wanted):
        return True
    if wanted and unicodedata.category(wanted[0]) == "Sc":
        return True
    # It was copying a passage, such as "mars 2025" or "EUR 1 200", whose number the value holds.
    passages = re.findall(rf"(?<!\w){re.escape(wanted)}[^\d\n]{{0,12}}(\d+(?:[, ]\d{{3}}\b)*)", source)
    return any(re.sub(r"\D", "", number).lstrip("0") in runs for number in passages)


def _runs(text: str) -> list[str]:
    return [run.lstrip("0") or run for run in _RUNS.findall(text.casefold())]


def _words(shapes: Collection[Shape]) -> str | None:
    if any(isinstance(shape, NumberShape) for shape in shapes):
        return _NUMBER
    patterns = [shape.patterns[0] for shape in shapes if isinstance(shape, StringShape) and shape.patterns]
    if not patterns:
        return None
    if name := format_name(pattern := min(patterns, key=lambda pattern: pattern.source)):
        return _FORMATS.get(name, f"text in the {name} format")
    return f"text that matches the regular expression {pattern.source}"


def _hints_below(node: Node, path: JsonPath, entered: set[Shape]) -> Iterator[str]:
    if words := _words(node.shapes):
        yield hint(path, words)
    for shape in node.shapes:
        if isinstance(shape, ArrayShape | ObjectShape) and shape not in entered:
            entered.add(shape)
            for step, child in shape.listed if isinstance(shape, ObjectShape) else [(0, shape.rest)]:
                yield from _hints_below(child, (*path, step), entered)
