"""Finds a date in a source: in digits, by its month's name, or by how far it is from today."""

import datetime
import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

import regex  # type: ignore[import-untyped]

from safedecode._languages import in_all_languages
from ..cldr import CalendarWords, calendar_words, locale_groups, number_words
from ..dates import BUDDHIST_ERA, in_likeliest_year, numeric_readings
from ..folding import any_of, fold
from .source import Extent, Source

# The look-ahead finds dates that overlap, as in a range.
_NUMERIC = re.compile(r"(?<![0-9])(?=(([0-9]{4}|[0-9]{1,2})([-/. ]) ?([0-9]{1,2})\3 ?([0-9]{4}|[0-9]{1,2}))(?![0-9]))")
_YEARLESS = re.compile(r"(?<![0-9/.])([0-9]{1,2})(?:/|\.(?=[0-9]+\.))([0-9]{1,2})(?![0-9]|[/.][0-9])")
_YEAR = re.compile(r"[0-9]{4}(?![0-9])|[0-9]{2}(?![0-9]|:[0-9]| ?[ap]\.?m\b)")
_YEAR_BEFORE = regex.compile(r"(?r)(?<!\d)\d{4}")
_RANGE_TO_DAY = re.compile(r"\.? ?(?:-|\w{1,7}) ?[0-9]{1,2}(?![0-9])")
_FORTNIGHT = 14
_MOST_DAYS = 365  # that are counted from today


