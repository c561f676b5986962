"""Where a document stands in its schema, and the shortest text that would end it.

llguidance knows which tokens may come next, but not how far away the end is, nor what a container already
holds. A cursor follows the same bytes and knows both. It is immutable, so forks share it. It sees only bytes
that the grammar took, and leaves syntax to the grammar; `None` means that no valid document goes on this way.
"""

from __future__ import annotations

import abc
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..compile.automaton import START, Automaton
from ..compile.shapes import ArrayShape, EnumShape, Node, NumberShape, ObjectShape, Shape, StringShape, escape
from ..compile.shortest import Frame, Slot, after_scalar, fill, finish_word, read_word, shortest, then
from .tokens import BLANKS, completions, reach, read_plain, read_string

Move = tuple["SchemaCursor | None", bytes]
Option = tuple[Shape, Frame]

MAX_NESTING = 1000
_word = re.compile(rb"([\w.+-]*)(.*)", re.DOTALL).findall


class SchemaCursor(abc.ABC):
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def frames(self) -> Sequence[Frame]:
            """The candidates for the innermost open container."""

        @property
        def fixed(self) -> bool:
            """Whether the schema decides what comes next."""

    def feed(self, data: bytes) -> SchemaCursor | None:
        cursor: SchemaCursor | None = self
        try:
            while cursor and data:
                cursor, data = cursor.step(data)
        except ValueError:
            return None
        return cursor

    @abc.abstractmethod
    def step(self, data: bytes) -> Move:
        """Reads as far as the next change of state; returns the bytes that are left."""

    @abc.abstractmethod
    def ending(self) -> bytes | None:
        """The shortest text that completes the document."""

    def options(self) -> list[Option]:
        """What the value that is open, or that may come next, can be."""
        return []

    @property
    def done(self) -> bool:
        return False


class StringCandidate(NamedTuple):
    """One thing that the string may be, with the state of its automaton."""

    shape: EnumShape | StringShape
    frame: Frame
    state: int

    def after(self, more: str, text: str | None) -> StringCandidate | None:
        """The candidate after `more`, or None if it no longer fits. `text` is the whole string, `more` included."""
        shape, frame, state = self
        if isinstance(shape, EnumShape):
            return self if shape.starting_with(text or "") else None
        return StringCandidate(shape, frame, shape.automaton.run(state, more))

    def is_whole(self, text: str | None, length: int) -> bool:
        shape, _, state = self
        return text in shape.strings if isinstance(shape, EnumShape) else shape.ends_at(state, length)

    def missing(self, text: str, length: int) -> str | None:
        shape, frame, state = self
        if isinstance(shape, EnumShape):
            return shape.finish(text, frame.used)
        return shape.finish(state, length, text, frame.used)


class InQuotes(SchemaCursor):
    """In a string or a key. `pending` is the beginning of a character or an escape."""

    __slots__ = ()
    text: str | None
    pending: bytes

    @abc.abstractmethod
    def automata(self) -> list[tuple[Automaton, int]]:
        """Each automaton that reads this string, with its state."""

    @abc.abstractmethod
    def targets(self) -> list[str]:
        """What is missing from each particular string that this one may, or must not, become."""

    @abc.abstractmethod
    def may_go_on_with(self, more: str) -> bool:
        """Whether any string that the container still takes begins so."""

    @abc.abstractmethod
    def whole_ending(self) -> bytes | None:
        """The ending when no character is unfinished."""

    def may_end_with(self, more: str) -> bool:
        return self.feed(escape(more) + b'"') is not None

    def ending(self) -> bytes | None:
        if not self.pending:
            return self.whole_ending()
        wanted = (rest[0] for rest in self.targets() if rest)
        ways = completions(self.pending, wanted, (automaton.borders for automaton, _ in self.automata()))
        return shortest(then(way, after.ending()) for way in ways if (after := self.feed(way)))


def missing_from(text: str, *groups: Iterable[str | bytes]) -> list[str]:
    return [s[len(text) :] for group in groups for s in group if isinstance(s, str) and s.startswith(text)]


def start_cursor(root: Node, *, bare: bool) -> SchemaCursor:
    before = BeforeValue(((root, Frame(None)),))
    return (bare and _begin_string(BareString, before.options())) or before


