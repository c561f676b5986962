"""The keys and punctuation that a document will most likely go on with, for a host that can verify a draft."""

import re

from safedecode._schema.compile.shapes import ArrayShape, ObjectShape, StringShape
from safedecode._schema.compile.spelling import escape
from safedecode._schema.follow.cursor import BLANKS, SchemaCursor
from safedecode._schema.follow.states import BeforeValue, InContainer, InKey, InString

_LONGEST = 64  # bytes
_STYLE = 256  # bytes at the start of a document, which show how it is laid out
_OPENERS = {StringShape: b'"', ObjectShape: b"{", ArrayShape: b"["}


def predict(cursor: SchemaCursor | None, text: bytes) -> bytes:
    """Up to the next choice that is the model's, with whitespace as the text has had it so far."""
    predicted = b""
    while cursor and len(predicted) < _LONGEST and (step := _next_step(cursor, text[:_STYLE])):
        begun = b"" if predicted or isinstance(cursor, InKey | InString) else text[len(text.rstrip(BLANKS)) :]
        step = step.removeprefix(begun) if step.startswith(begun) else step.lstrip(BLANKS)
        predicted, cursor = predicted + step, cursor.feed(step)
    return predicted


def _next_step(cursor: SchemaCursor, start: bytes) -> bytes:
    frame, space = cursor.frames[0], b"" if re.search(rb'":\S', start) else b" "
    if isinstance(cursor, InKey):
        keys = [key for key in frame.listed_keys if key.startswith(cursor.text)]
        listed = frame.shape.positions if isinstance(frame.shape, ObjectShape) else {}
        return escape(min(keys, key=listed.__getitem__)[len(cursor.text) :]) + b'"' if keys else b""
    if isinstance(cursor, InString):
        return escape(rests[0]) + b'"' if len(rests := cursor.targets()) == 1 and cursor.fixed else b""
    in_object = isinstance(frame.shape, ObjectShape)
    if isinstance(cursor, BeforeValue):
        openers = {
            _OPENERS.get(type(shape), (cursor.ending() or b"").lstrip(b":")[:1]) for shape, _ in cursor.options()
        }
        opener = openers.pop() if len(openers) == 1 and openers <= {*_OPENERS.values()} else b""
        if in_object:
            return cursor.colon + space * bool(opener) + opener
        return _gap(start, frame.depth, space) + opener if opener and frame.depth else b""
    if not (isinstance(cursor, InContainer) and in_object) or start.strip() == b"{" == start:
        return b""
    if cursor.last == "value":
        return b"," if frame.listed_keys else _gap(start, frame.depth - 1, b"") + b"}"
    return _gap(start, frame.depth, space * (cursor.last == "comma")) + b'"' if frame.listed_keys else b""


def _gap(start: bytes, depth: int, inline: bytes) -> bytes:
    indented = re.match(rb"\s*[{\[]\n([ \t]*)", start)
    return b"\n" + (indented[1] or b"  ") * depth if indented else inline
