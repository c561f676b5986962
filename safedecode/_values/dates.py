"""Reads a date, alone or with a time. Where it can be read in two ways and nothing says which, it is not read."""

import calendar
import datetime
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import regex  # type: ignore[import-untyped]

from .cldr import CalendarWords, agreed_reading, field_order, locale_data
from .conventions import YEARS, Conventions
from .folding import any_of, fold
from .times import clock_times

BUDDHIST_ERA = 543  # years, by which Thailand counts ahead

_LONGEST = 100  # characters
_YEARS_AHEAD = 20  # how far in the future a year of two digits may lie, as in CLDR
_JUST_PAST = datetime.timedelta(days=31)
_COMPACT = regex.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)")


@dataclass
class _DateParts:
    numbers: list[str] = field(default_factory=list)
    months: list[int] = field(default_factory=list)
    weekdays: list[int] = field(default_factory=list)
    relatives: list[str] = field(default_factory=list)  # such as `tomorrow`


def read_date(text: str, conventions: Conventions) -> datetime.date | None:
    """Returns the date that a text stands for, or None if it may be another, or the text holds anything else."""
    folded = fold(text).strip()
    if len(folded) > _LONGEST or not (conventions.today or regex.search(r"\d", folded)):
        return None
    return agreed_reading(folded, lambda words: _date_in(folded, words, conventions), conventions)


def read_date_time(text: str, conventions: Conventions) -> datetime.datetime | None:
    """The same for a date with a time. Neither a time nor a zone is made up."""
    folded = regex.sub(r"(?<=\d)t(?=\d)", " ", fold(text).strip())
    if len(folded) > _LONGEST or not regex.search(r"\d", folded):
        return None

    def read(words: CalendarWords) -> datetime.datetime | None:
        clocks = [clock for clock in clock_times(folded, words) if not clock.is_dotted]
        if len(clocks) != 1:
            return None
        clock = clocks[0]
        date = _date_in(f"{folded[: clock.start]} {folded[clock.end :]}", words, conventions)
        return datetime.datetime.combine(date, clock.time) if date else None

    return agreed_reading(folded, read, conventions)


def numeric_readings(numbers: Sequence[str], conventions: Conventions) -> set[datetime.date]:
    """Returns the dates that two or three numbers may be. The locale chooses only among those that exist."""
    orders = ("dmy", "mdy", "ymd") if len(numbers) == 3 else ("dm", "md")
    by_order = {}
    for order in orders:
        fields = dict(zip(order, numbers, strict=True))
        if len(fields["m"]) <= 2 and (date := _date_of(fields.get("y"), int(fields["m"]), fields["d"], conventions)):
            by_order[order] = date
    if conventions.locale and len(by_order) > 1:
        own = "".join(letter for letter in field_order(conventions.locale) if letter in orders[0])
        if own in by_order:
            return {by_order[own]}
    return set(by_order.values())


def in_likeliest_year(month: int, day: int, today: datetime.date) -> datetime.date | None:
    """Returns the next such date, or the last if that has only just passed, or is nearer and in this year."""
    years = range(today.year - 1, today.year + 2)
    dates = [date for year in years if (date := _existing(year, month, day))]
    last = max((date for date in dates if date < today), default=None)
    following = min((date for date in dates if date >= today), default=None)
    if last is None or following is None:
        return following
    is_nearer = today - last < following - today
    if today - last <= _JUST_PAST or (is_nearer and last.year == today.year):
        return last
    return following


def _date_in(text: str, words: CalendarWords, conventions: Conventions) -> datetime.date | None:
    parts = _parts_of(text, words)
    if parts is None or len(parts.months) > 1 or len(parts.relatives) > 1:
        return None
    relative = parts.relatives[0] if parts.relatives else None
    if relative in words.relative_months:
        readings = _in_relative_month(parts, words.relative_months[relative], conventions.today)
    elif relative and (parts.numbers or parts.months):
        return None
    elif relative in words.relative_weeks:
        readings = _in_relative_week(parts, words.relative_weeks[relative], conventions.today)
    elif parts.months:
        readings = _named_readings(parts.numbers, parts.months[0], words, conventions)
    elif len(parts.numbers) == 1 and (compact := _COMPACT.fullmatch(parts.numbers[0])):
        readings = numeric_readings(compact.groups(), conventions)
    elif len(parts.numbers) == 3 or (len(parts.numbers) == 2 and "/" in text):  # 12.25 and 3-4 may be anything
        readings = numeric_readings(parts.numbers, conventions)
    elif conventions.today and not parts.numbers:
        readings = _relative_readings(parts, words, conventions.today)
    else:
        return None
    readings = {date for date in readings if all(date.weekday() == weekday for weekday in parts.weekdays)}
    return readings.pop() if len(readings) == 1 else None


