"""How often each token has been counted, in arrays that a step can filter without a Python loop."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from safedecode._forking import Forkable
from safedecode._penalties.traits import BARE_WORD


class Counts(Forkable):
    """Slot `n` of `tokens`, `counts` and `bits` belongs to the n-th distinct token; `size` slots are in use."""

    _owned = ("slots", "by_stem", "tokens", "counts", "bits", "_recent")

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.size = 0
        self.slots: dict[int, int] = {}
        self.by_stem: dict[bytes, tuple[int, ...]] = {}
        self.tokens = np.zeros(64, np.int64)
        self.counts = np.zeros(64, np.float32)
        self.bits = np.zeros(64, np.int64)
        self._recent: deque[int] = deque()  # the slot of each token in the window; -1 if it was not counted

    def count(self, token: int) -> int:
        return int(self.counts[self.slots[token]]) if token in self.slots else 0

    def add(self, token: int, bits: int, stem: bytes) -> None:
        slot = self.slots.get(token)
        if slot is None:
            slot = self._new_slot(token, bits, stem)
        self.counts[slot] += 1
        if self.window:
            self._slide(slot, self.window)

    def skip(self) -> None:
        """A spared token is not counted, but moves the window on."""
        if self.window:
            self._slide(-1, self.window)

    def mark(self, stems: Iterable[bytes], bit: int, bare_bit: int = 0) -> None:
        """Give a trait to the counted tokens that have one of these stems."""
        for stem in stems:
            for slot in self.by_stem.get(stem, ()):
                self.bits[slot] |= bit | (bare_bit if self.bits[slot] & BARE_WORD else 0)

    def _slide(self, slot: int, window: int) -> None:
        self._recent.append(slot)
        if len(self._recent) > window and (expired := self._recent.popleft()) >= 0:
            self.counts[expired] -= 1

    def _new_slot(self, token: int, bits: int, stem: bytes) -> int:
        slot = self.slots[token] = self.size
        self.size += 1
        if slot == len(self.tokens):
            self.tokens = np.concatenate([self.tokens, np.zeros_like(self.tokens)])
            self.counts = np.concatenate([self.counts, np.zeros_like(self.counts)])
            self.bits = np.concatenate([self.bits, np.zeros_like(self.bits)])
        self.tokens[slot], self.bits[slot] = token, bits
        self.by_stem[stem] = (*self.by_stem.get(stem, ()), slot) if stem else ()
        return slot
