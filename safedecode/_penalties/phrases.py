"""Phrase penalties: the n-gram ban and DRY, on content that would extend a repeat."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from safedecode._adjustment import Adjustment
from safedecode._forking import Forkable
from safedecode._penalties.counts import Counts
from safedecode._penalties.rules import ModeRules, PenaltyRules

DRY_HORIZON = 8192  # tokens
_LARGEST_EXPONENT = 30.0


class Ngrams(Forkable):
    """For each run of `size - 1` tokens, the slots of the tokens that have followed it, and when."""

    _owned = ("_followers",)

    def __init__(self, size: int, window: int | None) -> None:
        self._size = size
        self._window = window
        self._length = 0
        self._context: tuple[int, ...] = ()
        self._followers: dict[tuple[int, ...], dict[int, int]] = {}
        self._unshared: set[tuple[int, ...]] = set()  # entries that no fork can see, so safe to change

    def fork(self) -> Self:
        twin = super().fork()
        self._unshared, twin._unshared = set(), set()
        return twin

    def accept(self, token: int, slot: int | None) -> None:
        context = self._context
        self._length += 1
        if slot is not None and len(context) == self._size - 1:
            if context not in self._unshared:
                self._unshared.add(context)
                self._followers[context] = dict(self._followers.get(context, ()))
            self._followers[context][slot] = self._length
        self._context = (*context, token)[1 - self._size :] if self._size > 1 else ()

    def repeating_slots(self) -> NDArray[np.intp]:
        followers = self._followers.get(self._context, {})
        slots = np.fromiter(followers, np.intp, len(followers))
        if self._window:
            ends = np.fromiter(followers.values(), np.intp, len(followers))
            return slots[ends - self._size >= self._length - self._window]
        return slots


class Repeats(Forkable):
    """For DRY: each earlier place where the last token stood, and how many tokens match up to there.

    After `a b c x b c`, the one earlier `c` matches for 2 tokens (`b c`), so `x` would extend a repeat of
    length 2. If `x` does come, its earlier place inherits that length plus one.
    """

    _owned = ("_tokens", "_slots")

    def __init__(self, window: int | None) -> None:
        self._horizon = min(window or DRY_HORIZON, DRY_HORIZON)
        self._tokens = np.zeros(64, np.int64)
        self._slots = np.zeros(64, np.intp)
        self._length = 0
        self._ends = self._lengths = np.zeros(0, np.intp)

    def accept(self, token: int, slot: int | None) -> None:
        at = self._length
        if at == len(self._tokens):
            self._tokens, self._slots = np.resize(self._tokens, 2 * at), np.resize(self._slots, 2 * at)
        self._tokens[at], self._slots[at] = token, -1 if slot is None else slot
        self._length += 1
        first = max(self._length - self._horizon, 0)
        ends = np.flatnonzero(self._tokens[first:at] == token) + first
        lengths = np.ones(len(ends), np.intp)
        extended = (self._tokens[self._ends + 1] == token) & (self._ends + 1 >= first)
        lengths[ends.searchsorted(self._ends[extended] + 1)] += self._lengths[extended]
        self._ends, self._lengths = ends, np.minimum(lengths, ends - first + 1)

    def losses(self, multiplier: float, base: float, allowed: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The slots that would extend a repeat of `allowed` tokens or more, and what each loses for its longest."""
        slots = self._slots[self._ends + 1]
        taxed = (self._lengths >= allowed) & (slots >= 0)
        slots, index = np.unique(slots[taxed], return_inverse=True)
        longest = np.zeros(len(slots), np.intp)
        np.maximum.at(longest, index, self._lengths[taxed])
        growth = np.exp(np.minimum((longest - allowed) * np.log(base), _LARGEST_EXPONENT))
        return slots, (multiplier * growth).astype(np.float32)


class Phrases(Forkable):
    """The histories that the phrase penalties of all three modes need, and no others."""

    _owned = ("_repeats",)

    def __init__(self, rules: PenaltyRules) -> None:
        modes = rules.modes.values()
        self._ngrams = {mode.ngram_size: Ngrams(mode.ngram_size, rules.window) for mode in modes if mode.ngram_size}
        self._repeats = Repeats(rules.window) if any(mode.dry for mode in modes) else None

    def fork(self) -> Self:
        twin = super().fork()
        twin._ngrams = {size: ngrams.fork() for size, ngrams in self._ngrams.items()}
        return twin

    def accept(self, token: int, slot: int | None) -> None:
        for ngrams in self._ngrams.values():
            ngrams.accept(token, slot)
        if self._repeats:
            self._repeats.accept(token, slot)

    def charge(
        self,
        adjustment: Adjustment,
        mode: ModeRules,
        counts: Counts,
        pays: NDArray[np.bool_],
        shares: NDArray[np.float32] | None,
    ) -> None:
        if mode.ngram_size:
            slots = self._ngrams[mode.ngram_size].repeating_slots()
            adjustment.ban(counts.tokens[slots[pays[slots]]])
        if mode.dry and self._repeats:
            slots, losses = self._repeats.losses(*mode.dry)
            losses = losses if shares is None else losses * shares[slots]
            adjustment.shift(counts.tokens[slots[pays[slots]]], -losses[pays[slots]])
