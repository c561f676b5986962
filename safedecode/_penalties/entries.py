"""The user's `exempt`, `penalize` and `logit_bias` entries, turned into tokens."""

import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from safedecode._base.adjustment import Adjustment
from safedecode._base.errors import PolicyError
from safedecode._penalties.counts import Counts
from safedecode._penalties.traits import spellings
from safedecode._policy import Entry
from safedecode._reading.atoms import is_unspaced
from safedecode._vocabulary import Vocabulary

Tokens = tuple[int, ...]
# Given the pieces of one spelling of an entry, its value, and whether that is its usual spelling: the positions
# that the entry applies to. A rare spelling may begin with a token that many words share, as "G" does "GARDEN".
Selector = Callable[[list[bytes], float, bool], range]


def every_token(pieces: list[bytes], value: float, is_usual: bool) -> range:
    return range(len(pieces))


def paying_tokens(pieces: list[bytes], value: float, is_usual: bool) -> range:
    """A word pays at its first token. A phrase pays from its second word on, since only then is it that phrase."""
    second_word = next((at for at, piece in enumerate(pieces) if at and piece.startswith(b" ")), None)
    return range(second_word, len(pieces)) if second_word else range(is_usual or len(pieces) == 1)


def biased_tokens(pieces: list[bytes], bias: float, is_usual: bool) -> range:
    """Text is encouraged all along, but discouraged at its last token, to leave words that begin alike alone."""
    return range(0 if bias > 0 and is_usual else len(pieces) - 1, len(pieces))


class Entries:
    """A value for each token that an entry names, anywhere or only after the earlier tokens of its text."""

    def __init__(self, option: str, values: Mapping[Entry, float], vocabulary: Vocabulary, select: Selector) -> None:
        self.anywhere: dict[int, float] = {}
        self._after: dict[Tokens, dict[int, float]] = {}
        # Later entries win, and a token id, which is the most exact, wins over text and patterns.
        for entry in sorted(values, key=lambda entry: isinstance(entry, int)):
            paths = list(_paths(option, entry, vocabulary))
            if not paths:
                raise PolicyError(f"{option}: {entry!r} can match no token of this tokenizer")
            for path, is_usual in paths:
                for at in select([vocabulary.pieces[token] for token in path], values[entry], is_usual):
                    table = self._after.setdefault(path[:at], {}) if at else self.anywhere
                    table[path[at]] = values[entry]
        self._sizes = sorted({len(context) for context in self._after})
        self.context_size = max(self._sizes, default=0)
        # The last cell stands for every id past the tokenizer's.
        self._dense = np.zeros(len(vocabulary) + 1, np.float32)
        self._arrays = np.fromiter(self.anywhere, np.int64), np.fromiter(self.anywhere.values(), np.float32)
        self._dense.put(*self._arrays)

    def in_context(self, recent: Tokens) -> dict[int, float]:
        """The values that hold only because of the last few tokens."""
        values: dict[int, float] = {}
        for size in self._sizes:
            values.update(self._after.get(recent[-size:], ()))
        return values

    def value(self, token: int, recent: Tokens) -> float:
        return self.in_context(recent).get(token, self.anywhere.get(token, 0.0))

    def values(self, counts: Counts, recent: Tokens) -> NDArray[np.float32]:
        """`value` for each slot."""
        values = self._dense.take(counts.table.tokens[: len(counts.counts)], mode="clip")
        for token, value in self.in_context(recent).items():
            if (slot := counts.slot(token)) >= 0:
                values[slot] = value
        return values

    def shift(self, adjustment: Adjustment, recent: Tokens) -> None:
        """Add the values to the scores."""
        adjustment.shift(*self._arrays)
        if later := self.in_context(recent):
            amounts = [value - self.anywhere.get(token, 0) for token, value in later.items()]
            adjustment.shift(np.fromiter(later, np.int64), np.nan_to_num(amounts, neginf=-np.inf).astype(np.float32))


def _paths(option: str, entry: Entry, vocabulary: Vocabulary) -> Iterator[tuple[Tokens, bool]]:
    """Each sequence of tokens that an entry stands for, and whether it is the usual one."""
    if isinstance(entry, int):
        if entry >= len(vocabulary):
            raise PolicyError(f"a token id in {option} must be from 0 to {len(vocabulary) - 1}, got {entry}")
        yield (entry,), True
    elif isinstance(entry, re.Pattern):
        texts = enumerate(vocabulary.table(_token_texts))
        yield from (
            ((token,), True) for token, text in texts if text and (entry.search(text) or entry.search(text.lstrip(" ")))
        )
    else:
        is_exact = entry != entry.strip()  # whitespace at an edge says that the user means just this text
        usual = entry if is_exact or is_unspaced(entry) or not entry[0].isalpha() else " " + entry
        for text in [entry] if is_exact else sorted(spellings(entry)):
            if text.encode() in vocabulary.ids:
                yield (vocabulary.ids[text.encode()],), text == usual
            elif tokens := vocabulary.spell(text):
                has_lone_space = text != entry and vocabulary.pieces[tokens[0]] == b" "
                yield tuple(tokens[has_lone_space:]), text == usual


def _token_texts(vocabulary: Vocabulary) -> list[str]:
    return [piece.decode(errors="ignore") for piece in vocabulary.pieces]
