"""Counting work, for a host that must bound what a client's schema costs, and may not look at a clock."""

import math
import threading
from typing import Self

from safedecode._base import SafeDecodeError


class TooMuchWorkError(SafeDecodeError):
    """No `ValueError`, which the interrupted code would take for a text that does not fit."""


class _WorkLeft(threading.local):
    left: float = math.inf


_meter = _WorkLeft()


class WorkLimit:
    """Interrupts the block once it has done `units` of work, each very roughly a microsecond's. Cached work is free."""

    def __init__(self, units: float) -> None:
        self.left = units

    def __enter__(self) -> Self:
        self._outer = _meter.left
        _meter.left = self.left
        return self

    def __exit__(self, *_: object) -> None:
        self.left = _meter.left
        _meter.left = self._outer


def spend(units: int) -> None:
    _meter.left -= units
    if _meter.left < 0:
        raise TooMuchWorkError("the schema takes too much work to compile or to follow: simplify it")
