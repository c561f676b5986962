"""A frame: one sentence said over and over with another word in it. "He was a smart kid. He was a strong kid."

It is what a penalty leaves of an exact loop, and each new word hides it from the measures of staleness. Those words
may be wanted, so a frame is never taken back. It only makes the guard strict.
"""

import itertools
import math
import re
from difflib import SequenceMatcher

from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.rules import LoopRules
from safedecode._loops.wording import spaced_wording, wording

_TURNS = 4  # rhetoric goes in threes
_TURN = 400  # bytes from one turn to the next, at most
_OPENING = 10  # bytes that the turns begin with alike. In a list, the item comes first
_ALIKE = 0.7  # the share of its characters that a turn has from the one before
_FULL_STOP = "。".encode()  # as long as a period and the blanks after it

_SENTENCE = re.compile(r"""[^\s.!?。！？][^\n.!?。！？]*+(?:[.!?。！？]+["”]?|\n)""")
_is_running_text = re.compile(r"""["“]?[^\W\d_][^:|=\n]*[^\n]""").fullmatch


def may_end_in_frame(text: bytes) -> bool:
    """A quick test that nearly all text fails: its last sentence begins as several others just have."""
    start = max(text.rfind(b".", -_TURN, -2 * _OPENING), text.rfind(_FULL_STOP, -_TURN, -2 * _OPENING)) + 3
    return start > 2 and text.count(text[start : start + _OPENING - 2], -_TURNS * _TURN) >= _TURNS


def ends_in_frame(text: bytes, prompt: PromptCounts, rules: LoopRules) -> bool:
    """Whether half of the last few sentences are turns of one frame."""
    wanted = max(math.ceil(rules.patience * _TURNS), _TURNS)
    sentences = _SENTENCE.findall(text[-_TURN * wanted :].decode(errors="ignore"))[-2 * wanted :]
    running = [*itertools.takewhile(_is_running_text, reversed(sentences))]
    opening = running[0].encode()[:_OPENING] if running else b""
    turns = [sentence for sentence in running if sentence.encode().startswith(opening)][:wanted]
    return len(turns) == wanted and _is_frame(turns) and not _may_be_meant(turns, prompt, rules)


def _is_frame(turns: list[str]) -> bool:
    if len({*map(wording, turns)}) < len(turns):  # the measures of staleness know copies and counters better
        return False
    return all(SequenceMatcher(None, a, b, autojunk=False).ratio() >= _ALIKE for a, b in itertools.pairwise(turns))


def _may_be_meant(turns: list[str], prompt: PromptCounts, rules: LoopRules) -> bool:
    if any(entry in turns[0].lower().encode() for entry in rules.exempt_texts):
        return True
    if prompt.says_each or max(prompt.count, prompt.copies, prompt.items) >= _TURNS:
        return True
    *later, first = (set(spaced_wording(turn).split()) for turn in turns)
    return all(map(prompt.quotes, set.union(*later) - first))  # it is going through the prompt's terms
