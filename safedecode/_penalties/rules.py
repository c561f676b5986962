"""A policy made ready for one tokenizer: defaults filled in, entries turned into tokens."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from safedecode._base.forking import Shared
from safedecode._penalties import entries
from safedecode._penalties.entries import Entries
from safedecode._penalties.repeats import Dry
from safedecode._penalties.traits import Lexicon
from safedecode._penalties.vary import VaryRules
from safedecode._policy import Entry, Policy, settle
from safedecode._policy.presets import LIGHT_PENALTY
from safedecode._reading import MODES, Mode
from safedecode._vocabulary import Vocabulary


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
        # Nobody asked for the default, so it goes lightly wherever repeating may be what makes an answer right.
        self.is_default: bool = options["is_default"]
        light = {**options, **LIGHT_PENALTY, "is_default": False}
        self.light: ModeRules = ModeRules(light, vocabulary) if self.is_default else self
        self.dry: Dry | None = None
        if options["dry_multiplier"]:
            self.dry = Dry(options["dry_multiplier"], options["dry_base"], options["dry_allowed_length"], self.max_loss)
        # The lengths of the shortest repeats that DRY and the n-gram ban act on.
        self.repeat_lengths = [self.dry.allowed_length] if self.dry else []
        self.repeat_lengths += [self.ngram_size - 1] if self.ngram_size else []
        self.taxes_tokens = bool(self.repetition != 1 or self.frequency or self.presence)
        self.taxes = bool(self.taxes_tokens or self.ngram_size or self.dry)
        self.protect: frozenset[str] = frozenset(options["protect"])

        recent = vocabulary.table(_Recent)

        def compile_entries(option: str, select: entries.Selector) -> Entries | None:
            return recent.entries(option, options[option], select) if options[option] else None

        self.exempt = compile_entries("exempt", entries.every_token)
        self.penalize = compile_entries("penalize", entries.paying_tokens)
        self.bias = compile_entries("logit_bias", entries.biased_tokens)
        self.has_entries = bool(self.exempt or self.penalize)
        self.exempt_texts = _exempt_texts(_weights(options["exempt"]), self.exempt, vocabulary)


class PenaltyRules(Shared):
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
        self.vary = VaryRules(options["vary"], vocabulary) if options["vary"] else None
        self.count_prompt: bool | str = options["count_prompt"]
        self.languages: tuple[str, ...] = tuple(dict.fromkeys(options["languages"]))
        stopwords = options["stopwords"]
        self.lexicon = vocabulary.table(Lexicon) if stopwords is None else vocabulary.table(_Recent).lexicon(stopwords)
        every = self.modes.values()
        self.taxes = any(rules.taxes for rules in every)
        self.shortest_repeat = min((length for rules in every for length in rules.repeat_lengths), default=None)
        lists = [entries for rules in every for entries in (rules.exempt, rules.penalize, rules.bias) if entries]
        self.context_size = max((entries.context_size for entries in lists), default=0)


class _Recent:
    """What was last compiled for a tokenizer. Lists are kept apart, so a new strength does not recompile them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        keep = functools.lru_cache(maxsize=32)
        self.lexicon: Callable[[tuple[str, ...]], Lexicon] = keep(lambda stopwords: Lexicon(vocabulary, stopwords))
        self.entries: Callable[[str, Any, entries.Selector], Entries] = keep(
            lambda option, listed, select: Entries(option, _weights(listed), vocabulary, select)
        )


def _weights(listed: Any) -> Mapping[Entry, float]:
    return listed if isinstance(listed, Mapping) else dict.fromkeys(listed, 1.0)


def _exempt_texts(weights: Mapping[Entry, float], exempt: Entries | None, vocabulary: Vocabulary) -> list[bytes]:
    """What may repeat without end, in lower case and longest first."""
    texts = {entry.lower().encode() for entry, share in weights.items() if isinstance(entry, str) and share == 1}
    if exempt and not all(isinstance(entry, str) for entry in weights):
        texts.update(vocabulary.pieces[token].lower() for token, share in exempt.anywhere.items() if share == 1)
    return sorted(filter(None, texts), key=len, reverse=True)
