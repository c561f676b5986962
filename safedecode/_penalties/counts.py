"""How often each token has been counted, and which would extend a repeat, in arrays that need no Python loop."""

import math
from array import array
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Forkable, Mask, Penalty
from .traits import BARE_WORD, UNCOUNTED, Lexicon

NO_SLOT = -1
HISTORY_COLUMNS = 3
_LONGEST_CONTEXT = 3  # as many token ids as one int64 holds
_ID_BITS = 21
_GROWTH = 64  # slots

Slots = NDArray[np.int64]

DRY_HORIZON = 8192  # tokens
_LARGEST_GROWTH = math.exp(30)  # far past any logit, and still far from overflow
_LONGEST_GROWTH = 256  # tokens over which a repeat's loss grows, which bounds a step's work where the base is near 1


class SlotTable(Forkable):
    """Gives each counted token a slot in the arrays.

    It only grows, and a slot that a reply has not used is `UNCOUNTED` there. So forks can share one table, and
    nothing that one adds changes another's penalties.
    """

    __slots__ = ("_unlisted", "contexts", "lists", "slots", "tokens")
    _owned = ("slots", "tokens", "lists", "contexts", "_unlisted")

    def __init__(self) -> None:
        self.slots: dict[int, int] = {}
        self.tokens = np.zeros(_GROWTH, np.int64)
        self.lists: dict[int, int] = {}  # by slot. Two bits for each language would not fit in an int64
        self._unlisted: dict[int, Mask] = {}
        self.contexts: set[int] = set()  # those that a counted token has followed

    def add(self, token: int, lists: int) -> int:
        slot = self.slots[token] = len(self.slots)
        if slot == len(self.tokens):
            self.tokens = np.append(self.tokens, np.zeros(_GROWTH, np.int64))
            self._unlisted = {}
        self.tokens[slot] = token
        if lists:
            self.lists[slot] = lists
            self._unlisted = {}
        return slot

    def unlisted(self, lists: int) -> Mask:
        """For each slot, whether its token is in none of these word lists."""
        if (mask := self._unlisted.get(lists)) is None:
            mask = self._unlisted[lists] = np.ones(len(self.tokens), np.bool_)
            mask[[slot for slot, own in self.lists.items() if own & lists]] = False
        return mask


