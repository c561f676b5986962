"""What the core tells a host to do to one row of scores."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Amounts = NDArray[np.float32]
Mask = NDArray[np.bool_]


class Penalty(NamedTuple):
    """Each score of `tokens` is scaled by `repetition`, then loses its entry of `losses`."""

    tokens: Ids
    losses: Amounts
    repetition: float
    logprob: bool
    shares: Amounts | None  # how much of that applies to each token; None if all of it does
    max_loss: float = math.inf  # the most that scaling and loss together take from a score, before its share


class LoopPenalty(NamedTuple):
    """The loop guard's penalty: `tokens` lose their `amounts`, and every other score loses `rest`."""

    tokens: Ids
    amounts: Amounts
    rest: float = 0.0


class Adjustment:
    """Applied in the order of the attributes. A score that none of them names comes back bit for bit.

    A row always keeps a token: `bans` and `guard_mask` are dropped where they would leave none.
    The arrays are only read, and must not change while the adjustment is in use.
    """

    penalty: Penalty | None = None
    shifts: tuple[tuple[Ids, Amounts], ...] = ()  # added to the scores
    loop_penalty: LoopPenalty | None = None
    schema_mask: Mask | None = None
    over_budget: Mask | None = None  # the tokens that are missing from that mask only because the budget is short
    call_openers: Ids | None = None  # lowered by what the mask takes from the answer, so that it decides nothing
    bans: tuple[Ids, ...] = ()
    guard_mask: Mask | None = None  # what keeps the JSON whole

    @property
    def is_only_penalty(self) -> bool:
        is_sparse = self.loop_penalty is None and self.schema_mask is None and self.guard_mask is None
        return is_sparse and not (self.shifts or self.bans)

    def shift(self, tokens: Ids, amounts: Amounts) -> None:
        banned = np.isneginf(amounts)
        if banned.any():
            self.ban(tokens[banned])
            tokens = tokens[~banned]
            amounts = amounts[~banned]
        if len(tokens):
            self.shifts += ((tokens, amounts),)

    def ban(self, tokens: Ids) -> None:
        if len(tokens):
            self.bans += (tokens,)
