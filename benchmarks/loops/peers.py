"""Two detectors of exact cycles, written from their published rules, and a plain compression ratio."""

import zlib
from collections.abc import Sequence

import numpy as np

from .replies import Alarm, Reply


def first_cycle(items: Sequence[int], periods: range, copies: int) -> int | None:
    """The length at which `items` first end in `copies` copies of one period."""
    array, best = np.array(items), len(items) + 1
    for period in periods:
        length = copies * period
        if length >= best:
            break
        matches = (array[period : best - 1] == array[: best - 1 - period]).tobytes()
        if (start := matches.find(b"\1" * (length - period))) >= 0:
            best = start + length
    return best if best <= len(items) else None


def vllm(min_pattern_size: int, max_pattern_size: int, min_count: int) -> Alarm:
    """vLLM's `RepetitionDetectionParams`: the tokens end in one pattern, `min_count` times running."""
    return lambda reply: first_cycle(reply.tokens, range(min_pattern_size, max_pattern_size + 1), min_count)


def four_copies(reply: Reply) -> int | None:
    """Four copies running of 60 to 1,024 characters."""
    end = first_cycle([*map(ord, reply.row["reply"])], range(60, 1025), 4)
    return None if end is None else reply.token_at(end)


def zlib_ratio(most: float) -> Alarm:
    """zlib packs the reply so far into less than this share of its bytes. It looks every 16 tokens."""

    def alarm(reply: Reply) -> int | None:
        for token in range(16, len(reply.tokens), 16):
            data = reply.row["reply"][: reply.ends[token]].encode()
            if len(zlib.compress(data)) < most * len(data):
                return token
        return None

    return alarm


VLLM_SETTINGS = [(1, 20, 10), (8, 1024, 2), (16, 1024, 3)]
ZLIB_RATIOS = (0.14, 0.16)  # the best on the fit half, where no sliding window did as well
PEERS = {
    "zlib": {f"a ratio under {most}": zlib_ratio(most) for most in ZLIB_RATIOS},
    "vLLM": {
        f"{least} to {most:,} tokens, {count} times": vllm(least, most, count) for least, most, count in VLLM_SETTINGS
    },
    "four copies": {"60 characters each": four_copies},
}
