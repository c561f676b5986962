"""One reply's state. It is a function of the prompt and the tokens accepted, and of nothing else."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from safedecode._adjustment import Adjustment
from safedecode._forking import Forkable, Shared
from safedecode._loops import Guard
from safedecode._penalties.entries import Tokens
from safedecode._penalties.ledger import Ledger
from safedecode._penalties.rules import Rules
from safedecode._penalties.source import Source
from safedecode._prompt import Prompt
from safedecode._reading import Reader
from safedecode._schema import Guide, Schema, start_guide


@dataclass(frozen=True, kw_only=True)
class Task(Shared):
    """What a reply must be, and how it may end."""

    eos_ids: frozenset[int]
    pad_id: int | None = None
    budget: int | None = None
    min_tokens: int = 0
    schema: Schema | None = None
    schema_scope: Literal["reply", "block"] = "reply"
    answer_tokens: int | None = None
    on_budget: Literal["close", "cut", "raise"] = "close"
    masks: bool = True  # False where the host's own grammar does the masking


class Sequence(Forkable):
    """`accept` each token of the reply; `adjustment` then says what to do to the scores of the next."""

    _owned = ("reader", "ledger", "guard", "guide")

    def __init__(self, rules: Rules, prompt: Prompt, task: Task) -> None:
        self.rules = rules
        self.task = task
        self.begins_text = not prompt.open_end
        # Some callers pad with an ordinary token, which the model may also mean.
        self._pad_id = task.pad_id if task.pad_id in rules.vocabulary.special else None
        self.recent: Tokens = ()  # as many of the last tokens as the user's phrases need
        self.reader = Reader(rules.fixed_mode)
        self.reader.feed_open_end(prompt.open_end)
        self.guide = self._start_guide(prompt)
        self.guard = Guard(rules, prompt, task.eos_ids, self.reader) if rules.guards else None
        self.ledger = _count_prompt(rules, prompt)
        self._prompt_ledger = self.ledger.fork()
        self._answers = self.reader.layout.answers
        self._look()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def _start_guide(self, prompt: Prompt) -> Guide | None:
        task, begun = self.task, self.reader.document_length
        if task.schema is None and task.answer_tokens is None:
            return None
        return start_guide(
            task.schema,
            self.rules.vocabulary,
            reader=self.reader,
            prefill=prompt.open_end[-begun:].encode() if begun else b"",
            budget=task.budget,
            eos_ids=task.eos_ids,
            scope=task.schema_scope,
            answer_tokens=task.answer_tokens,
            on_budget=task.on_budget,
            min_tokens=task.min_tokens,
            masks=task.masks,
        )

    def accept(self, token: int) -> None:
        if token == self._pad_id:
            if self.guide:
                self.guide.accept(token, self.reader)
            return
        rules, reader = self.rules, self.reader
        piece = rules.vocabulary.piece(token)
        if rules.taxes:
            self.ledger.accept(token, self.recent)
        if rules.context_size:
            self.recent = (*self.recent, token)[-rules.context_size :]
        reader.feed(piece)
        if self.guide:
            self.guide.accept(token, reader)
        if self.guard:
            self.guard.accept(piece, reader)
        if reader.layout.answers != self._answers:
            self._end_reasoning()
        if rules.taxes:
            self._look()

    def adjustment(self) -> Adjustment:
        adjustment = Adjustment()
        mode = self.rules.modes[self.reader.mode]
        self.ledger.charge(adjustment, self.recent)
        if mode.bias:
            adjustment.shift(*mode.biased)
            if later := mode.bias.in_context(self.recent):
                amounts = [bias - mode.bias.anywhere.get(token, 0) for token, bias in later.items()]
                adjustment.shift(
                    np.fromiter(later, np.int64), np.nan_to_num(amounts, neginf=-np.inf).astype(np.float32)
                )
        if self.guide:
            adjustment.allowed = self.guide.allowed()
            if self.guide.closing:
                adjustment.witness = self.guide.weigh
        if self.guard:
            self.guard.push(adjustment, self.reader)
        return adjustment

    def role(self, token: int) -> str:
        """The role that the token would have if it came next."""
        if not self.rules.taxes:
            self._look()
        return self.ledger.role(token)

    def _look(self) -> None:
        self.ledger.look(self.reader, schema_fixes=self.guide is not None and self.guide.fixed)

    def _end_reasoning(self) -> None:
        """Thinking about the right word must not tax it in the answer."""
        self._answers = self.reader.layout.answers
        # With nothing protected the user has asked for the plain penalty, which knows no reasoning.
        if self.rules.modes["prose"].protect:
            spoken, self.ledger = self.ledger.spoken, self._prompt_ledger.fork()
            self.ledger.spoken = spoken


def _count_prompt(rules: Rules, prompt: Prompt) -> Ledger:
    """A ledger that holds as much of the prompt as `count_prompt` asks for."""
    # The prompt would be one long copy of itself, so it becomes a source only afterwards.
    ledger = Ledger(rules, Source(rules.vocabulary, ""), prompt.spoken(rules.languages))
    counts_all = rules.count_prompt is True
    for own, header, tokens in prompt.turn_tokens() if rules.count_prompt and rules.taxes else ():
        for token in header if counts_all else ():
            (ledger.skip if "special" in rules.modes["prose"].protect else ledger.count)(token)
        reader = Reader(rules.fixed_mode)
        for at, token in enumerate(tokens if own or counts_all else ()):
            ledger.look(reader)
            ledger.accept(token, tuple(tokens[max(at - rules.context_size, 0) : at]))
            reader.feed(rules.vocabulary.piece(token))
    ledger.spoken = prompt.spoken(rules.languages)
    ledger.adopt(prompt.source)
    return ledger
