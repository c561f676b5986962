"""Modes, and the record of where each begins."""

import itertools
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from safedecode._base import Forkable
from .markers import ReplyPart

Mode = Literal["prose", "code", "json"]
MODES: tuple[Mode, ...] = ("prose", "code", "json")


class Zone(Enum):
    """What a word would be if it came next. Text whose mode is not settled is never `TEXT`."""

    TEXT = "text"  # prose, a comment, a string value
    SYNTAX = "syntax"
    KEY = "key"
    CODE = "code"


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of a text, `text[start:end]`, with its mode.

    `classify` and `Result.spans` divide a whole text into spans, where a fenced block includes its fence lines.
    `find_loops` and `Result.loops` use spans to mark loops.
    """

    mode: Mode
    """Whether the stretch is prose, code or JSON."""
    start: int
    """The offset of its first character."""
    end: int
    """The offset just past its last character."""
    language: str | None = None
    """The language, such as "python" or "json", where it is known."""


class Track(Forkable):
    """Is told where each mode and each part of a reply begins, and keeps only the latest mode.

    A scanner may reach back, once it knows what it has been reading.
    """

    __slots__ = ("language", "mode")

    def __init__(self) -> None:
        self.mode: Mode = "prose"
        self.language: str | None = None

    def begin(self, start: int, mode: Mode, language: str | None = None) -> None:
        """Everything from `start` on is in `mode`."""
        self.mode = mode
        self.language = language

    def enter(self, start: int, part: ReplyPart) -> None:
        """Everything from `start` on belongs to `part`."""


class History(Track):
    """A track that remembers, from where another stands."""

    __slots__ = ("_parts", "_starts")

    def __init__(self, track: Track, part: ReplyPart) -> None:
        self.mode = track.mode
        self.language = track.language
        self._starts: list[tuple[int, Mode, str | None]] = [(0, track.mode, track.language)]
        self._parts: list[tuple[int, ReplyPart]] = [(0, part)]

    def begin(self, start: int, mode: Mode, language: str | None = None) -> None:
        super().begin(start, mode, language)
        starts = self._starts
        while starts and starts[-1][0] >= start:
            starts.pop()
        if not starts or starts[-1][1:] != (mode, language):
            starts.append((start, mode, language))

    def enter(self, start: int, part: ReplyPart) -> None:
        while self._parts and self._parts[-1][0] >= start:
            self._parts.pop()
        self._parts.append((start, part))

    def parts(self, text: str, origin: int) -> list[tuple[ReplyPart, str]]:
        """The parts of `text`, which the reader began to read at offset `origin`."""
        borders = [max(start - origin, 0) for start, _ in self._parts] + [len(text)]
        stretches = zip(self._parts, itertools.pairwise(borders), strict=True)
        return [(part, text[start:end]) for (_, part), (start, end) in stretches if start < end]

    def spans(self, text: str, origin: int) -> list[Span]:
        """The spans of `text`, which the reader began to read at offset `origin`."""
        borders = [min(max(start - origin, 0), len(text)) for start, _, _ in self._starts]
        found = [
            Span(mode, start, end, language)
            for (_, mode, language), start, end in zip(self._starts, borders, [*borders[1:], len(text)], strict=True)
            if start < end
        ]
        return _join_documents(found, text)


def _join_documents(spans: list[Span], text: str) -> list[Span]:
    """Merges neighbouring JSON spans. The blank between two JSON lines, or around a lone document, joins them."""
    joined: list[Span] = []
    for index, span in enumerate(spans):
        neighbours = {other.mode for other in spans[max(index - 1, 0) : index] + spans[index + 1 : index + 2]}
        if span.mode == "prose" and neighbours == {"json"} and text[span.start : span.end].isspace():
            span = Span("json", span.start, span.end, "json")
        if joined and joined[-1].mode == span.mode == "json":
            span = Span("json", joined.pop().start, span.end, "json")
        joined.append(span)
    return joined
