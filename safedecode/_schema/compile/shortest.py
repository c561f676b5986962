"""The shortest text that completes a number, or closes an open array or object and everything around it."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction

from .automaton import START
from .shapes import MAX_SHORTEST, ArrayShape, EnumShape, Node, NumberShape, ObjectShape, Shape, StringShape, Used, spell
from .work import spend

_FRAME_WORK = 10
_NONE_SEEN: frozenset[str | bytes] = frozenset()
# Finding each further distinct key or item takes longer than the last.
_MAX_FRESH = 500


class Frame:
    """One candidate for the innermost open container. It never changes: writing a value makes a new frame.

    Under `anyOf` a container has several candidates, and each may serve several of its parent's. They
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
        self.shape = shape
        self.parents = parents
        self.tail = tail
        self.count = count
        self.written = written  # a bit for each listed key so far, as `ObjectShape.next_keys` takes them
        self.seen = seen  # the keys that the grammar does not track, or the scalars of a unique array
        self.depth: int = parents[0].depth + 1 if parents else 0
        self.unique = isinstance(shape, ArrayShape) and shape.unique is not None
        self.keeps_track = self.unique or bool(seen)

    @property
    def can_grow(self) -> bool:
        return self.shape is not None and (self.shape.most is None or self.count < self.shape.most)

    @property
    def can_close(self) -> bool:
        shape = self.shape
        lacks_a_key = isinstance(shape, ObjectShape) and shape.needed_bits & ~self.written
        return shape is not None and self.count >= shape.least and not lacks_a_key

    @property
    def used(self) -> Used:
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
        if not (isinstance(self.shape, ArrayShape) and self.can_grow):
            return None
        return self.shape.item(self.count), Frame(self.shape, self.parents, self.tail, self.count + 1, 0, self.seen)

    def member(self, key: str) -> Slot | None:
        shape = self.shape
        seen = self.seen
        if not (isinstance(shape, ObjectShape) and self.can_grow) or key in seen:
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
        comma = b"," if parts and self.count else b""
        closer = b"]" if is_array else b"}"
        return comma + b",".join(parts) + closer + self.tail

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
    def used_keys(self) -> Used:
        """What an unlisted key must differ from."""
        return self.seen.union(self.shape.positions) if isinstance(self.shape, ObjectShape) else ()

    def _items(self, shape: ArrayShape) -> list[bytes] | None:
        most = _MAX_FRESH if self.unique else MAX_SHORTEST
        if shape.least > (most if shape.most is None else min(most, shape.most)):
            return None
        items: list[bytes | None] = []
        used = set(self.used) if self.count < shape.least else set()
        for node in shape.prefix[self.count : shape.least]:
            text, value = _fresh_value(node, used, named=self.unique)
            items.append(text)
            used.update([] if value is None else [value])
        missing = max(shape.least - self.count - len(items), 0)
        rest = shape.rest
        if self.unique and missing:
            pool = _distinct_values(rest, rest.container, shape.least) if rest.shortest else []
            extra = itertools.chain((text for text, value in pool if value not in used), itertools.repeat(None))
            items += itertools.islice(extra, missing)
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
            fresh = (then(spell(key) + b":", node.shortest) for key, node in pairs if key not in self.seen)
            members += [*sorted(filter(None, fresh), key=len), None][:missing]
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
    text, value = _fresh_value(node, frame.used, named=frame.unique)
    return then(text, frame.ending if value is None else after_scalar(frame, value))


def _fresh_value(node: Node, used: Used, *, named: bool) -> tuple[bytes | None, str | bytes | None]:
    """The shortest text that is not `used`, and the value that it would add to them (None for a container)."""
    scalars = (shortest_of(shape, used) for shape in node.shapes if not isinstance(shape, ArrayShape | ObjectShape))
    text = shortest([*scalars, node.container]) if used else node.shortest
    if text is None or not named or text[:1] in b"[{":
        return text, None
    return text, json.loads(text) if text[:1] == b'"' else _read_number(NumberShape(), text) or text


