"""The penalties of one reply: counts the tokens that are content, and computes the next token's penalty."""

import numpy as np

from safedecode._base import Adjustment, Amounts, Forkable, Mask, Penalty
from safedecode._chat import Prompt
from safedecode._policy.checks import ROLES
from safedecode._reading import Reader
from . import traits as t
from .copies import CopyTracker, PromptIndex
from .counts import Counts, find_repeats
from .languages import LanguageTracker
from .problems import Assignment
from .roles import CONTENT, RoleTracker
from .rules import ModeRules, PenaltyRules, Tokens
from .traits import Traits
from .vary import Variety
from .working import WorkingTracker


class PenaltyState(Forkable):
    """`accept` each token once the reader has read it; `adjust` then adds the penalties for the next."""

    __slots__ = (
        "_answers", "_counts", "_in_data", "_is_light", "_mode", "_prompt_counts", "_prompt_repeats", "_prompt_roles",
        "_recent", "_roles", "_rules", "_variety",
    )  # fmt: skip
    _owned = ("_counts", "_roles", "_variety")

    def __init__(self, rules: PenaltyRules, prompt: Prompt, reader: Reader, *, schema_fixes: bool) -> None:
        self._rules = rules
        self._recent: Tokens = ()  # as many of the last tokens as the user's phrases need
        self._prompt_repeats = ""  # a character for each token that was protected because the prompt repeats it too
        self._counts = Counts(rules.lexicon, rules.window, rules.half_life, rules.shortest_repeat)
        self._variety = Variety(rules.vary) if rules.vary else None
        self._answers = reader.answers
        languages = LanguageTracker(rules.languages, prompt)
        self._roles = RoleTracker(languages, PromptIndex(rules.vocabulary), self._working_on(Assignment()))
        if rules.count_prompt and rules.penalises:
            self._count_prompt(prompt)
        self._use_as_source(prompt)
        self._roles.working = self._working_on(Assignment.of(prompt))
        self._prompt_counts = self._counts.fork()
        self._prompt_roles = self._roles.fork()
        self._update_place(reader, schema_fixes)

    def accept(self, token: int, reader: Reader, schema_fixes: bool) -> None:
        rules = self._rules
        roles = self._roles
        if rules.penalises:
            traits = rules.lexicon[token]
            protection = roles.protection
            bits = traits.bits
            if not (bits & protection.bits or traits.lists & protection.lists) or self._mode.has_entries:
                self._count(token, traits)
            elif self._counts.keeps_history:
                self._counts.advance(token)
            roles.working.read_token(bits, reader)
            if schema_fixes or not roles.ignores(bits, reader):
                roles.read(bits, reader, self._counts)
                self._update_place(reader, schema_fixes)
        if rules.context_size:
            self._recent = (*self._recent, token)[-rules.context_size :]
        if self._variety:
            self._variety.read(reader)
        if reader.answers != self._answers:
            self._end_reasoning(reader)
            self._update_place(reader, schema_fixes)

    def adjust(self, adjustment: Adjustment, reader: Reader) -> None:
        mode = self._rules.modes[reader.mode]
        roles = self._roles
        if mode.penalises and (not roles.protection.is_everything or mode.penalize):
            _add_penalty(adjustment, self._in_force(mode), self._counts, roles, self._recent)
        if mode.bias:
            mode.bias.shift(adjustment, self._recent)
        if self._variety:
            self._variety.adjust(adjustment, reader)

    def role(self, token: int, reader: Reader, schema_fixes: bool) -> str:
        """The role that the token would have if it came next. Of several, a protected one if it has any."""
        if not self._rules.penalises:
            self._update_place(reader, schema_fixes)
        return min(
            self._roles_of(token), key=lambda role: (role not in self._mode.protect, ROLES.index(role)), default=CONTENT
        )

    def count(self, token: int) -> int:
        slot = self._counts.slot(token)
        return int(self._counts.counts[slot]) if slot >= 0 else 0

    def share(self, token: int) -> float:
        """The share of the penalty that would apply to the token if it came next: 0 if it is protected or exempt."""
        return self._share(token, not self._mode.protect.isdisjoint(self._roles_of(token)))

    def repeats_phrase(self, token: int) -> bool:
        """Whether the token would extend a repeat that DRY or the n-gram ban acts on."""
        mode = self._in_force(self._mode)
        slot = self._counts.slot(token)
        return any(slot in find_repeats(self._counts, size, size)[0] for size in mode.repeat_lengths)

    def repeats_value(self, token: int, reader: Reader) -> bool:
        """Whether `vary` penalises the token."""
        varied = Adjustment()
        if self._variety:
            self._variety.adjust(varied, reader)
        return any(token in tokens for tokens, _ in varied.shifts)

    def _in_force(self, mode: ModeRules) -> ModeRules:
        return mode.light if self._is_light else mode

    def _working_on(self, assignment: Assignment) -> WorkingTracker:
        return WorkingTracker(assignment, self._rules.light_after_number)

    def _update_place(self, reader: Reader, schema_fixes: bool) -> None:
        self._mode = mode = self._rules.modes[reader.mode]
        self._in_data = reader.mode != "prose" or reader.words.in_table
        self._is_light = self._in_data or reader.part == "reasoning" or self._roles.working.credit > 0
        self._roles.update(reader, mode.protect, schema_fixes)

    def _count(self, token: int, traits: Traits) -> None:
        """Count the token if it is content at the current place."""
        mode = self._mode
        roles = self._roles
        bits = self._bits(token, traits)
        protection = roles.protection
        stems = roles.protected_stems
        is_protected = bits & protection.bits or traits.lists & protection.lists or traits.stem in stems
        if not is_protected and bits & t.PROMPT_WORD and (role := self._repeated_word_role(token, traits)):
            is_protected = True
            if role == "copy":
                self._prompt_repeats += chr(token)
        if self._share(token, bool(is_protected)) if mode.has_entries else not is_protected:
            self._counts.add(token, bits if self._in_data else bits | t.IN_PROSE, traits.lists)
        elif self._counts.keeps_history:
            self._counts.advance(token)

    def _roles_of(self, token: int) -> list[str]:
        traits = self._rules.lexicon[token]
        roles = self._roles.roles(traits, self._bits(token, traits))
        if role := self._repeated_word_role(token, traits):
            roles.append(role)
        return roles

    def _bits(self, token: int, traits: Traits) -> int:
        if token in self._counts.table.slots and (slot := self._counts.slot(token)) >= 0:
            return self._counts.bits.item(slot)
        return self._roles.bits(token, traits)

    def _repeated_word_role(self, token: int, traits: Traits) -> str | None:
        """Returns the role that protects a word because the prompt repeats it, if one does.

        A problem's term may come without end. Any other word may come as often as it does in the prompt, and only
        the last of those times counts.
        """
        repeats = self._roles.copies.prompt.repeats_of(traits.stem)
        if not repeats or self._counts.slot(token) >= 0:
            return None
        mode = self._mode
        if "working" in mode.protect and self._roles.working.spares_terms(in_doubt=mode.is_default):
            return "working"
        if "copy" in mode.protect and self._prompt_repeats.count(chr(token)) < repeats:
            return "copy"
        return None

    def _share(self, token: int, is_protected: bool) -> float:
        mode = self._mode
        if is_protected and not (mode.penalize and mode.penalize.value(token, self._recent)):
            return 0.0
        return 1.0 - mode.exempt.value(token, self._recent) if mode.exempt else 1.0

    def _end_reasoning(self, reader: Reader) -> None:
        """Forgets the reasoning's counts, and keeps its text as a draft that the answer may copy.

        Thinking about the right word must not penalise it in the answer.
        """
        self._answers = reader.answers
        self._variety = Variety(self._rules.vary) if self._rules.vary else None
        # With nothing protected the user has asked for the plain penalty, which knows no reasoning.
        if self._rules.modes["prose"].protect:
            thought = self._roles
            self._roles = self._prompt_roles.fork()
            self._roles.languages = thought.languages
            self._roles.copies = thought.copies
            self._roles.copies.end_reasoning()
            self._counts = self._prompt_counts.fork()
            self._prompt_repeats = ""

    def _count_prompt(self, prompt: Prompt) -> None:
        """Counts the prompt's tokens as a reply's would be counted: all of them, or only the model's own turns."""
        rules = self._rules
        counts_all = self._rules.count_prompt is True
        for own, header, tokens in prompt.turn_tokens():
            for token in header if counts_all else ():
                if "special" in rules.modes["prose"].protect:
                    self._counts.advance(token)
                else:
                    self._counts.add(token, self._bits(token, rules.lexicon[token]), rules.lexicon[token].lists)
            reader = Reader(rules.fixed_mode, prompt.format.reply)
            self._roles.copies = CopyTracker(self._roles.copies.prompt)
            self._roles.working = self._working_on(Assignment())
            for at, token in enumerate(tokens if own or counts_all else ()):
                self._recent = tuple(tokens[max(at - rules.context_size, 0) : at])
                self._update_place(reader, schema_fixes=False)
                reader.feed(rules.vocabulary.piece(token), token)
                self._count(token, rules.lexicon[token])
                self._roles.working.read_token(rules.lexicon[token].bits, reader)
                self._roles.read(rules.lexicon[token].bits, reader, self._counts)
        self._recent = ()
        self._roles.languages = LanguageTracker(rules.languages, prompt)

    def _use_as_source(self, prompt: Prompt) -> None:
        """Makes the prompt a source that the reply may copy.

        This comes after the prompt has been counted, or it would be one long copy of itself.
        """
        index = PromptIndex.of(prompt, self._rules.vocabulary)
        self._roles.copies = CopyTracker(index)
        for token, slot in self._counts.table.slots.items():
            self._counts.bits[slot] |= index.bits(token, self._rules.lexicon[token])


