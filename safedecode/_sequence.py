"""One reply's state. It is a function of the prompt and the tokens accepted, and of nothing else."""

import json
from dataclasses import dataclass
from typing import Literal, Self

from safedecode._adjustment import Adjustment
from safedecode._chat import Prompt
from safedecode._forking import Forkable, Shared
from safedecode._loops import Guard
from safedecode._penalties import PenaltyState
from safedecode._rules import Rules
from safedecode._schema import Guide, Schema, start_guide
from safedecode._tools import CallGuide, RepeatGuard, ToolCall, Toolset


@dataclass(frozen=True, kw_only=True)
class Task(Shared):
    """What a reply must be, and how it may end."""

    eos_ids: frozenset[int]
    pad_id: int | None = None
    budget: int | None = None
    min_tokens: int = 0
    schema: Schema | None = None
    tools: Toolset | None = None
    schema_scope: Literal["reply", "block"] = "reply"
    answer_tokens: int | None = None
    on_budget: Literal["close", "cut", "raise"] = "close"
    masks: bool = True  # False where the host's own grammar does the masking

    @property
    def json_schemas(self) -> list[object]:
        """As plain data, from which the guard learns how many items are demanded."""
        schemas = [self.schema, *(tool.schema for tool in (self.tools.tools if self.tools else ()))]
        return [json.loads(schema.json_schema) for schema in schemas if schema and not schema.bare]


