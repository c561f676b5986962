"""Two detectors of exact cycles, written from their published rules."""

from collections.abc import Sequence

import numpy as np

from .replies import Alarm, Reply


def first_cycle(items: Sequence[int], periods: range, copies: int, span: int = 0) -> int | None:
    """The length at which `items` first end in `copies` turns of one period, which span at least `span` items."""
    array, best = np.array(items), len(items) + 1
    for period in periods:
        length = max(copies * period, span)
        if length >= best:
            break
        matches = (array[period : best - 1] == array[: best - 1 - period]).tobytes()
        if (start := matches.find(b"\1" * (length - period))) >= 0:
            best = start + length
    return best if best <= len(items) else None


def vllm(min_pattern_size: int, max_pattern_size: int, min_count: int) -> Alarm:
    """vLLM's `RepetitionDetectionParams`: the tokens end in one pattern, `min_count` times running."""
    return lambda reply: first_cycle(reply.tokens, range(min_pattern_size, max_pattern_size + 1), min_count)


def four_copies(*, each: bool) -> Alarm:
    """Four copies of at least 60 characters, with a period of at most 1,024. The 60 may be each copy's, or all's."""

    def alarm(reply: Reply) -> int | None:
        end = first_cycle([*map(ord, reply.row["reply"])], range(60 if each else 1, 1025), 4, span=60)
        return None if end is None else reply.token_at(end)

    return alarm


VLLM_SETTINGS = [(1, 20, 3), (1, 20, 10), (1, 64, 30), (4, 256, 3), (8, 1024, 2), (16, 1024, 3), (16, 1024, 4)]
PEERS = {
    "vLLM": {
        f"{least} to {most:,} tokens, {count} times": vllm(least, most, count) for least, most, count in VLLM_SETTINGS
    },
    "four copies": {"60 characters in all": four_copies(each=False), "60 characters each": four_copies(each=True)},
}
