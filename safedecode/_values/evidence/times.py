"""Finds a time of day in a source."""

import datetime
import re
from decimal import Decimal

from ..cldr import calendar_words, number_words
from ..times import clock_times
from .source import Extent, Source

_AROUND = 40  # characters on each side of an hour, which hold all that belongs to it


class TimeFinder:
    def __init__(self, source: Source) -> None:
        self._source = source

    def find(self, time: datetime.time, *, near: int) -> Extent | None:
        """Returns the place of the time that is nearest to an offset. Its zone is not judged."""
        time = time.replace(tzinfo=None)
        places = [place for hour in self._hours(time) for place in self._places(time, hour)]
        for locale in self._source.locales:
            for name, hour in calendar_words(locale).moments.items():
                if time == datetime.time(hour):
                    places += self._source.find(name)
        return min(places, key=lambda place: (abs(place[0] - near), -place[1]), default=None)

    def _hours(self, time: datetime.time) -> set[int]:
        """Returns the hours by which it may be named: on either clock, and the next for `quarter to`."""
        hours = {time.hour, time.hour + 1} if time.minute == 45 else {time.hour}
        return hours | {hour % 12 or 12 for hour in hours}

    def _places(self, time: datetime.time, hour: int) -> list[Extent]:
        source = self._source
        spellings = {str(hour), f"{hour:02}"}
        for language in source.languages:
            spellings |= number_words(Decimal(hour), language, ordinals=False)
        stretches = (stretch for spelling in spellings for stretch in source.find(spelling))
        return [place for stretch in stretches if (place := self._around(stretch, hour, time))]

    def _around(self, stretch: Extent, hour: int, time: datetime.time) -> Extent | None:
        """Reads the text around an hour, which is put in digits if it was in words."""
        start, end = stretch
        text = self._source.text
        head = text[max(start - _AROUND, 0) : start]
        tail = text[end : end + _AROUND]
        digits = text[start:end] if text[start].isdecimal() else str(hour)
        if re.match(r"[:.]\d\d", tail) and int(tail[1:3]) != time.minute:  # as most are, in a long log
            return None
        clocks = [
            clock
            for locale in dict.fromkeys([*self._source.locales, "en"])
            for clock in clock_times(head + digits + tail, calendar_words(locale), zones=False)
            if clock.start <= len(head) < clock.end
        ]
        clock = max(clocks, key=lambda clock: clock.end - clock.start, default=None)
        if clock is None:
            return None
        readings = [clock.time]
        if not clock.is_sure_of_half and clock.time.hour < 12:
            readings.append(clock.time.replace(hour=clock.time.hour + 12))
        if time not in readings:
            return None
        return start - len(head) + clock.start, end + clock.end - len(head) - len(digits)