class Sequence(Forkable):
    """`accept` each token of the reply; `adjustment` then says what to do to the scores of the next."""

    _owned = ("reader", "penalties", "guard", "guide", "_repeats")

    def __init__(self, rules: Rules, prompt: Prompt, task: Task) -> None:
        self.rules = rules
        self.task = task
        self.length = 0  # in tokens
        self.has_ended = False
        self.discarded = b""  # what a rewind took from the reply
        self._rewound_to = -1
        self._pads: tuple[int, ...] = ()  # the lengths at which one came, since the guard does not count them
        self.begins_text = not prompt.open_end
        # Some callers pad with an ordinary token, which the model may also mean.
        self._pad_id = task.pad_id if task.pad_id in rules.vocabulary.special else None
        self.reader = prompt.reader(rules.penalties.fixed_mode)
        self.begun_document = prompt.open_end[-begun:] if (begun := self.reader.document_length) else ""
        self.guide = self._start_guide(prompt)
        is_bound = task.tools is not None or not task.masks  # a host's own grammar may bind calls unseen
        self._repeats = RepeatGuard.of(rules.max_repeated_calls, prompt, rules.vocabulary, is_bound=is_bound)
        self._forced_before_call: tuple[str, ...] = ()
        self._forced_in_calls: frozenset[str] = frozenset()  # of the guard's pointers; a call lists its own
        self.guard = (
            Guard(rules.guard, prompt, task.eos_ids, self.reader, task.json_schemas) if rules.guard.guards else None
        )
        self.penalties = PenaltyState(rules.penalties, prompt, self.reader, schema_fixes=self._schema_fixes)

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def _start_guide(self, prompt: Prompt) -> Guide | CallGuide | None:
        task, answer = self.task, self._start_answer_guide()
        if task.tools is None:
            return answer
        return CallGuide(
            task.tools,
            self.rules.vocabulary,
            prompt,
            self.reader,
            answer=answer,
            budget=task.budget,
            eos_ids=task.eos_ids,
            on_budget=task.on_budget,
            min_tokens=task.min_tokens,
        )

    def _start_answer_guide(self) -> Guide | None:
        task = self.task
        if task.schema is None and task.answer_tokens is None:
            return None
        return start_guide(
            task.schema,
            self.rules.vocabulary,
            reader=self.reader,
            prefill=self.begun_document.encode(),
            budget=task.budget,
            eos_ids=task.eos_ids,
            scope=task.schema_scope,
            answer_tokens=task.answer_tokens,
            on_budget=task.on_budget,
            min_tokens=task.min_tokens,
            masks=task.masks,
        )

    def accept(self, token: int) -> None:
        reader, guide = self.reader, self.guide
        in_call = isinstance(guide, CallGuide) and self._note_call(guide)
        self.length += 1
        if token in self.task.eos_ids:
            self.has_ended = True
        if token == self._pad_id:
            self._pads += () if self.has_ended else (self.length,)
            if guide:
                guide.accept(token, reader)
        else:
            piece = self.rules.vocabulary.piece(token)
            reader.feed(piece, token)
            if guide:
                guide.accept(token, reader)
            if self.guard:
                self.guard.accept(piece, reader)
                if in_call:
                    self._forced_in_calls = frozenset(self.guard.forced).difference(self._forced_before_call)
            if self._repeats:
                self._repeats.accept(piece, reader)
            self.penalties.accept(token, reader, guide is not None and guide.fixed)
        if self.length == self._rewound_to:
            self._resume()

    def _note_call(self, guide: CallGuide) -> bool:
        """Before each token of a reply with tools. Returns whether the token is part of a call."""
        if self.is_pushed or self.is_at_rewind:
            guide.touch()
        if not guide.in_call:
            self._forced_before_call = self.guard_forced
        return guide.in_call

    def adjustment(self) -> Adjustment:
        adjustment = Adjustment()
        self.penalties.charge(adjustment, self.reader)
        if self.guide:
            adjustment.schema_mask = self.guide.allowed()
        if self.guard:
            self.guard.push(adjustment, self.reader)
        if self._repeats:
            self._repeats.push(adjustment)
        return adjustment

    def role(self, token: int) -> str:
        """The role that the token would have if it came next."""
        return self.penalties.role(token, self.reader, self._schema_fixes)

    @property
    def is_pushed(self) -> bool:
        """Whether the next token is pushed away from a loop."""
        guard, repeats = self.guard, self._repeats
        return bool((guard and guard.pushing) or (repeats and repeats.pushing)) and not self.has_ended

    @property
    def loop_number(self) -> int:
        return self.guard.loops if self.guard else 0

    @property
    def guard_forced(self) -> tuple[str, ...]:
        """The pointers of the values that the guard ended or altered, outside any bound call."""
        return tuple(each for each in self.guard.forced if each not in self._forced_in_calls) if self.guard else ()

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.guide.calls if isinstance(self.guide, CallGuide) else ()

    @property
    def is_in_structure(self) -> bool:
        """Whether an end here would cut a JSON document or a tool call."""
        if isinstance(self.guide, CallGuide) and (self.guide.in_call or self.guide.calls):
            return self.guide.cut
        return self.reader.document_settled or self.reader.part == "call"

    @property
    def would_only_end(self) -> bool:
        """Whether the way out of a loop is to end the reply, with nothing to close first."""
        is_plain = self.reader.mode == "prose" and self.reader.part == "content" and self.guide is None
        return is_plain and self.rules.ends_loops and bool(self.task.eos_ids)

    def rewind_point(self, *, out_of_budget: bool) -> int | None:
        """How many tokens to keep, once the guard is sure of a loop."""
        kept = self.guard.rewind_point(self.reader, out_of_budget=out_of_budget) if self.guard else None
        for length in self._pads if kept else ():
            kept = (kept or 0) + (length <= (kept or 0))
        return kept

    def rewound(self, kept: int, discarded: bytes) -> Self:
        """This sequence before its first token, for a reply whose loop was taken back to `kept` tokens."""
        twin = self.fork()
        twin._rewound_to, twin.discarded = kept, discarded
        if not kept:
            twin._resume()
        return twin

    @property
    def is_at_rewind(self) -> bool:
        return self.length == self._rewound_to

    def _resume(self) -> None:
        if self.guard:
            self.guard.resume(self.discarded, self.reader)

    @property
    def _schema_fixes(self) -> bool:
        return self.guide is not None and self.guide.fixed
