"""The text that a document will most likely go on with, for a host that can verify a draft in one pass.

Keys and punctuation follow from the schema. A short value that has begun as something in the prompt ends as that does.
"""

import re
from collections import Counter

from ..compile.shapes import ArrayShape, NumberShape, ObjectShape, StringShape, escape
from .cursor import BareString, BeforeValue, InKey, InString, InWord, SchemaCursor
from .tokens import BLANKS

_LONGEST = 64  # bytes
_STYLE = 256  # bytes at the start of a document, which show how it is laid out
_SHORT_VALUE = 32  # characters
_SEARCHED = 20_000  # characters at the end of the prompt
_OPENERS = {StringShape: b'"', ObjectShape: b"{", ArrayShape: b"[", NumberShape: b""}
_REST_OF_NAME = r"\w*(?:[-@./']\w+| [A-Z]\w*)*"


def predict(cursor: SchemaCursor | None, text: bytes, source: str) -> bytes:
    """The likely text up to the model's next choice, with whitespace as the text has had it so far."""
    predicted = b""
    begun = text[len(text.rstrip(BLANKS)) :]
    if isinstance(cursor, BareString):
        return b""
    if isinstance(cursor, InString | InWord):
        rest = _rest_of_value(cursor, text, source[-_SEARCHED:])
        begun = b""
        if rest is None:
            return b""
        predicted = rest
        cursor = cursor.feed(rest + b" ")
    while cursor and len(predicted) < _LONGEST and (step := _next_step(cursor, text[:_STYLE])):
        step = step.removeprefix(begun) if step.startswith(begun) else step.lstrip(BLANKS)
        begun = b""
        predicted = predicted + step
        cursor = cursor.feed(step) if step[-1:].strip() else None
    return predicted


def _rest_of_value(cursor: InString | InWord, text: bytes, source: str) -> bytes | None:
    """The likely rest of the open string or number, from the schema or the prompt. None if there is no telling."""
    if isinstance(cursor, InWord):
        found = re.search(rf"(?<![\w.]){re.escape(cursor.text.decode())}(\d*(?:\.\d+)?)(?!,\d)", source)
        if found:
            return found[1].encode()
        return b"" if cursor.text[-1:].isdigit() else None  # most numbers are short
    if cursor.fixed:
        rests = cursor.targets()
        if not rests and (cursor.ending() or b"").startswith(b'"'):
            rests = [""]
    else:
        begun = text.rpartition(b'"')[2].decode(errors="replace") if 0 < cursor.length < _SHORT_VALUE else ""
        rests = re.findall(rf"(?<!\w){re.escape(begun)}({_REST_OF_NAME})", source) if begun.strip() else []
        rests = [rest for rest, _ in Counter(rests).most_common(1)]
    return escape(rests[0]) + b'"' if rests else None


def _next_step(cursor: SchemaCursor, start: bytes) -> bytes:
    """The next key or punctuation, laid out as the document's `start` is. Empty where the model must choose."""
    frame = cursor.frames[0]
    space = b"" if re.search(rb'":\S', start) else b" "
    shape = frame.shape
    after_comma = _gap(start, frame.depth, space)
    if isinstance(cursor, InKey) and isinstance(shape, ObjectShape):
        keys = [key for key in frame.listed_keys if key.startswith(cursor.text)]
        return escape(min(keys, key=shape.positions.__getitem__)[len(cursor.text) :]) + b'"' if keys else b""
    if isinstance(cursor, BeforeValue):
        words = (cursor.ending() or b"").lstrip(b":")[:1].strip(b"tfn-0123456789")
        openers = {_OPENERS.get(type(option), words) for option, _ in cursor.options()}
        opener = openers.pop() if len(openers) == 1 else None
        gap = space if isinstance(shape, ObjectShape) else after_comma
        if shape is None or (start.strip() in (b"", b"[") and isinstance(shape, ArrayShape)):
            gap = _gap(start, frame.depth, b"")
        return cursor.colon + (b"" if opener is None else gap + opener)
    last = getattr(cursor, "last", None)
    if last == "value" and shape:
        goes_on = frame.listed_keys if isinstance(shape, ObjectShape) else frame.can_grow
        closer = b"}" if isinstance(shape, ObjectShape) else b"]"
        return b"," if goes_on else _gap(start, frame.depth - 1, b"") + closer
    if last and frame.listed_keys:
        return (after_comma if last == "comma" else _gap(start, frame.depth, b"")) + b'"'
    return b""


def _gap(start: bytes, depth: int, inline: bytes) -> bytes:
    """A line break and the indentation for this depth if the document is indented, or else `inline`."""
    indented = re.match(rb"\s*[{\[]\n([ \t]*)", start)
    return b"\n" + (indented[1] or b"  ") * depth if indented else inline
