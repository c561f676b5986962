"""The penalties of one reply, as a `Sequence` drives them."""

import numpy as np

from safedecode._adjustment import Adjustment
from safedecode._chat import Prompt
from safedecode._forking import Forkable
from safedecode._penalties.entries import Tokens
from safedecode._penalties.ledger import Ledger
from safedecode._penalties.prompt import index_of, languages_of
from safedecode._penalties.rules import PenaltyRules
from safedecode._penalties.source import PromptIndex
from safedecode._reading import Reader


class PenaltyState(Forkable):
    """`accept` each token once the reader has read it; `charge` then says what the next would pay."""

    _owned = ("_ledger",)

    def __init__(self, rules: PenaltyRules, prompt: Prompt, reader: Reader, *, schema_fixes: bool) -> None:
        self._rules = rules
        self._recent: Tokens = ()  # as many of the last tokens as the user's phrases need
        self._ledger = _count_prompt(rules, prompt)
        self._prompt_ledger = self._ledger.fork()
        self._answers = reader.layout.answers
        self._ledger.look(reader, schema_fixes=schema_fixes)

    def accept(self, token: int, reader: Reader, schema_fixes: bool) -> None:
        rules = self._rules
        if rules.taxes:
            self._ledger.accept(token, self._recent)
        if rules.context_size:
            self._recent = (*self._recent, token)[-rules.context_size :]
        if reader.layout.answers != self._answers:
            self._end_reasoning(reader)
        if rules.taxes:
            self._ledger.look(reader, schema_fixes=schema_fixes)

    def charge(self, adjustment: Adjustment, reader: Reader) -> None:
        mode = self._rules.modes[reader.mode]
        self._ledger.charge(adjustment, self._recent)
        if mode.bias:
            adjustment.shift(*mode.biased)
            if later := mode.bias.in_context(self._recent):
                amounts = [bias - mode.bias.anywhere.get(token, 0) for token, bias in later.items()]
                adjustment.shift(
                    np.fromiter(later, np.int64), np.nan_to_num(amounts, neginf=-np.inf).astype(np.float32)
                )

    def role(self, token: int, reader: Reader, schema_fixes: bool) -> str:
        """The role that the token would have if it came next."""
        if not self._rules.taxes:
            self._ledger.look(reader, schema_fixes=schema_fixes)
        return self._ledger.role(token)

    def count(self, token: int) -> int:
        return self._ledger.counts.count(token)

    def share(self, token: int) -> float:
        """How much of the penalty the token would pay if it came next: 0 if it is spared or exempt."""
        return self._ledger.share(token, self._recent)

    def _end_reasoning(self, reader: Reader) -> None:
        """Thinking about the right word must not tax it in the answer."""
        self._answers = reader.layout.answers
        # With nothing protected the user has asked for the plain penalty, which knows no reasoning.
        if self._rules.modes["prose"].protect:
            spoken, self._ledger = self._ledger.spoken, self._prompt_ledger.fork()
            self._ledger.spoken = spoken


def _count_prompt(rules: PenaltyRules, prompt: Prompt) -> Ledger:
    """A ledger that holds as much of the prompt as `count_prompt` asks for."""
    # The prompt would be one long copy of itself, so it becomes a source only afterwards.
    ledger = Ledger(rules, PromptIndex(rules.vocabulary, ""), languages_of(prompt, rules.languages))
    counts_all = rules.count_prompt is True
    for own, header, tokens in prompt.turn_tokens() if rules.count_prompt and rules.taxes else ():
        for token in header if counts_all else ():
            (ledger.skip if "special" in rules.modes["prose"].protect else ledger.count)(token)
        reader = Reader(rules.fixed_mode)
        for at, token in enumerate(tokens if own or counts_all else ()):
            ledger.look(reader)
            ledger.accept(token, tuple(tokens[max(at - rules.context_size, 0) : at]))
            reader.feed(rules.vocabulary.piece(token))
    ledger.spoken = languages_of(prompt, rules.languages)
    ledger.adopt(index_of(prompt, rules.vocabulary))
    return ledger
