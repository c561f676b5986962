"""The places where a cursor can stand: before a value, between values, and in a word, a string or a key."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from safedecode._schema.compile.automaton import START, Automaton
from safedecode._schema.compile.frames import Frame, Slot, after_scalar, fill, shortest, then
from safedecode._schema.compile.numbers import finish_number, is_negative_zero, needs_watching, read_number
from safedecode._schema.compile.shapes import Array, Choice, Node, Number, Object, Shape, Text, escape
from safedecode._schema.follow.cursor import BLANKS, Cursor, Quoted, Step, missing_from
from safedecode._schema.follow.escapes import read_plain, read_string

MAX_NESTING = 1000
# Up to this length a number survives being read as a double, even after one more token.
_SAFE_DIGITS = 12
_LONGEST_TOKEN = 128
_WORD = re.compile(rb"[\w.+-]*")


def start_cursor(root: Node, *, bare: bool) -> Cursor:
    if bare:
        return Bare(tuple(Reading(shape, Frame(None), START) for shape in root.shapes if isinstance(shape, Text)), None)
    return Before(((root, Frame(None)),))


@dataclass(frozen=True, slots=True)
class Before(Cursor):
    """Before a value, and perhaps before its colon."""

    slots: tuple[Slot, ...]
    colon: bytes = b""

    def _step(self, data: bytes) -> Step:
        data = data.lstrip(BLANKS)
        first = data[:1]
        if not first:
            return self, b""
        if self.colon:
            return Before(self.slots), data[1:]
        if first == b'"':
            strings = [(s, frame) for s, frame in self._options() if _writes_strings(s)]
            readings = tuple(Reading(s, frame, START) for s, frame in strings if isinstance(s, Choice | Text))
            keep = any(isinstance(shape, Choice) or frame.unique for shape, frame in strings)
            return InString(readings, "" if keep else None) if readings else None, data[1:]
        if first in b"[{":
            return self._open(Array if first == b"[" else Object), data[1:]
        return InWord(tuple((s, f) for s, f in self._options() if isinstance(s, Choice | Number))), data

    def _options(self) -> Iterator[tuple[Shape, Frame]]:
        return ((shape, frame) for node, frame in self.slots for shape in node.shapes)

    def _open(self, kind: type[Array] | type[Object]) -> Cursor | None:
        parents: dict[Array | Object, list[Frame]] = {}
        for shape, frame in self._options():
            if isinstance(shape, kind) and frame.ending is not None and frame.depth < MAX_NESTING:
                parents.setdefault(shape, []).append(frame)
        frames = (Frame(s, tuple(fs), shortest(f.ending for f in fs) or b"") for s, fs in parents.items())
        return _inside(frames, "open")

    def ending(self) -> bytes | None:
        return then(self.colon, shortest(map(fill, self.slots)))

    def containers(self) -> Sequence[Frame]:
        return [frame for _, frame in self.slots]

    @property
    def fixed(self) -> bool:
        return bool(self.colon) or not any(_is_free(shape) for shape, _ in self._options())

    @property
    def delicate(self) -> bool:
        return any(_is_delicate(shape, frame) for shape, frame in self._options())


@dataclass(frozen=True, slots=True)
class Inside(Cursor):
    """In a container, or outside the finished document, just after `last`."""

    frames: tuple[Frame, ...]
    last: Literal["open", "comma", "value"]

    def _step(self, data: bytes) -> Step:
        data = data.lstrip(BLANKS)
        first = data[:1]
        if not first:
            return self, b""
        if first in b"]}":
            closable = (frame for frame in self.frames if _can_close(frame))
            return _inside(dict.fromkeys(p for frame in closable for p in frame.parents), "value"), data[1:]
        if isinstance(self.frames[0].shape, Array):
            return self._next_item(), data[1:] if self.last == "value" else data
        if self.last == "value":
            return _inside((frame for frame in self.frames if frame.has_room), "comma"), data[1:]
        return InKey(self.frames), data[1:]

    def _next_item(self) -> Cursor | None:
        slots = tuple(filter(None, (frame.item() for frame in self.frames)))
        return Before(slots) if slots else None

    def ending(self) -> bytes | None:
        if self.last == "comma":
            return then(b'"', InKey(self.frames).ending())
        return shortest(frame.ending for frame in self.frames)

    def containers(self) -> Sequence[Frame]:
        return self.frames

    @property
    def fixed(self) -> bool:
        item = self._next_item() if self.last == "open" else None
        return item is None or item.fixed

    @property
    def done(self) -> bool:
        return self.frames[0].shape is None

    @property
    def delicate(self) -> bool:
        item = self._next_item() if isinstance(self.frames[0].shape, Array) else None
        return item is not None and item.delicate


@dataclass(frozen=True, slots=True)
class InWord(Cursor):
    """In a number, `true`, `false` or `null`."""

    options: tuple[tuple[Choice | Number, Frame], ...]
    text: bytes = b""

    def _step(self, data: bytes) -> Step:
        rest = _WORD.sub(b"", data, count=1)
        text = self.text + data[: len(data) - len(rest)]
        if not rest and text not in (b"true", b"false", b"null"):
            return InWord(self.options, text), b""
        values = ((_read_word(shape, text), frame) for shape, frame in self.options)
        return _inside(dict.fromkeys(frame.holding(value) for value, frame in values if value), "value"), rest

    def ending(self) -> bytes | None:
        return shortest(self._ending(shape, frame) for shape, frame in self.options)

    def _ending(self, shape: Choice | Number, frame: Frame) -> bytes | None:
        if isinstance(shape, Number):
            rest = finish_number(shape, self.text, frame.taken)
        else:
            words = (word for word in shape.words if word.startswith(self.text) and word not in frame.taken)
            rest = next((word[len(self.text) :] for word in words), None)
        if rest is None:
            return None
        return then(rest, after_scalar(frame, _read_word(shape, self.text + rest) or b""))

    def containers(self) -> Sequence[Frame]:
        return [frame for _, frame in self.options]

    @property
    def fixed(self) -> bool:
        return not any(_is_free(shape) for shape, _ in self.options)

    @property
    def delicate(self) -> bool:
        extreme = len(self.text) >= _SAFE_DIGITS or (b"e" in self.text.lower() and not self.text.isalpha())
        return (
            extreme or is_negative_zero(self.text) or any(_is_delicate(shape, frame) for shape, frame in self.options)
        )


class Reading(NamedTuple):
    shape: Choice | Text
    frame: Frame
    state: int


@dataclass(frozen=True, slots=True)
class InString(Quoted):
    """In a string value. Its `text` is kept only while something depends on it."""

    readings: tuple[Reading, ...]
    text: str | None
    length: int = 0
    pending: bytes = b""

    def _step(self, data: bytes) -> Step:
        more, rest = read_string(self.pending + data)
        if not rest and self.text is None and not self.fixed:  # most tokens of most documents
            return InString(self.readings, None, self.length + len(more)), b""
        after = self._extend(more, b"" if rest[:1] == b'"' else rest)
        if after is None or rest[:1] != b'"':
            return after, b""
        frames = (r.frame.holding(after.text or "") for r in after.readings if after._is_whole(r))
        return _inside(dict.fromkeys(frames), "value"), rest[1:]

    def _extend(self, more: str, pending: bytes) -> InString | None:
        text = None if self.text is None else self.text + more
        readings = tuple(
            Reading(shape, frame, shape.automaton.run(state, more) if isinstance(shape, Text) else START)
            for shape, frame, state in self.readings
            if isinstance(shape, Text) or shape.starting_with(text or "")
        )
        if text and not any(isinstance(shape, Choice) or frame.unique for shape, frame, _ in readings):
            text = None
        return type(self)(readings, text, self.length + len(more), pending) if readings else None

    def _is_whole(self, reading: Reading) -> bool:
        shape = reading.shape
        if isinstance(shape, Choice):
            return self.text in shape.strings
        return shape.holds(self.length) and shape.automaton.accepts(reading.state)

    def _whole_ending(self) -> bytes | None:
        text, endings = self.text or "", []
        for reading in self.readings:
            if (rest := self._missing(reading)) is not None:
                endings.append(then(escape(rest) + b'"', after_scalar(reading.frame, text + rest)))
        return shortest(endings)

    def _missing(self, reading: Reading) -> str | None:
        shape, taken, text = reading.shape, reading.frame.taken, self.text or ""
        if isinstance(shape, Text):
            return shape.finish(reading.state, self.length, text, taken)
        return next((value[len(text) :] for value in shape.starting_with(text) if value not in taken), None)

    def automata(self) -> list[tuple[Automaton, int]]:
        return [(s.automaton, state) for s, _, state in self.readings if isinstance(s, Text) and s.patterns]

    def landmarks(self) -> list[str]:
        if self.text is None:
            return []
        choices = (shape.starting_with(self.text) for shape, *_ in self.readings if isinstance(shape, Choice))
        return missing_from(self.text, *choices, *(frame.taken for frame in self.containers()))

    def containers(self) -> Sequence[Frame]:
        return [reading.frame for reading in self.readings]

    @property
    def fixed(self) -> bool:
        return not all(_is_free(reading.shape) for reading in self.readings)

    @property
    def delicate(self) -> bool:
        if self.text is None:
            return False
        frames = [frame for shape, frame, _ in self.readings if _is_delicate(shape, frame)]
        return bool(frames and (self.fixed or missing_from(self.text, *(f.taken for f in frames))))

    @property
    def measured(self) -> bool:
        texts = [reading.shape for reading in self.readings if isinstance(reading.shape, Text)]
        # With one reading and no pattern, the grammar alone sees to `maxLength`.
        capped = len(self.readings) > 1 or self.fixed
        rooms = (text.most - self.length - text.way_out for text in texts if capped and text.most is not None)
        return any(self.length < text.least for text in texts) or any(room < _LONGEST_TOKEN for room in rooms)

    def likeness(self) -> Hashable:
        text = self.text if self.text is not None and (len(self.text) < 4 or self.landmarks()) else None
        return self.readings, text, self.length if self.measured else None, self.pending


class Bare(InString):
    """In a reply that is one pattern's match, with no quotes and no escapes."""

    __slots__ = ()

    def _step(self, data: bytes) -> Step:
        return self._extend(*read_plain(self.pending + data)), b""

    def _whole_ending(self) -> bytes | None:
        rest = self._missing(self.readings[0])
        return None if rest is None else rest.encode()