def shortest_of(shape: Shape, used: Used = ()) -> bytes | None:
    if isinstance(shape, EnumShape):
        value = shape.finish("", used)
        string = None if value is None else spell(value)
        unused_word = next((word for word in shape.words if word not in used), None)
        return shortest([unused_word, string])
    if isinstance(shape, NumberShape):
        return _finish_number(shape, b"", used)
    if isinstance(shape, StringShape):
        value = shape.finish(START, 0, "", used)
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
    used: set[str | bytes] = set()
    for _ in range(count):
        text, value = _fresh_value(node, used, named=True)
        values.append((text, value))
        used.update([] if value is None else [value])
    return values


@functools.lru_cache(maxsize=256)
def _distinct_keys(shape: ObjectShape, keys: StringShape) -> list[str]:
    """Enough unlisted keys of one kind to reach `minProperties`, if there are so many."""
    found: list[str] = []
    used: set[str | bytes] = set(shape.positions)
    while len(found) < min(shape.least, _MAX_FRESH) and (key := keys.finish(START, 0, "", used)) is not None:
        found.append(key)
        used.add(key)
    return found


MAX_DIGITS = 300
# Up to this length a number survives being read as a double, even after one more token.
_SAFE_DIGITS = 12
_ODD = re.compile(rb"-0[0.]*$|[-\d.]+[eE]").match
_LAYOUT_WORK = 10
# llguidance holds bounds as doubles, and prints them as patterns.
_GRAMMAR_RANGE = 1_000_000_000_000_000
_GRAMMAR_STEP = 1000
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)((?:\.\d+)?(?:[eE][+-]?\d{1,3})?)")


def _read_number(shape: NumberShape, text: bytes) -> bytes | None:
    """The canonical spelling of `text`, if it is a whole number of this shape."""
    found = _NUMBER.fullmatch(text)
    if not found or len(text) > MAX_DIGITS or (shape.integer and found[1] and _without_fraction(text) == text):
        return None
    value = float(text) if found[1] else int(text)
    if not math.isfinite(value) or not shape.holds(value):
        return None
    return None if _is_negative_zero(text) and (shape.low or shape.high) else spell(value)


def _finish_number(shape: NumberShape, text: bytes, used: Used = ()) -> bytes | None:
    """The fewest characters that complete `text` to a number that is not `used`."""
    for candidate in itertools.chain([text], _continuations(shape, text, len(used) + 2)):
        value = _read_number(shape, candidate)
        if value is not None and value not in used:
            return candidate[len(text) :]
    return None


def read_word(shape: EnumShape | NumberShape, text: bytes) -> bytes | None:
    """The canonical spelling of a number, `true`, `false` or `null`, if it is a whole one of this shape."""
    if isinstance(shape, NumberShape):
        return _read_number(shape, text)
    word = _without_fraction(text)
    return word if word in shape.words else None


def finish_word(shape: EnumShape | NumberShape, text: bytes, used: Used) -> bytes | None:
    if isinstance(shape, NumberShape):
        return _finish_number(shape, text, used)
    spend(len(shape.words))
    ways = itertools.chain([text], shape.words, [text + b"0"])
    words = ((way, read_word(shape, way)) for way in ways if way.startswith(text))
    return next((way[len(text) :] for way, word in words if word and word not in used), None)


def is_extreme(text: bytes) -> bool:
    """Whether one more token could make a number that the grammar takes, and that is read as another."""
    return len(text) >= _SAFE_DIGITS or _ODD(text) is not None


def grammar_can_hold(number: Fraction | float) -> bool:
    return number == 0 or (-_GRAMMAR_RANGE < number < _GRAMMAR_RANGE and not -1 <= number * _GRAMMAR_RANGE <= 1)


def grammar_step(shape: NumberShape) -> int | None:
    step = shape.step
    return int(step) if step and step.denominator == 1 and step <= _GRAMMAR_STEP else None


