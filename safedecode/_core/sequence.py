"""One reply's state. It is a function of the prompt and the tokens accepted, and of nothing else.

A reply is decoded under the policy's `Rules`, and a `Task`, which says what it must be and how it ends.
"""

import json
from dataclasses import dataclass
from typing import NamedTuple, Self

from safedecode._base import Adjustment, Change, Forkable, Override
from safedecode._chat import Prompt
from safedecode._loops import Guard, GuardRules, Spared, build_guard_tables
from safedecode._penalties import PenaltyRules, PenaltyState
from safedecode._policy import Policy, settle
from safedecode._reading import Reader
from safedecode._schema import GuideOptions, Schema, start_guide
from safedecode._schema.follow.blocks import begun_scalar
from safedecode._schema.follow.tokens import build_schema_tables
from safedecode._tools import CallGuide, RepeatGuard, ToolCall, Toolset
from safedecode._vocabulary import Vocabulary
from .reply_guide import ReplyGuide


class Rules:
    """A policy made ready for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, policy: Policy) -> None:
        self.policy = policy
        self.vocabulary = vocabulary
        self.penalties = PenaltyRules(policy, vocabulary)
        exempt_texts = {mode: rules.exempt_texts for mode, rules in self.penalties.modes.items()}
        self.guard = GuardRules(policy, vocabulary, exempt_texts)
        prose = settle(policy, "prose")
        self.rewinds: bool = self.guard.guards and prose["loop_rewind"]
        self.max_repeated_calls: int = prose["max_repeated_calls"]

    @staticmethod
    def of(policy: Policy, vocabulary: Vocabulary) -> "Rules":
        return vocabulary.table(Rules, policy)


@dataclass(frozen=True, kw_only=True)
class Task(GuideOptions):
    pad_id: int | None = None
    schema: Schema | None = None
    tools: Toolset | None = None
    stop: tuple[str, ...] = ()
    keep_changed_calls: bool = False
    shows_controls: bool = False
    guard_spares: Spared = "nothing"
    rewinds: bool = False  # the host will rewind a loop, even at the budget; if not, the guard acts before that

    @property
    def min_items(self) -> int:
        """The most items that a schema may demand, which the loop guard must let pass however alike they are."""
        schemas = [self.schema, *(tool.schema for tool in (self.tools.tools if self.tools else ()))]
        return _min_items([json.loads(schema.json_schema) for schema in schemas if schema and not schema.bare])

    def begun_document(self, prompt: Prompt, reader: Reader) -> str:
        if length := reader.document_length:
            return prompt.open_end[-length:]
        is_due = prompt.is_prefilled and reader.is_answering and (self.schema_scope == "reply" or reader.closer)
        return begun_scalar(self.schema, prompt.open_end) if self.schema and self.masks and is_due else ""

    def withholds(self, call: ToolCall) -> bool:
        """Whether a call is kept from the caller, who would run whatever is offered. Every way in asks here."""
        return bool(call.changes) and not self.keep_changed_calls

    def start_guide(self, vocabulary: Vocabulary, prompt: Prompt, reader: Reader, prefill: str) -> ReplyGuide | None:
        """The guide of a reply whose document has begun with `prefill`; None if it needs none."""
        answer = None
        if self.schema is not None or self.answer_tokens is not None or self.max_reasoning_tokens is not None:
            answer = start_guide(self.schema, self, vocabulary, reader, prefill.encode(), prompt.given)
        return answer if self.tools is None else CallGuide(self.tools, self, vocabulary, prompt, reader, answer)


def _min_items(schema: object) -> int:
    """An array of arrays has as many as its cells."""
    if isinstance(schema, dict):
        own = schema.get("minItems")
        return max(own if isinstance(own, int) else 1, 1) * _min_items([*schema.values()])
    return max(map(_min_items, schema), default=1) if isinstance(schema, list) else 1


class Sequence(Forkable):
    """`accept` each token of the reply; `adjustment` then says what to do to the scores of the next."""

    __slots__ = (
        "_pad_id", "_pads_and_ends", "_pieces", "_repeats", "_rewound_to", "begun_document", "discarded", "guard",
        "guard_forced", "guide", "has_cut_data", "has_ended", "length", "penalties", "prompt", "reader", "rules",
        "stop", "task",
    )  # fmt: skip
    _owned = ("reader", "penalties", "guard", "guide", "_repeats")

    def __init__(self, rules: Rules, prompt: Prompt, task: Task) -> None:
        vocabulary = rules.vocabulary
        self.rules = rules
        self.task = task
        self.length = 0  # in tokens
        self.has_ended = False
        self.prompt = prompt
        self.stop = StopTexts(tuple(text.encode(errors="replace") for text in task.stop)) if task.stop else None
        self.discarded = b""  # what a rewind took from the reply
        self._rewound_to = -1
        self._pieces = vocabulary.pieces
        # Some callers pad with an ordinary token, which the model may also mean.
        self._pad_id = task.pad_id if task.pad_id in vocabulary.special else None
        self._pads_and_ends = task.eos_ids | {self._pad_id}

        reader = self.reader = prompt.reader(rules.penalties.fixed_mode)
        self.begun_document = task.begun_document(prompt, reader)
        self.guide = task.start_guide(vocabulary, prompt, reader, self.begun_document)
        self.guard = None
        if rules.guard.guards:
            deadline = None if task.rewinds else task.budget
            self.guard = Guard(rules.guard, prompt, reader, task.min_items, deadline, task.guard_spares)
        self.penalties = PenaltyState(rules.penalties, prompt, reader, schema_fixes=self._schema_fixes)
        self._repeats = RepeatGuard.of(rules.max_repeated_calls, prompt, vocabulary, reader)
        self.guard_forced: tuple[str, ...] = ()  # the pointers of the values that the guard ended or altered
        self.has_cut_data = False  # whether it ended data or code that no pointer leads to, such as a table's rows
        if self.guard and self.guard.pushing:  # the prefill loops
            self._note_forced(self.guard)

    def accept(self, token: int, override: Override | None = None) -> None:
        """`override` is what the host read off the scores that this token was chosen from."""
        reader = self.reader
        guide = self.guide
        guard = self.guard
        if guide and ((guard and guard.pushing) or self.is_at_rewind):
            guide.note_push()
        self.length += 1
        piece = self._pieces[token] if 0 <= token < len(self._pieces) else b""
        if token in self._pads_and_ends:
            self.has_ended |= token in self.task.eos_ids
            if token == self._pad_id:
                self._accept_pad(token, override)
                return
        closer = reader.to_content.encode() if self.stop else b""
        reader.feed(piece, token)
        if self.stop and not self.has_ended:
            self.stop = self.stop.after(piece, reader, closer)
        if guide:
            guide.accept(token, reader, override)
        if guard:
            guard.accept(piece, reader)
            if guard.pushing:
                self._note_forced(guard)
        if self._repeats:
            self._repeats.accept(token, piece, reader)
        self.penalties.accept(token, reader, guide is not None and guide.fixed)
        if self.length == self._rewound_to:
            self._resume()

    def adjustment(self) -> Adjustment:
        adjustment = Adjustment()
        reader = self.reader
        self.penalties.adjust(adjustment, reader)
        if self.guide:
            self.guide.restrict(adjustment)
        if self.guard:
            self.guard.push(adjustment, reader, self.task.eos_ids)
        if self._repeats:
            self._repeats.push(adjustment)
        return adjustment

    def role(self, token: int) -> str:
        """The role that the token would have if it came next."""
        return self.penalties.role(token, self.reader, self._schema_fixes)

    @property
    def is_over(self) -> bool:
        """Whether the model or a stop text has ended the reply."""
        return self.has_ended or (self.stop is not None and self.stop.found is not None)

    @property
    def is_pushed(self) -> bool:
        """Whether the next token is pushed away from a loop."""
        guard = self.guard
        repeats = self._repeats
        return bool((guard and guard.pushing) or (repeats and repeats.pushing)) and not self.has_ended

    @property
    def loop_number(self) -> int:
        return self.guard.loops if self.guard else 0

    @property
    def guard_changes(self) -> tuple[Change, ...]:
        """What the loop guard has changed, outside the calls that list their own changes."""
        pointers = self.guard_forced
        if self.has_cut_data and "" not in pointers:
            pointers += ("",)
        wanted = self.discarded.decode(errors="replace") or None
        return tuple(Change(pointer, "loop", wanted) for pointer in pointers)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The valid calls that are complete so far, withheld or not."""
        return self.guide.calls if self.guide else ()

    @property
    def may_hold_calls(self) -> bool:
        """Whether any of the text so far is a call of one of the tools, or may become one."""
        if self.guide is None or self.task.tools is None:
            return False
        return self.guide.may_hold_calls or self.reader.part == "call"

    @property
    def is_in_structure(self) -> bool:
        """Whether an end here would cut a JSON document or a tool call."""
        return self.guide.is_cut(self.reader) if self.guide else self.reader.is_in_structure

    @property
    def would_only_end(self) -> bool:
        """Whether the way out of a loop is to end the reply, with nothing to close first."""
        is_plain = self.reader.mode == "prose" and self.reader.part == "content" and self.guide is None
        return is_plain and self.rules.guard.modes["prose"].closes_loops and bool(self.task.eos_ids)

    @property
    def settled_length(self) -> int:
        """How many tokens a stream may show now. The rest may be a stop text, or a repeat that will be rewound."""
        repeated = self.guard.held_tokens if self.guard and self.rules.rewinds and not self.is_over else 0
        return self.length - max(0 if self.discarded else repeated, len(self.stop.pending) if self.stop else 0)

    def rewind_point(self, *, out_of_budget: bool, floor: int = 0) -> int | None:
        """How many tokens to keep, once the guard is sure of a loop. Never fewer than `floor`."""
        return self.guard.rewind_point(self.reader, out_of_budget=out_of_budget, floor=floor) if self.guard else None

    def rewound(self, kept: int, discarded: bytes) -> Self:
        """This sequence, for a reply whose loop was rewound to `kept` tokens. It must not be past those."""
        twin = self.fork()
        twin._rewound_to = kept
        twin.discarded = discarded
        if twin.is_at_rewind:
            twin._resume()
        return twin

    @property
    def is_at_rewind(self) -> bool:
        return self.length == self._rewound_to

    @property
    def _schema_fixes(self) -> bool:
        return self.guide is not None and self.guide.fixed

    def _accept_pad(self, token: int, override: Override | None) -> None:
        """A pad is no text, but it uses up the budget, and counts among the tokens that a rewind keeps."""
        if self.guide:
            self.guide.accept(token, self.reader, override)  # many models pad with end-of-sequence
        if self.guard and not self.has_ended:
            self.guard.accept(b"", self.reader)
        if self.is_at_rewind:
            self._resume()

    def _note_forced(self, guard: Guard) -> None:
        """Where the guard acts. A bound call lists its own values, and a draft in reasoning is not the answer."""
        schema = self.task.schema
        reader = self.reader
        guide = self.guide
        if reader.part == "reasoning" or (guide and guide.in_call):
            return
        # The guard takes a schema's lone string for prose, and a pattern's text for whatever it looks like.
        is_bound = schema is not None and self.task.schema_scope == "reply" and reader.part == "content"
        if reader.open_document or (is_bound and guide and not guide.finished):
            pointer = guard.forced[-1] if reader.open_document and not (schema and schema.bare) else ""
            self.guard_forced += () if pointer in self.guard_forced else (pointer,)
        elif guard.is_ending_data(reader):
            self.has_cut_data = True

    def _resume(self) -> None:
        if self.guard:
            self.guard.resume(self.discarded, self.reader)
            self._note_forced(self.guard)