# Cursors never change. They are not declared frozen only because that would make them several times slower to make.
@dataclass(slots=True, unsafe_hash=True)
class BeforeValue(SchemaCursor):
    """Before a value, and perhaps before its colon."""

    slots: tuple[Slot, ...]
    colon: bytes = b""

    def step(self, data: bytes) -> Move:
        data = data.lstrip(BLANKS)
        first = data[:1]
        if not first:
            return self, b""
        if self.colon:
            return BeforeValue(self.slots), data[1:]
        if first == b'"':
            return _begin_string(InString, self.options()), data[1:]
        if first in b"[{":
            return self._open(ArrayShape if first == b"[" else ObjectShape), data[1:]
        words = tuple((s, frame) for s, frame in self.options() if isinstance(s, EnumShape | NumberShape))
        return InWord(words) if words else None, data

    def options(self) -> list[Option]:
        return [(shape, frame) for node, frame in self.slots for shape in node.shapes]

    def _open(self, kind: type[ArrayShape] | type[ObjectShape]) -> SchemaCursor | None:
        parents: dict[ArrayShape | ObjectShape, list[Frame]] = {}
        for shape, frame in self.options():
            if isinstance(shape, kind) and frame.ending is not None and frame.depth < MAX_NESTING:
                parents.setdefault(shape, []).append(frame)
        frames = (Frame(s, tuple(fs), shortest(f.ending for f in fs) or b"") for s, fs in parents.items())
        return _inside(frames, "open")

    def ending(self) -> bytes | None:
        return then(self.colon, shortest(map(fill, self.slots)))

    @property
    def frames(self) -> list[Frame]:
        return [frame for _, frame in self.slots]

    @property
    def fixed(self) -> bool:
        return bool(self.colon) or not any(node.is_free for node, _ in self.slots)


@dataclass(slots=True, unsafe_hash=True)
class InContainer(SchemaCursor):
    """In a container, or outside the finished document, just after `last`."""

    frames: tuple[Frame, ...]
    last: Literal["open", "comma", "value"]

    def step(self, data: bytes) -> Move:
        data = data.lstrip(BLANKS)
        first = data[:1]
        if not first:
            return self, b""
        if first in b"]}":
            return _inside([p for frame in self.frames if frame.can_close for p in frame.parents], "value"), data[1:]
        if isinstance(self.frames[0].shape, ArrayShape):
            return self._next_item(), data[1:] if self.last == "value" else data
        if self.last == "value":
            return _inside([frame for frame in self.frames if frame.can_grow], "comma"), data[1:]
        return InKey(self.frames), data[1:]

    def _next_item(self) -> SchemaCursor | None:
        slots = tuple(filter(None, map(Frame.item, self.frames)))
        return BeforeValue(slots) if slots else None

    def options(self) -> list[Option]:
        item = self._next_item()
        return item.options() if item else []

    def ending(self) -> bytes | None:
        if self.last == "comma":
            return then(b'"', InKey(self.frames).ending())
        return shortest(frame.ending for frame in self.frames)

    @property
    def fixed(self) -> bool:
        item = self._next_item() if self.last == "open" else None
        return item is None or item.fixed

    @property
    def done(self) -> bool:
        return self.frames[0].shape is None


@dataclass(slots=True, unsafe_hash=True)
class InWord(SchemaCursor):
    """In a number, `true`, `false` or `null`."""

    words: tuple[tuple[EnumShape | NumberShape, Frame], ...]
    text: bytes = b""

    def step(self, data: bytes) -> Move:
        more, rest = _word(data)[0]
        text = self.text + more
        if not rest and text not in (b"true", b"false", b"null"):
            return InWord(self.words, text), b""
        values = ((read_word(shape, text), frame) for shape, frame in self.words)
        return _inside([frame.holding(value) for value, frame in values if value], "value"), rest

    def options(self) -> list[Option]:
        return list(self.words)

    def ending(self) -> bytes | None:
        return shortest(itertools.starmap(self._ending, self.words))

    def _ending(self, shape: EnumShape | NumberShape, frame: Frame) -> bytes | None:
        rest = finish_word(shape, self.text, frame.used)
        return None if rest is None else then(rest, after_scalar(frame, read_word(shape, self.text + rest) or b""))

    @property
    def frames(self) -> list[Frame]:
        return [frame for _, frame in self.words]

    @property
    def fixed(self) -> bool:
        return not any(shape.is_free for shape, _ in self.words)


