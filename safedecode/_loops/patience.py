"""How many turns of a cycle pass as honest. The less a repeat claims to say, the longer it may go on.

Zeros, rules and empty rows say little and are often data; a sentence said five times is a loop. Every limit
is finite, and `loop_patience` scales them all. docs/loops.md has the table.
"""

import math
import re
from enum import Enum
from typing import NamedTuple

from safedecode._loops.evidence import Evidence
from safedecode._reading import Reader, Zone

SENTENCE_BYTES = 100  # the most that prose is granted past two turns
_WORDS = re.compile(r"[^\W\d_]+")
_NOT_VALUES = re.compile(r'"[^"]*"\s*:|\b(?:true|false|null|None|NaN|N/A)\b|</?\w+[^<>]*>|&\w+;|\\[nrt]')
_FORM_LINE = re.compile(r":\W*\n|___|\.{5}|\[ \]")
_ENCODED = re.compile(r"[A-Za-z0-9+/=]*[A-Z+/][A-Za-z0-9+/=]*")
_FILLER_TOKENS = 80  # filler mostly comes in long tokens, so this many are a loop however few their bytes
_DIGIT_TOKENS = 24  # no JSON reader keeps more of a number


class Numbers(Enum):
    """What the numbers do from one turn of a cycle to the next."""

    SAME = 0
    COUNT = 1
    VARY = 2


class Unit(NamedTuple):
    """One turn of a cycle, and where it stands."""

    data: bytes
    text: str
    values: list[str]  # its words, less keys, tags and literals
    is_lines: bool
    is_structured: bool  # code, JSON outside a string, or a table

    @classmethod
    def read(cls, data: bytes, reader: Reader) -> "Unit":
        # A turn may be cut in mid-word or mid-character, so begin it at a border where it has one.
        border = max(data.rfind(b"\n"), data.rfind(b",")) + 1 or data.rfind(b" ") + 1
        text = (data[border:] + data[:border]).decode(errors="replace")
        is_lines = "\n" in text or "\\n" in text
        is_table = (is_lines and ("|" in text or "\t" in text or reader.words.in_table)) or "</" in text
        is_structured = is_table or (
            reader.mode != "prose" and (reader.zone is not Zone.TEXT or '"' in text or is_lines)
        )
        return cls(data, text, _WORDS.findall(_NOT_VALUES.sub(" ", text)), is_lines, is_structured)

    @property
    def is_filler(self) -> bool:
        """A rule, a leader, padding, or one digit or sign over and over."""
        return not self.is_lines and (len(self.text) == 1 or not re.search(r'[^\W_]|[,"!?]', self.text))

    @property
    def is_blank_form(self) -> bool:
        return not self.values or (self.is_lines and len(self.values) <= 3 and bool(_FORM_LINE.search(self.text)))


def plain_turns(unit: Unit, numbers: Numbers, depth: int) -> float:
    """The turns that pass with no word from the prompt. `depth` is that of the open JSON, which indents."""
    size = len(unit.data)
    if numbers is Numbers.VARY:
        return 1000 if unit.is_structured or not unit.values else 48 if unit.is_lines else _prose_turns(size, 6)
    if numbers is Numbers.COUNT:
        return _counting_turns(unit)
    if unit.text.isspace() and unit.is_lines:
        return max(24 / size, 8 / max(unit.text.count("\n"), 1))
    if _ENCODED.fullmatch(unit.text):
        return max(768 / size, 4)
    if unit.is_filler:
        return (400 + 8 * depth) / size if len(unit.text) == 1 else max(120 / size, 24)
    if not unit.values and not re.search(r"[:!?{]", unit.text):
        return _data_turns(unit)
    if unit.is_structured:
        least = 12 if unit.is_lines and "|" in unit.text and size <= 40 else 5 if size <= 120 else 3
        return min(max(2 + 150 / size, least), 12)
    return _prose_turns(size, 2)


def _prose_turns(size: int, least: int) -> float:
    """Whole turns, less a little, so that the first push comes just where the next turn would begin."""
    return min(max(2 + SENTENCE_BYTES // size, least), max(12, 32 // size)) - 0.1


def _counting_turns(unit: Unit) -> float:
    if unit.is_blank_form:
        return 110
    size = len(unit.data)
    if not unit.is_structured:
        return min(max(160 / size, 5), 12)
    # Rows that take turns (odd, even) say more than one row over and over.
    return min(max(240 / size, 8), 18) * (1.5 if unit.text.count("\n") > 1 and "|" in unit.text else 1)


def _data_turns(unit: Unit) -> float:
    items = max(len(re.findall(r'\w+|""', unit.text)), 1)
    if "[" in unit.text or unit.is_lines:
        # A matrix may have as many rows as columns, and a form's empty rows are many.
        return max(items + 2, 12 if items > 1 else 40 if "," in unit.text else 28)
    return max(40 / items, 4)


def filler_tokens(unit: Unit, reader: Reader) -> float:
    """After how many tokens a cycle is a loop, however short it is in bytes."""
    if unit.text.isdigit() and reader.document and not reader.document.state.in_string:
        return _DIGIT_TOKENS
    return _FILLER_TOKENS if unit.is_filler and not _ENCODED.fullmatch(unit.text) else math.inf


def vouched_turns(unit: Unit, numbers: Numbers, evidence: Evidence) -> float:
    """The turns that the prompt accounts for."""
    copies = evidence.copies(unit.data, numberless=numbers is not Numbers.SAME)
    if unit.is_structured and unit.values:
        copies = max(copies, evidence.mentions([word.encode() for word in unit.values]))
    # "List 20 facts" is no reason for one fact 20 times, but it is for 20 numbered rows or 20 zeros.
    is_counted = evidence.asks_for_copies or numbers is not Numbers.SAME or not unit.values
    turns = max(copies if copies > 1 else 0, evidence.named_count if is_counted and not unit.text.isspace() else 0)
    # A cycle is cut anywhere in its turn, so it may span parts of one more at each end.
    return turns + 2 if turns else 0


def is_exempt(unit: Unit, exempt_texts: list[bytes]) -> bool:
    """Whether the user's exempt entries make up the whole of the unit, but for spaces and punctuation."""
    size, turns = len(unit.data), 3 + 2 * (len(exempt_texts[0]) // len(unit.data))
    whole = rest = (unit.text * turns).lower().encode()
    for text in exempt_texts:
        if text in rest:
            pattern = rb"(?<![a-z])%s(?![a-z])" if text[:1].isalpha() and b" " in whole else rb"%s"
            rest = re.sub(pattern % re.escape(text), b" " * len(text), rest)
    middle = rest[turns // 2 * size :][:size].decode(errors="ignore")
    return rest != whole and not any(char.isalnum() for char in middle)
