"""What one request may cost, since every other request waits meanwhile. docs/vllm.md lists these."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator

from safedecode._errors import PolicyError

ARGUMENTS = 100
OPTION_CHARACTERS = 16_000  # all of a request's options, as JSON
ENTRIES = 256  # in all of its lists together
ENTRY_CHARACTERS = 100
SCHEMA_CHARACTERS = 64_000
PATTERN_CHARACTERS = 256
SHORTEST_DOCUMENT_BYTES = 2_000  # near the budget, every step checks an ending that may be this long
COUNTED_PROMPT_TOKENS = 8_192
PREPARATION_SECONDS = 0.5

_CALLS_BETWEEN_LOOKS = 32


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

    tracer = sys.gettrace()
    try:
        sys.settrace(look)
        yield
    except _OutOfTime:
        raise PolicyError(
            f"this request's schema and lists take more than {PREPARATION_SECONDS} s to prepare: simplify them"
        ) from None
    finally:
        sys.settrace(tracer)
