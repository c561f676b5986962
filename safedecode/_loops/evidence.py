"""What the prompt says in favour of a repetition: it holds the text, or it names a count."""

import json
import re
from functools import cached_property

from safedecode._chat import Prompt
from safedecode._loops.numerals import CARDINALS

MAX_NAMED_COUNT = 10_000
_NUMBER = rf"(?<![0-9A-Za-z.,:$€£#/])([0-9]{{1,5}}|(?:{'|'.join(CARDINALS)})\b)(?![0-9]|[.,:][0-9])"
# A number followed by what it counts, unless that is a measure or the length of the text itself.
_MEASURES = (
    r"words?|characters?|chars|tokens|years?|percent|dollars|euros|km|kg|miles|is|was|and|or|in|to|"
    r"wörter|mots|palabras|palavras|parole|woorden|слов"
)
_COUNTS = [
    re.compile(rf"{_NUMBER}[ -]?(?!(?:{_MEASURES})\b|[字年])[^\W\d_]"),
    re.compile(
        rf"(?:length|size|count|shape|range|to|through|bis|until|\d ?[-–]|\.\.|[=*x×])(?: of)?[ (]{{0,2}}{_NUMBER}"
    ),
]
_GRID = re.compile(r"(?<![0-9])([0-9]{1,4}) ?(?:x|×|\*|-?by-?|rows (?:and|of|by|with)) ?([0-9]{1,4})")
_YEARS = range(1500, 2101)
_ASKS_FOR_COPIES = re.compile(
    r"\b(?:times|repe[at]\w*|identical|same|equal|copies|duplicates?|each|every|all|fois|veces|vezes|volte|keer|раза?)\b"
    r"|mal\b|[次遍回]"
)
_NOT_WORDS = re.compile(rb"\\[nrt]|[^0-9a-z\x80-\xff]+")
_DIGITS = re.compile(rb"[0-9]+")


def _squeeze(text: bytes) -> bytes:
    """Letters and digits alone, so that `0 0 0` in the prompt vouches for `[0, 0, 0]`."""
    return _NOT_WORDS.sub(b"", text.lower())


class Evidence:
    """Shared by the rows of one prompt, and idle until a cycle outlasts the guard's plain patience."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._copies: dict[tuple[bytes, bool], int] = {}

    @cached_property
    def _text(self) -> bytes:
        given = self._prompt.given
        return "\0".join([given, json.dumps(given, ensure_ascii=False), json.dumps(given)]).encode()

    @cached_property
    def _squeezed(self) -> bytes:
        return b"\0".join(map(_squeeze, self._text.split(b"\0")))

    @cached_property
    def _squeezed_numberless(self) -> bytes:
        return _squeeze(_DIGITS.sub(b"0", self._prompt.given.encode()))

    @cached_property
    def _instructions(self) -> str:
        """A count is named at the start or the end of a request; the middle of a long one is its data."""
        request = self._prompt.request.lower()
        return request if len(request) <= 1000 else f"{request[:500]}\n{request[-500:]}"

    @cached_property
    def named_count(self) -> int:
        text = self._instructions
        counts = [CARDINALS.get(found) or int(found) for pattern in _COUNTS for found in pattern.findall(text)]
        counts += [int(rows) * int(columns) for rows, columns in _GRID.findall(text)]
        is_year = [count in _YEARS and count % 500 and count != 2048 for count in counts]
        return max((n for n, year in zip(counts, is_year, strict=True) if n <= MAX_NAMED_COUNT and not year), default=0)

    @cached_property
    def asks_for_copies(self) -> bool:
        return _ASKS_FOR_COPIES.search(self._instructions) is not None

    def holds(self, text: bytes) -> bool:
        squeezed = _squeeze(text)
        return squeezed in self._squeezed if squeezed else text in self._text

    def mentions(self, words: list[bytes]) -> int:
        """How often the prompt has the rarest of these words: the records that they could come from."""
        text = self._prompt.given.encode().lower()
        return min((len(re.findall(rb"\b%s\b" % re.escape(word.lower()), text)) for word in words[:8]), default=0)

    def copies(self, unit: bytes, *, numberless: bool) -> int:
        """The longest run of `unit` in the prompt."""
        if (unit, numberless) not in self._copies:
            if squeezed := _squeeze(unit):
                run = _longest_run(squeezed, self._squeezed_numberless if numberless else self._squeezed)
            else:
                run = _longest_run(unit, self._text)
            self._copies[unit, numberless] = run
        return self._copies[unit, numberless]


def _longest_run(unit: bytes, text: bytes) -> int:
    run, step = 0, 1
    while step:
        if unit * (run + step) in text:
            run, step = run + step, step * 2
        else:
            step //= 2
    return run
