"""Reads what the model goes on to write with no mask, until the value ends, and says what follows from that."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation

from safedecode._reading import JsonPath
from safedecode._values import Conventions
from ..compile.shapes import Shape, StringShape
from .said import Said, Setting, read_json_value, read_raw_string, unfinished
from .spellings import meaning_of, nearest_spellings, spellings

# Bytes past the refused one. No date or number comes near the first, and free text may be a page long.
_SHORT_REACH = 160
_LONG_REACH = 4096


@dataclass(frozen=True)
class Conversion:
    """The same value in the schema's spelling: drop `take_back` bytes from the reply's end, and write `text` there.

    A JSON string's `text` ends in its closing quote.
    """

    take_back: int
    text: bytes
    wanted: str
    is_exact: bool = True  # if not, it is still better than what the mask would make, and `wanted` goes on record


@dataclass(frozen=True)
class Rejection:
    """The schema has no room for the value, or it can be read in two ways."""

    wanted: str


@dataclass(frozen=True)
class Unchanged:
    """The value was sound, and the mask refused only what stood around it. It may still be bent from here on."""

    wanted: str | None


# Unless a conversion is written, go on under the mask, and record `wanted` in this step's `Override`.
Verdict = Conversion | Rejection | Unchanged


@dataclass(frozen=True)
class OpenValue:
    """A value in which, or just after which, the mask refused a byte."""

    path: JsonPath
    shapes: Collection[Shape]
    admits: Callable[[bytes], bool]  # whether a whole value may stand in its place
    written: bytes  # what the reply has of it
    lead: bytes = b""  # what comes before it in the refused token
    given: int = 0  # how many bytes of `written` are the prompt's
    setting: Setting = "object"
    closer: bytes | None = None  # if it is a raw string: what ends it, or nothing if only the reply's end does


class LookAhead:
    """`read` the unmasked model's tokens, the refused one first, until it `is_over`. Then ask for the `verdict`."""

    def __init__(self, value: OpenValue, conventions: Conventions) -> None:
        self._value = value
        self._conventions = conventions
        self._read = b""
        self._said: Said | None = None
        free = [shape for shape in value.shapes if isinstance(shape, StringShape) and shape.is_free]
        self._is_prose = bool(free)
        self._room = max((shape.most or _LONG_REACH for shape in free), default=0) - len(value.written)
        self._is_endless = any(shape.most is None for shape in free)
        self.is_over = False

    def read(self, piece: bytes) -> None:
        """Takes a token's bytes. End-of-sequence has none."""
        if self.is_over:
            return
        self._read += piece
        self._said = self._said_so_far(is_last=not piece)
        self.is_over = self._said is not None or not piece or len(self._read) > self._reach

    def verdict(self) -> Verdict:
        """It may be asked for before the value has ended, which is then refused."""
        said = self._said or unfinished(self._text)
        if said.kind == "word" and not said.text:
            return Unchanged(None)
        wanted = meaning_of(said) or said.body
        if said.kind != "other" and self._value.admits(said.text):
            is_like_null = said.kind != "word" and wanted == "null"  # which a report could not tell from a null
            return Unchanged(None if is_like_null else wanted)
        for spelling in spellings(said, self._value.shapes, self._conventions):
            text = self._in_notation(spelling)
            if text is not None and self._value.admits(text):
                return self._converted(text, wanted)
        for spelling in nearest_spellings(said, self._value.shapes, self._conventions):
            text = self._in_notation(spelling)
            if text is not None and self._value.admits(text):
                verdict = self._converted(text, wanted)
                return replace(verdict, is_exact=False) if isinstance(verdict, Conversion) else Rejection(wanted)
        return Rejection(wanted)

    @property
    def _text(self) -> bytes:
        """From the value's start on."""
        text = self._value.written + self._read[len(self._value.lead) :]
        return text if self._value.closer is not None else text.lstrip()

    @property
    def _reach(self) -> int:
        is_quoted = self._value.closer is not None or self._text[:1] in (b'"', b"'")
        if not (self._is_prose and is_quoted):
            return _SHORT_REACH
        if self._is_endless:
            return _LONG_REACH
        return _SHORT_REACH + min(max(self._room, 0), _LONG_REACH)

    def _said_so_far(self, *, is_last: bool) -> Said | None:
        value = self._value
        if value.closer is not None:
            return read_raw_string(self._text, value.closer, is_last=is_last)
        return read_json_value(self._text, value.setting, is_last=is_last, is_prose=self._is_prose)

    def _in_notation(self, spelling: bytes) -> bytes | None:
        """A raw string has no quotes, and can be nothing but a string."""
        if self._value.closer is None:
            return spelling
        return str(json.loads(spelling)).encode() if spelling.startswith(b'"') else None

    def _converted(self, text: bytes, wanted: str) -> Verdict:
        value = self._value
        if (begun := self._as_written(text)) is not None:
            return Unchanged(begun)  # to write it again would only bring the model back here
        # What the two spellings share stays, so that a stream need not hold back a long string.
        kept = len(os.path.commonprefix([value.written, text]))
        if kept < value.given:
            return Rejection(wanted)
        return Conversion(len(value.written) - kept, value.lead + text[kept:], wanted)

    def _as_written(self, text: bytes) -> str | None:
        """Returns the value's text if the reply has all of it already, as it has of `12 USD` after the 12."""
        written = self._value.written
        if self._value.closer is not None:
            return text.decode() if written == text else None
        if text.startswith(b'"'):
            return str(json.loads(text)) if written == text[:-1] else None
        word = written.rstrip(b", \t\r\n").decode(errors="replace")
        try:
            return word if Decimal(word) == Decimal(text.decode()) else None
        except InvalidOperation:
            return None
