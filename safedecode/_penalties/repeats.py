"""The counted tokens that would extend a repeat, for DRY and the n-gram ban."""

import math

import numpy as np
from numpy.typing import NDArray

from safedecode._penalties.counts import Counts

Slots = NDArray[np.int32]

DRY_HORIZON = 8192  # tokens
_LARGEST_GROWTH = math.exp(30)  # far past any logit, and still far from overflow
_LONGEST_GROWTH = 256  # tokens over which a repeat's loss grows, which bounds a step's work where the base is near 1


def find_repeats(counts: Counts, shortest: int, longest: int, horizon: int | None) -> tuple[Slots, NDArray[np.intp]]:
    """Each counted token that has followed the last `shortest` tokens or more, and how many, up to `longest`.

    After `a b c x b c`, the earlier `c` matches for two tokens (`b c`), so `x` would extend a repeat of length 2.
    """
    first = -horizon if horizon else 0
    tokens, slots = (np.frombuffer(column, np.int32)[first:] for column in (counts.history, counts.history_slots))
    if not shortest:
        slots = slots[slots >= 0]
        return slots, np.zeros(len(slots), np.intp)
    ends = ((tokens[:-1] == tokens[-1:]) & (slots[1:] >= 0)).nonzero()[0]
    back = np.arange(min(longest, len(tokens)))
    places = ends[:, None] - back
    matches = (tokens[places] == tokens[: -len(back) - 1 : -1]) & (places >= 0)
    lengths = np.logical_and.accumulate(matches, 1).sum(1)
    is_long = lengths >= shortest
    return slots[ends[is_long] + 1], lengths[is_long]


class Dry:
    """A token that would extend a repeat of `n` tokens loses `multiplier * base ** (n - allowed_length)`."""

    def __init__(self, multiplier: float, base: float, allowed_length: int, max_loss: float) -> None:
        self.allowed_length = allowed_length
        losses = [multiplier]
        while base > 1 and losses[-1] < min(max_loss, multiplier * _LARGEST_GROWTH) and len(losses) < _LONGEST_GROWTH:
            losses.append(min(losses[-1] * base, multiplier * _LARGEST_GROWTH))
        self._losses = np.array(losses, np.float32)

    def losses(self, counts: Counts) -> NDArray[np.float32] | None:
        """What each slot loses for its longest repeat; None if there is no repeat."""
        shortest, horizon = self.allowed_length, min(counts.window or DRY_HORIZON, DRY_HORIZON)
        slots, lengths = find_repeats(counts, shortest, shortest + len(self._losses) - 1, horizon)
        if not len(slots):
            return None
        losses = np.zeros(len(counts.counts), np.float32)
        np.maximum.at(losses, slots, self._losses[lengths - shortest])
        return losses
