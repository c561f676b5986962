"""Turns the places where the budget overruled the model into JSON pointers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safedecode._schema.compile.source import to_pointer

_LEXEME = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{},:]|[^\s"\[\]{},:]+', re.DOTALL)


class Overruled(NamedTuple):
    """Bytes that the model did not choose. `extends`: it may have wanted more of the number before them."""

    start: int
    end: int
    extends: bool


@dataclass
class _Container:
    path: tuple[str | int, ...]
    is_array: bool
    listed_before: int
    count: int = 0
    key: str | None = None


def forced_pointers(document: bytes, overruled: Sequence[Overruled]) -> list[str]:
    """The values that were cut short or filled in, in the order in which that happened.

    A value is listed if the model did not choose all of it, or its key. An array is listed if the model did
    not choose to end it; an object likewise, unless something inside it already shows that it is not whole.
    """
    foreign = bytearray(len(document) + 1)
    for start, end, _ in overruled:
        foreign[start:end] = b"\1" * (end - start)
    extended = {start for start, _, extends in overruled if extends}
    return list(dict.fromkeys(map(to_pointer, _paths(document, bytes(foreign), extended))))


def _paths(document: bytes, foreign: bytes, extended: set[int]) -> Iterator[tuple[str | int, ...]]:
    stack: list[_Container] = []
    listed = since = 0  # `since`: the end of the last value or bracket
    for lexeme in _LEXEME.finditer(document):
        text, top = lexeme[0], stack[-1] if stack else None
        if text in b",:":
            continue
        if top and not top.is_array and top.key is None and text != b"}":
            top.key = json.loads(text)
            continue
        touched = b"\1" in foreign[since : lexeme.end()]
        if top and text in b"]}":
            path = stack.pop().path
            touched = touched and (top.is_array or listed == top.listed_before)
        else:
            path = (*top.path, top.count if top.key is None else top.key) if top else ()
            if top:
                top.count, top.key = top.count + 1, None
            if text in b"[{":
                stack.append(_Container(path, text == b"[", listed))
            touched = touched or (text[-1:].isdigit() and lexeme.end() in extended)
        since = lexeme.end()
        if touched:
            listed += 1
            yield path