def _add_penalty(adjustment: Adjustment, mode: ModeRules, counts: Counts, roles: RoleTracker, recent: Tokens) -> None:
    """Gives the adjustment the penalty for the counted tokens that are not protected here, and the n-gram ban."""
    protection = roles.protection
    may_repeat = mode.repeat_lengths and counts.context in counts.table.contexts
    is_plain = not (may_repeat or roles.protected_stems or mode.has_entries)
    # Most tokens are protected, and leave the penalty as it was.
    if is_plain and counts.cached_place is protection and counts.cached_mode is mode:
        adjustment.penalty = counts.cached_penalty
        return
    penalised: Mask = np.logical_not(counts.bits & protection.mask)
    if counts.lists & protection.lists:  # only once the language has changed
        penalised &= counts.table.unlisted(protection.lists)[: len(penalised)]
    if is_plain:
        counts.cached_penalty = _penalty(mode, counts, penalised) if mode.penalises_tokens else None
        adjustment.penalty = counts.cached_penalty
        counts.cached_place = protection
        counts.cached_mode = mode
        return
    if roles.protected_stems:
        for slot in counts.slots_of(roles.protected_stems):
            penalised[slot] = False
    if mode.penalize:
        penalised |= (mode.penalize.values(counts, recent) > 0) & (counts.counts > 0)
    shares = 1 - mode.exempt.values(counts, recent) if mode.exempt else None
    if shares is not None:
        penalised &= shares > 0
    if may_repeat and mode.ngram_size:
        slots = find_repeats(counts, mode.ngram_size - 1, mode.ngram_size - 1)[0]
        adjustment.ban(counts.table.tokens[slots[penalised[slots]]])
    dry_losses = mode.dry.losses(counts) if may_repeat and mode.dry else None
    if mode.penalises_tokens:
        adjustment.penalty = _penalty(mode, counts, penalised, shares, dry_losses)
    elif dry_losses is not None:
        adjustment.penalty = _penalty(mode, counts, penalised & (dry_losses > 0), shares, dry_losses)


def _penalty(
    mode: ModeRules, counts: Counts, penalised: Mask, shares: Amounts | None = None, dry_losses: Amounts | None = None
) -> Penalty | None:
    """The penalty for the slots that are `penalised`, or None if there are none."""
    slots = penalised.nonzero()[0]
    if not len(slots):
        return None
    if shares is not None:
        shares = shares[slots]
    if counts.faded is None:
        losses = counts.counts[slots]
    else:  # a count that has faded below 1 gets that share of the penalty of 1
        faded = counts.faded[slots].astype(np.float32)
        losses = np.maximum(faded, 1)
        shares = np.minimum(faded, 1) if shares is None else np.minimum(faded, 1) * shares
    losses *= mode.frequency
    losses += mode.presence
    if dry_losses is not None:
        losses += dry_losses[slots]
    return Penalty(counts.table.tokens[slots], losses, mode.repetition, mode.logprob, shares, mode.max_loss)
