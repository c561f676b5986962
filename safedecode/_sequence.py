"""One reply's state. It is a function of the prompt and the tokens accepted, and of nothing else."""

from dataclasses import dataclass
from typing import Literal, Self

from safedecode._adjustment import Adjustment
from safedecode._chat import Prompt
from safedecode._forking import Forkable, Shared
from safedecode._loops import Guard
from safedecode._penalties import PenaltyState
from safedecode._reading import Reader
from safedecode._rules import Rules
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

    _owned = ("reader", "penalties", "guard", "guide")

    def __init__(self, rules: Rules, prompt: Prompt, task: Task) -> None:
        self.rules = rules
        self.task = task
        self.begins_text = not prompt.open_end
        # Some callers pad with an ordinary token, which the model may also mean.
        self._pad_id = task.pad_id if task.pad_id in rules.vocabulary.special else None
        self.reader = Reader(rules.penalties.fixed_mode)
        self.reader.feed_open_end(prompt.open_end)
        self.guide = self._start_guide(prompt)
        self.guard = Guard(rules.guard, prompt, task.eos_ids, self.reader) if rules.guard.guards else None
        self.penalties = PenaltyState(rules.penalties, prompt, self.reader, schema_fixes=self._schema_fixes)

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
        reader, guide = self.reader, self.guide
        piece = self.rules.vocabulary.piece(token)
        reader.feed(piece)
        if guide:
            guide.accept(token, reader)
        if self.guard:
            self.guard.accept(piece, reader)
        self.penalties.accept(token, reader, guide is not None and guide.fixed)

    def adjustment(self) -> Adjustment:
        adjustment = Adjustment()
        self.penalties.charge(adjustment, self.reader)
        if self.guide:
            adjustment.schema_mask = self.guide.allowed()
        if self.guard:
            self.guard.push(adjustment, self.reader)
        return adjustment

    def role(self, token: int) -> str:
        """The role that the token would have if it came next."""
        return self.penalties.role(token, self.reader, self._schema_fixes)

    @property
    def _schema_fixes(self) -> bool:
        return self.guide is not None and self.guide.fixed
