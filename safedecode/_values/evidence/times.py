"""Finds a time of day in a source."""

import datetime
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property

from ..cldr import CalendarWords, calendar_words, number_words
from ..times import ClockTime, clock_times
from .source import Extent, Source

_AROUND = 40  # characters on each side of an hour, which hold all that belongs to it
_HOURS_IN_WORDS = range(1, 25)


class TimeFinder:
    def __init__(self, source: Source) -> None:
        self._source = source

    def find(self, time: datetime.time, *, near: int) -> Extent | None:
        """Returns the place of the time that is nearest to an offset. Its zone is not judged."""
        time = time.replace(tzinfo=None)
        places = self._in_digits.get(time) or self._in_words.get(time, [])
        return min(places, key=lambda place: abs(place[0] - near), default=None)

    @cached_property
    def _words(self) -> list[CalendarWords]:
        return [calendar_words(locale) for locale in dict.fromkeys([*self._source.locales, "en"])]

    @cached_property
    def _in_digits(self) -> dict[datetime.time, list[Extent]]:
        return _by_time(self._clocks_in(self._source.text))

    @cached_property
    def _in_words(self) -> dict[datetime.time, list[Extent]]:
        source = self._source
        clocks: list[ClockTime] = []
        for hour in _HOURS_IN_WORDS:
            for language in source.languages:
                for spelling in number_words(Decimal(hour), language, ordinals=False):
                    clocks += (clock for place in source.find(spelling) for clock in self._around(place, hour))
        for words in self._words:
            for name, hour in words.moments.items():
                clocks += (ClockTime(datetime.time(hour), *place, True, False) for place in source.find(name))
        return _by_time(clocks)

    def _around(self, place: Extent, hour: int) -> Iterator[ClockTime]:
        """Reads the text around an hour in words, as if that were in digits."""
        start, end = place
        head = self._source.text[max(start - _AROUND, 0) : start]
        tail = self._source.text[end : end + _AROUND]
        digits = str(hour)
        for clock in self._clocks_in(head + digits + tail):
            if clock.start <= len(head) < clock.end:
                beyond = clock.end - len(head) - len(digits)
                yield clock._replace(start=start - len(head) + clock.start, end=end + beyond)

    def _clocks_in(self, text: str) -> list[ClockTime]:
        """Where two languages read the same time, the one that reads more of it counts."""
        clocks = [clock for words in self._words for clock in clock_times(text, words, zones=False)]
        longest: list[ClockTime] = []
        for clock in sorted(clocks, key=lambda clock: (clock.start, -clock.end)):
            if not longest or clock.end > longest[-1].end:
                longest.append(clock)
        return longest


def _by_time(clocks: list[ClockTime]) -> dict[datetime.time, list[Extent]]:
    places: dict[datetime.time, list[Extent]] = {}
    for time, start, end, is_sure_of_half, _ in clocks:
        places.setdefault(time, []).append((start, end))
        if not is_sure_of_half and time.hour < 12:
            places.setdefault(time.replace(hour=time.hour + 12), []).append((start, end))
    return places