def is_beyond_grammar(shape: NumberShape) -> bool:
    """Whether even a short number can pass the grammar and still not fit."""
    if shape.step and not grammar_step(shape):
        return True
    if shape.step and shape.low and -shape.step <= shape.low[0] < 0:
        return True  # a minus sign may lead to nothing but -0
    if shape.integer and not shape.step:
        return False
    bounds = [(shape.low[0], 1)] if shape.low else []
    bounds += [(shape.high[0], -1)] if shape.high else []
    return any(not grammar_can_hold(bound) and bound * sign > -1 for bound, sign in bounds)


def _is_negative_zero(text: bytes) -> bool:
    """Whether the text is a zero with a minus sign, which llguidance takes for a number below zero."""
    return text.startswith(b"-0") and not text.strip(b"-0.")


def _without_fraction(text: bytes) -> bytes:
    """1 for 1.0, provided that a double holds the number exactly."""
    whole = re.fullmatch(rb"(-?\d+)\.0+", text) if b"." in text else None
    return whole[1] if whole and int(whole[1]) == float(text) else text


def _continuations(shape: NumberShape, text: bytes, count: int) -> Iterator[bytes]:
    """Numbers that begin with `text` and lie in range, shortest first; at most `count` for each length."""
    if b"e" in text.lower():
        yield from (b"%s%d" % (text, digit) for digit in range(10))
        return
    if not re.fullmatch(rb"-?(\d+\.?\d*)?", text):
        return
    whole, point, decimals = text.decode().lstrip("-").partition(".")
    if point and shape.integer:
        yield text + b"0"
        return
    marks = [bound[0] for bound in (shape.low, shape.high) if bound] + [shape.step or Fraction(1)]
    extra = len(str(count))
    most_whole = 0 if point or whole == "0" else max(len(str(abs(int(mark)))) for mark in marks) + extra
    most_decimals = 0 if shape.integer else max(len(str(mark.denominator)) for mark in marks) + extra
    if not text:
        signs = [1, -1]
    elif text.startswith(b"-"):
        signs = [-1]
    else:
        signs = [1]
    least_whole = 0 if whole else 1
    layouts = itertools.product(signs, range(least_whole, most_whole + 1), range(most_decimals + 1))
    spend(_LAYOUT_WORK * (most_whole + 1) * (most_decimals + 1))
    for sign, more, places in sorted(layouts, key=_layout_length):
        known = int(whole + decimals or 0) * 10 ** (more + places)
        scale = len(decimals) + places
        first = known if whole or more == 1 else 10 ** (more + places - 1)
        fitting = _magnitudes(shape, sign, 10**scale, first, known + 10 ** (more + places) - 1)
        for magnitude in fitting[:count]:
            spend(_LAYOUT_WORK)
            digits = str(magnitude).zfill(scale + 1)
            body = f"{digits[:-scale]}.{digits[-scale:]}" if scale else digits
            minus = "-" if sign < 0 else ""
            number = (minus + body).encode()
            if number.startswith(text):
                yield number


def _layout_length(layout: tuple[int, int, int]) -> int:
    """The characters that a sign, a count of whole digits and a count of decimal places take."""
    sign, whole_digits, places = layout
    length = whole_digits + places
    if sign < 0:
        length += len("-")
    if places:
        length += len(".")
    return length


def _magnitudes(shape: NumberShape, sign: int, scale: int, first: int, last: int) -> range:
    """Each m from `first` to `last` for which sign * m / scale lies within the bounds and on a step."""
    floor, ceiling = (shape.low, shape.high) if sign > 0 else (shape.high, shape.low)
    if floor:
        first = max(first, math.ceil(sign * floor[0] * scale))
    if ceiling:
        last = min(last, math.floor(sign * ceiling[0] * scale))
    stride = (shape.step * scale).numerator if shape.step else 1
    return range(first + -first % stride, last + 1, stride)
