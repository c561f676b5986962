"""Which value of an unfinished document the next bytes bear on."""

import re
from typing import NamedTuple

from safedecode._reading import JsonPath
from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_cursor import JsonCursor
from ..changes import plain_path

_IN_SCALAR = (grammar.STRING, grammar.NUMBER, grammar.LITERAL)
_BEFORE_VALUE = (grammar.VALUE, grammar.FIRST_VALUE)
_NO_VALUE = (b"", b",", b"]", b"}", b":")
_GAP = re.compile(rb"\s*,?\s*")


class ValuePlace(NamedTuple):
    path: JsonPath
    start: int  # in bytes of the document; at its end if the value has not begun


def place_of(document: bytes, refused: bytes) -> ValuePlace | None:
    """Returns the value that `refused` would begin, go on with, or directly follow. None in a key, for one.

    The document is valid so far. With nothing `refused`, the model wanted to end the reply.
    """
    finder = _ScalarFinder()
    finder.read(document.decode("ascii", "surrogateescape"))
    expects = finder.state.expects
    first = refused.lstrip()[:1]
    if expects in _BEFORE_VALUE:
        if first in _NO_VALUE:
            return None
        return ValuePlace(plain_path(finder.next_path or ()), len(document))
    if expects in _IN_SCALAR:
        return finder.last
    # JSON takes the comma of 1,200, and the bare quote of a string, for its own.
    is_just_after = finder.last is not None and _GAP.fullmatch(document, finder.last_end)
    return finder.last if first and is_just_after else None


class _ScalarFinder(JsonCursor):
    """`last` is the latest value, if that is a scalar."""

    __slots__ = ("last", "last_end")

    def __init__(self) -> None:
        super().__init__()
        self.last: ValuePlace | None = None
        self.last_end = 0

    def _value_begins(self, path: JsonPath, char: str, at: int) -> None:
        self.last = None if char in "[{" else ValuePlace(plain_path(path), at)

    def _value_ends(self, path: JsonPath, end: int) -> None:
        if self.last and len(path) == len(self.last.path):
            self.last_end = end
        else:
            self.last = None
