"""Which values of a finished document a mask changed.

Documents are read as ASCII with their other bytes escaped, so that the text has a character for each byte.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence, Set
from typing import NamedTuple

from safedecode._base import Cause, Change
from safedecode._reading import JsonPath, to_pointer, value_spans
from safedecode._reading.json_cursor import ValueSpan
from .compile.graph import shapes_at
from .compile.shapes import ObjectShape
from .schema import Schema

# A value is reported once the schema has allowed less than this of what the model would write for it.
_LEAST_SHARE = 0.05
_BLANKS = " \t\r\n"

_IS_OTHER_DOCUMENT = re.compile(r"[\[{](?![A-Za-z])|null$")  # and no marker, such as [THINK]
_FOLLOWS_VALUE = re.compile(r"[,\]}`]|//|/\*|<[/|]|$")  # punctuation, a comment, or the end of the block
_BEGINS_WORD = re.compile(r"[^\W_]|\ufffd")  # a token may hold only part of a letter


class ForcedBytes(NamedTuple):
    """Bytes that the budget or a guard chose. `extends`: the model may have wanted more of the number before them."""

    start: int
    end: int
    extends: bool
    wanted: bytes | None = None  # in their place

    @staticmethod
    def of(start: int, piece: bytes, wanted: bytes | None) -> ForcedBytes:
        """What a token shares with the one that the model `wanted` is the model's own, but for its last byte."""
        own = max(size for size in range(len(piece) or 1) if (wanted or b"").startswith(piece[:size]))
        extends = wanted is None or wanted[own : own + 1] not in (b",", b"]", b"}", b" ", b"\n")
        return ForcedBytes(start + own, start + len(piece), extends, wanted and wanted[own:])


class MaskedToken(NamedTuple):
    """The model's likeliest token at an offset, which the schema forbade. An empty piece would have ended the reply."""

    offset: int
    piece: bytes
    share: float  # of the probability, that the schema allowed


class RefusedValue(NamedTuple):
    """A value that a look ahead let the model finish, and that was not converted."""

    path: JsonPath
    wanted: str
    share: float


class OverruledValue(NamedTuple):
    path: JsonPath
    wanted: str
    share: float

    @property
    def change(self) -> Change:
        return Change(to_pointer(self.path), "schema", self.wanted)


class Written(NamedTuple):
    """A document, or an argument of a call, as it stands in the reply. A `bare` one is a string with no quotes."""

    pointer: str
    text: str
    bare: bool = False

    def values(self, *, leaves: bool = True) -> list[tuple[str, int, int]]:
        """The pointer, start and end of each value."""
        spans = [ValueSpan((), 0, len(self.text))] if self.bare else value_spans(self.text)
        kept = (span for span in spans if self.bare or not leaves or self.text[span.start] not in "[{")
        return [(self.pointer + to_pointer(path), start, end) for path, start, end in kept]


def forced_values(
    document: bytes, forced: Sequence[ForcedBytes], schema: Schema | None = None, cause: Cause = "budget"
) -> list[Change]:
    """The values that were cut short or filled in, in the order in which that happened.

    A value is listed if the model did not choose all of it, or its key. An array is listed if the model did not
    choose to end it. So is an object, unless something in it is listed and it has every key that the schema lists.
    """
    is_forced = bytearray(len(document) + 1)
    for start, end, *_ in forced:
        is_forced[start:end] = b"\1" * (end - start)
    extended = {each.start for each in forced if each.extends}
    text = _escaped(document)
    spans = value_spans(text)
    openings = [(start + 1, start, path) for path, start, _ in spans if text[start] in "[{"]
    listed: dict[JsonPath, str | None] = {}
    since = listed_to = 0  # the end of the last value or bracket, and of the last that was listed
    for end, start, steps in sorted([*openings, *((end, start, path) for path, start, end in spans)]):
        if b"\1" in is_forced[since:end] or (text[end - 1].isdigit() and end in extended):
            path = plain_path(steps)
            is_covered = text[end - 1] == "}" and listed_to > start + 1
            if not is_covered or (schema and _lacks_a_key(schema, path, json.loads(document[start:end]).keys())):
                at, _, _, wanted = forced[0]
                is_known = wanted and not listed and start <= at <= end
                listed.setdefault(path, _wanted_text(text, start, at, _escaped(wanted or b"")) if is_known else None)
                listed_to = end
        since = end
    return [Change(to_pointer(path), cause, wanted) for path, wanted in listed.items()]


def overruled_values(
    document: bytes,
    masked: Sequence[MaskedToken],
    source: str,
    *,
    bare: bool = False,
    refused: Sequence[RefusedValue] = (),
) -> list[OverruledValue]:
    """Returns the values that the schema made the model write in place of others, in the document's order.

    Keys, punctuation and whitespace are no values, and nor are a value's quotes and case. A `bare` document is one
    string with no quotes. `source` is the prompt's text. Of a `refused` value we know all that the model wanted,
    and of any other only one token.
    """
    if not (masked or refused):
        return []
    text = _escaped(document)
    spans = [ValueSpan((), 0, len(text))] if bare else value_spans(text)
    found = _shown_by_tokens(text, spans, masked, source, bare)
    by_path = {plain_path(span.path): span for span in spans}
    for path, wanted, share in reversed(refused):
        # The mask may have ended an array before the item that the model wanted.
        span = next(by_path[path[:size]] for size in range(len(path), -1, -1) if path[:size] in by_path)
        if _is_same(_plain(text[span.start : span.end]), wanted, bare):
            found.pop(span, None)
        else:
            found[span] = OverruledValue(plain_path(span.path), wanted, share)
    return [found[span] for span in sorted(found, key=lambda span: span.end)]


