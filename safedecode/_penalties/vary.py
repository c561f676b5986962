"""`vary`: penalises the values that a JSON pointer has already had.

The penalty falls where a word begins, so that the model takes another word and does not misspell this one. The last
word of a past value is all but banned. Its first words lose a little: enough to turn a free choice ("New" York), and
not enough to break a format ("ORD" in an order number). Should the value be reached all the same, it cannot end there.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from safedecode._base import Adjustment, Forkable, Ids
from safedecode._reading import JsonPath, Reader, to_pointer
from safedecode._reading.json_grammar import NUMBER, STRING
from safedecode._reading.words import WORD
from safedecode._vocabulary import Vocabulary
from .traits import spellings

# In logits. The firm penalty adds up and is finite, so that an enum that has run out goes round again evenly.
_FIRM = 30.0
_GENTLE = 5.0
_GENTLE_WORDS = 3
_SPELT = 32  # characters, which is more than a first token needs
_DIGIT = re.compile(r"\d")

ValuePrefix = tuple[bool, str]  # whether the value is a string, and its text so far, folded


class PastValues(NamedTuple):
    """The values of one pointer. Adding one makes new tables, so forks can share these."""

    losses: dict[ValuePrefix, dict[int, float]]
    values: dict[ValuePrefix, int]  # how often each has occurred

    def plus(self, values: Iterable[tuple[bool, str]], vocabulary: Vocabulary) -> "PastValues":
        losses = self.losses.copy()
        counts = self.values.copy()
        for is_string, text in values:
            whole = (is_string, _folded(text))
            counts[whole] = counts.get(whole, 0) + 1
            for start, is_firm in _word_starts(text, is_string):
                prefix = (is_string, _folded(text[:start]))
                amounts = losses.get(prefix, {})
                if amounts is self.losses.get(prefix) or not amounts:
                    amounts = losses[prefix] = amounts.copy()
                amount = _FIRM * counts[whole] if is_firm else _GENTLE
                for token in _first_tokens(text[start : start + _SPELT], vocabulary):
                    amounts[token] = max(amounts.get(token, 0.0), amount)
        return PastValues(losses, counts)


def _folded(text: str) -> str:
    return text.strip().casefold()


def _word_starts(text: str, is_string: bool) -> list[tuple[int, bool]]:
    """Where to penalise, and whether firmly. Each digit is a word, but a lone one may begin a longer number."""
    starts = sorted({found.start() for pattern in (WORD, _DIGIT) for found in pattern.finditer(text)})
    is_lone_digit = not is_string and len(text) == 1
    return [(start, False) for start in starts[:_GENTLE_WORDS]] + [(start, not is_lone_digit) for start in starts[-1:]]


def _first_tokens(text: str, vocabulary: Vocabulary) -> set[int]:
    """Each token that can begin the text, in any of its cases."""
    texts = [spelling.encode(errors="replace") for spelling in spellings(text)]
    beginnings = {data[:size] for data in texts for size in range(1, len(data) + 1)} - {b" "}
    return {vocabulary.ids[piece] for piece in beginnings & vocabulary.ids.keys()}


def _ending_tokens(vocabulary: Vocabulary) -> dict[bool, Ids]:
    """The tokens that end a string (True), and those that end a number."""
    patterns = {True: re.compile(rb' *"').match, False: re.compile(rb"[\s,\]}]").match}
    pieces = vocabulary.pieces
    return {kind: np.flatnonzero([bool(ends(piece)) for piece in pieces]) for kind, ends in patterns.items()}


class VaryRules:
    def __init__(self, vary: Iterable[str] | Mapping[str, Iterable[str | float]], vocabulary: Vocabulary) -> None:
        given = vary if isinstance(vary, Mapping) else dict.fromkeys(vary, ())
        self.vocabulary = vocabulary
        self.endings = vocabulary.table(_ending_tokens)
        self.patterns = tuple(tuple(pointer.split("/")[1:]) for pointer in given)
        self.past = tuple(
            PastValues({}, {}).plus(((isinstance(value, str), str(value)) for value in values), vocabulary)
            for values in given.values()
        )


@functools.lru_cache(maxsize=1024)
def _matching(patterns: tuple[tuple[str, ...], ...], path: JsonPath) -> list[int]:
    """The numbers of the patterns that name this path, or a container of it."""
    steps = to_pointer(path).split("/")[1:]
    return [
        number
        for number, pattern in enumerate(patterns)
        if len(pattern) <= len(steps) and all(part in ("*", step) for part, step in zip(pattern, steps, strict=False))
    ]


class Variety(Forkable):
    """The values that one reply has written, in all its documents."""

    __slots__ = ("_past", "_rules")

    def __init__(self, rules: VaryRules) -> None:
        self._rules = rules
        self._past = rules.past

    def read(self, reader: Reader) -> None:
        for path, text, is_string in reader.ended_scalars:
            if is_string or text[-1:].isdigit():
                numbers = _matching(self._rules.patterns, path)
                self._past = tuple(
                    past.plus([(is_string, text)], self._rules.vocabulary) if number in numbers else past
                    for number, past in enumerate(self._past)
                )

    def adjust(self, adjustment: Adjustment, reader: Reader) -> None:
        if not (document := reader.document):
            return
        path = document.next_path
        prefix = (False, "")
        if document.state.expects in (STRING, NUMBER):
            path = document.path
            prefix = (document.state.expects == STRING, _folded(document.text))
        for number in _matching(self._rules.patterns, path) if path is not None else ():
            losses, values = self._past[number]
            if amounts := losses.get(prefix):
                adjustment.shift(np.fromiter(amounts, np.int64), -np.fromiter(amounts.values(), np.float32))
            # An empty string would be the easiest way to differ.
            if times := values.get(prefix, 0) or (prefix == (True, "") and len(values)):
                endings = self._rules.endings[prefix[0]]
                adjustment.shift(endings, np.full(len(endings), -_FIRM * times, np.float32))
