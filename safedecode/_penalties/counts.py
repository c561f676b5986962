"""How often each token has been counted, in arrays that a step can filter without a Python loop."""

from array import array
from collections.abc import Iterable
from typing import Self

import numpy as np

from safedecode._adjustment import Penalty
from safedecode._forking import Forkable
from safedecode._penalties.traits import BARE_WORD, UNCOUNTED, Traits

NO_SLOT = -1
_GROWTH = 64  # slots


class SlotTable(Forkable):
    """Gives each counted token a slot in the arrays.

    It only grows, and a slot that a reply has not used is `UNCOUNTED` there. So forks can share one table, and
    nothing that one adds changes what another pays.
    """

    _owned = ("slots", "by_stem", "tokens", "lists", "contexts")

    def __init__(self) -> None:
        self.slots: dict[int, int] = {}
        self.by_stem: dict[bytes, tuple[int, ...]] = {}
        self.tokens = np.zeros(_GROWTH, np.int64)
        self.lists = np.zeros(_GROWTH, np.int64)
        self.contexts: set[bytes] = set()  # the runs of tokens that a counted one has followed

    def add(self, token: int, traits: Traits) -> int:
        slot = self.slots[token] = len(self.slots)
        if slot == len(self.tokens):
            self.tokens, self.lists = (np.append(old, np.zeros(_GROWTH, np.int64)) for old in (self.tokens, self.lists))
        self.tokens[slot], self.lists[slot] = token, traits.lists
        if traits.stem:
            self.by_stem[traits.stem] = (*self.by_stem.get(traits.stem, ()), slot)
        return slot


class Counts(Forkable):
    """`counts`, `faded` and `bits` go by slot. A fork shares them, and the history, until it first writes."""

    def __init__(self, window: int | None, half_life: float | None, context_size: int | None) -> None:
        """`context_size` is the shortest repeat that a phrase penalty acts on; None if there is no such penalty."""
        self.window = window
        self.context_size = context_size
        self.table = SlotTable()
        self.counts = np.zeros(_GROWTH, np.float32)
        self.faded = np.zeros(_GROWTH) if half_life else None
        self.bits = np.full(_GROWTH, UNCOUNTED, np.int32)
        self.lists = 0  # every word list that a counted token is in
        self.history = array("i")  # each token so far, if an option needs it
        self.history_slots = array("i")  # and where it was counted
        self.context = b""  # the last `context_size` of them
        self.follows_all = bool(window or half_life) or context_size is not None  # spared tokens too
        self.charged: Penalty | None = None  # the last penalty, which holds for the same place and mode
        self.charged_at: object = None  # that place; None once anything here has changed
        self.charged_in: object = None
        self._keeps_history = bool(window) or context_size is not None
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

    def add(self, token: int, traits: Traits, bits: int) -> None:
        table = self.table
        slot = table.slots.get(token)
        if slot is None:
            slot = table.add(token, traits)
        if self._is_shared or slot >= len(self.counts):
            self._own_arrays()
        self.counts[slot] = self.counts.item(slot) + 1
        self.bits[slot] = bits
        self.lists |= traits.lists
        self.charged_at = None
        if self.context_size is not None:
            table.contexts.add(self.context)
        if self.follows_all:
            self.advance(token, slot)

    def advance(self, token: int, slot: int = NO_SLOT) -> None:
        """Every token, counted or spared, moves the window on and lets the counts fade."""
        if self.faded is not None:
            self.faded, self.charged_at = self.faded * self._decay, None
            if slot >= 0:
                self.faded[slot] += 1
        if not self._keeps_history:
            return
        if self._is_shared:
            self._own_arrays()
        self.history.append(token)
        self.history_slots.append(slot)
        if self.context_size:
            self.context = self.history[-self.context_size :].tobytes()
        if self.window and len(self.history) > self.window:
            self._expire(self.history_slots[-self.window - 1], self.window)

    def mark(self, stems: Iterable[bytes], bit: int, bare_bit: int = 0) -> None:
        """Give a trait to the counted tokens that have one of these stems."""
        for slot in self.slots_of(stems):
            bits = self.bits.item(slot)
            if not bits & (bit | UNCOUNTED):
                if self._is_shared:
                    self._own_arrays()
                self.bits[slot], self.charged_at = bits | bit | (bare_bit if bits & BARE_WORD else 0), None

    def slots_of(self, stems: Iterable[bytes]) -> list[int]:
        by_stem, size = self.table.by_stem, len(self.bits)
        return [slot for stem in by_stem.keys() & stems for slot in by_stem[stem] if slot < size]

    def _expire(self, slot: int, age: int) -> None:
        if slot < 0:
            return
        self.counts[slot] -= 1
        self.charged_at = None
        if not self.counts[slot]:
            self.bits[slot] = UNCOUNTED
        if self.faded is not None:
            self.faded[slot] = max(self.faded[slot] - self._decay**age, 0) if self.counts[slot] else 0

    def _own_arrays(self) -> None:
        """Copy what is shared, with room for every slot of the table."""
        if self._is_shared:
            self._is_shared = False
            self.counts, self.bits = self.counts.copy(), self.bits.copy()
            self.history, self.history_slots = self.history[:], self.history_slots[:]
        if lacking := len(self.table.tokens) - len(self.counts):
            self.counts = np.append(self.counts, np.zeros(lacking, np.float32))
            self.bits = np.append(self.bits, np.full(lacking, UNCOUNTED, np.int32))
            self.faded = None if self.faded is None else np.append(self.faded, np.zeros(lacking))
