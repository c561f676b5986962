"""A finished text, taken apart."""

from collections.abc import Iterable
from typing import NamedTuple

from safedecode._reading.reader import Reader
from safedecode._reading.spans import History, Span


class ReplyParts(NamedTuple):
    spans: list[Span]
    reasoning: str
    content: str
    calls: list[str]  # each with its markers


def split_reply(start: Reader, tokens: Iterable[tuple[int | None, str]]) -> ReplyParts:
    """Read on from where `start` stands, given each token's id (if known) and text. `start` stays as it is."""
    layout = start.layout.fork()
    history = layout.track = History(layout.track, layout.part)
    origin, texts = layout.offset, []
    for token, text in tokens:
        texts.append(text)
        for stretch, is_control in layout.format.stretches(text, token):
            layout.read(stretch)
            layout.follow_markers(stretch, is_control=is_control)
    layout.close()
    whole = "".join(texts)
    parts = history.parts(whole, origin)
    reasoning, content = ("".join(text for part, text in parts if part == kind) for kind in ("reasoning", "content"))
    calls = [text for part, text in parts if part == "call"]
    # The whitespace beside a marker is the template's, which would write it again.
    content = content if content == whole else content.strip()
    return ReplyParts(history.spans(whole, origin), reasoning.strip(), content, calls)


def classify(text: str) -> list[Span]:
    """Split a finished text into spans of prose, code and JSON, with offsets in characters."""
    if not isinstance(text, str):
        raise TypeError(f"classify takes a str, got {type(text).__name__}")
    return split_reply(Reader(), [(None, text)]).spans
