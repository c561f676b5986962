"""An open array or object, and the shortest text that closes it and everything around it."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
from collections.abc import Iterable

from safedecode._schema.compile.automaton import START
from safedecode._schema.compile.numbers import finish_number, read_number
from safedecode._schema.compile.shapes import (
    MAX_SHORTEST,
    Array,
    Choice,
    Node,
    Number,
    Object,
    Shape,
    Taken,
    Text,
    spell,
)

_NONE_SEEN: frozenset[str | bytes] = frozenset()
# Finding each further distinct key or item takes longer than the last.
_MAX_FRESH = 500


class Frame:
    """One reading of the innermost open container. It never changes: writing a value makes a new frame.

    Under `anyOf` a container has several readings, and each may serve several readings of its parent. They
    share their `parents`, so the number of frames does not multiply with depth. `shape` is None outside the
    document. `tail` is the shortest ending once this container is closed.
    """

    def __init__(
        self,
        shape: Array | Object | None,
        parents: tuple[Frame, ...] = (),
        tail: bytes = b"",
        count: int = 0,
        position: int = 0,
        seen: frozenset[str | bytes] = _NONE_SEEN,
    ) -> None:
        self.shape, self.parents, self.tail = shape, parents, tail
        self.count = count
        self.position = position  # listed keys before this one have been written or skipped
        self.seen = seen  # unlisted keys, or the scalars of a unique array
        self.depth: int = parents[0].depth + 1 if parents else 0
        self.unique = isinstance(shape, Array) and shape.unique is not None

    @property
    def has_room(self) -> bool:
        return self.shape is not None and (self.shape.most is None or self.count < self.shape.most)

    @property
    def taken(self) -> Taken:
        """What the next value must differ from."""
        return self.seen if self.unique else ()

    def item(self) -> Slot | None:
        if not (isinstance(self.shape, Array) and self.has_room):
            return None
        return self.shape.item(self.count), self._next(0, self.seen)

    def member(self, key: str) -> Slot | None:
        shape = self.shape
        if not (isinstance(shape, Object) and self.has_room):
            return None
        position = shape.positions.get(key, len(shape.listed))
        if not self.position <= position <= self._last_position(shape) or key in self.seen:
            return None
        if position < len(shape.listed):
            return shape.listed[position][1], self._next(position + 1, self.seen)
        node = next((node for keys, node in shape.unlisted if keys.admits(key)), None)
        return (node, self._next(position, self.seen | {key})) if node else None

    def holding(self, value: str | bytes) -> Frame | None:
        """This frame once its latest value has turned out to be a scalar; None if that is a repeat."""
        if not self.unique:
            return self
        if value in self.seen:
            return None
        return Frame(self.shape, self.parents, self.tail, self.count, 0, self.seen | {value})

    @functools.cached_property
    def ending(self) -> bytes | None:
        if self.shape is None:
            return b""
        is_array = isinstance(self.shape, Array)
        parts = self._items(self.shape) if isinstance(self.shape, Array) else self._members(self.shape)
        if parts is None:
            return None
        return b"," * bool(parts and self.count) + b",".join(parts) + (b"]" if is_array else b"}") + self.tail

    @functools.cached_property
    def listed_keys(self) -> list[tuple[str, bytes]]:
        """Each listed key that may come next with the ending that follows it, shortest first."""
        if not isinstance(self.shape, Object):
            return []
        names = (name for name, _ in self.shape.listed[self.position : self._last_position(self.shape) + 1])
        keys = [(name, rest) for name in names if (rest := fill(self.member(name))) is not None]
        return sorted(keys, key=lambda key: len(key[0]) + len(key[1]))

    @functools.cached_property
    def unlisted_keys(self) -> list[Text]:
        shape = self.shape
        if not isinstance(shape, Object) or self._last_position(shape) < len(shape.listed):
            return []
        return [keys for keys, node in shape.unlisted if node.shortest is not None]

    @functools.cached_property
    def used_keys(self) -> Taken:
        """What an unlisted key must differ from."""
        return self.seen.union(self.shape.positions) if isinstance(self.shape, Object) else ()

    def _next(self, position: int, seen: frozenset[str | bytes]) -> Frame:
        return Frame(self.shape, self.parents, self.tail, self.count + 1, position, seen)

    def _last_position(self, shape: Object) -> int:
        """No key may pass over a required one."""
        index = bisect.bisect_left(shape.needed, self.position)
        return shape.needed[index] if index < len(shape.needed) else len(shape.listed)

    def _items(self, shape: Array) -> list[bytes] | None:
        most = _MAX_FRESH if self.unique else MAX_SHORTEST
        if shape.least > (most if shape.most is None else min(most, shape.most)):
            return None
        items: list[bytes | None] = []
        taken = set(self.taken) if self.count < shape.least else set()
        for node in shape.prefix[self.count : shape.least]:
            text, value = fresh_value(node, taken, named=self.unique)
            items.append(text)
            taken.update([] if value is None else [value])
        missing, rest = max(shape.least - self.count - len(items), 0), shape.rest
        if self.unique and missing:
            pool = _distinct_values(rest, rest.container, shape.least) if rest.shortest else []
            spare = itertools.chain((text for text, value in pool if value not in taken), itertools.repeat(None))
            items += itertools.islice(spare, missing)
        else:
            items += [rest.shortest] * missing
        written = list(filter(None, items))
        return written if len(written) == len(items) and sum(map(len, written)) <= MAX_SHORTEST else None

    def _members(self, shape: Object) -> list[bytes] | None:
        positions = shape.needed[bisect.bisect_left(shape.needed, self.position) :]
        missing = shape.least - self.count - len(positions)
        if missing > 0:
            spare = set(range(self.position, len(shape.listed))).difference(positions)
            sizes = {n: len(text) for n in sorted(spare) if (text := _member(*shape.listed[n]))}
            positions = sorted(positions + sorted(sizes, key=sizes.__getitem__)[:missing])
            missing -= len(sizes)
        members = [_member(*shape.listed[position]) for position in positions]
        if missing > 0:
            pairs = ((key, node) for keys, node in shape.unlisted for key in _distinct_keys(shape, keys))
            fresh = filter(None, (_member(key, node) for key, node in pairs if key not in self.seen))
            members += [*sorted(fresh, key=len), None][:missing]
        if None in members or (shape.most is not None and self.count + len(members) > shape.most):
            return None
        return list(filter(None, members))


# A value that is about to be written, and the frame as it will be afterwards.
Slot = tuple[Node, Frame]


def shortest(texts: Iterable[bytes | None]) -> bytes | None:
    return min((text for text in texts if text is not None), key=len, default=None)


def then(head: bytes | None, tail: bytes | None) -> bytes | None:
    return None if head is None or tail is None else head + tail


def after_scalar(frame: Frame, value: str | bytes) -> bytes | None:
    after = frame.holding(value)
    return after.ending if after else None


def fill(slot: Slot | None) -> bytes | None:
    """The shortest ending that begins with the slot's value."""
    if slot is None:
        return None
    node, frame = slot
    text, value = fresh_value(node, frame.taken, named=frame.unique)
    return then(text, frame.ending if value is None else after_scalar(frame, value))