def _is_same(written: str, wanted: str, bare: bool) -> bool:
    """Whether a value is the wanted one in all but case and quotes. The string "null" is no null."""
    if written.startswith('"') and not bare:
        return wanted != "null" and str(json.loads(written)).casefold() == wanted.casefold()
    return written.strip().casefold() == wanted.strip().casefold()


def _shown_by_tokens(
    text: str, spans: list[ValueSpan], masked: Sequence[MaskedToken], source: str, bare: bool
) -> dict[ValueSpan, OverruledValue]:
    """Returns the values that single tokens show to be overruled.

    A model that is unsure between two values loses nothing when the schema allows only one. That is no excuse
    for a value that was bent after it had begun, nor for a null in place of one.
    """
    found: dict[ValueSpan, OverruledValue] = {}
    inexcusable = set()
    for offset, piece, share in masked:
        at, rest = _parting(text, offset, _escaped(piece), [] if bare else spans)
        span = _value_at(text, at, rest, spans, source, bare) if rest or not piece else None
        if span is None:
            continue
        begun = OverruledValue(plain_path(span.path), _wanted_text(text, span.start, at, rest), 1)
        first = found.get(span, begun)
        found[span] = first._replace(share=first.share * share)
        is_container = not bare and text[span.start] in "[{"
        has_begun = text[span.start : at] not in ("", '"')
        if not is_container and (has_begun or text[span.start : span.end] == "null"):
            inexcusable.add(span)
    return {span: value for span, value in found.items() if span in inexcusable or value.share < _LEAST_SHARE}


def _parting(text: str, at: int, wanted: str, spans: list[ValueSpan]) -> tuple[int, str]:
    """Where the text parts from a token that was wanted at an offset, and the rest of that token."""
    while wanted:
        shared = len(os.path.commonprefix([wanted.lower(), text[at : at + len(wanted)].lower()]))
        at = at + shared
        wanted = wanted[shared:]
        if any(start < at < end and text[start] not in "[{" for _, start, end in spans):
            break
        blanks = len(text[at:]) - len(text[at:].lstrip(_BLANKS))
        if not blanks and wanted == wanted.lstrip(_BLANKS):
            break
        at = at + blanks
        wanted = wanted.lstrip(_BLANKS)
    return at, wanted


def _value_at(text: str, at: int, wanted: str, spans: list[ValueSpan], source: str, bare: bool) -> ValueSpan | None:
    """The value that would have been another, had the text gone on with `wanted` at this offset."""
    span = next((span for span in spans if span.start <= at < span.end), None)  # inner values come first
    if span and (bare or text[span.start] not in "[{"):
        unquoted = wanted.lower().removeprefix('"')
        only_quotes_differ = at == span.start and unquoted and text[at:].lower().removeprefix('"').startswith(unquoted)
        return None if only_quotes_differ else span
    if bare:  # the text has ended, in whatever character
        return spans[0] if _goes_on(text, "", wanted, source) else None
    before = text[:at].rstrip(_BLANKS)
    last = next((span for span in spans if span.end == len(before.removesuffix(","))), None)
    may_go_on = last and before and text[last.end - 1].isalnum()
    if last and may_go_on and _goes_on(text[last.start : last.end], before[-1], wanted, source):
        return last
    is_in_value = span is not None and span.start == at
    if last and not is_in_value and text[last.start] == '"' and _had_bare_quote(text[last.end : at], wanted):
        return last
    if span is None or span.start == at:  # what comes before the document is only its wrapping, unless it is JSON
        return span if span and (span.path or _IS_OTHER_DOCUMENT.match(wanted)) else None
    has_other_length = wanted[:1] in (",", "]") or before.endswith("[")
    return span if text[span.start] == "[" and has_other_length else None


def _had_bare_quote(gap: str, wanted: str) -> bool:
    """Whether a string's closing quote was meant as part of it. `gap` is the text since that quote."""
    if wanted.startswith('"'):  # after a gap it begins the next key or item
        return not gap
    return not _FOLLOWS_VALUE.match(wanted)


def _goes_on(value: str, last: str, wanted: str, source: str) -> bool:
    """Whether the model had not finished a value with no closing quote. JSON takes the comma of 1,200 for its own."""
    if last == ",":
        return value[-1].isdigit() and wanted[:1].isdigit()
    if not value[-1:].isdigit():
        return _BEGINS_WORD.match(_plain(wanted)) is not None
    if wanted == ",":
        return re.search(rf"(?<![\d.,]){re.escape(value)},\d", source) is not None
    return wanted[:1] not in ',]}"`'


def _wanted_text(text: str, start: int, at: int, wanted: str) -> str:
    """The value as the model would have begun it. Of a container, only what it would have added."""
    if text[start : start + 1] in ("[", "{"):
        return _plain(wanted)
    begun = text[start:at] + wanted
    return _plain(begun.removeprefix('"') if text.startswith('"', start) else begun)


def _lacks_a_key(schema: Schema, path: JsonPath, keys: Set[str]) -> bool:
    objects = (shape for shape in shapes_at(schema.compiled.graph.root, path) if isinstance(shape, ObjectShape))
    meant = (shape for shape in objects if keys >= set(shape.required))
    return any(shape.listed[position][0] not in keys for shape in meant for position in shape.usable)


def _escaped(data: bytes) -> str:
    return data.decode("ascii", "surrogateescape")


def _plain(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


def plain_path(path: JsonPath) -> JsonPath:
    return tuple(_plain(step) if isinstance(step, str) else step for step in path)
