"""What a pass costs, measured as the model runs, and from that how many drafted tokens are worth verifying.

On a GPU a pass of sixteen tokens costs about as much as a pass of one. On a CPU it may cost nine times as much, and
the curve between has steps that depend on the kernels. So no curve is built in.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_FIXED_TOKENS = 9  # until measured, a pass is taken to cost as much as this many tokens, and then its own
_EXACT_SIZES = 40  # passes of more tokens than this are timed in groups, by powers of two
_DRIFT_RATE = 0.3  # of the machine's speed, which moves every size alike
_SIZE_RATE = 0.15
_LARGEST_SURPRISE = 2.0  # one slow pass is likelier a hiccup of the machine than news
_PACE_RATE = 0.2


class PassCosts:
    def __init__(self) -> None:
        self._factors: dict[int, float] = {}  # for each size that was timed, its cost over the assumed one
        self._curves: dict[tuple[int, int], NDArray[np.float64]] = {}
        self._is_warm = False
        self._seconds_per_unit = 0.0
        self._cost_per_pass = float(_FIXED_TOKENS + 1)
        self._tokens_per_pass = 1.0

    def note_pass(self, size: int, seconds: float) -> None:
        """Takes the time of a pass over this many tokens."""
        if not self._is_warm:  # the first pass also loads the weights and the kernels
            self._is_warm = True
            return
        observed = max(seconds, 1e-9) / (_FIXED_TOKENS + size)
        self._seconds_per_unit = self._seconds_per_unit or observed
        factor = observed / self._seconds_per_unit
        group = size if size <= _EXACT_SIZES else 2 ** math.ceil(math.log2(size))
        expected = self._factors.get(group)
        if expected is None or (size > 1 and factor * _LARGEST_SURPRISE < expected):
            self._set_factor(group, factor)
            return
        surprise = min(factor / expected, _LARGEST_SURPRISE)
        self._seconds_per_unit *= surprise**_DRIFT_RATE
        if size > 1:  # the others are measured against a pass of one token
            self._set_factor(group, expected * surprise**_SIZE_RATE)

    def note_yield(self, size: int, tokens: int) -> None:
        """Takes the number of new tokens that a pass gave, where it evaluated no prompt."""
        cost = float(self._costs(size, 1)[0])
        self._cost_per_pass += _PACE_RATE * (cost - self._cost_per_pass)
        self._tokens_per_pass += _PACE_RATE * (tokens - self._tokens_per_pass)

    def least_odds(self, size: int, most: int) -> float:
        """Returns the odds below which no token is worth adding to a pass of this size."""
        costs = self._costs(size, most + 1)
        cost_per_token = (costs[1:] - costs[0]) / np.arange(1, most + 1)
        return float(cost_per_token.min() / self._token_worth)

    def draft_lengths(self, size: int, drafts: Sequence[Sequence[float]], *, weight: int = 1) -> list[int]:
        """Returns how many tokens of each draft to add to a pass of this size, for the best expected gain.

        A draft gives the odds of each token, that it and all before it are accepted. A token counts `weight` times.
        """
        ranked = sorted((-odds, row) for row, draft in enumerate(drafts) for odds in draft)
        expected = np.cumsum([0.0, *(-odds for odds, _ in ranked)])
        costs = self._costs(size, len(ranked) * weight + 1)[::weight]
        count = int(np.argmax(expected * self._token_worth - costs))
        lengths = [0] * len(drafts)
        for _, row in ranked[:count]:
            lengths[row] += 1
        return lengths

    @property
    def _token_worth(self) -> float:
        """What an accepted token saves: the cost of a token in the last few passes, and at most a pass of its own."""
        return min(self._cost_per_pass / self._tokens_per_pass, float(self._costs(1, 1)[0]))

    def _set_factor(self, group: int, factor: float) -> None:
        self._factors[group] = factor
        self._curves.clear()

    def _costs(self, size: int, count: int) -> NDArray[np.float64]:
        curve = self._curves.get((size, count))
        if curve is None:
            curve = self._curves[size, count] = self._curve(size, count)
        return curve

    def _curve(self, size: int, count: int) -> NDArray[np.float64]:
        """Returns the costs of `count` sizes from this one up. Those never timed are judged by their neighbours."""
        timed = sorted(self._factors) or [1]
        factors = [self._factors.get(each, 1.0) for each in timed]
        sizes = np.arange(size, size + count + _EXACT_SIZES)
        costs = np.interp(np.log(sizes), np.log(timed), factors) * (_FIXED_TOKENS + sizes)
        # A size that was slow once is not tried again. No pass costs more than a larger one, which corrects it.
        capped: NDArray[np.float64] = np.minimum.accumulate(costs[::-1])[::-1]
        return capped[:count]
