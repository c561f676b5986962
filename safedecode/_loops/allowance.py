"""How much repetition is honest: by the kind of place, and by what the prompt accounts for."""

import math
import re
from typing import NamedTuple

from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.wording import (
    PHRASE,
    distinct_share,
    has_new_moves,
    has_new_numbers,
    has_new_order,
    has_results,
    has_words,
    numbers_in,
    wording,
)
from safedecode._reading import Reader


class Allowance(NamedTuple):
    """A cycle passes for `turns` turns, or for `length` bytes if that is more. Each staleness has two limits, of
    which the second holds where the numbers are new, as in step-by-step working. `loop_patience` scales them all.
    """

    turns: int
    length: int
    recycled: tuple[float, float]
    reworded: tuple[float, float]
    strict: float  # the part of each that is left to a reply that has looped, or that its budget has cut

    @property
    def is_data(self) -> bool:
        return self.reworded[1] == math.inf


# fmt: off
#                   turns length  recycled      reworded       strict
TEXT      = Allowance(  2,  240, ( 170,  320), ( 450, 1500),     0.2)   # the least of each column
REASONING = Allowance(  2,  240, ( 250,  450), ( 500, 1800),     0.2)   # checks its own work
CODE      = Allowance(  2,  320, ( 260,  320), ( 800, 1600),     0.5)   # has boilerplate, and few names
DATA      = Allowance( 10,  480, (1000, 1000), (2200, math.inf), 0.5)   # rows share their keys and labels
DRAWING   = Allowance( 24,  240, (1000, 1000), (2200, math.inf), 0.5)   # signs alone; no line is wider than this
FILLER    = Allowance(  2,  640, (1000, 1000), (2200, math.inf), 0.5)   # one sign over and over, or base64
# fmt: on

LONG_SAMPLE = 1500  # characters in which numbers are compared, or columns counted
_LABEL = 40  # bytes: a line or an item as short as this is an answer, and no sentence
_FIELD = 160  # characters for each key or item, beyond which JSON is only the frame of a running text
_CALCULATION = 4  # times the limit, for working that gets somewhere
_WORKING = 0.8  # of its rows are distinct, where a search in circles comes back to the same ones
_FILLING = 3  # different numbers that a vector or a grid may be filled with; more, said again, are working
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
    is_label = (turn.size <= _LABEL or _is_form(text)) and (_has_separator(text) or _is_tag(text))
    is_sparse = len(said.replace(b"0", b"")) * _SPARSE < len(text)
    if is_json or is_label or _is_table(text) or is_sparse:
        return DATA
    if reader.mode == "code" or "```" in text:  # what was stale in a block is still code once that has closed
        return DATA if turn.is_numbered and turn.size <= 2 * _LABEL else CODE  # numbered constants or cases
    return REASONING if reader.part == "reasoning" else TEXT


def staleness_limit(turn: Repetition, place: Allowance, text: str) -> float:
    """How stale a place may get, given its stale `text`."""
    (plain, varied), sample = place.reworded if turn.is_numbered else place.recycled, text[-LONG_SAMPLE:]
    if place is DATA and (has_new_order(sample) if turn.is_numbered else distinct_share(text) == 1):
        return math.inf
    if has_new_moves(text):
        return _CALCULATION * min(DATA.reworded)
    if not has_new_numbers(sample):
        return plain
    is_working = has_results(sample) or (turn.size <= _FIELD and distinct_share(text) >= _WORKING)
    return varied * (_CALCULATION if turn.is_numbered and is_working else 1)


def accounted_turns(turn: Repetition, place: Allowance, prompt: PromptCounts) -> int:
    """How many turns the prompt accounts for, if that is more than any place allows."""
    counts = [prompt.tellings(turn.text, turn.said)]
    if not turn.text.isspace():
        counts += [prompt.copies, _answers(turn, place, prompt), _counted(turn, place, prompt)]
    return most if (most := max(counts)) > TEXT.turns else 0


def _answers(turn: Repetition, place: Allowance, prompt: PromptCounts) -> int:
    """One answer for each item, sentence or word. The shorter the answer, the more it could be for."""
    if turn.size > LONG_SAMPLE:
        return 0
    is_line = turn.text.replace("\n\n", "\n").count("\n") == 1
    is_short = place.is_data or (turn.is_numbered and turn.size <= _FIELD)
    is_word = place.is_data and turn.size <= _LABEL and len(turn.said) <= PHRASE
    return max(
        prompt.items if place.is_data or is_line or turn.is_numbered else 0,
        prompt.min_items if place.is_data else 0,
        prompt.sentences if is_short and prompt.says_each else 0,
        prompt.words if is_word and (prompt.says_each or _is_tag(turn.text)) else 0,
    )


def _counted(turn: Repetition, place: Allowance, prompt: PromptCounts) -> int:
    """A number in the prompt may count anything, and a sentence said 500 times is not what 500 employees need.

    So it accounts only for numbers, for what the prompt spells out, and for numbered rows.
    """
    values, numbers = _KEY_OR_TAG.sub("", turn.text), numbers_in(turn.text)
    if not has_words(values):
        if not turn.is_numbered and len(set(numbers)) > _FILLING:
            return 0
        is_grid = "\n" in values or "]" in values  # the number may be the side of a square
        return max(prompt.count, prompt.count**2 // len(turn.said) if is_grid and turn.said else 0)
    has_short_lines = max(map(len, turn.text.split("\n"))) <= _LABEL
    is_rows = place.is_data or place is CODE or has_short_lines
    if (turn.is_numbered and is_rows) or prompt.quotes(wording(values)):
        return prompt.count
    return prompt.spelled_copies if place.is_data else 0


def _is_form(text: str) -> bool:
    """One short line under changing numbers. A phrase spans several such lines, so their turns seem long."""
    lines = text.split("\n")
    return max(map(len, lines)) <= _LABEL // 2 and len({*map(wording, lines[1:-1])}) == 1


def _is_tag(text: str) -> bool:
    return text.isascii() and text.isupper()


def columns_above(turn: Repetition, above: str) -> int:
    """A row may be as wide as the one above it, which has as many of the turn's signs."""
    signs = set() if "\n" in turn.text else set(re.findall(r"[^\w\s]", turn.text))
    rows = "".join(above.split("\n")[-2:])
    return max((rows.count(sign) // turn.text.count(sign) for sign in signs), default=0)
