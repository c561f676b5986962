"""Clean places: where a loop can be cut or left so that prose, code and JSON can still go on."""

import re
from collections.abc import Iterator
from enum import IntEnum

from safedecode._loops.wording import PHRASE, has_new_numbers, has_words, wording
from safedecode._reading.json_grammar import JsonState

_LONGEST_CLAUSE = 200  # bytes; a longer one is taken word by word
_CONTEXT = 200  # bytes, enough to hold the line before a place


class Border(IntEnum):
    """What begins at a place. The higher, the less a cut there breaks."""

    NONE = 0  # inside a character, or where a block has just been opened
    CHARACTER = 1
    WORD = 2
    SENTENCE = 3
    LINE = 4


_SENTENCE_END = r"""(?:(?<![0-9])[.!?]|。|！|？|।|؟)(?:["')]|”|’|」)*"""
_COMMA = "，|、|،"
_ends_in_comma = re.compile(rf"(?:{_COMMA})\Z".encode()).search
_ends_sentence = re.compile(rf"{_SENTENCE_END}\Z".encode()).search
_opens_block = re.compile(
    rb"(?:[:{(\[\\]|=>|\b(?:then|do|else|begin)|<[^/<>]+>|```\w+)[ \t]*(?:(?:#|//).*)?\s*\n[ \t]*\Z"
).search
_closes_block = re.compile(rb"[ \t]*(?:[\])}]|</|<\|?/|```\s|(?:else|elif|except|finally|end|fi|done)\b)").match
_CLAUSE = re.compile(
    rf"(?s).{{1,{_LONGEST_CLAUSE}}}?(?:{_SENTENCE_END}|[,;:\n]|{_COMMA}|\Z)|.[^ ]{{0,{PHRASE}}}".encode()
)
_PLACES = re.compile(rf"\n|{_SENTENCE_END}|{_COMMA}|(?<!\s)(?= )".encode())
_JSON_MARKS = re.compile(rb'\\.|["\[\]{},]')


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


def best_place(text: bytes, start: int, end: int) -> tuple[int, Border]:
    """The first of the cleanest places from `start` to `end`: outside a fence, if any is, and least indented."""

    def rank(at: int) -> tuple[bool, Border, int]:
        kind, after = border(text[max(at - _CONTEXT, 0) : at], text[at : at + _CONTEXT]), text[at : at + _CONTEXT]
        is_outside = kind >= Border.SENTENCE and text.count(b"```", 0, at) % 2 == 0
        return is_outside, kind, len(after.lstrip(b" \t")) - len(after) if kind is Border.LINE else 0

    character = next((at for at in range(start, len(text)) if not 0x80 <= text[at] < 0xC0), len(text))
    places = [character, *(place.end() for place in _PLACES.finditer(text, start, end))]
    best = max(places, key=rank)
    return best, rank(best)[1]


def best_border(text: bytes, start: int) -> Border:
    """The cleanest kind of place in a text's last turn, which begins at `start`. A place needs some text after it."""
    return best_place(text, max(start - 2 * PHRASE, 0), len(text) - PHRASE)[1]


def openings(text: bytes, kind: Border) -> tuple[bytes, ...]:
    """How a text goes on after each place of this kind, counting sentences with lines."""
    places = (place.end() for place in _PLACES.finditer(text))
    starts = [at for at in places if border(text[:at], text[at:]) >= min(kind, Border.SENTENCE)]
    return tuple({text[at:].lstrip()[:PHRASE]: None for at in starts if text[at:].strip()})


def last_news(text: bytes, start: int) -> int:
    """From where on, but not before `start`, every clause has been said before, or has only counted on."""
    clauses = _CLAUSE.findall(text)
    verbatim = len(text) - sum(map(len, clauses[_first_needless(clauses) :]))
    reworded = len(text) - sum(map(len, clauses[_first_needless([*map(_said, clauses)]) :]))
    reworded = max(reworded, start)
    while reworded < verbatim and _numbers_are_news(text[reworded:].decode(errors="ignore")):
        reworded = (reworded + verbatim + 1) // 2
    return max(min(verbatim, reworded), start)


def _numbers_are_news(text: str) -> bool:
    return has_new_numbers(text) or not (has_words(text) or text.isspace())


def _said(clause: bytes) -> bytes:
    return wording(clause.decode(errors="ignore")) or clause.strip()


def _first_needless(clauses: list[bytes]) -> int:
    """The index from which on every phrase of every clause has an earlier telling."""
    whole = b"".join(clauses)
    end = len(whole)
    for index, clause in reversed([*enumerate(clauses)]):
        start = end - len(clause)
        for last in range(end, start, -PHRASE):
            if whole.find(whole[max(last - PHRASE, start) : last], 0, last - 1) < 0:
                return index + 1
        end = start
    return 0


def overlap(text: bytes, closer: bytes) -> int:
    """How many bytes of a closer the text ends in, short of all of it."""
    return next((size % len(closer) for size in range(len(closer), 0, -1) if text.endswith(closer[:size])), 0)


def string_start(text: bytes) -> int:
    """Of the JSON string that the text ends in."""
    return max((mark.end() for mark in _JSON_MARKS.finditer(text) if mark[0] == b'"'), default=0)


def commas(text: bytes, state: JsonState) -> Iterator[tuple[int, int]]:
    """Back from the end of an open document: each comma between the items of a container that is still open.

    Yields its offset and the container's depth. The document's first bracket comes last, with depth 0.
    """
    in_string, depth = state.in_string, len(state.stack)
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
