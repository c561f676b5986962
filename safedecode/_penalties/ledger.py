"""The penalties of one reply: counts what lands as content, and says what the next token would pay."""

import numpy as np
from numpy.typing import NDArray

from safedecode._adjustment import Adjustment, Penalty
from safedecode._forking import Forkable
from safedecode._penalties import roles, traits
from safedecode._penalties.counts import Counts
from safedecode._penalties.entries import Tokens
from safedecode._penalties.fields import Fields
from safedecode._penalties.languages import LanguageTracker
from safedecode._penalties.phrases import Phrases
from safedecode._penalties.rules import PenaltyRules
from safedecode._penalties.source import PromptIndex
from safedecode._penalties.traits import Traits
from safedecode._reading import Reader, Zone
from safedecode._reading.atoms import is_unspaced
from safedecode._reading.words import Words


class Ledger(Forkable):
    """`look` takes in the place where the next token will land; `accept` and `charge` both go by that look."""

    _owned = ("counts", "spoken", "_labels", "_keys", "_variables", "_phrases")

    def __init__(self, rules: PenaltyRules, source: PromptIndex, spoken: LanguageTracker) -> None:
        self._rules = rules
        self.source = source
        self.spoken = spoken
        self.counts = Counts(rules.window)
        self._labels, self._keys, self._variables = Fields(), Fields(), Fields()
        self._phrases = Phrases(rules)
        self._mode = rules.modes["prose"]
        self._place: tuple[object, ...] = ()
        self._spared_bits = 0
        self._stems: dict[str, frozenset[bytes]] = {}  # by role, of the words that would go on with a known phrase

    def look(self, reader: Reader, *, schema_fixes: bool = False) -> None:
        words = reader.words
        for word in words.ended_words:
            if len(word) == 1 and word.isascii() and not self.spoken.has(word):
                self.counts.mark(self._variables.add((word,)), traits.VARIABLE)
            self.spoken.hear(word)
        for label in words.ended_labels:
            self.counts.mark(self._labels.add(label), traits.LABEL, traits.BARE_LABEL)
        for key in words.ended_keys:
            self.counts.mark(self._keys.add(key), traits.KEY)
        mode = self._mode = self._rules.modes[reader.mode]
        self._place = roles.place_of(reader, self.spoken.bits, schema_fixes)
        self._spared_bits = roles.spared_bits(self._place, mode.protect)
        self._stems = self._known_phrases(words) if reader.zone is Zone.TEXT else {}

    def _known_phrases(self, words: Words) -> dict[str, frozenset[bytes]]:
        stems, context = {}, words.recent[-roles.QUOTATION_WORDS :]
        if (words.in_value or words.in_line_head) and (begun := words.field):
            if words.in_line_head:
                stems["key"] = self._keys.following(begun)
            if words.in_value:
                stems["label"] = self._labels.following(begun)
                context = begun[-roles.QUOTATION_WORDS :]
        is_long_enough = words.in_value or len(context) == roles.QUOTATION_WORDS
        if context and is_unspaced(context[-1]):  # with no spaces or capitals, a name shows only by its pairs
            context, is_long_enough = context[-1:], True
        if context and is_long_enough and (copied := self.source.following(context)):
            stems["copy"] = copied
        return stems

    def role(self, token: int) -> str:
        """The token's role if it came next; `content` if it has no other."""
        described = self._rules.lexicon[token]
        bits = self._bits(token, described)
        found = [role for role, role_bits in roles.role_bits(self._place).items() if bits & role_bits]
        found += [role for role, stems in self._stems.items() if described.stem in stems]
        return roles.first_role(found, self._mode.protect)

    def share(self, token: int, recent: Tokens) -> float:
        """How much of the penalty the token would pay if it came next: 0 if it is spared or exempt."""
        mode = self._mode
        if self._is_spared(token) and not (mode.penalize and mode.penalize.value(token, recent)):
            return 0.0
        return 1.0 - mode.exempt.value(token, recent) if mode.exempt else 1.0

    def accept(self, token: int, recent: Tokens) -> None:
        if self.share(token, recent):
            self.count(token)
        else:
            self.skip(token)

    def count(self, token: int) -> None:
        described = self._rules.lexicon[token]
        self.counts.add(token, self._bits(token, described), described.stem)
        self._phrases.accept(token, self.counts.slots[token])

    def skip(self, token: int) -> None:
        self.counts.skip()
        self._phrases.accept(token, None)

    def charge(self, adjustment: Adjustment, recent: Tokens) -> None:
        """Add what the counted tokens would pay here: `share`, for all of them at once."""
        mode, counts = self._mode, self.counts
        spares_all = self._spared_bits & traits.EVERY_SHAPE == traits.EVERY_SHAPE and not mode.penalize
        if spares_all or not (mode.taxes and counts.size):
            return
        pays = self._paying(recent)
        shares = None
        if mode.exempt:
            shares = 1 - mode.exempt.values(counts.tokens[: counts.size], counts.slots, recent)
            pays &= shares > 0
        if mode.taxes_tokens and len(slots := pays.nonzero()[0]):
            losses = counts.counts.take(slots)
            losses *= mode.frequency
            losses += mode.presence
            paid = None if shares is None else shares[slots]
            adjustment.penalty = Penalty(counts.tokens.take(slots), losses, mode.repetition, mode.logprob, paid)
        self._phrases.charge(adjustment, mode, counts, pays, shares)

    def _paying(self, recent: Tokens) -> NDArray[np.bool_]:
        mode, counts = self._mode, self.counts
        pays: NDArray[np.bool_] = np.logical_not(counts.bits[: counts.size] & self._spared_bits)
        for role, stems in self._stems.items():
            if role in mode.protect:
                pays[[slot for stem in counts.by_stem.keys() & stems for slot in counts.by_stem[stem]]] = False
        if mode.penalize:
            pays |= mode.penalize.values(counts.tokens[: counts.size], counts.slots, recent) > 0
        if counts.window:
            pays &= counts.counts[: counts.size] > 0
        return pays

    def _is_spared(self, token: int) -> bool:
        described = self._rules.lexicon[token]
        if described.bits & self._spared_bits or self._bits(token, described) & self._spared_bits:
            return True
        protect = self._mode.protect
        return bool(self._stems) and any(described.stem in self._stems[role] for role in protect & self._stems.keys())

    def _bits(self, token: int, described: Traits) -> int:
        bits = described.bits | self.source.bits(token, described)
        if described.stem in self._labels.first_stems:
            bits |= traits.LABEL | (traits.BARE_LABEL if bits & traits.BARE_WORD else 0)
        if described.stem in self._variables.first_stems:
            bits |= traits.VARIABLE
        return bits | traits.KEY if described.stem in self._keys.first_stems else bits

    def adopt(self, source: PromptIndex) -> None:
        """Take the prompt as a source from here on, once it has been counted."""
        self.source = source
        for token, slot in self.counts.slots.items():
            self.counts.bits[slot] |= source.bits(token, self._rules.lexicon[token])