class Counts(Forkable):
    """`counts`, `faded` and `bits` go by slot. A fork shares them, and the history, until it first writes."""

    __slots__ = (
        "_context_mask", "_decay", "_is_shared", "_lexicon", "bits", "cached_mode", "cached_penalty", "cached_place",
        "context", "context_size", "counts", "faded", "history", "keeps_history", "lists", "table", "window",
    )  # fmt: skip

    def __init__(self, lexicon: Lexicon, window: int | None, half_life: float | None, repeat: int | None) -> None:
        """Starts with no counts. `repeat` is the shortest that DRY or the n-gram ban acts on; None if both are off."""
        self.window = window
        self.table = SlotTable()
        self.counts = np.zeros(_GROWTH, np.float32)
        self.faded = np.zeros(_GROWTH) if half_life else None
        self.bits = np.full(_GROWTH, UNCOUNTED, np.int32)
        self.lists = 0  # every word list that a counted token is in
        self.keeps_history = bool(window or half_life) or repeat is not None  # of protected tokens too
        self.context_size = min(repeat or 0, _LONGEST_CONTEXT)
        self.context = 0  # that many of the last tokens, as one number
        self.history = array("q")  # for each token of the window: its id, its slot, and its context if it was counted
        self.cached_penalty: Penalty | None = None  # the last penalty, which holds for the same place and mode
        self.cached_place: object = None  # that place; None once anything here has changed
        self.cached_mode: object = None
        self._lexicon = lexicon
        self._context_mask = (1 << _ID_BITS * self.context_size) - 1
        self._decay = 0.5 ** (1 / half_life) if half_life else 1.0
        self._is_shared = False

    def fork(self) -> Self:
        self._is_shared = True
        twin = super().fork()
        # Replies that part early have little in common, and would only lengthen each other's arrays.
        if len(self.table.slots) < _GROWTH and len(self.table.contexts) < _GROWTH:
            twin.table = self.table.fork()
        return twin

    def slot(self, token: int) -> int:
        """The token's slot if it has a count."""
        slot = self.table.slots.get(token, NO_SLOT)
        return slot if 0 <= slot < len(self.counts) and self.counts.item(slot) else NO_SLOT

    def add(self, token: int, bits: int, lists: int) -> None:
        table = self.table
        slot = table.slots.get(token)
        is_new = slot is None
        if slot is None:
            slot = table.add(token, lists)
        if self._is_shared or slot >= len(self.counts):
            self._own_arrays()
        self.counts[slot] = 1 if is_new else self.counts.item(slot) + 1
        self.bits[slot] = bits
        self.cached_place = None
        self.lists |= lists
        if self.keeps_history:
            table.contexts.add(self.context)
            self.advance(token, slot)

    def advance(self, token: int, slot: int = NO_SLOT) -> None:
        """Moves the window on by one token, counted or protected, and lets the counts fade."""
        if self._is_shared:
            self._own_arrays()
        self.history.fromlist([token, slot, NO_SLOT if slot < 0 else self.context])
        self.context = (self.context << _ID_BITS | token + 1) & self._context_mask
        if self.faded is not None:
            self.faded = self.faded * self._decay
            self.cached_place = None
            if slot >= 0:
                self.faded[slot] += 1
        if self.window and len(self.history) > HISTORY_COLUMNS * self.window:
            self._expire(self.history[1], self.window)
            del self.history[:HISTORY_COLUMNS]

    def mark(self, stems: Iterable[bytes], bit: int, bare_bit: int = 0) -> None:
        """Give a trait to the counted tokens that have one of these stems."""
        for slot in self.slots_of(stems):
            bits = self.bits.item(slot)
            if not bits & (bit | UNCOUNTED):
                if self._is_shared:
                    self._own_arrays()
                self.bits[slot] = bits | bit | (bare_bit if bits & BARE_WORD else 0)
                self.cached_place = None

    def slots_of(self, stems: Iterable[bytes]) -> list[int]:
        by_stem = self._lexicon.by_stem
        slots = self.table.slots
        size = len(self.bits)
        return [slot for stem in stems for token in by_stem.get(stem, ()) if (slot := slots.get(token, size)) < size]

    def _expire(self, slot: int, age: int) -> None:
        """Takes back the count of a token that has left the window, `age` tokens after it came."""
        if slot < 0:
            return
        self.counts[slot] -= 1
        self.cached_place = None
        if not self.counts[slot]:
            self.bits[slot] = UNCOUNTED
        if self.faded is not None:
            self.faded[slot] = max(self.faded[slot] - self._decay**age, 0) if self.counts[slot] else 0

    def _own_arrays(self) -> None:
        """Copy what is shared, with space for every slot of the table."""
        if self._is_shared:
            self._is_shared = False
            self.counts = self.counts.copy()
            self.bits = self.bits.copy()
            self.history = self.history[:]
        if lacking := len(self.table.tokens) - len(self.counts):
            self.counts = np.append(self.counts, np.zeros(lacking, np.float32))
            self.bits = np.append(self.bits, np.full(lacking, UNCOUNTED, np.int32))
            self.faded = None if self.faded is None else np.append(self.faded, np.zeros(lacking))


def find_repeats(counts: Counts, shortest: int, longest: int, horizon: int = 0) -> tuple[Slots, Slots | int]:
    """Each counted token that has followed the last `shortest` tokens or more, and how many, up to `longest`.

    After `a b c x b c`, the earlier `c` matches for two tokens (`b c`), so `x` would extend a repeat of length 2.
    """
    history = np.frombuffer(counts.history, np.int64)[-horizon * HISTORY_COLUMNS :]
    known = counts.context_size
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