@dataclass(slots=True, unsafe_hash=True)
class InString(InQuotes):
    """In a string value. Its `text` is kept only if something depends on it."""

    candidates: tuple[StringCandidate, ...]
    fixed: bool
    text: str | None
    length: int = 0
    pending: bytes = b""

    def step(self, data: bytes) -> Move:
        more, rest = read_string(self.pending + data)
        after = self.extended(more, b"" if rest[:1] == b'"' else rest)
        if after is None or rest[:1] != b'"':
            return after, b""
        whole = (candidate for candidate in after.candidates if candidate.is_whole(after.text, after.length))
        return _inside([candidate.frame.holding(after.text or "") for candidate in whole], "value"), rest[1:]

    def extended(self, more: str, pending: bytes = b"") -> InString | None:
        candidates = self.candidates
        fixed = self.fixed
        text = None if self.text is None else self.text + more
        if fixed and more:  # free text, which is most of most documents, rules out no candidate
            candidates = tuple(filter(None, [candidate.after(more, text) for candidate in candidates]))
            fixed = not all(candidate.shape.is_free for candidate in candidates)
        return type(self)(candidates, fixed, text, self.length + len(more), pending) if candidates else None

    def may_go_on_with(self, more: str) -> bool:
        text = (self.text or "") + more
        return any(shape.has_fresh(text, frame.used) for shape, frame, _ in self.candidates)

    def whole_ending(self) -> bytes | None:
        text = self.text or ""
        rests = ((candidate.missing(text, self.length), candidate.frame) for candidate in self.candidates)
        return shortest(
            then(self._closed(rest), after_scalar(frame, text + rest)) for rest, frame in rests if rest is not None
        )

    def _closed(self, rest: str) -> bytes:
        return escape(rest) + b'"'

    def automata(self) -> list[tuple[Automaton, int]]:
        return [(s.automaton, state) for s, _, state in self.candidates if isinstance(s, StringShape) and s.patterns]

    def targets(self) -> list[str]:
        if self.text is None:
            return []
        first, last = (self.text + chr(code) for code in reach(self.pending)) if self.pending else (self.text, "")
        choices = (shape.starting_with(first, last) for shape, *_ in self.candidates if isinstance(shape, EnumShape))
        return missing_from(self.text, *choices, *(frame.used for frame in self.frames))

    def options(self) -> list[Option]:
        return [(shape, frame) for shape, frame, _ in self.candidates]

    @property
    def frames(self) -> list[Frame]:
        return [candidate.frame for candidate in self.candidates]


class BareString(InString):
    """In a reply that is one string's characters, with no quotes and no escapes."""

    __slots__ = ()

    def step(self, data: bytes) -> Move:
        return self.extended(*read_plain(self.pending + data)), b""

    def _closed(self, rest: str) -> bytes:
        return rest.encode()


@dataclass(slots=True, unsafe_hash=True)
class InKey(InQuotes):
    frames: tuple[Frame, ...]
    text: str = ""
    pending: bytes = b""
    disguised: bool = False  # to the grammar "\u0061" is an unlisted key, even where "a" is listed

    def step(self, data: bytes) -> Move:
        data = self.pending + data
        more, rest = read_string(data)
        text = self.text + more
        disguised = self.disguised or (b"\\u" in data and not data.startswith(escape(more)))
        if rest[:1] != b'"':
            return InKey(self.frames, text, rest, disguised), b""
        frames = [frame for frame in self.frames if text not in frame.used_keys] if disguised else self.frames
        slots = tuple(filter(None, [frame.member(text) for frame in frames]))
        return BeforeValue(slots, b":") if slots else None, rest[1:]

    def may_go_on_with(self, more: str) -> bool:
        return any(True for _ in self._keys(self.text + more))

    def whole_ending(self) -> bytes | None:
        endings = ((key[len(self.text) :], fill(frame.member(key))) for key, frame in self._keys(self.text))
        return shortest(then(escape(rest) + b'":', ending) for rest, ending in endings)

    def _keys(self, text: str) -> Iterator[tuple[str, Frame]]:
        """Of each kind of key that begins with the text, the one that makes the shortest ending."""
        for frame in self.frames:
            listed = (key for key in frame.listed_keys if key.startswith(text) and not self.disguised)
            yield from ((key, frame) for key in itertools.islice(listed, 1))
            for keys in frame.unlisted_keys:
                if (rest := keys.finish(keys.automaton.run(START, text), len(text), text, frame.used_keys)) is not None:
                    yield text + rest, frame

    def automata(self) -> list[tuple[Automaton, int]]:
        kinds = (keys for frame in self.frames for keys in frame.unlisted_keys if not keys.endless)
        return [(keys.automaton, keys.automaton.run(START, self.text)) for keys in kinds]

    def targets(self) -> list[str]:
        return missing_from(self.text, *(frame.used_keys for frame in self.frames))

    @property
    def fixed(self) -> bool:
        return any(isinstance(f.shape, ObjectShape) and f.shape.keys.starting_with(self.text) for f in self.frames)


def _begin_string(kind: type[InString], options: list[Option]) -> InString | None:
    candidates = tuple(
        StringCandidate(shape, frame, START)
        for shape, frame in options
        if isinstance(shape, StringShape) or (isinstance(shape, EnumShape) and shape.strings)
    )
    if not candidates:
        return None
    fixed = not all(shape.is_free for shape, *_ in candidates)
    keeps_text = any(isinstance(shape, EnumShape) or frame.unique for shape, frame, _ in candidates)
    return kind(candidates, fixed, "" if keeps_text else None)


def _inside(frames: Iterable[Frame | None], last: Literal["open", "comma", "value"]) -> SchemaCursor | None:
    alive = tuple(filter(None, dict.fromkeys(frames)))
    return InContainer(alive, last) if alive else None
