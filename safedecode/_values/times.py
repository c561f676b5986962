"""Reads a time of day, on either clock."""

import datetime
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]

from safedecode._languages import LANGUAGES, ListName, in_all_languages, load_language
from .cldr import CalendarWords, DayPeriod, agreed_reading
from .conventions import Conventions
from .folding import any_of, fold

_LONGEST = 100  # characters
_LEEWAY = 2  # hours, by which people stretch an evening
_ZONE = r"z|(?:utc|gmt)?[-+]\d\d(?::?\d\d)?|(?:utc|gmt)(?:[-+]\d)?"
_OFFSET = regex.compile(r"([-+])(\d\d?):?(\d\d)?")


class ClockTime(NamedTuple):
    """A time in a folded text."""

    time: datetime.time
    start: int
    end: int
    is_sure_of_half: bool  # of the day: `5:30` might be in the afternoon
    is_dotted: bool  # and has nothing else to show that it is a time: `10.30` may be a price, or part of a date


def read_time(text: str, conventions: Conventions) -> datetime.time | None:
    """Returns the time that a text stands for, or None if it holds anything else. `5:30` is in the morning."""
    folded = fold(text).strip()
    if len(folded) > _LONGEST:
        return None

    def read(words: CalendarWords) -> datetime.time | None:
        if folded in words.moments:
            return datetime.time(words.moments[folded])
        whole = (clock for clock in clock_times(folded, words) if (clock.start, clock.end) == (0, len(folded)))
        return next((clock.time for clock in whole), None)

    return agreed_reading(folded, read, conventions)


def clock_times(text: str, words: CalendarWords, *, zones: bool = True) -> Iterator[ClockTime]:
    """Yields each time in a folded text. Without `zones`, the end of `10:00-11:00` is a time and not an offset."""
    for found in _clock_pattern(words, zones).finditer(text):
        period = found["after"] or found["before"]
        is_marked = bool(period or found["hour_word"] or found["part"])
        if not (is_marked or found["mark"]):
            continue
        time = _time_of(found, words.periods.get(period))
        if time is not None:
            is_dotted = found["mark"] == "." and not is_marked
            is_sure = bool(period) or found["hour"].startswith("0")
            yield ClockTime(time, found.start(), found.end(), is_sure, is_dotted)


@functools.cache
def _clock_pattern(words: CalendarWords, zones: bool) -> Any:
    period = any_of(words.periods)
    hour_word = rf"\ ?(?P<hour_word>{any_of(_unit_words('hours'))})"
    minute_word = any_of(_unit_words("minutes"))
    second_word = any_of(_unit_words("seconds"))
    half = "|".join(_unit_words("half_hour"))
    part = "|".join(map(regex.escape, _hour_parts()))
    zone = rf"(?:\ ?(?P<zone>{_ZONE})\b)?" if zones else ""
    pattern = rf"""
        (?:(?P<before>{period})\.?\ ?)?
        (?:(?P<part>{part})\ )?
        (?<!\d|\d[:.])(?P<hour>\d\d?)(?!\d)
        (?:
            (?P<mark>[:.])(?P<minute>\d\d)(?:(?P=mark)(?P<second>\d\d)(?:[.,](?P<fraction>\d{{1,6}}))?)?(?![:.]?\d)
            (?:{hour_word}\.?)?
        |
            {hour_word}
            (?:\ ?(?P<minute>\d\d|\d(?=\ ?{minute_word}))(?!\d)(?:\ ?{minute_word})?)?
            (?:\ ?(?P<second>\d\d?)\ ?{second_word})?
            (?P<half>\ ?(?:{half}))?
        )?
        (?:\ ?(?P<after>{period})\.?)?
        {zone}
    """
    return regex.compile(pattern, regex.VERBOSE | regex.VERSION1)


def _unit_words(name: ListName) -> list[str]:
    """Returns them for every language, since none of them means something else in another."""
    return [fold(word) for word in in_all_languages(name)]


@functools.cache
def _hour_parts() -> dict[str, int]:
    return {words: minutes for code in LANGUAGES for words, minutes in load_language(code).hour_parts.items()}


def _time_of(found: Any, periods: list[DayPeriod] | None) -> datetime.time | None:
    parts = found.groupdict()
    hour: int | None = int(parts["hour"])
    if periods:
        hour = _hour_in(int(parts["hour"]), periods)
    if hour is None or (parts["minute"] and (parts["part"] or parts["half"])):
        return None
    if (parts.get("zone") or "").startswith("-") and not parts["second"]:  # 10:00-11:00 is more likely a range
        return None
    minute = 30 if parts["half"] else int(parts["minute"] or 0)
    if parts["part"]:
        hour, minute = divmod(60 * hour + _hour_parts()[parts["part"]], 60)
    microsecond = int((parts["fraction"] or "").ljust(6, "0"))
    try:
        return datetime.time(hour, minute, int(parts["second"] or 0), microsecond, _zone_of(parts.get("zone")))
    except ValueError:
        return None


def _hour_in(hour: int, periods: list[DayPeriod]) -> int | None:
    """Returns the hour on the 24-hour clock, unless the periods have room for both of its readings, or neither."""
    readings = [hour % 12, hour % 12 + 12] if 1 <= hour <= 12 else [hour]
    is_half_day = any(end - start >= 12 for start, end in periods)
    for leeway in (0,) if is_half_day else (0, _LEEWAY):
        fitting = {
            reading
            for reading in readings
            for start, end in periods
            if (reading - start + leeway) % 24 < end - start + 2 * leeway
        }
        if len(fitting) == 1:
            return fitting.pop()
    return None


def _zone_of(text: str | None) -> datetime.timezone | None:
    if not text:
        return None
    found = _OFFSET.search(text)
    if found is None:
        return datetime.UTC
    sign, hours, minutes = found.groups()
    if int(minutes or 0) >= 60:
        raise ValueError(f"{text!r} is no offset")
    return datetime.timezone(datetime.timedelta(hours=int(sign + hours), minutes=int(sign + (minutes or "0"))))
