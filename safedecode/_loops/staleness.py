"""Finds loops with no period: a few sentences or items, shuffled for ever."""

import re
from typing import NamedTuple

from safedecode._forking import Forkable


class Gauge(NamedTuple):
    window: int  # bytes compared
    step: int  # bytes from one check to the next
    reach: int  # how far back a window is sought
    worn: int  # bytes in a row that must have been said twice before
    checks: int  # in verse, strings and data, how many of the last checks must also have found little that is new
    fresh: int  # how many of those may have


# A chorus is worn, but the verses between are fresh, so the checks span more than any chorus.
TEXT = Gauge(window=20, step=12, reach=4096, worn=72, checks=20, fresh=3)
# Data may draw on a few values for a long time.
DATA = Gauge(window=64, step=48, reach=8192, worn=320, checks=96, fresh=0)
_VERSE = re.compile(rb"[^\n]\n[^\n]")  # lines with no blank between them: a song, or a list


class Staleness(Forkable):
    def __init__(self, gauge: Gauge) -> None:
        self.gauge = gauge
        self._due = 0
        self.reset()

    def reset(self) -> None:
        self._fresh: tuple[int, ...] = ()  # the numbers of the last checks that found new text
        self._checks = 0
        self._worn_from: int | None = None

    def check(self, text: bytearray, patience: float, *, in_prose: bool) -> int:
        """If the text has gone stale, how far back its end was last said; otherwise 0."""
        end, gauge = len(text), self.gauge
        if end < self._due:
            return 0
        self._due = end + gauge.step
        self._checks += 1
        tail, first = text[-gauge.window :], max(end - gauge.reach, 0)
        copy = text.rfind(tail, first, end - 1)
        if copy < 0:
            self._fresh = (*self._fresh, self._checks)[-gauge.fresh - 1 :]
        if copy < 0 or text.rfind(tail, first, copy + len(tail) - 1) < 0:
            self._worn_from = None
            return 0
        if self._worn_from is None:
            self._worn_from = end - len(tail)
        if end - self._worn_from < gauge.worn * patience:
            return 0
        may_be_refrain = gauge is DATA or not in_prose or _VERSE.search(text[-2 * gauge.worn :])
        stale_checks = self._checks - (self._fresh[0] if len(self._fresh) > gauge.fresh else 0)
        return 0 if may_be_refrain and stale_checks < gauge.checks * patience else end - len(tail) - copy
