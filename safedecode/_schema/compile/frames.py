"""An open array or object, and the shortest text that closes it and everything around it."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable

from safedecode._schema.compile.automaton import START
from safedecode._schema.compile.numbers import finish_number, read_number
from safedecode._schema.compile.shapes import (
    MAX_SHORTEST,
    ArrayShape,
    EnumShape,
    Node,
    NumberShape,
    ObjectShape,
    Shape,
    StringShape,
    Taken,
)
from safedecode._schema.compile.spelling import spell
from safedecode._schema.compile.work import spend

_FRAME_WORK = 10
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
        shape: ArrayShape | ObjectShape | None,
        parents: tuple[Frame, ...] = (),
        tail: bytes = b"",
        count: int = 0,
        written: int = 0,
        seen: frozenset[str | bytes] = _NONE_SEEN,
    ) -> None:
        self.shape, self.parents, self.tail = shape, parents, tail
        self.count = count
        self.written = written  # a bit for each listed key so far, as `ObjectShape.next_keys` takes them
        self.seen = seen  # the keys that the grammar does not track, or the scalars of a unique array
        self.depth: int = parents[0].depth + 1 if parents else 0
        self.unique = isinstance(shape, ArrayShape) and shape.unique is not None
        self.keeps_track = self.unique or bool(seen)

    @property
    def has_room(self) -> bool:
        return self.shape is not None and (self.shape.most is None or self.count < self.shape.most)

    @property
    def can_close(self) -> bool:
        shape = self.shape
        lacks_a_key = isinstance(shape, ObjectShape) and shape.needed_bits & ~self.written
        return shape is not None and self.count >= shape.least and not lacks_a_key

    @property
    def taken(self) -> Taken:
        """What the next value must differ from."""
        return self.seen if self.unique else ()

    @functools.cached_property
    def is_tight(self) -> bool:
        """Whether a limit on the number of keys rules out some that the grammar would take next."""
        shape = self.shape
        if not (isinstance(shape, ObjectShape) and shape.counted):
            return False
        missing = (shape.needed_bits & ~self.written).bit_count()
        is_full = bool(missing) and shape.most is not None and self.count + missing >= shape.most
        return is_full or (shape.order == "schema" and self.count + missing < shape.least)

    def item(self) -> Slot | None:
        if not (isinstance(self.shape, ArrayShape) and self.has_room):
            return None
        return self.shape.item(self.count), Frame(self.shape, self.parents, self.tail, self.count + 1, 0, self.seen)

    def member(self, key: str) -> Slot | None:
        shape, seen = self.shape, self.seen
        if not (isinstance(shape, ObjectShape) and self.has_room) or key in seen:
            return None
        bit = 1 << shape.positions.get(key, len(shape.listed))
        node = shape.value_of(key) if shape.next_keys(self.written) & bit else None
        if node is None or node.shortest is None:
            return None
        seen = seen if key in shape.positions and not shape.is_wide else seen | {key}
        return node, Frame(shape, self.parents, self.tail, self.count + 1, self.written | bit, seen)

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
        is_array = isinstance(self.shape, ArrayShape)
        parts = self._items(self.shape) if isinstance(self.shape, ArrayShape) else self._members(self.shape)
        spend(_FRAME_WORK + (len(parts) if parts else min(self.shape.least, MAX_SHORTEST)))
        if parts is None:
            return None
        return b"," * bool(parts and self.count) + b",".join(parts) + (b"]" if is_array else b"}") + self.tail

    @functools.cached_property
    def listed_keys(self) -> list[str]:
        """The listed keys that may come next, in the order of what they add to the ending."""
        shape = self.shape
        if not isinstance(shape, ObjectShape):
            return []
        sizes = _member_sizes(shape, shape.next_keys(self.written))
        order = sorted(sizes, key=lambda position: (not shape.needed_bits >> position & 1, sizes[position]))
        return [shape.listed[position][0] for position in order]

    @functools.cached_property
    def unlisted_keys(self) -> list[StringShape]:
        shape = self.shape
        if not (isinstance(shape, ObjectShape) and shape.next_keys(self.written) >> len(shape.listed)):
            return []
        return [keys for keys, node in shape.unlisted if node.shortest is not None]

    @functools.cached_property
    def used_keys(self) -> Taken:
        """What an unlisted key must differ from."""
        return self.seen.union(self.shape.positions) if isinstance(self.shape, ObjectShape) else ()

    def _items(self, shape: ArrayShape) -> list[bytes] | None:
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

    def _members(self, shape: ObjectShape) -> list[bytes] | None:
        positions = [position for position in shape.needed if not self.written >> position & 1]
        missing = shape.least - self.count - len(positions)
        if missing > 0:
            passed = (1 << self.written.bit_length()) - 1 if shape.order == "schema" else self.written
            sizes = _member_sizes(shape, ~(passed | shape.needed_bits))
            positions = sorted(positions + sorted(sizes, key=sizes.__getitem__)[:missing])
            missing -= len(sizes)
        members = [then(shape.key_texts[position], shape.listed[position][1].shortest) for position in positions]
        if missing > 0:
            pairs = ((key, node) for keys, node in shape.unlisted for key in _distinct_keys(shape, keys))
            fresh = filter(
                None, (then(spell(key) + b":", node.shortest) for key, node in pairs if key not in self.seen)
            )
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
    scalars = (shortest_of(shape, taken) for shape in node.shapes if not isinstance(shape, ArrayShape | ObjectShape))
    text = shortest([*scalars, node.container]) if taken else node.shortest
    if text is None or not named or text[:1] in b"[{":
        return text, None
    return text, json.loads(text) if text[:1] == b'"' else read_number(NumberShape(), text) or text


def shortest_of(shape: Shape, taken: Taken = ()) -> bytes | None:
    if isinstance(shape, EnumShape):
        string = None if (value := shape.finish("", taken)) is None else spell(value)
        return shortest([next((word for word in shape.words if word not in taken), None), string])
    if isinstance(shape, NumberShape):
        return finish_number(shape, b"", taken)
    if isinstance(shape, StringShape):
        value = shape.finish(START, 0, "", taken)
        return None if value is None else spell(value)
    text = then(b"[" if isinstance(shape, ArrayShape) else b"{", Frame(shape).ending)
    return text if text and len(text) <= MAX_SHORTEST else None


def _member_sizes(shape: ObjectShape, bits: int) -> dict[int, int]:
    """Of the listed keys among `bits` that can have a value: the length of each with its shortest."""
    spend(len(shape.listed))
    members = enumerate(zip(shape.key_texts, shape.listed, strict=True))
    return {at: len(key + node.shortest) for at, (key, (_, node)) in members if bits >> at & 1 and node.shortest}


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
def _distinct_keys(shape: ObjectShape, keys: StringShape) -> list[str]:
    """Enough unlisted keys of one kind to reach `minProperties`, if there are so many."""
    found: list[str] = []
    taken: set[str | bytes] = set(shape.positions)
    while len(found) < min(shape.least, _MAX_FRESH) and (key := keys.finish(START, 0, "", taken)) is not None:
        found.append(key)
        taken.add(key)
    return found
