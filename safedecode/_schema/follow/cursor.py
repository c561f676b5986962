"""Where a document stands in its schema, and the shortest text that would end it.

llguidance knows which tokens may come next, but not how far away the end is, nor what a container already
holds. A cursor follows the same bytes and knows both. It is immutable, so forks share it. It sees only bytes
that the grammar took, and leaves syntax to the grammar; `None` means that no valid document goes on this way.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from safedecode._reading.json_grammar import WHITESPACE
from safedecode._schema.compile.automaton import Automaton
from safedecode._schema.compile.frames import Frame, shortest, then
from safedecode._schema.compile.shapes import EnumShape, Shape, StringShape
from safedecode._schema.compile.spelling import escape
from safedecode._schema.follow.escapes import completions

BLANKS = WHITESPACE.encode()

Move = tuple["SchemaCursor | None", bytes]
Option = tuple[Shape, Frame]


class SchemaCursor(abc.ABC):
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def frames(self) -> Sequence[Frame]:
            """The readings of the innermost open container."""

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


class Reading(NamedTuple):
    """One thing that the string may be, with the state of its automaton."""

    shape: EnumShape | StringShape
    frame: Frame
    state: int

    def after(self, more: str, text: str | None) -> Reading | None:
        """`text` is the whole string, `more` included."""
        shape, frame, state = self
        if isinstance(shape, EnumShape):
            return self if shape.starting_with(text or "") else None
        return Reading(shape, frame, shape.automaton.run(state, more))

    def is_whole(self, text: str | None, length: int) -> bool:
        shape, _, state = self
        return text in shape.strings if isinstance(shape, EnumShape) else shape.ends_at(state, length)

    def missing(self, text: str, length: int) -> str | None:
        shape, frame, state = self
        if isinstance(shape, EnumShape):
            return shape.finish(text, frame.taken)
        return shape.finish(state, length, text, frame.taken)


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
