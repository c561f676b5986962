"""What each of an engine's slots holds, behind one call: the logits after whole rows of tokens.

A step, a rewind, a draft, a cached prefix and a batch are then all the same case. Whatever a slot already holds of
its row is kept, and the rest is evaluated. A windowed or recurrent model cannot go back to just any token, so its
state is saved at a row's *landmarks*: the places where a later row is likely to part from it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safedecode._hosts.scores import Scores
from .engine import Chunk, Engine

_MOST_CHECKPOINTS = 5  # for each slot
_SMALL_LOSS = 16  # tokens that are not worth another slot


class Query(NamedTuple):
    """A row of tokens. Logits are wanted for the last `outputs` of them, of which all but the first are a draft."""

    tokens: list[int]
    outputs: int = 1
    landmarks: Collection[int] = ()


class _Checkpoint(NamedTuple):
    length: int
    state: Any
    is_landmark: bool  # or else it was saved before a draft, and the next such takes its place


@dataclass
class _Contents:
    tokens: list[int] = field(default_factory=list)
    checkpoints: list[_Checkpoint] = field(default_factory=list)  # the shortest first


class SlotCache:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._slots = {slot: _Contents() for slot in range(engine.slots)}  # the one claimed longest ago first

    def length(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def longest_match(self, tokens: list[int]) -> int:
        """Returns how many of the tokens some slot holds, whether or not it can go back to there."""
        return max(shared_length(held.tokens, tokens) for held in self._slots.values())

    def claim(self, tokens: list[int], busy: Collection[int | None]) -> int:
        """Returns a slot that is not busy, filled with as many of the tokens as any slot can give."""
        shared = {slot: shared_length(held.tokens, tokens) for slot, held in self._slots.items()}
        usable = {slot: self._usable_length(slot, count) for slot, count in shared.items()}
        slot = self._least_loss(shared, [slot for slot in self._slots if slot not in busy])
        source = max(usable, key=usable.__getitem__)
        if usable[source] > usable[slot]:
            self._copy(source, slot, shared[source])
        self.keep(slot, tokens)
        self._slots[slot] = self._slots.pop(slot)
        return slot

    def keep(self, slot: int, tokens: list[int]) -> None:
        """Drops what the slot holds beyond its common start with these tokens, and more if the engine must."""
        held = self._slots[slot]
        count = shared_length(held.tokens, tokens)
        if count == len(held.tokens):
            return
        held.checkpoints = [each for each in held.checkpoints if each.length <= count]
        if not self._engine.keep(slot, count):
            count = self._go_back(slot)
        del held.tokens[count:]

    def plan(self, queries: Mapping[int, Query]) -> list[Chunk]:
        """Returns the next pass. Its tokens are shared out evenly, and what a short row leaves goes to the longer."""
        for slot, query in queries.items():
            self.keep(slot, query.tokens[: -query.outputs])
        self.make_room({slot: len(query.tokens) for slot, query in queries.items()})
        shortest_first = sorted(queries, key=lambda slot: len(queries[slot].tokens) - self.length(slot))
        tokens_left = self._engine.pass_size
        chunks = []
        for done, slot in enumerate(shortest_first):
            chunk = self._chunk(slot, queries[slot], tokens_left // (len(queries) - done))
            tokens_left -= len(chunk.tokens)
            chunks.append(chunk)
        return sorted(chunk for chunk in chunks if chunk.tokens)

    def evaluate(self, chunks: list[Chunk], queries: Mapping[int, Query]) -> dict[int, Sequence[Scores]]:
        """Runs a pass, and returns the logits of the rows that it has finished. They last until the next one."""
        for chunk in chunks:
            if chunk.outputs > 1 and self._engine.memory == "recurrent":
                self._save(chunk.slot, is_landmark=False)
        logits = self._engine.evaluate(chunks)
        for chunk in chunks:
            self._slots[chunk.slot].tokens += chunk.tokens
            if self._engine.memory != "full" and self.length(chunk.slot) in queries[chunk.slot].landmarks:
                self._save(chunk.slot, is_landmark=True)
        return {chunk.slot: rows for chunk, rows in zip(chunks, logits, strict=True) if chunk.outputs}

    def make_room(self, needed: Mapping[int, int]) -> None:
        """Empties other slots, the oldest first, until those named have room for their number of tokens."""
        others = [slot for slot in self._slots if slot not in needed]
        total = sum(needed.values()) + sum(map(self.length, others))
        for slot in others:
            if total <= self._engine.idle_capacity:
                return
            total -= self.length(slot)
            self.keep(slot, [])

    def clear(self) -> None:
        """Empties every slot, whatever state a failure has left it in."""
        for slot in self._slots:
            self._slots[slot] = _Contents()
            self._engine.keep(slot, 0)

    def _usable_length(self, slot: int, shared: int) -> int:
        held = self._slots[slot]
        if self._engine.memory != "recurrent" or shared == len(held.tokens):
            return shared
        return max((each.length for each in held.checkpoints if each.length <= shared), default=0)

    def _least_loss(self, shared: Mapping[int, int], free: list[int]) -> int:
        """Chooses among free slots: one that loses little, or the same conversation's, or else the oldest."""
        loss = {slot: self.length(slot) - shared[slot] for slot in free}
        unharmed = [slot for slot in free if loss[slot] <= min(_SMALL_LOSS, shared[slot])]
        continued = [slot for slot in free if loss[slot] < shared[slot]]
        return max(unharmed or continued, key=shared.__getitem__, default=free[0])

    def _copy(self, source: int, slot: int, count: int) -> None:
        self.keep(slot, [])
        self._engine.copy(source, slot, count)
        held = self._slots[source]
        self._slots[slot] = _Contents([*held.tokens], [*held.checkpoints])

    def _go_back(self, slot: int) -> int:
        """Restores the slot's last checkpoint, or else empties it. Returns the tokens that are left."""
        checkpoints = self._slots[slot].checkpoints
        if checkpoints:
            last = checkpoints[-1]
            if self._engine.restore(slot, last.state) and self._engine.keep(slot, last.length):
                return last.length
        checkpoints.clear()
        self._engine.keep(slot, 0)
        return 0

    def _chunk(self, slot: int, query: Query, most: int) -> Chunk:
        start = self.length(slot)
        end = len(query.tokens)
        last_input = end - query.outputs
        if end - start > most:
            end = min(start + most, last_input)
        if self._engine.memory != "full":
            end = min([end, *(landmark for landmark in query.landmarks if start < landmark <= last_input)])
        outputs = query.outputs if end > last_input else 0
        return Chunk(slot, start, query.tokens[start:end], outputs)

    def _save(self, slot: int, *, is_landmark: bool) -> None:
        held = self._slots[slot]
        length = len(held.tokens)
        held.checkpoints = [each for each in held.checkpoints if each.is_landmark]
        if not length or (held.checkpoints and held.checkpoints[-1].length == length):
            return
        held.checkpoints.append(_Checkpoint(length, self._engine.save(slot), is_landmark))
        if len(held.checkpoints) > _MOST_CHECKPOINTS:
            del held.checkpoints[1]  # the first is the system prompt's, which other conversations share


def shared_length(one: list[int], other: list[int]) -> int:
    """Returns the length of the common start. It bisects, since slices compare far quicker than Python loops."""
    low = 0
    high = min(len(one), len(other))
    if one[:high] == other[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle
    return low