class DateFinder:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._today = source.conventions.today

    def find(self, date: datetime.date) -> Extent | None:
        """Returns the place that says the most about a date, if the source does not contradict it there."""
        source = self._source
        extent = self._in_digits.get(date) or source.first([f"{date.year:04}{date:%m%d}", f"{date:%d%m}{date.year}"])
        if extent:
            return extent
        for locale in dict.fromkeys(locale for group in locale_groups(source.conventions) for locale in group):
            if extent := self._by_month(date, calendar_words(locale)):
                return extent
        for locale in source.locales:
            words = calendar_words(locale)
            if extent := self._from_today(date, words) or self._by_day(date, words):
                return extent
        return None

    @cached_property
    def _in_digits(self) -> dict[datetime.date, Extent]:
        conventions = self._source.conventions
        places: dict[datetime.date, Extent] = {}
        seen = set()
        for found in _NUMERIC.finditer(self._source.text):
            numbers = found.group(2, 4, 5)
            is_date = found[3] != " " or any(len(number) == 4 for number in numbers)
            if is_date and numbers not in seen:
                seen.add(numbers)
                for date in numeric_readings(numbers, conventions):
                    places.setdefault(date, found.span(1))
        for found in _YEARLESS.finditer(self._source.text):
            for date in numeric_readings(found.groups(), conventions):
                places.setdefault(date, found.span())
        return places

    def _by_month(self, date: datetime.date, words: CalendarWords) -> Extent | None:
        yearless = None
        for start, end in self._days_of_month(date, words):
            year = self._year_beside(start, end, words)
            if year is None:
                yearless = yearless or (start, end)
            elif self._source.text[year[0] : year[1]] in _year_spellings(date.year):
                return min(start, year[0]), max(end, year[1])
        return yearless if yearless and self._is_likely_year(date) else None

    def _days_of_month(self, date: datetime.date, words: CalendarWords) -> Iterator[Extent]:
        """Yields each place where the date's day stands beside its month's name."""
        source = self._source
        for start, end in self._month_places(date.month, words):
            before, after = _gap_edges(source.text, start, end, words)
            for day in self._day_spellings(date.day):
                if source.has(day, before - len(day)):
                    yield before - len(day), end
                # In `3 March 18`, the day is the first number.
                if source.has(day, after) and not self._follows_day(before, start):
                    yield start, self._past_mark(after + len(day))

    def _follows_day(self, gap_start: int, month_start: int) -> bool:
        text = self._source.text
        has_day = re.search(r"(?<![0-9:/.])[0-9]{1,2}\Z", text[max(gap_start - 3, 0) : gap_start]) is not None
        return has_day and text[gap_start:month_start] in ("", " ", "-", "/", ". ")

    def _month_places(self, month: int, words: CalendarWords) -> list[Extent]:
        names = (name for name, number in words.months.items() if number == month)
        return [place for name in names for place in self._source.find(name)]

    def _day_spellings(self, day: int) -> list[str]:
        in_words = (word for language in self._source.languages for word in _day_words(day, language))
        return [str(day), f"{day:02}", *in_words]

    def _past_mark(self, at: int) -> int:
        mark = _ordinal_mark().match(self._source.text, at)
        return int(mark.end()) if mark else at

    def _year_beside(self, start: int, end: int, words: CalendarWords) -> Extent | None:
        text = self._source.text
        before, after = _gap_edges(text, start, end, words)
        following = _YEAR.match(text, after)
        preceding = _YEAR_BEFORE.match(text, 0, before)
        is_month_first = not text[start].isdecimal() or not text[start:end].isascii()
        if following and (len(following[0]) == 4 or (after - end <= 2 and not preceding)):
            return following.span()
        if preceding and is_month_first:
            return preceding.start(), preceding.end()
        return None

    def _is_likely_year(self, date: datetime.date) -> bool:
        """Whether a date that is written with no year may be in this one: today says so, or the source names it."""
        today = self._today
        if today and (date.year == today.year or date == in_likeliest_year(date.month, date.day, today)):
            return True
        if today and datetime.timedelta(0) <= date - today <= datetime.timedelta(days=365):
            return True
        return self._source.first([str(date.year)]) is not None

    def _from_today(self, date: datetime.date, words: CalendarWords) -> Extent | None:
        if self._today is None:
            return None
        source = self._source
        days = (date - self._today).days
        for name, offset in words.days.items():
            longer = [other for other in words.days if name in other and other != name]  # `day after tomorrow`
            for start, end in source.find(name) if offset == days else ():
                if not any(source.has(other, start - other.index(name)) for other in longer):
                    return start, end
        names = self._spans_of_days(days, words.locale)
        if 0 <= days < _FORTNIGHT:
            # A short name is too often another word: `sat`, `sun`.
            weekday_names = [name for name, weekday in words.weekdays.items() if weekday == date.weekday()]
            names.append(max(weekday_names, key=len))
        for name, (weekday, weeks) in words.relative_weekdays.items():
            if weekday == date.weekday() and abs(days - 7 * weeks) < 7:
                names.append(name)
        return source.first(names)

    def _spans_of_days(self, days: int, locale: str) -> list[str]:
        """Returns spellings such as `in 3 days` and `two weeks ago`."""
        from babel.dates import format_timedelta

        if not days or abs(days) > _MOST_DAYS:
            return []
        counts = [abs(days)]
        if days % 7 == 0:
            counts.append(abs(days) // 7)
        spellings = []
        for count in counts:
            span = datetime.timedelta(days=days)
            # Babel takes the largest unit of which there are `threshold` or more.
            text = fold(format_timedelta(span, threshold=count, add_direction=True, locale=locale))
            in_words = (word for each in self._source.languages for word in number_words(Decimal(count), each))
            if str(count) in text:
                spellings += [text, *(text.replace(str(count), word) for word in in_words)]
        return spellings

    def _by_day(self, date: datetime.date, words: CalendarWords) -> Extent | None:
        """Finds a day that leaves its month unsaid: `the 6th`, or an end of `3-6 March`."""
        source = self._source
        is_named = bool(self._month_places(date.month, words)) and self._is_likely_year(date)
        if not (is_named or self._is_likely_month(date, words)):
            return None
        for start, end in source.find(str(date.day)):
            before, after = _gap_edges(source.text, start, end, words)
            if any(source.has(name, after) or source.has(name, before - len(name)) for name in words.months):
                continue
            is_in_range = _RANGE_TO_DAY.match(source.text, end) or _range_from_day().match(source.text, 0, start)
            if self._past_mark(end) > end or (is_named and is_in_range):
                return start, self._past_mark(end)
        return None

    def _is_likely_month(self, date: datetime.date, words: CalendarWords) -> bool:
        today = self._today
        if today is None:
            return False
        months = 12 * (date.year - today.year) + date.month - today.month
        named = [offset for name, offset in words.relative_months.items() if self._source.first([name])]
        if named:
            return months in named
        return months == 0 or (months == 1 and date.day < today.day)


def _year_spellings(year: int) -> set[str]:
    return {spelling for each in (year, year + BUDDHIST_ERA) for spelling in (str(each), f"{each % 100:02}")}


@functools.cache
def _day_words(day: int, language: str) -> list[str]:
    spellings = number_words(Decimal(day), language)
    return sorted(spellings | {spelling.replace("-", " ") for spelling in spellings})


def _gap_edges(text: str, start: int, end: int, words: CalendarWords) -> Extent:
    """Widens an extent by the punctuation and the fillers on each side of it."""
    before, after = _gap_patterns(words)
    return before.match(text, 0, start).start(), after.match(text, end).end()


@functools.cache
def _gap_patterns(words: CalendarWords) -> tuple[Any, Any]:
    gap = rf"(?:[\s,./'\-]|{any_of(words.fillers)}){{0,8}}"
    return regex.compile(f"(?r){gap}", regex.VERSION1), regex.compile(gap, regex.VERSION1)


@functools.cache
def _ordinal_mark() -> Any:
    """Matches what follows the 4 in `4th` or `4日`."""
    marks = "|".join(in_all_languages("ordinal_marks"))
    signs = "|".join(in_all_languages("day_signs"))
    return regex.compile(fold(rf"(?:{marks})\b|{signs}"))


@functools.cache
def _range_from_day() -> Any:
    """Matches backwards what comes before the 6 in `4th to 6 March`."""
    marks = "|".join(in_all_languages("ordinal_marks"))
    words = "|".join(in_all_languages("range_words"))
    return regex.compile(rf"(?r)(?<!\d)\d\d?(?:{marks})? ?(?:-|{words}) ?")
