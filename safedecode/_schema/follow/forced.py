"""Turns the places where the budget overruled the model into JSON pointers."""

from __future__ import annotations

import json
from collections.abc import Sequence, Set
from typing import NamedTuple

from safedecode._reading import JsonPath, to_pointer, value_spans
from safedecode._schema.compile.graph import shapes_at
from safedecode._schema.compile.shapes import ObjectShape
from safedecode._schema.schema import Schema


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


def forced_pointers(document: bytes, overruled: Sequence[Overruled], schema: Schema | None = None) -> list[str]:
    """The values that were cut short or filled in, in the order in which that happened.

    A value is listed if the model did not choose all of it, or its key. An array is listed if the model did not
    choose to end it. So is an object, unless something in it is listed and it has every key that the schema lists.
    """
    foreign = bytearray(len(document) + 1)
    for start, end, _ in overruled:
        foreign[start:end] = b"\1" * (end - start)
    extended = {start for start, _, extends in overruled if extends}
    # As ASCII with its other bytes escaped, the text has a character for each byte.
    text = document.decode("ascii", "surrogateescape")
    spans = value_spans(text)
    openings = [(start + 1, start, path) for path, start, _ in spans if text[start] in "[{"]
    listed: list[JsonPath] = []
    since = listed_to = 0  # the end of the last value or bracket, and of the last that was listed
    for end, start, steps in sorted([*openings, *((end, start, path) for path, start, end in spans)]):
        if b"\1" in foreign[since:end] or (text[end - 1].isdigit() and end in extended):
            path = tuple(
                step.encode(errors="surrogateescape").decode() if isinstance(step, str) else step for step in steps
            )
            is_told = text[end - 1] == "}" and listed_to > start + 1
            if not is_told or (schema and _lacks_a_key(schema, path, json.loads(document[start:end]).keys())):
                listed.append(path)
                listed_to = end
        since = end
    return list(dict.fromkeys(map(to_pointer, listed)))


def _lacks_a_key(schema: Schema, path: JsonPath, keys: Set[str]) -> bool:
    objects = (shape for shape in shapes_at(schema.compiled.graph.root, path) if isinstance(shape, ObjectShape))
    meant = (shape for shape in objects if keys >= set(shape.required))
    return any(shape.listed[position][0] not in keys for shape in meant for position in shape.usable)
