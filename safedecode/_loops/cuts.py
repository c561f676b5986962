"""Clean places: where a loop can be cut or left so that prose, code and JSON can still go on."""

import itertools
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from safedecode._reading import Reader
from safedecode._reading.json_grammar import JsonState
from .repetition import PHRASE, Meter, has_new_numbers, has_words, normalise

SAMPLE = 400  # bytes at the end of a repetition, which show what kind of text it is
_CONTEXT = 200  # bytes, enough for a line or a clause. A longer clause is taken word by word


class Border(IntEnum):
    """What begins at a place. The higher, the less a cut there breaks."""

    NONE = 0  # inside a character, or where a block has just been opened
    CHARACTER = 1
    WORD = 2
    SENTENCE = 3
    LINE = 4


class Loop(NamedTuple):
    start: int  # the offset of the clean place where the redundant text begins
    border: Border  # the kind of place at which it can be left
    depth: int | None  # of the JSON container whose items repeat; 0 within one value; None outside any document
    size: int  # in bytes, of a stretch that holds a whole copy
    period: int = 0  # in bytes, if it is an exact cycle


_SENTENCE_END = r"""(?:(?<![0-9])[.!?]|。|！|？|।|؟)(?:["')]|”|’|」)*"""
_COMMA = "，|、|،"
_ends_in_comma = re.compile(rf"(?:{_COMMA})\Z".encode()).search
_ends_sentence = re.compile(rf"{_SENTENCE_END}\Z".encode()).search
_BLOCK_OPENER = r"[:{(\[\\]|=>|\b(?:then|do|else|begin)|<[^/<>]+>|```\w+"
_opens_block = re.compile(rf"(?:{_BLOCK_OPENER})[ \t]*(?:(?:#|//).*)?\s*\n[ \t]*\Z".encode()).search
_closes_block = re.compile(rb"[ \t]*(?:[\])}]|</|<\|?/|```\s|(?:else|elif|except|finally|end|fi|done)\b)").match
_CLAUSE = re.compile(rf"(?s).{{1,{_CONTEXT}}}?(?:{_SENTENCE_END}|[,;:\n]|{_COMMA}|\Z)|.[^ ]{{0,{PHRASE}}}".encode())
_PLACES = re.compile(rf"\n|{_SENTENCE_END}|{_COMMA}|(?<!\s)(?= )".encode())
_JSON_MARKS = re.compile(rb'\\.|["\[\]{},]')


def locate(meter: Meter, reader: Reader, redundant: int, size: int, period: int = 0) -> Loop:
    """The loop whose first redundant byte is at this offset."""
    text = meter.text
    depth = None
    at = min(max(redundant - meter.start, 0), len(text))
    last_copy = max(len(text) - size, 0)
    if document := reader.open_document:
        depths = [depth for comma, depth in _commas(text, document.state) if comma >= last_copy]
        depth = min(depths) or None if depths else 0
        if depth:
            at = len(text[:at].rstrip()) - 1
        elif depth == 0 and document.state.in_string:
            at = max([at, *(mark.end() for mark in _JSON_MARKS.finditer(text) if mark[0] == b'"')])
    return cut_from(meter, reader, Loop(meter.start + at, best_border(text, last_copy), depth, size, period))


def cut_from(meter: Meter, reader: Reader, loop: Loop, least: Border = Border.NONE) -> Loop:
    """The loop from its next clean place on: a comma between its items, or the best in one copy if that is `least`."""
    text = meter.text
    at = max(loop.start - meter.start, 0)
    document = reader.open_document
    if loop.depth and document:
        ends = (comma for comma, depth in _commas(text, document.state) if depth == loop.depth and comma >= at)
        return loop._replace(start=meter.start + min(ends, default=len(text)))
    at, kind = _best_place(text, at, at + loop.size)
    return loop._replace(start=meter.start + at if kind >= least else meter.end)


