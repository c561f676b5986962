"""The evidence of a loop: exact cycles, and how little the text has lately said that is new.

The text is read in blocks of a few words, cut by its bytes alone, so that tokenisation hides nothing. Each block is
sought in the recent text twice: by its wording, and byte for byte. A block that is found makes the text staler, the
more so the more often it was said, and one that is not makes it fresher. That gives three measures:

    cycle      one turn, said again back to back     "It rains. It rains. It rains."
    recycled   staleness byte for byte               a few sentences in any order, or a long cycle with slips
    reworded   staleness of the wording              "Step 7: wait. Step 8: wait.", shuffled words, growing lines

Nothing here decides. `allowance` says how much of each a place may have.
"""

import re
from typing import NamedTuple

from safedecode._base.forking import Forkable
from safedecode._loops.wording import spaced_wording

BLOCK = 20  # bytes, and on to the end of the word: about the shortest text that does not come again by chance
MEMORY = 8192  # bytes of wording that are kept, which bounds a step's work and a fork's size
TEXT_MEMORY = 2 * MEMORY  # signs, spaces and lead bytes are up to half of a text
BY_CHANCE = 2  # blocks in a row with no new word, which any text has, and which are not worth weighing
_WORN = 10  # what was said more often than this counts in full
_NEW_BLOCK = 4  # for how much stale text a new block makes up, size for size
_NEW_WORD = 16  # and a block with a new word in it, which is the surer sign of news

_find_words = re.compile(rb"[^ 0]{1,8}").findall  # a long word, or a clause of Chinese, is taken in parts
_next_block = re.compile(rb"(?s).{%d}[0-9A-Za-z.:)]{0,%d}+[\x80-\xbf]{0,3}+(?=.)" % (BLOCK, BLOCK)).match


class Staleness(NamedTuple):
    """A running sum that never falls below 0, and the stretch of text since it last stood there."""

    amount: float = 0
    length: int = 0  # in bytes
    said: int = 0  # in bytes of wording

    def after(self, block: bytes, said: bytes, change: float) -> "Staleness":
        amount = self.amount + change
        return Staleness(amount, self.length + len(block), self.said + len(said)) if amount > 0 else _FRESH


_FRESH = Staleness()


def _wear(tellings: int) -> float:
    """From 0 to 1. A second telling is free, as a draft has its fair copy."""
    return min((tellings - 1) / _WORN, 1)


def _wear_of_wording(said: bytes, words: list[bytes], before: bytes, exact: int) -> float:
    """Old words in a new order say something, so they count at most half."""
    rarest_word = 0 if exact else min(map(before.count, words), default=0)
    return max(_wear(before.count(said) if said else exact), _wear(rarest_word) / 2)


class Evidence(Forkable):
    """Offsets count the bytes of the whole text, of which only the end is kept. Every attribute is immutable."""

    __slots__ = ("cycle_start", "end", "period", "read", "recycled", "reworded", "said", "stale_blocks", "text")

    def __init__(self, start: int = 0) -> None:
        self.text = b""
        self.said = b""  # the wording of the blocks
        self.end = start  # the offset at which `text` ends
        self.read = start  # and that at which the last block does
        self.stale_blocks = 0  # in a row, that have no new word
        self.period = 0  # of the cycle that the blocks end in, or 0
        self.cycle_start = start
        self.recycled = self.reworded = _FRESH

    @property
    def start(self) -> int:
        return self.end - len(self.text)

    @property
    def is_stale(self) -> bool:
        return self.stale_blocks > 0

    def between(self, start: int, end: int) -> bytes:
        return self.text[max(start - self.start, 0) : max(end - self.start, 0)]

    def extend(self, data: bytes) -> bool:
        """Read on. Returns whether that has completed a block."""
        text = self.text = self.text[-TEXT_MEMORY:] + data
        self.end += len(data)
        origin, before = self.end - len(text), self.read
        while block := _next_block(text, self.read - origin):
            self.read = origin + block.end()
            self._weigh(block[0], block.end())
        return self.read > before

    def is_in_cycle(self) -> bool:
        """Whether the cycle goes on past the last block, to the very end."""
        return self.text.endswith(self.between(self.read, self.end), 0, -self.period)

    def forgive(self) -> None:
        self.recycled = self.reworded = _FRESH

    def _weigh(self, block: bytes, end: int) -> None:
        characters = block.decode(errors="ignore")
        spaced, before = spaced_wording(characters), self.said[-MEMORY:]
        words, said = _find_words(spaced), spaced.replace(b" ", b"")
        self.said = before + said
        is_stale = all(map(before.__contains__, words))
        self.stale_blocks = self.stale_blocks + 1 if is_stale else 0
        if self.stale_blocks <= BY_CHANCE and not (self.recycled.amount or self.reworded.amount):  # the common case
            self.period = 0
            return
        exact = _WORN + 1 if characters.isspace() else is_stale and self.text.count(block, 0, end - 1)
        # Layout comes again by nature. It counts half, and a rule or padding is left to the measure of cycles.
        size = (len(said) + len(characters)) / 2 if characters.strip(characters[:1]) else 0
        news = _NEW_BLOCK if is_stale else _NEW_WORD
        wear = _wear_of_wording(said, words, before, exact) if is_stale and (said or exact) else -news
        self.recycled = self.recycled.after(block, said, size * (_wear(exact) if exact else -news))
        self.reworded = self.reworded.after(block, said, size * wear)
        if not exact:
            self.period = 0
        elif not (self.period and self.text.endswith(block, 0, end - self.period)):
            self._find_cycle(block, end)

    def _find_cycle(self, block: bytes, end: int) -> None:
        """Try the distance to the block's last telling. A wrong guess fails at a later block, and is made anew."""
        text = self.text
        copy = text.rfind(block, 0, end - 1)
        period = self.period = end - len(block) - copy if copy >= 0 else 0
        step = BLOCK
        while period and step:
            if step <= copy and text[copy - step : copy] == text[copy - step + period : copy + period]:
                copy, step = copy - step, step * 2
            else:
                step //= 2
        self.cycle_start = self.start + copy