def _parts_of(text: str, words: CalendarWords) -> _DateParts | None:
    """Takes a folded text apart. None if it holds a word that has no place in a date."""
    parts = _DateParts()
    at = 0
    while at < len(text):
        found = _part_pattern(words).match(text, at)
        if found is None:
            return None
        part = found[0]
        at = found.end()
        if part in words.months:
            parts.months.append(words.months[part])
        elif part in _relatives(words):
            parts.relatives.append(part)
        elif part in words.weekdays and not (part in words.fillers and parts.numbers):  # 日 is a day, and Sunday
            parts.weekdays.append(words.weekdays[part])
        elif part.isdecimal():
            parts.numbers.append(part)
    return parts


@functools.cache
def _relatives(words: CalendarWords) -> frozenset[str]:
    return frozenset([*words.days, *words.relative_weekdays, *words.relative_weeks, *words.relative_months])


@functools.cache
def _part_pattern(words: CalendarWords) -> Any:
    known = [*words.months, *words.weekdays, *_relatives(words), *words.fillers]
    return regex.compile(rf"{any_of(known)}|\d+|[\s,./()'\-]", regex.VERSION1)


def _named_readings(
    numbers: list[str], month: int, words: CalendarWords, conventions: Conventions
) -> set[datetime.date]:
    if locale_data(words.locale).language == "th":
        conventions = Conventions(words.locale, conventions.today)
    if len(numbers) == 1:
        readings = [_date_of(None, month, numbers[0], conventions)]
    elif len(numbers) == 2 and (len(numbers[0]) == 4 or _has_year_first(words, numbers)):
        readings = [_date_of(numbers[0], month, numbers[1], conventions)]
    elif len(numbers) == 2:
        readings = [_date_of(numbers[1], month, numbers[0], conventions)]
    else:
        readings = []
    return {date for date in readings if date}


def _has_year_first(words: CalendarWords, numbers: list[str]) -> bool:
    return len(numbers[1]) <= 2 and locale_data(words.locale).date_formats["long"].pattern.startswith("y")


def _in_relative_month(parts: _DateParts, offset: int, today: datetime.date | None) -> set[datetime.date]:
    """Reads `the 13th of next month`."""
    if today is None or parts.months or len(parts.numbers) != 1 or len(parts.numbers[0]) > 2:
        return set()
    years, month = divmod(today.month - 1 + offset, 12)
    date = _existing(today.year + years, month + 1, int(parts.numbers[0]))
    return {date} if date else set()


def _in_relative_week(parts: _DateParts, weeks: int, today: datetime.date | None) -> set[datetime.date]:
    """Reads `Tuesday next week`. A Sunday begins the week for some and ends it for others, so it is not read."""
    if today is None or len(parts.weekdays) != 1 or calendar.SUNDAY in (parts.weekdays[0], today.weekday()):
        return set()
    return {today + datetime.timedelta(days=parts.weekdays[0] - today.weekday(), weeks=weeks)}


def _relative_readings(parts: _DateParts, words: CalendarWords, today: datetime.date) -> set[datetime.date]:
    """`next Monday` is the first to come, or the one of next week. It is read where those are the same."""
    name = parts.relatives[0] if parts.relatives else ""
    if name in words.days:
        return {today + datetime.timedelta(days=words.days[name])}
    if name:
        weekday, weeks = words.relative_weekdays[name]
    elif parts.weekdays:
        weekday = parts.weekdays[0]
        weeks = None
    else:
        return set()
    ahead = weekday - today.weekday()
    if weeks is None:
        offsets = {ahead % 7, ahead % 7 or 7}
    elif weeks == 0:
        offsets = {ahead, ahead % 7}
    elif weeks > 0:
        offsets = {ahead + 7 * weeks, ahead % 7 or 7}
    else:
        offsets = {ahead + 7 * weeks, ahead % 7 - 7}
    return {today + datetime.timedelta(days=offset) for offset in offsets}


def _date_of(year: str | None, month: int, day: str, conventions: Conventions) -> datetime.date | None:
    if len(day) > 2:
        return None
    if year is None:
        return in_likeliest_year(month, int(day), conventions.today) if conventions.today else None
    full_year = _full_year(year, conventions)
    return _existing(full_year, month, int(day)) if full_year in YEARS else None


def _full_year(digits: str, conventions: Conventions) -> int:
    """Returns the Gregorian year, or 0 if the digits are none."""
    is_thai = conventions.locale is not None and locale_data(conventions.locale).language == "th"
    if len(digits) == 4:
        year = int(digits)
        return year - BUDDHIST_ERA if is_thai and year not in YEARS else year
    if len(digits) != 2 or is_thai:  # there, two digits may be of either era
        return 0
    latest = (conventions.today or datetime.date.today()).year + _YEARS_AHEAD
    return latest - (latest - int(digits)) % 100


def _existing(year: int, month: int, day: int) -> datetime.date | None:
    try:
        return datetime.date(year, month, day)
    except ValueError:
        return None
