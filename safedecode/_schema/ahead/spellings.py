"""The ways in which a schema might want a value that the model wrote in its own way. Each is the same value."""

import datetime
import json
from collections.abc import Collection, Iterator
from decimal import Decimal

from safedecode._values import Conventions, read_date, read_date_time, read_number, read_string_body, read_time
from ..compile.patterns import format_name
from ..compile.shapes import EnumShape, NumberShape, Shape, StringShape, spell
from .said import Said

_WORDS = {"true": b"true", "yes": b"true", "false": b"false", "no": b"false", "null": b"null", "none": b"null"}
_LITERALS = ("true", "false", "null", "none")


def meaning_of(said: Said) -> str | None:
    """Returns a value's text with its escapes undone; None if that is not sure."""
    if said.kind == "other" or not _is_utf8(said.text):
        return None
    return read_string_body(said.body) if said.kind == "string" else said.body


def spellings(said: Said, shapes: Collection[Shape], conventions: Conventions) -> Iterator[bytes]:
    """Yields JSON for the value, the closest first. Only a reading that some shape has a use for is tried."""
    text = meaning_of(said)
    if text is None:
        return
    if _may_be_string(said, text, shapes):
        yield spell(text)
        yield from _in_other_case(text, shapes)
    if word := _WORDS.get(text.strip().lower()):
        yield word
    yield from _as_number(text, shapes, conventions)
    for moment in _as_moment(text, shapes, conventions):
        yield spell(moment)


def nearest_spellings(said: Said, shapes: Collection[Shape], conventions: Conventions) -> Iterator[bytes]:
    """Yields JSON for the part of the value that the schema has room for: one half of a date with a time."""
    text = meaning_of(said)
    if text and _formats(shapes) & {"date", "time"} and (moment := read_date_time(text, conventions)):
        yield spell(moment.date().isoformat())
        yield from map(spell, _iso_spellings(moment.timetz()))


def _formats(shapes: Collection[Shape]) -> set[str | None]:
    """Returns the formats that a string may have here. None stands for a pattern that is no format."""
    patterns = (pattern for shape in shapes if isinstance(shape, StringShape) for pattern in shape.patterns)
    names = {format_name(pattern) for pattern in patterns}
    return {name and name.removesuffix("-local").removesuffix("-zoned") for name in names}


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def _may_be_string(said: Said, text: str, shapes: Collection[Shape]) -> bool:
    """A word with no quotes is a string only if it is a number, or one that the schema lists or describes."""
    if said.kind != "word":
        return True
    if text.lower() in _LITERALS:
        return False
    takes_any = any(isinstance(shape, StringShape) and shape.is_free for shape in shapes)
    return not takes_any or _is_json_number(text)


def _is_json_number(text: str) -> bool:
    try:
        return text[-1:].isdigit() and isinstance(json.loads(text), int | float)
    except ValueError:
        return False


def _in_other_case(text: str, shapes: Collection[Shape]) -> Iterator[bytes]:
    listed = {value for shape in shapes if isinstance(shape, EnumShape) for value in shape.strings}
    alike = [value for value in listed if value.casefold() == text.strip().casefold()]
    if len(alike) == 1:
        yield spell(alike[0])


def _as_number(text: str, shapes: Collection[Shape], conventions: Conventions) -> Iterator[bytes]:
    wholes = [shape.integer for shape in shapes if isinstance(shape, NumberShape)]
    listed = (value for shape in shapes if isinstance(shape, EnumShape) for value in shape.values)
    wholes += [type(value) is int for value in listed if type(value) in (int, float)]
    if not wholes:
        return
    number = read_number(text, conventions, is_whole=all(wholes))
    if number is None:
        return
    if not all(wholes):
        yield _plain(number).encode()
    yield _without_zeros(number).encode()


def _plain(number: Decimal) -> str:
    return format(number, "f")


def _without_zeros(number: Decimal) -> str:
    text = _plain(number)
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _as_moment(text: str, shapes: Collection[Shape], conventions: Conventions) -> Iterator[str]:
    """Yields ISO 8601. A pattern that is no format may ask for that too, as `^\\d{4}-\\d\\d-\\d\\d$` does."""
    formats = _formats(shapes)
    if formats & {"date", None} and (date := read_date(text, conventions)):
        yield date.isoformat()
    if formats & {"date-time", None} and (moment := read_date_time(text, conventions)):
        yield from _iso_spellings(moment)
    if formats & {"time", None} and (time := read_time(text, conventions)):
        yield from _iso_spellings(time)


def _iso_spellings(moment: datetime.datetime | datetime.time) -> Iterator[str]:
    yield moment.isoformat().replace("+00:00", "Z")
    if not (moment.second or moment.microsecond):
        yield moment.isoformat(timespec="minutes")