def border(before: bytes, after: bytes) -> Border:
    """The kind of place between two texts. `after` may be a guess, or empty."""
    before = before[-_CONTEXT:]
    if after[:1] and 0x80 <= after[0] < 0xC0:
        return Border.NONE
    if before.rstrip(b" \t").endswith(b"\n"):
        return Border.NONE if _opens_block(before) or _closes_block(after) else Border.LINE
    if _ends_sentence(before.rstrip(b" ")) and not (before[-1:] == b"." and after[:1].strip()):
        return Border.SENTENCE
    is_between_words = (after[:1] == b" " and not before[-1:].isspace()) or _ends_in_comma(before)
    return Border.WORD if is_between_words else Border.CHARACTER


def _best_place(text: bytes, start: int, end: int) -> tuple[int, Border]:
    """The first of the cleanest places from `start` to `end`: outside a fence, if any is, and least indented."""

    def rank(at: int) -> tuple[bool, Border, int]:
        kind = border(text[max(at - _CONTEXT, 0) : at], text[at : at + _CONTEXT])
        after = text[at : at + _CONTEXT]
        is_outside = kind >= Border.SENTENCE and text.count(b"```", 0, at) % 2 == 0
        return is_outside, kind, len(after.lstrip(b" \t")) - len(after) if kind is Border.LINE else 0

    character = next((at for at in range(start, len(text)) if not 0x80 <= text[at] < 0xC0), len(text))
    places = [character, *(place.end() for place in _PLACES.finditer(text, start, end))]
    best = max(places, key=rank)
    return best, rank(best)[1]


def best_border(text: bytes, start: int) -> Border:
    """The cleanest kind of place in a text's last copy, which begins at `start`. A place needs some text after it."""
    return _best_place(text, max(start - 2 * PHRASE, 0), len(text) - PHRASE)[1]


def openings(text: bytes, kind: Border) -> tuple[bytes, ...]:
    """How a text goes on after each place of this kind, counting sentences with lines."""
    places = (place.end() for place in _PLACES.finditer(text))
    starts = [at for at in places if border(text[:at], text[at:]) >= min(kind, Border.SENTENCE)]
    return tuple({text[at:].lstrip()[:PHRASE]: None for at in starts if text[at:].strip()})


def last_novel(meter: Meter, earliest: int) -> int:
    """The offset, not before `earliest`, from which every clause has occurred before, or has only counted on."""
    text = meter.text
    start = max(earliest - meter.start, 0)
    clauses = _CLAUSE.findall(text)
    normalised = [normalise(clause.decode(errors="ignore")) or clause.strip() for clause in clauses]
    verbatim, near = (len(text) - sum(map(len, clauses[_first_redundant(each) :])) for each in (clauses, normalised))
    near = max(near, start)
    while near < verbatim and (rest := text[near:].decode(errors="ignore")).strip():
        if has_words(rest) and not has_new_numbers(rest):
            break
        near = (near + verbatim + 1) // 2  # numbers that do more than count are new too
    return meter.start + max(min(verbatim, near), start)


def _first_redundant(clauses: list[bytes]) -> int:
    """The index from which on every phrase of every clause has occurred before."""
    whole = b"".join(clauses)
    ends = [0, *itertools.accumulate(map(len, clauses))]
    for index in range(len(clauses), 0, -1):
        for end in range(ends[index], ends[index - 1], -PHRASE):
            if whole.find(whole[max(end - PHRASE, ends[index - 1]) : end], 0, end - 1) < 0:
                return index
    return 0


def _commas(text: bytes, state: JsonState) -> Iterator[tuple[int, int]]:
    """Backwards, the offset and depth of each comma of the open containers, and then of the first bracket, as 0."""
    in_string = state.in_string
    depth = len(state.stack)
    still_open = depth
    for mark in reversed([*_JSON_MARKS.finditer(text)]):
        if mark[0] == b'"':
            in_string = not in_string
        elif not in_string:
            depth += (mark[0] in b"]}") - (mark[0] in b"[{")
            still_open = min(still_open, depth)
            if depth == 0 or (mark[0] == b"," and depth == still_open):
                yield mark.start(), depth
            if depth == 0:
                return
