"""What one request may cost, since every other request waits meanwhile. docs/vllm.md lists these."""

import contextlib
import gc
import itertools
import sys
import time
from collections.abc import Iterator

from safedecode._errors import PolicyError, SafeDecodeError

ARGUMENTS = 100
OPTION_CHARACTERS = 16_000  # all of a request's options, as JSON
ENTRIES = 256  # in all of its lists together
ENTRY_CHARACTERS = 100
SCHEMA_CHARACTERS = 64_000
PATTERN_CHARACTERS = 256
SHORTEST_DOCUMENT_BYTES = 2_000  # near the budget, every step checks an ending that may be this long
COUNTED_PROMPT_TOKENS = 4_096
PREPARATION_SECONDS = 1.0
ALLOWANCE_SECONDS = 2.0
SECONDS_EARNED_PER_TOKEN = 0.001  # some thirty times what a token usually costs

_CALLS_BETWEEN_LOOKS = 32


class Allowance:
    """The engine's time that a reply may still use. Some schemas are quick to prepare, and slow at every token."""

    __slots__ = ("_left", "_since")

    def __init__(self) -> None:
        self._left, self._since = ALLOWANCE_SECONDS, 0.0

    def resume(self) -> None:
        self._since = time.thread_time()

    def pay(self, tokens: int = 1) -> None:
        """For the work done since the last call."""
        since, self._since = self._since, time.thread_time()
        self._left = min(self._left + tokens * SECONDS_EARNED_PER_TOKEN - (self._since - since), ALLOWANCE_SECONDS)
        if self._left < 0:
            raise SafeDecodeError("it has used up its share of the engine's time")


class _OutOfTime(BaseException):
    """No `Exception`, so that the interrupted code cannot take it for a failure of its own and go on."""


@contextlib.contextmanager
def preparation_time() -> Iterator[None]:
    """Interrupts the block, at a function call, once it has used `PREPARATION_SECONDS` of this thread's time.

    Sizes alone cannot bound the work: a few lines of `allOf` and `anyOf` multiply out to any amount.
    """
    deadline, calls = time.thread_time() + PREPARATION_SECONDS, itertools.count(1)

    def look(*_: object) -> None:
        if not next(calls) % _CALLS_BETWEEN_LOOKS and time.thread_time() > deadline:
            raise _OutOfTime

    tracer, collects = sys.gettrace(), gc.isenabled()
    try:
        gc.disable()  # one full collection of a server's heap could use up the time
        sys.settrace(look)
        yield
    except _OutOfTime:
        raise PolicyError(
            f"this request's schema and lists take more than {PREPARATION_SECONDS:g} s to prepare: simplify them"
        ) from None
    finally:
        sys.settrace(tracer)
        if collects:
            gc.enable()
