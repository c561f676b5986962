"""Turns the places where the budget overruled the model into JSON pointers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from safedecode._reading import JsonPath, to_pointer, value_spans


class Overruled(NamedTuple):
    """Bytes that the model did not choose. `extends`: it may have wanted more of the number before them."""

    start: int
    end: int
    extends: bool

    @staticmethod
    def of(start: int, piece: bytes, wanted: bytes | None) -> Overruled:
        """What a token shares with the one that the model `wanted` is the model's own, but for its last byte."""
        own = max(size for size in range(len(piece) or 1) if (wanted or b"").startswith(piece[:size]))
        extends = wanted is None or wanted[own : own + 1] not in (b",", b"]", b"}", b" ", b"\n")
        return Overruled(start + own, start + len(piece), extends)


def forced_pointers(document: bytes, overruled: Sequence[Overruled]) -> list[str]:
    """The values that were cut short or filled in, in the order in which that happened.

    A value is listed if the model did not choose all of it, or its key. An array is listed if the model did
    not choose to end it; an object likewise, unless something inside it already shows that it is not whole.
    """
    foreign = bytearray(len(document) + 1)
    for start, end, _ in overruled:
        foreign[start:end] = b"\1" * (end - start)
    extended = {start for start, _, extends in overruled if extends}
    # As ASCII with its other bytes escaped, the text has a character for each byte.
    text = document.decode("ascii", "surrogateescape")
    spans = value_spans(text)
    openings = [(start + 1, start, path) for path, start, _ in spans if text[start] in "[{"]
    listed: list[tuple[int, JsonPath]] = []
    since = 0  # the end of the last value or bracket
    for end, start, path in sorted([*openings, *((end, start, path) for path, start, end in spans)]):
        touched = b"\1" in foreign[since:end] or (text[end - 1].isdigit() and end in extended)
        if touched and not (text[end - 1] == "}" and listed and listed[-1][0] > start + 1):
            listed.append((end, path))
        since = end
    pointers = (to_pointer(path).encode(errors="surrogateescape").decode() for _, path in listed)
    return list(dict.fromkeys(pointers))
