"""Modes, and the record of where each begins."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from safedecode._forking import Forkable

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
    """The characters `text[start:end]`, all in one mode. A fence's span includes its fence lines."""

    mode: Mode
    start: int
    end: int
    language: str | None = None


class Marks(Forkable):
    """Where each mode begins. A scanner may reach back, once it knows what it has been reading."""

    _owned = ("_starts",)

    def __init__(self) -> None:
        self._starts: list[tuple[int, Mode, str | None]] = [(0, "prose", None)]
        self.mode: Mode = "prose"

    def begin(self, start: int, mode: Mode, language: str | None = None) -> None:
        """Everything from `start` on is in `mode`."""
        starts = self._starts
        while starts and starts[-1][0] >= start:
            starts.pop()
        if not starts or starts[-1][1:] != (mode, language):
            starts.append((start, mode, language))
        self.mode = mode

    def spans(self, text: str, origin: int = 0) -> list[Span]:
        """The spans of `text`, which the reader began to read at offset `origin`."""
        borders = [min(max(start - origin, 0), len(text)) for start, _, _ in self._starts]
        found = [
            Span(mode, start, end, language)
            for (_, mode, language), start, end in zip(self._starts, borders, [*borders[1:], len(text)], strict=True)
            if start < end
        ]
        return _join_documents(found, text)


def _join_documents(spans: list[Span], text: str) -> list[Span]:
    """The blank between two JSON lines, or around a lone document, is no prose."""
    joined: list[Span] = []
    for index, span in enumerate(spans):
        neighbours = {other.mode for other in spans[max(index - 1, 0) : index] + spans[index + 1 : index + 2]}
        if span.mode == "prose" and neighbours == {"json"} and text[span.start : span.end].isspace():
            span = Span("json", span.start, span.end, "json")
        if joined and joined[-1].mode == span.mode == "json":
            span = Span("json", joined.pop().start, span.end, "json")
        joined.append(span)
    return joined
