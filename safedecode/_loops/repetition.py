"""Measures repetition, and decides nothing.

Text is read in blocks of a few words, cut by its bytes alone, so that tokenisation hides nothing. A block that occurs
in the recent text raises a repetition score, and a new one lowers it. There are three measures:

    cycle            copies back to back         "It rains. It rains. It rains."
    verbatim         the score of the bytes      a few sentences in any order, or a long cycle with slips
    near-duplicate   that of normalised text     "Step 7: wait. Step 8: wait.", shuffled words, growing lines
"""

import re
from typing import NamedTuple

from safedecode._base import Forkable

BLOCK = 20  # bytes, and on to the end of the word: about the shortest text that does not recur by chance
PHRASE = 16  # the same in bytes of normalised text
MEMORY = 8192  # bytes of normalised text that are kept, which bounds a step's work and a fork's size
TEXT_MEMORY = 2 * MEMORY  # signs, spaces and lead bytes are up to half of a text
BY_CHANCE = 2  # blocks in a row with no new word, which any text has
_FULL_WEIGHT = 10  # a block that has occurred more often than this counts in full
_NEW_BLOCK = 4  # how much repetition a new block cancels, size for size
_NEW_WORD = 16  # the same for a block with a new word
_LONGEST_ROW = 48  # numbers in a row of a table that counts
_COUNTED_SHARE = 0.9  # a count may start again now and then, as days do each month
_NUMBER_GAP = 100  # characters for each number, beyond which numbers are not what a text is about

_MIXED = r"[0-9][A-Za-z]|[a-z][A-Z][a-z]?[A-Z0-9]|[A-Z]{2}[a-z]{1,2}[A-Z0-9]"
_ID = rf"(?=[A-Za-z0-9]{{8}})[A-Za-z0-9]*?(?:{_MIXED})[A-Za-z0-9]*"
_ITEM_LABEL = r"(?:[IVXLC]+|[ivxlc]+|[A-Za-z]{1,2})(?=[.)])"
_CHINESE_DIGITS = "〇零一二三四五六七八九十百千"
_DIGITS = rf"\d+:\d\d[\d:.,]*|(\d{{1,18}})\d*|[{_CHINESE_DIGITS}]+"
_NUMERAL = re.compile(rf"(?<![A-Za-z0-9])(?:({_ID})|{_ITEM_LABEL})|{_DIGITS}")
_may_have_numeral = re.compile(rf"[\d.)A-Z{_CHINESE_DIGITS}](?<![ ][A-Z])").search
_SIGNS = re.compile(r"\\[nrt]|[\W_]+")
_LEAD_BYTES = bytes(range(0xC0, 0x100))
_find_words = re.compile(rb"[^ 0]{1,8}").findall  # a long word, or a clause of Chinese, is taken in parts
_next_block = re.compile(rb"(?s).{%d}[0-9A-Za-z.:)]{0,%d}+[\x80-\xbf]{0,3}+(?=.)" % (BLOCK, BLOCK)).match


def normalise(text: str, gap: str = "") -> bytes:
    """The words in lower case, joined by `gap`, with "0" for each number, time, id or item label.

    UTF-8's lead bytes are dropped, so that a length holds about as much in any script.
    """
    if _may_have_numeral(text):
        text = _NUMERAL.sub("0", text)
    return _SIGNS.sub(gap, text).lower().encode().translate(None, _LEAD_BYTES)


def has_words(text: str) -> bool:
    return bool(normalise(text).strip(b"0"))


