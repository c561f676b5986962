"""How much repetition is honest: by the kind of place, and by what the request accounts for."""

import math
import re
from typing import NamedTuple

from safedecode._loops.request import Request
from safedecode._loops.wording import has_words, wording
from safedecode._reading import Reader


class Allowance(NamedTuple):
    """A cycle passes for `turns` turns and `extra` bytes more. Each staleness has two limits: the second holds
    where the text also varies, as step-by-step working does in its numbers. `loop_patience` scales them all."""

    turns: int
    extra: int
    recycled: tuple[float, float]
    reworded: tuple[float, float]


# fmt: off
#                     turns  extra  recycled      reworded
TEXT      = Allowance(    2,   100, ( 170,  320), ( 900, 1300))      # the least of each column
REASONING = Allowance(    2,   100, ( 250,  450), ( 900, 1800))      # checks its own work
CODE      = Allowance(    2,   200, ( 260,  320), (2000, 2000))      # has boilerplate and few names
DATA      = Allowance(    8,   320, (1000, 1000), (2200, math.inf))  # rows share their keys and labels
FILLER    = Allowance(    8,   640, (1000, 1000), (2200, math.inf))  # rules, padding, drawings, base64
# fmt: on

_LABEL = 40  # bytes: a line or an item as short as this is an answer, and no sentence
_FIELD = 160  # characters for each key or item, beyond which JSON is only the frame of a running text

_is_encoded = re.compile(r"[A-Za-z0-9+/]*[A-Z0-9][A-Za-z0-9+/]*").fullmatch
_is_table = re.compile(r"\|.*\|.*\||\S\t|</\w+>").search
_has_separator = re.compile(r"[\n,;|，、；｜]").search
_FIELD_END = re.compile(r"""(?<!\\)["']\s*(?::|,\s*["'])""")
_KEY_OR_TAG = re.compile(r'"[^"]*"\s*:|</?\w+>')


class Turn(NamedTuple):
    """What is being repeated. Where there is no exact cycle, `text` is the last few turns."""

    text: str
    said: bytes  # its wording, or the phrase by which the turns were counted
    size: float  # of one turn, in bytes
    is_numbered: bool  # the turns differ, if only in a number


def allowance_of(turn: Turn, reader: Reader) -> Allowance:
    text = turn.text
    if text.isspace() and "\n" in text:  # blank lines are no layout
        return TEXT
    if not wording(text) or _is_encoded(text):
        return FILLER
    is_json = len(_FIELD_END.findall(text + text[:_LABEL])) * _FIELD > len(text)
    is_label = turn.size <= _LABEL and (_has_separator(text) or (text.isascii() and text.isupper()))
    if is_json or is_label or _is_table(text) or not has_words(text):
        return DATA
    if reader.mode == "code":
        return CODE
    return REASONING if reader.part == "reasoning" else TEXT


def accounted_turns(turn: Turn, place: Allowance, request: Request) -> int:
    """How many turns the request accounts for, if more than any place allows."""
    values, is_data = _KEY_OR_TAG.sub("", turn.text), place is DATA or place is FILLER
    counts = [request.tellings(turn.text, turn.said)]
    if not turn.text.isspace():
        counts.append(request.copies)
        is_line = "\n" in turn.text and "\n" not in turn.text.replace("\n\n", "\n").replace("\n", "", 1)
        if is_data or is_line or turn.is_numbered:
            counts.append(request.items)
        if is_data or turn.is_numbered:
            counts.append(request.sentences)
        if is_data:
            counts += [request.min_items, request.spelled_copies, request.words if turn.size <= _LABEL else 0]
        # A number may count anything, so it accounts only for numbers, numbered rows, and what the prompt spells out.
        is_rows = turn.is_numbered and (is_data or place is CODE)
        if is_rows or not has_words(values) or request.quotes(wording(values)):
            counts.append(request.count)
    return most if (most := max(counts)) > TEXT.turns else 0


def columns_above(turn: Turn, above: str) -> int:
    """A row may be as wide as the one above it, which has as many of the turn's signs."""
    signs = set() if "\n" in turn.text else set(re.findall(r"[^\w\s]", turn.text))
    rows = "".join(above.split("\n")[-2:])
    return max((rows.count(sign) // turn.text.count(sign) for sign in signs), default=0)
