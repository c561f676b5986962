"""What the benchmarks and tests count as a loop. It shares no code with the loop guard that it judges."""

import re

TAIL = 120
WINDOW = 20
MAX_REPEATED_SHARE = 0.9


def ends_in_loop(text: str) -> bool:
    """Whether, with all numbers read as equal, over 90% of the 20-character windows in the last 120
    characters occur more than once before.

    A reply that stopped by itself has left any loop; the caller knows that, and the text does not.
    """
    text = re.sub(r"\d+", "0", text)
    starts = range(max(len(text) - TAIL, 0), len(text) - WINDOW + 1)
    repeated = sum(_occurs_twice_before(text, start) for start in starts)
    return repeated > MAX_REPEATED_SHARE * len(starts)


def _occurs_twice_before(text: str, start: int) -> bool:
    window = text[start : start + WINDOW]
    first = text.find(window)
    return first < start and text.find(window, first + 1) < start