def has_new_numbers(text: str) -> bool:
    """Whether a text is full of numbers that do more than count, as "7 of 20, 8 of 20, 9 of 20" do not."""
    numerals = _NUMERAL.findall(text)
    if any(name for name, _ in numerals) and not has_words(text):
        return True  # a list of ids, or base64
    numbers = [int(digits) for _, digits in numerals if digits]
    for row in range(1, min(_LONGEST_ROW, len(numbers) // 3) + 1):
        counts = [a - b == b - c for a, b, c in zip(numbers, numbers[row:], numbers[2 * row :], strict=False)]
        if sum(counts) >= _COUNTED_SHARE * len(counts):
            return False
    return len(numbers) * _NUMBER_GAP > len(text)


def phrases(normalised: bytes) -> list[bytes]:
    """Cuts normalised text into pieces of `PHRASE` bytes, less any remainder. A shorter text is one piece."""
    return [normalised[at : at + PHRASE] for at in range(0, len(normalised) - PHRASE + 1, PHRASE)] or [normalised]


def cycle_length(text: bytes, end: int, period: int) -> int:
    """For how many bytes before `end` the text has this period, counting the first copy."""
    start = end - period
    step = BLOCK
    while step:
        if step <= start and text[start - step : start] == text[start - step + period : start + period]:
            start = start - step
            step = step * 2
        else:
            step //= 2
    return end - start


def final_cycle(text: bytes) -> tuple[int, int]:
    """The period and length of the longest cycle that a text ends in, or zeros. It knows sooner than the meter."""
    best = (0, 0)
    tail = text[-3:]
    period = 0
    first = max(len(text) // 2 - 3, 0)
    # Any period that is shorter than half of the best cycle so far would only find that one again.
    while (at := text.rfind(tail, first, len(text) - max(period, best[1] // 2) - 1)) >= 0 and tail:
        period = len(text) - len(tail) - at
        if text.endswith(text[-period:], 0, -period) and (length := cycle_length(text, len(text), period)) > best[1]:
            best = period, length
    return best


class Stretch(NamedTuple):
    """A repetition score, which never falls below 0, and the text since it last stood there."""

    score: float = 0
    length: int = 0  # in bytes
    normalised_length: int = 0

    def after(self, block: bytes, normalised: bytes, change: float) -> "Stretch":
        """The stretch one block later, with its score moved by `change`. It starts anew if no score is left."""
        longer = Stretch(self.score + change, self.length + len(block), self.normalised_length + len(normalised))
        return longer if longer.score > 0 else Stretch()


def _weight(occurrences: int) -> float:
    """How much a block counts that has occurred this often before, from 0 to 1.

    A second copy is free, as a draft has its fair copy.
    """
    return min((occurrences - 1) / _FULL_WEIGHT, 1)


class Meter(Forkable):
    """Offsets count the bytes of the whole text, of which only the end is kept. Every attribute is immutable."""

    __slots__ = ("_onset", "end", "near_duplicate", "normalised", "old_blocks", "period", "read", "text", "verbatim")

    def __init__(self, start: int = 0) -> None:
        self.text = self.normalised = b""
        self.end = self.read = start  # the offsets at which the text and its last block end
        self.old_blocks = 0  # in a row, that have no new word
        self.period = 0  # of the cycle that the blocks end in, if any
        self._onset = start  # the offset at which that cycle began
        self.verbatim = self.near_duplicate = Stretch()

    @property
    def start(self) -> int:
        return self.end - len(self.text)

    def between(self, start: int, end: int) -> bytes:
        return self.text[max(start - self.start, 0) : max(end - self.start, 0)]

    def extend(self, data: bytes) -> bool:
        """Read on. Returns whether that has completed a block."""
        text = self.text = self.text[-TEXT_MEMORY:] + data
        self.end += len(data)
        origin = self.end - len(text)
        before = self.read
        while block := _next_block(text, self.read - origin):
            self.read = origin + block.end()
            self._measure(block[0], block.end())
        return self.read > before

    def cycle(self) -> tuple[int, int]:
        """The period and length of the blocks' cycle, if it goes on to the very end of the text, or zeros."""
        goes_on = self.period and self.text.endswith(self.between(self.read, self.end), 0, -self.period)
        return (self.period, self.end - self._onset) if goes_on else (0, 0)

    def reset_scores(self) -> None:
        self.verbatim = self.near_duplicate = Stretch()

    def _measure(self, block: bytes, end: int) -> None:
        """Updates the scores and the cycle with one block, which ends at index `end` of `text`."""
        characters = block.decode(errors="ignore")
        spaced = normalise(characters, " ")
        before = self.normalised[-MEMORY:]
        words = _find_words(spaced)
        normalised = spaced.replace(b" ", b"")
        self.normalised = before + normalised
        is_old = all(map(before.__contains__, words))
        self.old_blocks = self.old_blocks + 1 if is_old else 0
        if self.old_blocks <= BY_CHANCE and not (self.verbatim.score or self.near_duplicate.score):  # the usual case
            self.period = 0
            return
        copies = _FULL_WEIGHT + 1 if characters.isspace() else is_old and self.text.count(block, 0, end - 1)
        # Layout recurs by nature. It counts half, and a rule or padding is left to the measure of cycles.
        size = (len(normalised) + len(characters)) / 2 if characters.strip(characters[:1]) else 0
        near_weight = novelty = -float(_NEW_BLOCK if is_old else _NEW_WORD)
        if is_old and (normalised or copies):  # old words in a new order say something, so they count at most half
            rarest_word = 0 if copies else min(map(before.count, words), default=0)
            near_weight = max(_weight(before.count(normalised) if normalised else copies), _weight(rarest_word) / 2)
        self.verbatim = self.verbatim.after(block, normalised, size * (_weight(copies) if copies else novelty))
        self.near_duplicate = self.near_duplicate.after(block, normalised, size * near_weight)
        if not copies:
            self.period = 0
        elif not (self.period and self.text.endswith(block, 0, end - self.period)):
            # Try the distance to the block's last copy. A wrong guess fails at a later block, and is made anew.
            copy = self.text.rfind(block, 0, end - 1)
            self.period = end - len(block) - copy if copy >= 0 else 0
            self._onset = self.read - (self.period and cycle_length(self.text, end, self.period))