@dataclass(frozen=True, slots=True)
class InKey(Quoted):
    frames: tuple[Frame, ...]
    text: str = ""
    pending: bytes = b""
    # The grammar takes "\u0061" for a new key even where "a" is listed.
    escaped: bool = False

    def _step(self, data: bytes) -> Step:
        more, rest = read_string(self.pending + data)
        if rest[:1] != b'"':
            return InKey(self.frames, self.text + more, rest, self.escaped or b"\\" in data), b""
        slots = (frame.member(self.text + more) for frame in self.frames)
        usable = tuple(slot for slot in slots if slot and slot[0].shortest is not None)
        return Before(usable, b":") if usable else None, rest[1:]

    def _whole_ending(self) -> bytes | None:
        return shortest(then(escape(rest) + b'":', ending) for rest, ending in self._keys())

    def _keys(self) -> Iterator[tuple[str, bytes | None]]:
        text = self.text
        for frame in self.frames:
            listed = ((key[len(text) :], ending) for key, ending in frame.listed_keys if key.startswith(text))
            yield from itertools.islice(listed, 1)
            for keys in frame.unlisted_keys:
                rest = keys.finish(keys.automaton.run(START, text), len(text), text, frame.used_keys)
                if rest is not None:
                    yield rest, fill(frame.member(text + rest))

    def automata(self) -> list[tuple[Automaton, int]]:
        kinds = (keys for frame in self.frames for keys in frame.unlisted_keys if not keys.endless)
        return [(keys.automaton, keys.automaton.run(START, self.text)) for keys in kinds]

    def landmarks(self) -> list[str]:
        return missing_from(self.text, *(frame.used_keys for frame in self.frames))

    def containers(self) -> Sequence[Frame]:
        return self.frames

    @property
    def fixed(self) -> bool:
        shapes = (frame.shape for frame in self.frames if isinstance(frame.shape, Object))
        return any(name.startswith(self.text) for shape in shapes for name in shape.positions)

    @property
    def delicate(self) -> bool:
        for frame in self.frames:
            shape = frame.shape
            if isinstance(shape, Object) and shape.counted and frame.position < len(shape.listed):
                return True
            if frame.seen and not any(keys.endless for keys in frame.unlisted_keys):
                return bool(missing_from(self.text, frame.seen))
        return False

    def likeness(self) -> Hashable:
        if len(self.text) < 4 or self.landmarks():
            return self
        return self.frames, tuple(self.automata()), self.pending


def _inside(frames: Iterable[Frame | None], last: Literal["open", "comma", "value"]) -> Cursor | None:
    alive = tuple(filter(None, frames))
    return Inside(alive, last) if alive else None


def _can_close(frame: Frame) -> bool:
    return frame.ending is not None and len(frame.ending) == len(frame.tail) + 1


def _read_word(shape: Choice | Number, text: bytes) -> bytes | None:
    if isinstance(shape, Number):
        return read_number(shape, text)
    return text if text in shape.words else None


def _writes_strings(shape: Shape) -> bool:
    return isinstance(shape, Text) or (isinstance(shape, Choice) and bool(shape.strings))


def _is_free(shape: Shape) -> bool:
    return isinstance(shape, Number) or (isinstance(shape, Text) and not shape.patterns)


def _is_delicate(shape: Shape, frame: Frame) -> bool:
    if frame.unique:
        return not isinstance(shape, Array | Object) and not (isinstance(shape, Text) and shape.endless)
    if isinstance(shape, Choice):
        return len(next(reversed(shape.words), b"")) > _SAFE_DIGITS
    return isinstance(shape, Number) and needs_watching(shape)
