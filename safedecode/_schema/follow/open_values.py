"""The value of a bound document that a refused token bears on, made ready for a look ahead."""

import functools
import re
from collections.abc import Collection

from safedecode._reading import JsonPath, value_spans
from ..ahead.look_ahead import OpenValue
from ..ahead.places import ValuePlace, place_of
from ..ahead.said import Setting
from ..compile.graph import shapes_at
from ..compile.shapes import ArrayShape, ObjectShape, Shape, StringShape
from .cursor import InWord
from .value import Binding, BoundValue

_WRAPPING = (b"", b"`", b"<", b"[", b"{", b"*", b"#")
_DIGIT = re.compile(rb"\d")


def refused_in_document(value: BoundValue, wanted: bytes, given: int) -> OpenValue | None:
    """Returns the value that the token `wanted` was refused in or just after. The prompt wrote `given` bytes."""
    reached = value
    size = 0
    while size < len(wanted) and (further := reached.fork()).prefill(wanted[size : size + 1]):
        reached = further
        size += 1
    if wanted and size == len(wanted):  # it was refused for its whitespace, or as a control token
        return None
    found = open_value(reached.binding, reached.text, wanted[:size], wanted[size:], given=given)
    if found is None or value.is_overruled_since(len(value.text) - len(found.written)):
        return None
    return found


def open_value(
    binding: Binding,
    text: bytes,
    accepted: bytes,
    refused: bytes,
    *,
    given: int = 0,
    outermost: Setting = "reply",
    closer: bytes = b"",
) -> OpenValue | None:
    """Returns the value that the `refused` bytes bear on, or None if there is none to convert.

    `text` is the document up to those bytes. It ends in the bytes of the same token that were `accepted`. `outermost`
    is what the document itself stands in, and `closer` ends it if it is a raw string.
    """
    schema = binding.schema
    place = ValuePlace((), 0) if schema.bare else place_of(text, refused)
    if place is None:
        return None
    shapes = shapes_at(schema.compiled.graph.root, place.path)
    has_begun = place.start < len(text)
    if outermost == "reply" and not (place.path or has_begun) and _may_be_wrapping(refused, shapes):
        return None
    # A pattern's reply has no end but the model's own, so prose may follow `yes`. Only digits can be converted.
    if outermost == "reply" and schema.bare and not _DIGIT.search(text + refused):
        return None
    token_start = len(text) - len(accepted)
    return OpenValue(
        path=place.path,
        shapes=shapes,
        admits=functools.partial(_admits, binding, text[: place.start]),
        written=text[place.start : max(token_start, 0)],
        lead=accepted[: max(place.start - token_start, 0)],
        given=max(given - place.start, 0),
        setting=_setting_of(place.path, outermost),
        closer=closer if schema.bare else None,
    )


def _may_be_wrapping(refused: bytes, shapes: Collection[Shape]) -> bool:
    """Whether what the model wanted first may only lead up to the document, as a fence or a sentence does."""
    first = refused.lstrip()[:1]
    if first in _WRAPPING or first.isalpha():
        return True
    if any(isinstance(shape, ArrayShape | ObjectShape) for shape in shapes):
        return True
    return any(isinstance(shape, StringShape) and shape.is_free for shape in shapes)


def _setting_of(path: JsonPath, outermost: Setting) -> Setting:
    if not path:
        return outermost
    return "array" if isinstance(path[-1], int) else "object"


def _admits(binding: Binding, before: bytes, text: bytes) -> bool:
    """Whether the text is one whole value that may follow `before`."""
    value = BoundValue(binding)
    if not value.prefill(before + text):
        return False
    if binding.schema.bare:
        return value.complete
    if not _is_one_value(text):
        return False
    cursor = value.cursor
    if isinstance(cursor, InWord):
        cursor = cursor.feed(b" ")
    return cursor is not None and cursor.ending() is not None


def _is_one_value(text: bytes) -> bool:
    spans = value_spans(text.decode("ascii", "surrogateescape"))
    return bool(spans) and spans[-1].end == len(text)
