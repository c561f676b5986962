"""The counted tokens that would extend a repeat, for DRY and the n-gram ban."""

import math

import numpy as np
from numpy.typing import NDArray

from safedecode._penalties.counts import HISTORY_COLUMNS, Counts

Slots = NDArray[np.int64]

DRY_HORIZON = 8192  # tokens
_LARGEST_GROWTH = math.exp(30)  # far past any logit, and still far from overflow
_LONGEST_GROWTH = 256  # tokens over which a repeat's loss grows, which bounds a step's work where the base is near 1


def find_repeats(counts: Counts, shortest: int, longest: int, horizon: int = 0) -> tuple[Slots, Slots | int]:
    """Each counted token that has followed the last `shortest` tokens or more, and how many, up to `longest`.

    After `a b c x b c`, the earlier `c` matches for two tokens (`b c`), so `x` would extend a repeat of length 2.
    """
    history, known = np.frombuffer(counts.history, np.int64)[-horizon * HISTORY_COLUMNS :], counts.context_size
    later = history[known * HISTORY_COLUMNS :]  # the tokens whose whole context is in the history
    found = (later[2::HISTORY_COLUMNS] == counts.context).nonzero()[0]
    slots = later[1::HISTORY_COLUMNS][found]
    if longest == known:
        return slots, known
    tokens = history[::HISTORY_COLUMNS]
    back = np.arange(1, min(longest, len(tokens)) + 1)
    places = found[:, None] + known - back
    lengths = np.logical_and.accumulate((tokens[places] == tokens[-back]) & (places >= 0), 1).sum(1)
    return slots[lengths >= shortest], lengths[lengths >= shortest]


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
        shortest = self.allowed_length
        slots, lengths = find_repeats(counts, shortest, shortest + len(self._losses) - 1, DRY_HORIZON)
        if not len(slots):
            return None
        losses = np.zeros(len(counts.counts), np.float32)
        if isinstance(lengths, int):
            losses[slots] = self._losses[lengths - shortest]
        else:
            np.maximum.at(losses, slots, self._losses[lengths - shortest])
        return losses
