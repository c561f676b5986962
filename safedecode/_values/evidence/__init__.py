"""Where in a source each value of a document stands. A value is spelt in its usual ways, and those are sought."""

import datetime
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from safedecode._reading import JsonPath, to_pointer
from ..conventions import Conventions
from .dates import DateFinder
from .numbers import NumberFinder
from .source import Extent, Source
from .texts import TextFinder
from .times import TimeFinder

_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_TIME = re.compile(r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)?", re.ASCII)
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d{0,30})(?:\.\d{1,30})?", re.ASCII)
_NEAR = 24  # characters, between a date and a time that are shown as one


class Evidence(NamedTuple):
    places: dict[str, tuple[int, int]]  # by pointer, the start and end in the source's characters
    ungrounded: list[str]


def find_evidence(data: object, source: str, conventions: Conventions) -> Evidence:
    """Seeks each string and number of plain JSON data. Nulls, booleans and blank strings are not judged."""
    finder = _ValueFinder(Source(source, conventions))
    evidence = Evidence({}, [])
    for path, value in _judged_values(data):
        if place := finder.find(value):
            evidence.places[to_pointer(path)] = place
        else:
            evidence.ungrounded.append(to_pointer(path))
    return evidence


def _judged_values(data: object) -> Iterator[tuple[JsonPath, str | Decimal]]:
    pending: list[tuple[JsonPath, object]] = [((), data)]  # a document may nest deeper than Python recurses
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [((*path, key), item) for key, item in value.items()][::-1]
        elif isinstance(value, list):
            pending += [((*path, index), item) for index, item in enumerate(value)][::-1]
        elif isinstance(value, str):
            if value.strip():
                yield path, value
        elif value is None or isinstance(value, bool):
            continue
        elif isinstance(value, int | float | Decimal):
            yield path, Decimal(str(value))
        else:
            raise TypeError(
                f"evidence is found for plain JSON data, got {type(value).__name__} at {to_pointer(path)!r}"
            )


class _ValueFinder:
    """Sends each value to the finder for its kind."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._texts = TextFinder(source)
        self._numbers = NumberFinder(source, self._texts)
        self._dates = DateFinder(source)
        self._times = TimeFinder(source)
        self._known: dict[str | Decimal, Extent | None] = {}

    def find(self, value: str | Decimal) -> Extent | None:
        """Returns a place in the original text."""
        if value not in self._known:
            extent = self._numbers.find(value) if isinstance(value, Decimal) else self._find_string(value)
            self._known[value] = extent and self._source.original(extent)
        return self._known[value]

    def _find_string(self, value: str) -> Extent | None:
        if _DECIMAL.fullmatch(value):
            number = self._numbers.find(Decimal(value))
            return number or self._texts.find_digits(value)
        try:
            if _DATE.fullmatch(value):
                return self._dates.find(datetime.date.fromisoformat(value))
            if _TIME.fullmatch(value):
                return self._times.find(datetime.time.fromisoformat(value), near=0)
            if _DATE.match(value) and _TIME.fullmatch(value, len("2024-12-25T")):
                return self._find_moment(datetime.datetime.fromisoformat(value))
        except ValueError:  # it only looks like one
            pass
        return self._texts.find(value)

    def _find_moment(self, moment: datetime.datetime) -> Extent | None:
        """Both the date and the time must be there. Where they stand apart, the place is the date's."""
        date = self._dates.find(moment.date())
        time = date and self._times.find(moment.time(), near=date[0])
        if not (date and time):
            return None
        starts, ends = zip(date, time, strict=True)
        if max(starts) - min(ends) > _NEAR:
            return date
        return min(starts), max(ends)
