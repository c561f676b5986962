"""Finds the cycles that a growing text ends in. It works on bytes, so tokenisation cannot hide one."""

import re
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from safedecode._forking import Forkable
from safedecode._loops.numerals import IN_DIGITS

MAX_PERIOD = 8192
_SHORTEST_NEEDLE = 8
_REACH = 32  # a needle is sought this many times its own length back
_COUNTER_DIGITS = 16  # a longer number is read as text, so that endless digits are a cycle too
_DIGIT_OR_OTHER = re.compile(rb"[0-9]|[^0-9]+")
_has_digit = re.compile(rb"[0-9]").search


class Cycle(NamedTuple):
    """From `start` on, the text repeats every `period` bytes. The guard looks at it again at length `due`."""

    start: int
    period: int
    found_at: int  # in tokens
    due: float = 0
    is_loop: bool = False


class Trace(Forkable):
    """A text and its live cycles. A token costs one short comparison for each; `scan` is bounded too."""

    _owned: ClassVar[tuple[str, ...]] = ("text",)

    def __init__(self) -> None:
        self.text = bytearray()
        self.cycles: list[Cycle] = []  # replaced and never changed, so forks may share it

    def extend(self, data: bytes) -> None:
        text = self.text
        text += data
        if self.cycles:
            self.cycles = [cycle for cycle in self.cycles if text.endswith(data, 0, len(text) - cycle.period)]

    def upcoming(self, cycle: Cycle) -> bytes:
        """The next turn of a cycle, should it go on."""
        return bytes(self.text[-cycle.period :])

    def turns(self, cycle: Cycle) -> float:
        return (len(self.text) - cycle.start) / cycle.period

    def has_due(self) -> bool:
        return any(not cycle.is_loop and cycle.due < len(self.text) for cycle in self.cycles)

    def review(self, judge: Callable[[Cycle], Cycle]) -> None:
        end = len(self.text)
        self.cycles = [judge(cycle) if not cycle.is_loop and cycle.due < end else cycle for cycle in self.cycles]

    def scan(self, tokens: int) -> None:
        """Add the cycles that have come round twice.

        The nearest earlier copy of the last few bytes gives the shortest candidate period. Any longer period
        must repeat more bytes than that, so the needle grows with each candidate, and a handful of searches
        covers everything from one character to whole pages.
        """
        text, end = self.text, len(self.text)
        size = max([_SHORTEST_NEEDLE, *(end - cycle.start - cycle.period + 1 for cycle in self.cycles)])
        while size <= MAX_PERIOD and size < end:
            reach = min(size * _REACH, MAX_PERIOD)
            copy = text.rfind(text[-size:], max(end - size - reach, 0), end - 1)
            period = end - size - copy if copy >= 0 else reach
            if copy >= 0 and text.endswith(text[-period:], 0, end - period):
                start = self._start_of(period)
                self.cycles = [*self.cycles, Cycle(start, period, tokens)]
                size = end - start - period
            size = max(size + 1, period + (copy >= 0))
            if copy < 0 and reach == MAX_PERIOD:
                break

    def _start_of(self, period: int) -> int:
        text, start, step = self.text, len(self.text) - 2 * period, 64
        while step:
            if step <= start and text[start - step : start] == text[start - step + period : start + period]:
                start, step = start - step, step * 2
            else:
                step //= 2
        return start


class NumberlessTrace(Trace):
    """The text with "0" for every number, in which "Step 7: wait. Step 8: wait." is a cycle."""

    _owned = ("text", "numbers")

    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[int] = []
        self.last_number_at = -MAX_PERIOD
        self.digits = 0  # of the number being read

    def extend(self, data: bytes) -> None:
        data = IN_DIGITS.get(data, data)
        if not _has_digit(data):
            self.digits = 0
            super().extend(data)
            return
        for part in _DIGIT_OR_OTHER.findall(data):
            self.digits = self.digits + 1 if part.isdigit() else 0
            if self.digits == 1:
                self.numbers.append(int(part))
                self.last_number_at = len(self.text)
                super().extend(b"0")
            elif 1 < self.digits <= _COUNTER_DIGITS:
                self.numbers[-1] = self.numbers[-1] * 10 + int(part)
            elif not self.digits:
                super().extend(part)

    def scan(self, tokens: int) -> None:
        if len(self.text) - self.last_number_at < MAX_PERIOD // 8:
            super().scan(tokens)

    def counting_turns(self, cycle: Cycle, most: int) -> int:
        """For how many of the last turns, up to `most`, each number has stood still or moved by a fixed step."""
        numbers, width = self.numbers, self.upcoming(cycle).count(b"0")
        last = len(numbers) - 1 - bool(self.digits)
        first = max(last - most * width, 2 * width - 1)
        at = last
        while at > first and numbers[at] - numbers[at - width] == numbers[at - width] - numbers[at - 2 * width]:
            at -= 1
        return (last - at) // width + 2