def build_tables(rules: Rules) -> None:
    """Left to their first use, by a reply, a loop or a schema, these would hold up a whole batch."""
    vocabulary = rules.vocabulary
    build_guard_tables(vocabulary)
    build_schema_tables(vocabulary)
    tokens = vocabulary.encode("Any reply will do.")
    prompt = Prompt(vocabulary, tokens)
    prompt.callers_text()
    sequence = Sequence(rules, prompt, Task(eos_ids=frozenset()))
    for token in tokens:
        sequence.accept(token)
        sequence.adjustment()


class StopTexts(NamedTuple):
    """What has been seen of the `stop=` texts, which end an answer and never its reasoning. It is immutable."""

    texts: tuple[bytes, ...]
    pending: tuple[bytes, ...] = ()  # the last tokens, from the one in which a text may have begun
    found: int | None = None  # where in that token one did
    awaits_answer: bool = False  # after reasoning, whitespace is still the template's

    def after(self, piece: bytes, reader: Reader, closer: bytes) -> Self:
        """The reader has read the piece. Before it, `closer` would have ended the reasoning, if there was any."""
        if self.found is not None:
            return self
        is_answer = not closer and reader.is_answering and not (self.awaits_answer and piece.isspace())
        # A text that names the end of the reasoning can only be meant for there.
        texts = self.texts if is_answer else [text for text in self.texts if closer.strip() and closer.strip() in text]
        pending = (*self.pending, piece)
        tail = b"".join(pending)
        found = [at for text in texts if (at := tail.find(text)) >= 0]
        begun = (at for at in range(len(tail)) if any(text.startswith(tail[at:]) for text in texts))
        start = min(found) if found else next(begun, len(tail))
        while pending and len(pending[0]) <= start:
            start = start - len(pending[0])
            pending = pending[1:]
        return self._replace(pending=pending, found=start if found else None, awaits_answer=not is_answer)
