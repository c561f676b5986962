"""A reply, taken apart into reasoning, content, calls and spans."""

from collections.abc import Iterable
from typing import NamedTuple

from safedecode._reading.reader import Reader
from safedecode._reading.spans import History, Span


class ReplyParts(NamedTuple):
    spans: list[Span]
    reasoning: str
    content: str
    calls: list[str]  # each with its markers
    answer: str  # the content and the calls, as they came


class ReplySplitter:
    """Reads on from where `start` stands, which stays as it is."""

    def __init__(self, start: Reader) -> None:
        self._layout = layout = start.layout.fork()
        self._history = layout.track = History(layout.track, layout.part)
        self._origin, self._text = layout.offset, ""

    def read(self, token: int | None, text: str) -> None:
        self._text += text
        for stretch, is_control in self._layout.format.stretches(text, token):
            self._layout.read(stretch)
            self._layout.follow_markers(stretch, is_control=is_control)

    def settled(self) -> tuple[str, str]:
        """The reasoning and the rest so far, less an end that may yet turn out to belong to a marker."""
        text = self._text[: len(self._text) - self._layout.format.begun_marker(self._text)]
        reasoning, rest = self._joined(text, "reasoning"), self._joined(text, "content", "call")
        return reasoning.strip(), rest.rstrip() if rest == text else rest.strip()

    def finish(self) -> ReplyParts:
        self._layout.close()
        whole, origin = self._text, self._origin
        calls = [text for part, text in self._history.parts(whole, origin) if part == "call"]
        # The whitespace beside a marker is the template's, which would write it again.
        content, rest = (self._joined(whole, "content", *more) for more in ((), ("call",)))
        content, rest = (text if text == whole else text.strip() for text in (content, rest))
        return ReplyParts(
            self._history.spans(whole, origin), self._joined(whole, "reasoning").strip(), content, calls, rest
        )

    def _joined(self, text: str, *kinds: str) -> str:
        return "".join(each for part, each in self._history.parts(text, self._origin) if part in kinds)


def split_reply(start: Reader, tokens: Iterable[tuple[int | None, str]]) -> ReplyParts:
    """Given each token's id (if known) and text."""
    splitter = ReplySplitter(start)
    for token, text in tokens:
        splitter.read(token, text)
    return splitter.finish()


def classify(text: str) -> list[Span]:
    """Split a finished text into spans of prose, code and JSON, with offsets in characters."""
    if not isinstance(text, str):
        raise TypeError(f"classify takes a str, got {type(text).__name__}")
    return split_reply(Reader(), [(None, text)]).spans
