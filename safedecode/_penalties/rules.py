"""A policy made ready for one tokenizer: defaults filled in, and `exempt`, `penalize` and `logit_bias` as tokens."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Adjustment, PolicyError
from safedecode._policy import Policy, settle
from safedecode._policy.checks import Entry
from safedecode._policy.policy import LIGHT_PENALTY
from safedecode._reading import MODES, Mode
from safedecode._reading.words import is_unspaced
from safedecode._vocabulary import Vocabulary
from .counts import Counts, Dry
from .traits import Lexicon, spellings
from .vary import VaryRules

Tokens = tuple[int, ...]


def _every_token(pieces: list[bytes], value: float, is_usual: bool) -> range:
    return range(len(pieces))


def _penalised_tokens(pieces: list[bytes], value: float, is_usual: bool) -> range:
    """The positions in a spelling that `penalize` applies to.

    A word is penalised at its first token, and a phrase from its second word on: only then is it that phrase.
    """
    second_word = next((at for at, piece in enumerate(pieces) if at and piece.startswith(b" ")), None)
    return range(second_word, len(pieces)) if second_word else range(is_usual or len(pieces) == 1)


def _biased_tokens(pieces: list[bytes], bias: float, is_usual: bool) -> range:
    """The positions in a spelling that `logit_bias` applies to.

    Text is encouraged all along, but discouraged at its last token, to leave words that begin alike alone.
    """
    return range(0 if bias > 0 and is_usual else len(pieces) - 1, len(pieces))


# Given the pieces of one spelling of an entry, its value, and whether that is its usual spelling: the positions
# that the entry applies to. A rare spelling may begin with a token that many words share, as "G" does "GARDEN".
_SELECTORS = {"exempt": _every_token, "penalize": _penalised_tokens, "logit_bias": _biased_tokens}


class Entries:
    """A value for each token that an entry names, anywhere or only after the earlier tokens of its text."""

    def __init__(self, vocabulary: Vocabulary, option: str, listed: Any) -> None:
        values = _weights(listed)
        select = _SELECTORS[option]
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


class ModeRules:
    """The options in force in one mode."""

    def __init__(self, options: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        self.repetition: float = options["repetition_penalty"]
        # As arrays, which numpy would otherwise make of them at every step.
        self.frequency = np.array(options["frequency_penalty"], np.float32)
        self.presence = np.array(options["presence_penalty"], np.float32)
        self.logprob: bool = options["repetition_form"] == "logprob"
        self.ngram_size: int = options["no_repeat_ngram_size"]
        self.max_loss: float = options["max_penalty"] or math.inf
        # Nobody asked for the default, so it is lighter wherever repeating may be what makes an answer right.
        self.is_default: bool = options["is_default"]
        light = {**options, **LIGHT_PENALTY, "is_default": False}
        self.light: ModeRules = ModeRules(light, vocabulary) if self.is_default else self
        self.dry: Dry | None = None
        if options["dry_multiplier"]:
            self.dry = Dry(options["dry_multiplier"], options["dry_base"], options["dry_allowed_length"], self.max_loss)
        # The lengths of the shortest repeats that DRY and the n-gram ban act on.
        self.repeat_lengths = [self.dry.allowed_length] if self.dry else []
        self.repeat_lengths += [self.ngram_size - 1] if self.ngram_size else []
        self.penalises_tokens = bool(self.repetition != 1 or self.frequency or self.presence)
        self.penalises = bool(self.penalises_tokens or self.ngram_size or self.dry)
        self.protect: frozenset[str] = frozenset(options["protect"])
        # Lists are tables of their own, so a new strength does not compile them again.
        self.exempt, self.penalize, self.bias = (
            vocabulary.table(Entries, option, options[option]) if options[option] else None for option in _SELECTORS
        )
        self.has_entries = bool(self.exempt or self.penalize)
        self.exempt_texts = _exempt_texts(_weights(options["exempt"]), self.exempt, vocabulary)


class PenaltyRules:
    def __init__(self, policy: Policy, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        options = settle(policy, "prose")
        plain = functools.cache(lambda: ModeRules(settle(policy, None), vocabulary))
        self.modes: dict[Mode, ModeRules] = {
            mode: ModeRules(settle(policy, mode), vocabulary) if mode in options["modes"] else plain() for mode in MODES
        }
        self.fixed_mode: Mode | None = None if options["mode"] == "auto" else options["mode"]
        self.window: int | None = options["window"]
        self.half_life: float | None = options["half_life"]
        self.light_after_number: int = options["light_after_number"]
        self.vary = VaryRules(options["vary"], vocabulary) if options["vary"] else None
        self.count_prompt: bool | str = options["count_prompt"]
        self.languages: tuple[str, ...] = tuple(dict.fromkeys(options["languages"]))
        self.lexicon = vocabulary.table(Lexicon, options["stopwords"])
        every = self.modes.values()
        self.penalises = any(rules.penalises for rules in every)
        self.shortest_repeat = min((length for rules in every for length in rules.repeat_lengths), default=None)
        lists = [entries for rules in every for entries in (rules.exempt, rules.penalize, rules.bias) if entries]
        self.context_size = max((entries.context_size for entries in lists), default=0)


def _weights(listed: Any) -> Mapping[Entry, float]:
    return listed if isinstance(listed, Mapping) else dict.fromkeys(listed, 1.0)


def _exempt_texts(weights: Mapping[Entry, float], exempt: Entries | None, vocabulary: Vocabulary) -> list[bytes]:
    """What may repeat without end, in lower case and longest first."""
    texts = {entry.lower().encode() for entry, share in weights.items() if isinstance(entry, str) and share == 1}
    if exempt and not all(isinstance(entry, str) for entry in weights):
        texts.update(vocabulary.pieces[token].lower() for token, share in exempt.anywhere.items() if share == 1)
    return sorted(filter(None, texts), key=len, reverse=True)
