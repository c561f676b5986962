"""Finds loops with no period: a few sentences or items, shuffled for ever."""

import re
from typing import NamedTuple

from safedecode._forking import Forkable


class Gauge(NamedTuple):
    window: int  # bytes compared
    reach: int  # how far back
    checks: int  # how many of the last checks count
    fresh: int  # how many of those may have found new text
    passage: int = 0  # bytes that are a loop by themselves, if said for the third time


# A refrain is stale, but the verses between are fresh, so the checks span more than any chorus.
TEXT = Gauge(window=16, reach=1024, checks=20, fresh=3, passage=72)
# Data may draw on a few values for a long time.
DATA = Gauge(window=64, reach=8192, checks=96, fresh=0)
_WORN_CHECKS = 6  # the last checks in a row that found text said twice before
_PASSAGE_REACH = 4096
_VERSE = re.compile(rb"[^\n]\n[^\n]")  # lines with no blank between them: a chorus, or a list


class Staleness(Forkable):
    def __init__(self, gauge: Gauge) -> None:
        self.gauge = gauge
        self._due = 0
        self.reset()

    def reset(self) -> None:
        self._fresh: tuple[int, ...] = ()  # the numbers of the last checks that found new text
        self._checks = self._worn = 0

    def check(self, text: bytearray, patience: float) -> int:
        """If the text has gone stale, how far back its end was last said; otherwise 0."""
        end, gauge = len(text), self.gauge
        if end < self._due:
            return 0
        self._due = end + gauge.window * 3 // 4
        self._checks += 1
        tail, first = text[-gauge.window :], max(end - gauge.reach, 0)
        copy = text.rfind(tail, first, end - 1)
        if copy < 0:
            self._fresh, self._worn = (*self._fresh, self._checks)[-gauge.fresh - 1 :], 0
            return 0
        self._worn = self._worn + 1 if text.rfind(tail, first, copy + len(tail) - 1) >= 0 else 0
        stale_checks = self._checks - (self._fresh[0] if len(self._fresh) > gauge.fresh else 0)
        is_stale = self._worn >= _WORN_CHECKS and stale_checks >= gauge.checks * patience
        if is_stale:
            return end - len(tail) - copy
        return _third_telling(text, round(gauge.passage * patience)) if gauge.passage and self._worn > 2 else 0


def _third_telling(text: bytearray, size: int) -> int:
    """If the last `size` bytes have been said twice before, however long ago, how far back the last time was."""
    passage, first = text[-max(size, 1) :], max(len(text) - _PASSAGE_REACH, 0)
    if _VERSE.search(passage):
        return 0
    copy = text.rfind(passage, first, len(text) - len(passage))
    return len(text) - len(passage) - copy if copy > 0 and text.rfind(passage, first, copy) >= 0 else 0
