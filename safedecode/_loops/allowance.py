"""How much repetition is honest: by the kind of place, and by what the prompt accounts for."""

import math
import re
from typing import NamedTuple

from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.wording import has_words, wording
from safedecode._reading import Reader


class Allowance(NamedTuple):
    """A cycle passes for `turns` turns, or for `length` bytes if that is more. Each staleness has two limits: the
    second holds where the text varies, as step-by-step working does in its numbers. `loop_patience` scales them all.
    """

    turns: int
    length: int
    recycled: tuple[float, float]
    reworded: tuple[float, float]

    @property
    def is_data(self) -> bool:
        return self.reworded[1] == math.inf


# fmt: off
#                    turns length  recycled      reworded
TEXT      = Allowance(   2,  240, ( 170,  320), ( 900, 1300))      # the least of each column
REASONING = Allowance(   2,  240, ( 250,  450), ( 900, 1800))      # checks its own work
CODE      = Allowance(   2,  320, ( 260,  320), (1300, 1600))      # has boilerplate, and few names
DATA      = Allowance(  10,  480, (1000, 1000), (2200, math.inf))  # rows share their keys and labels
DRAWING   = Allowance(  16,  240, (1000, 1000), (2200, math.inf))  # signs alone, and no line is wider than this
FILLER    = Allowance(   2,  640, (1000, 1000), (2200, math.inf))  # one sign over and over, or base64
# fmt: on

_LABEL = 40  # bytes: a line or an item as short as this is an answer, and no sentence
_FIELD = 160  # characters for each key or item, beyond which JSON is only the frame of a running text
_SPARSE = 8  # characters for each letter, beyond which a text is numbers or layout

_is_encoded = re.compile(r"[A-Za-z0-9+/]*[A-Z0-9][A-Za-z0-9+/]*").fullmatch
_is_table = re.compile(r"\|.*\|.*\||\S\t|</\w+>").search
_has_separator = re.compile(r"[\n,;|，、；｜]").search
_FIELD_END = re.compile(r"""(?<!\\)["']\s*(?::|,\s*["'])""")
_KEY_OR_TAG = re.compile(r'"[^"]*"\s*:|</?\w+>')


class Repetition(NamedTuple):
    """What is being repeated. Where there is no exact cycle, `text` is the last few turns."""

    text: str
    said: bytes  # its wording, or the phrase by which the turns were counted
    size: float  # of one turn, in bytes
    is_numbered: bool  # the turns differ, if only in a number


def allowance_of(turn: Repetition, reader: Reader) -> Allowance:
    text, said = turn.text, wording(turn.text)
    if text.isspace() and "\n" in text:  # blank lines are no layout
        return TEXT
    if len(text) == 1 or _is_encoded(text):
        return FILLER
    if not said:
        return DRAWING
    is_json = len(_FIELD_END.findall(text + text[:_LABEL])) * _FIELD > len(text)
    is_label = turn.size <= _LABEL and (_has_separator(text) or (text.isascii() and text.isupper()))
    is_sparse = len(said.replace(b"0", b"")) * _SPARSE < len(text)
    if is_json or is_label or _is_table(text) or is_sparse:
        return DATA
    if reader.mode == "code":
        return DATA if turn.is_numbered and turn.size <= 2 * _LABEL else CODE  # numbered constants or cases
    return REASONING if reader.part == "reasoning" else TEXT


def accounted_turns(turn: Repetition, place: Allowance, prompt: PromptCounts) -> int:
    """How many turns the prompt accounts for, if more than any place allows."""
    values, is_data = _KEY_OR_TAG.sub("", turn.text), place.is_data
    counts = [prompt.tellings(turn.text, turn.said)]
    if not turn.text.isspace():
        counts.append(prompt.copies)
        is_line = "\n" in turn.text and "\n" not in turn.text.replace("\n\n", "\n").replace("\n", "", 1)
        if is_data or is_line or turn.is_numbered:
            counts.append(prompt.items)
        if is_data or (turn.is_numbered and turn.size <= _FIELD):
            counts.append(prompt.sentences)
        if is_data:
            counts += [prompt.min_items, prompt.spelled_copies, prompt.words if turn.size <= _LABEL else 0]
        # A number may count anything, so it accounts only for numbers, numbered rows, and what the prompt spells out.
        is_rows = turn.is_numbered and (is_data or place is CODE)
        if is_rows or not has_words(values) or prompt.quotes(wording(values)):
            counts.append(prompt.count)
    return most if (most := max(counts)) > TEXT.turns else 0


def columns_above(turn: Repetition, above: str) -> int:
    """A row may be as wide as the one above it, which has as many of the turn's signs."""
    signs = set() if "\n" in turn.text else set(re.findall(r"[^\w\s]", turn.text))
    rows = "".join(above.split("\n")[-2:])
    return max((rows.count(sign) // turn.text.count(sign) for sign in signs), default=0)
