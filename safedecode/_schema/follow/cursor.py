"""Where a document stands in its schema, and the shortest text that would end it.

llguidance knows which tokens may come next, but not how far away the end is, nor what a container already
holds. A cursor follows the same bytes and knows both. It is immutable, so forks share it. It sees only bytes
that the grammar took, and leaves syntax to the grammar; `None` means that no valid document goes on this way.
"""

from __future__ import annotations

import abc
from collections.abc import Collection, Hashable, Iterable, Sequence

from safedecode._reading.json_grammar import WHITESPACE
from safedecode._schema.compile.automaton import Automaton
from safedecode._schema.compile.frames import Frame, shortest, then
from safedecode._schema.follow.escapes import completions

BLANKS = WHITESPACE.encode()

Step = tuple["Cursor | None", bytes]


class Cursor(abc.ABC):
    __slots__ = ()

    def feed(self, data: bytes) -> Cursor | None:
        cursor: Cursor | None = self
        try:
            while cursor and data:
                cursor, data = cursor._step(data)
        except ValueError:
            return None
        return cursor

    @abc.abstractmethod
    def _step(self, data: bytes) -> Step:
        """Reads as far as the next change of state; returns the bytes that are left."""

    @abc.abstractmethod
    def ending(self) -> bytes | None:
        """The shortest text that completes the document."""

    @abc.abstractmethod
    def containers(self) -> Sequence[Frame]:
        """The readings of the innermost open container."""

    @property
    def fixed(self) -> bool:
        return True

    @property
    def done(self) -> bool:
        return False

    @property
    def delicate(self) -> bool:
        """Whether any token here might pass the grammar and still lead nowhere."""
        return False

    def likeness(self) -> Hashable:
        """Equal for cursors from which each token leads to the same ending."""
        return self


class Quoted(Cursor):
    """In a string. Most of the vocabulary is legal here, so closing sorts it into groups that end alike."""

    __slots__ = ()
    text: str | None
    pending: bytes

    @abc.abstractmethod
    def automata(self) -> list[tuple[Automaton, int]]:
        """Each automaton that reads this string, with its state."""

    @abc.abstractmethod
    def landmarks(self) -> list[str]:
        """What is missing from each particular string that this one may, or must not, become."""

    @abc.abstractmethod
    def _whole_ending(self) -> bytes | None:
        """The ending when no character is unfinished."""

    @property
    def measured(self) -> bool:
        """Whether the string's length bears on its ending."""
        return False

    def repeats(self, frame: Frame, ends: Collection[str | bytes]) -> list[str]:
        """The `ends` that would make this string one that the frame already holds."""
        text = self.text or ""
        if len(frame.seen) < len(ends):
            return missing_from(text, frame.seen)
        return [end for end in ends if isinstance(end, str) and text + end in frame.seen]

    def ending(self) -> bytes | None:
        if not self.pending:
            return self._whole_ending()
        wanted = (rest[0] for rest in self.landmarks() if rest)
        ways = completions(self.pending, wanted, (automaton.borders for automaton, _ in self.automata()))
        return shortest(then(way, after.ending()) for way in ways if (after := self.feed(way)))


def missing_from(text: str, *groups: Iterable[str | bytes]) -> list[str]:
    return [s[len(text) :] for group in groups for s in group if isinstance(s, str) and s.startswith(text)]
