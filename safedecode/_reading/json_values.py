"""Two listeners to the JSON cursor: where each value lies, and the data so far."""

import json
from typing import Any, NamedTuple

from safedecode._reading.json_cursor import JsonCursor, JsonPath


class ValueSpan(NamedTuple):
    path: JsonPath
    start: int
    end: int


def value_spans(text: str) -> list[ValueSpan]:
    """Every whole value of the JSON that `text` begins with, in the order of their ends."""
    finder = _SpanFinder()
    finder.read(text)
    finder.finish()
    return finder.spans


class _SpanFinder(JsonCursor):
    __slots__ = ("_starts", "spans")

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[ValueSpan] = []
        self._starts: list[int] = []

    def _value_begins(self, path: JsonPath, char: str, at: int) -> None:
        self._starts.append(at)

    def _value_ends(self, path: JsonPath, end: int) -> None:
        self.spans.append(ValueSpan(path, self._starts.pop(), end))


class PartialJson(JsonCursor):
    """Builds a document's data as its text is `read`. It changes its containers in place, so it must not be forked.

    A string shows as far as it has come. A number or literal shows once it is whole: `1` may yet become `12`.
    """

    __slots__ = ("_first", "_open")

    def __init__(self) -> None:
        super().__init__()
        self._open: list[Any] = [[]]  # a list that holds the document, then each open container
        self._first = ""  # character of the open scalar

    @property
    def value(self) -> Any:
        """The data so far, or None. Later reading leaves it as it is: what is still open is copied."""
        value: list[Any] = [self.text] if self._first == '"' else []
        for container, step in zip(reversed(self._open), reversed((0, *self._steps)), strict=True):
            if isinstance(container, list):
                value = [container + value]
            else:
                value = [{**container, step: value[0]} if value else container.copy()]
        return next(iter(value[0]), None)

    def _extend(self, text: str) -> None:
        self.text += text

    def _value_begins(self, path: JsonPath, char: str, at: int) -> None:
        if char in "[{":
            self._open.append([] if char == "[" else {})
        else:
            self._first = char

    def _value_ends(self, path: JsonPath, end: int) -> None:
        first, self._first = self._first, ""
        value = self._open.pop() if not first else self.text if first == '"' else json.loads(self.text)
        parent = self._open[-1]
        if isinstance(parent, list):
            parent.append(value)
        else:
            parent[path[-1]] = value
