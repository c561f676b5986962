"""How much repetition the prompt accounts for: what it lists, counts, or holds itself."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from safedecode._base.forking import Shared
from safedecode._chat import Prompt
from safedecode._loops.wording import PHRASE, phrases, wording

_INSTRUCTION = 500  # characters: a prompt instructs at its start and its end, and the middle of a long one is data
_LONGEST_PROMPT = 1 << 18  # characters that are read, from the end, so that no step stalls on them
_SHORTEST_LIST = 8  # with no marks to show it, since any text has a few commas or lines in a row
_SPELLED_COUNT = 100  # stands for any number in words, which spares a table of numerals for each language

_NUMBER = r"(?<![0-9a-z,:$€£#/])(?<!\d\.)(\d{1,3}(?:,\d{3})|\d{1,4})(?!\d|[.,:]\d)"
_TIMES = r"(?:times|copies|mal|fois|veces|vezes|volte|keer|razy|kez|kali|lần|раза?|разів|مرة|مرات|बार)(?!\w)"
_NOT_ITEMS = r"(?:words?|characters?|tokens|wörter|mots|palabras|palavras|parole|слов|[字年자])"
_COPIES = re.compile(rf"(\d{{1,5}}) ?-?(?:{_TIMES}|[次遍回번])")
_SPELLED_COPIES = re.compile(rf"[^\W\d](?<!many) ?{_TIMES}|[十百千][次遍回]|[가-힣] 번(?!역|호|째)")
_BEFORE_NOUN = re.compile(rf"{_NUMBER}(?=[ -]?(?!{_NOT_ITEMS})[^\W\d_])")
_UNIT = re.compile(rf"{_NUMBER}[ -]?(?!{_NOT_ITEMS})([^\W\d_\u3000-\uffff]{{3,4}}|[\u3040-\ud7ff])")
_UP_TO = r"\b(?:to|through|bis|of|à|al?|hasta|até|до) [a-z_#]{0,12} ?"
_END_OF_RANGE = re.compile(rf"(?:{_UP_TO}|[-–~=(×到至] ?|\.\.)(\d{{1,5}})")
_GRID = re.compile(r"(\d{1,4}) ?(?:[x×*]|-?by-?) ?(\d{1,4})")
_EACH = re.compile(
    r"\b(?:each|every|per|jede\w?|chaque|chacune?|cada|ogni|ciascun\w?|elke?|każd\w+|setiap|mỗi|кажд\w+|кожн\w+|"
    r"ل?كل|हर|प्रत्येक)(?!\w)|[每各逐毎각]|それぞれ|ごと|마다"
)
_LIST_MARK = re.compile(r'^[ \t]*([-*•|{\["<]|[^\d\n]{0,12}\d)', re.MULTILINE)
_PARAGRAPH_END = re.compile(r"\n\s*\n")
_SENTENCE_END = re.compile(r"[.!?।؟]\s|[。！？\n]")
_SEPARATOR = re.compile(r"[,;，、；،]")
_JSON_ITEM = re.compile(r'"\s*,\s*"|\}\s*,\s*\{')
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s]")


class PromptCounts(Shared):
    """Shared by the forks of a reply, and idle until a repetition outlasts its place's allowance."""

    def __init__(self, prompt: Prompt | str, json_schema: object = None) -> None:
        self._prompt = prompt
        self._json_schema = json_schema

    @cached_property
    def _text(self) -> str:
        return (self._prompt if isinstance(self._prompt, str) else self._prompt.given)[-_LONGEST_PROMPT:]

    @cached_property
    def _bytes(self) -> bytes:
        return self._text.encode(errors="replace")

    @cached_property
    def _said(self) -> bytes:
        return wording(self._text)

    @cached_property
    def _instruction(self) -> str:
        last_turn = self._prompt if isinstance(self._prompt, str) else self._prompt.request
        return "\n".join([self._text[:_INSTRUCTION], last_turn[:_INSTRUCTION], last_turn[-_INSTRUCTION:]]).lower()

    @cached_property
    def copies(self) -> int:
        """Asked for outright ("30 times"), or shown by a run of equal lines, as a text to translate may have."""
        runs = (len([*run]) for _, run in itertools.groupby(filter(str.strip, self._text.splitlines())))
        return max([0, *runs, *map(int, _COPIES.findall(self._instruction))])

    @cached_property
    def spelled_copies(self) -> int:
        """Perhaps asked for in words: "twenty times", but also "three times as many"."""
        return _SPELLED_COUNT if _SPELLED_COPIES.search(self._instruction) else 0

    @cached_property
    def count(self) -> int:
        """The largest number that might count items: "200 rows", "from 1 to 500", "a 30x50 grid"."""
        text = self._instruction
        counts = [int(count.replace(",", "")) for count in _BEFORE_NOUN.findall(text) + _END_OF_RANGE.findall(text)]
        counts += [int(rows) * int(columns) for rows, columns in _GRID.findall(text)]
        return max([self.spelled_copies, *counts])

    @cached_property
    def items(self) -> int:
        """The length of its longest list: of marked lines, of lines in a block, within a sentence, or in JSON."""
        text = self._text
        marked = Counter(wording(mark) or mark for mark in _LIST_MARK.findall(text))
        blocks = [block.strip().count("\n") + 1 for block in _PARAGRAPH_END.split(text)]
        runs = [len(_SEPARATOR.findall(sentence)) + 1 for sentence in _SENTENCE_END.split(text)]
        unmarked = max(len(_JSON_ITEM.findall(text)) + 1, *blocks, *runs)
        return max([unmarked if unmarked >= _SHORTEST_LIST else 0, *marked.values()])

    @cached_property
    def says_each(self) -> bool:
        """Any text has sentences and words, so they count only where an answer is asked for each of something."""
        return _EACH.search(self._instruction) is not None

    @cached_property
    def sentences(self) -> int:
        return len(_SENTENCE_END.findall(self._text))

    @cached_property
    def words(self) -> int:
        return len(_WORD.findall(self._text))

    @cached_property
    def min_items(self) -> int:
        return _min_items(self._json_schema)

    @cached_property
    def _units(self) -> list[tuple[str, str]]:
        """Each count, and the first letters of what it counts."""
        return _UNIT.findall(self._instruction)

    def is_counted_off(self, text: str, opening: bytes) -> bool:
        """Whether a text goes through something that has a count, up or down: "Week 7", or "92 bottles".

        The count is the prompt's, or one that the reply's `opening` has announced: "Here is a 16-week plan".
        """
        text, announced = text.lower(), opening[:_INSTRUCTION].decode(errors="ignore").lower()
        for digits, unit in {*self._units, *_UNIT.findall(announced)}:
            count = int(digits.replace(",", ""))
            name = re.escape(unit)
            for pattern in (rf"{name}[^\W\d]{{0,6}}\W{{0,3}}(\d{{1,4}})", rf"(\d{{1,4}})[ -]?{name}"):
                places = [*map(int, re.findall(pattern, text))]
                rising = sorted(places)
                if len(set(places)) > 1 and places in (rising, rising[::-1]) and rising[-1] <= count:
                    return True
        return False

    def quotes(self, said: bytes) -> bool:
        """Whether the prompt has this wording, or most of it."""
        parts = phrases(said) or [said]
        return 2 * sum(part in self._said for part in parts) >= len(parts)

    def tellings(self, text: str, said: bytes) -> int:
        """How often the prompt has a text, or else its wording: `0 0 0` accounts for `[0, 0, 0]`."""
        return max(_runs(text.encode()[-len(said) or None :], self._bytes), _runs(said, self._said))


def _runs(part: bytes, whole: bytes) -> int:
    """How often `part` occurs. One that is shorter than a phrase counts only in runs, as "the" is in any text."""
    run = math.ceil(PHRASE / len(part)) if part else 0
    return whole.count(part * run) * run


def _min_items(schema: object) -> int:
    """The most items that a JSON Schema may demand, an array of arrays being as many as its cells."""
    if isinstance(schema, Mapping):
        own = schema.get("minItems")
        return max(own if isinstance(own, int) else 1, 1) * _min_items([*schema.values()])
    return max(map(_min_items, schema), default=1) if isinstance(schema, list) else 1
