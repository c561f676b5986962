"""How often a tool call has just been made to no effect, and the guard that discourages one more.

An agent is stuck for as long as every call that it makes, with its result, occurs at least twice. That covers one call
over and over, and cycles such as read, test, read, test. Polling whose result changes, and paging, bring news.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np

from safedecode._base.adjustment import Adjustment, Ids
from safedecode._base.forking import Forkable
from safedecode._chat import Exchange, Prompt
from safedecode._reading import Reader
from safedecode._vocabulary import Vocabulary

_PENALTY = 8.0  # logits, and as many again for each time that the call was made in spite of it
_LONGEST_OPENER = 64  # bytes
_NUMBER = re.compile(r"\d{1,18}")


def count_repeats(history: Sequence[Exchange], call: str) -> int:
    """How often the call has just been made with the same result. It is given as `CallSyntax.read` gives it."""
    alike = [each for each in history if _NUMBER.sub("0", each.call) == _NUMBER.sub("0", call)]
    same = [each for each in alike if each.call == call]
    if not alike:
        return 0
    *keys, key = _keys([*history, (same or alike)[-1]._replace(call=call)])
    was_just_made = len(same) == 1 and same[0].turn == history[-1].turn
    return _stuck(keys)[key] or int(was_just_made)


def _keys(history: Sequence[Exchange]) -> list[Hashable]:
    """Equal for exchanges that are the same, or whose calls differ only in a number that goes up in even steps."""
    shapes = [(_NUMBER.sub("0", each.call), each.result) for each in history]
    numbers = defaultdict(list)
    for shape, each in zip(shapes, history, strict=True):
        numbers[shape].append([*map(int, _NUMBER.findall(each.call))])

    def counts_on(rows: list[list[int]]) -> bool:
        steps = {tuple(b - a for a, b in zip(*pair, strict=True)) for pair in itertools.pairwise(rows[-3:])}
        return len(rows) > 2 and len(steps) == 1 and len(set(steps.pop()) - {0}) == 1

    counters = {shape for shape, rows in numbers.items() if counts_on(rows)}
    return [
        shape if shape in counters else (each.call, each.result) for shape, each in zip(shapes, history, strict=True)
    ]


def _stuck(keys: Sequence[Hashable]) -> Counter[Hashable]:
    """The counts in the longest ending in which every key occurs at least twice."""
    counts, lone, length = Counter[Hashable](), 0, 0
    for seen, key in enumerate(reversed(keys), 1):
        counts[key] += 1
        lone += (counts[key] == 1) - (counts[key] == 2)
        length = length if lone else seen
    return Counter(keys[len(keys) - length :])


class RepeatGuard(Forkable):
    """It lowers only the tokens that would open the reply's first call, so it can change no name and no argument.

    `pushing`: whether the next token is in a place where a call usually begins.
    """

    __slots__ = ("_has_text", "_is_control", "_is_over", "_may_open", "_openers", "_penalty", "pushing")

    @classmethod
    def of(cls, most: int | None, prompt: Prompt, vocabulary: Vocabulary, reader: Reader) -> Self | None:
        """None unless the prompt's last call has been made `most` times."""
        if not most or not (history := prompt.exchanges):
            return None
        keys = _keys(history)
        # Alike calls of one turn are a batch, and no repeat.
        turns = dict.fromkeys(zip(keys, (each.turn for each in history), strict=True))
        count = _stuck([key for key, _ in turns])[keys[-1]] or 1
        if count < most:
            return None
        return cls(
            _openers(prompt.earlier_calls()[-1][0], vocabulary), _PENALTY * (count - most + 1), vocabulary, reader
        )

    def __init__(self, openers: Ids, penalty: float, vocabulary: Vocabulary, reader: Reader) -> None:
        self._openers, self._penalty = openers, penalty
        self._is_control = vocabulary.special.issuperset(openers.tolist())
        self._is_over = self._may_open = self.pushing = self._has_text = False
        self.accept(-1, b"", reader)

    def accept(self, token: int, piece: bytes, reader: Reader) -> None:
        header = reader.layout.header
        is_in_call = reader.part == "call" or (header is not None and "=" in header.text)
        self._is_over |= is_in_call or (self._may_open and token in self._openers)
        self._has_text = reader.part == "content" and (self._has_text or bool(piece.strip())) and piece[-1:] != b">"
        is_free = not (self._is_over or reader.part == "reasoning" or reader.document or reader.mode != "prose")
        self.pushing = is_free and (reader.at_line_start or not self._has_text)
        self._may_open = self.pushing or (is_free and self._is_control)

    def push(self, adjustment: Adjustment) -> None:
        if self._may_open:
            adjustment.shift(self._openers, np.full(len(self._openers), -self._penalty, np.float32))


def _openers(call: str, vocabulary: Vocabulary) -> Ids:
    """The tokens with which the call could begin: a control token, or else any that spell its start."""
    text = call.lstrip().encode(errors="replace")[:_LONGEST_OPENER]
    controls = [token for token in vocabulary.special if (name := vocabulary.pieces[token]) and text.startswith(name)]
    heads = (space + text[:size] for space in (b"", b" ") for size in range(1, len(text)))
    return np.array(controls or [vocabulary.ids[head] for head in heads if head in vocabulary.ids], np.int64)