def fresh_value(node: Node, taken: Taken, *, named: bool) -> tuple[bytes | None, str | bytes | None]:
    """The shortest text that is not `taken`, and what it would be taken as (None for a container)."""
    scalars = (shortest_of(shape, taken) for shape in node.shapes if not isinstance(shape, Array | Object))
    text = shortest([*scalars, node.container]) if taken else node.shortest
    if text is None or not named or text[:1] in b"[{":
        return text, None
    return text, json.loads(text) if text[:1] == b'"' else read_number(Number(), text) or text


def shortest_of(shape: Shape, taken: Taken = ()) -> bytes | None:
    if isinstance(shape, Choice):
        string = next((spell(value) for value in shape.strings if value not in taken), None)
        return shortest([next((word for word in shape.words if word not in taken), None), string])
    if isinstance(shape, Number):
        return finish_number(shape, b"", taken)
    if isinstance(shape, Text):
        value = shape.finish(START, 0, "", taken)
        return None if value is None else spell(value)
    text = then(b"[" if isinstance(shape, Array) else b"{", Frame(shape).ending)
    return text if text and len(text) <= MAX_SHORTEST else None


def _member(name: str, node: Node) -> bytes | None:
    return then(spell(name) + b":", node.shortest)


@functools.lru_cache(maxsize=256)
def _distinct_values(node: Node, _container: bytes | None, count: int) -> list[tuple[bytes | None, str | bytes | None]]:
    """The `count` shortest values. `_container` renews the cache while the graph is still settling."""
    values = []
    taken: set[str | bytes] = set()
    for _ in range(count):
        text, value = fresh_value(node, taken, named=True)
        values.append((text, value))
        taken.update([] if value is None else [value])
    return values


@functools.lru_cache(maxsize=256)
def _distinct_keys(shape: Object, keys: Text) -> list[str]:
    """Enough unlisted keys of one kind to reach `minProperties`, if there are so many."""
    found: list[str] = []
    taken: set[str | bytes] = set(shape.positions)
    while len(found) < min(shape.least, _MAX_FRESH) and (key := keys.finish(START, 0, "", taken)) is not None:
        found.append(key)
        taken.add(key)
    return found
