"""One reply with tools: the model writes as it likes, and each call that it opens is valid and closes in time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from safedecode._base import REASONING, Adjustment, Forkable, Ids, Mask, Override, SchemaError
from safedecode._chat import ChatFormat, Prompt
from safedecode._reading import Reader
from safedecode._schema import Guide, GuideOptions, GuideOutcome, LookAhead
from safedecode._schema.ahead.look_ahead import OpenValue
from safedecode._schema.changes import RefusedValue
from safedecode._schema.follow.closing import NEVER
from safedecode._values import Conventions
from safedecode._vocabulary import Vocabulary
from .calls import CallLog, ToolCall
from .grammar import CONTROL, Parts
from .masks import Masker
from .open_values import refused_in_call, revisable_in_call
from .parser import Drafts, ParseState, Scanner, expand
from .toolset import Toolset

_LEEWAY = 2  # by which one token of reasoning can lengthen the way out of it


class CallGuide(Forkable):
    """A `ReplyGuide` for tools. `answer` guides a reply that makes no call."""

    __slots__ = (
        "_answer", "_drafts", "_grammar", "_has_chosen_answer", "_has_ended", "_has_schema", "_is_at_rest",
        "_is_narrowed", "_is_pushed", "_is_reasoning", "_log", "_masker", "_masks", "_may_reason", "_overruled_at",
        "_refused", "_scanner", "_source", "_start", "_tokens_left", "_tokens_owed",
    )  # fmt: skip
    _owned = ("_scanner", "_drafts", "_log", "_answer")

    def __init__(
        self,
        toolset: Toolset,
        options: GuideOptions,
        vocabulary: Vocabulary,
        prompt: Prompt,
        reader: Reader,
        answer: Guide | None,
    ) -> None:
        self._answer = answer
        self._has_schema = answer is not None and answer.outcome().valid is not None
        if toolset.choice == "required" and self._has_schema:
            raise SchemaError("schema= binds an answer, but this tool_choice asks for a call instead: drop one of them")
        self._masker = vocabulary.table(Masker, toolset, options.eos_ids)
        self._grammar = grammar = self._masker.grammar
        self._scanner = Scanner(grammar)
        self._drafts = Drafts(grammar)
        self._log = CallLog(grammar.syntax, prompt)
        self._tokens_left = NEVER
        self._tokens_owed = options.min_tokens
        self._source = prompt.given
        self._masks: tuple[Mask | None, Mask | None] | None = None  # with the budget aside, and within it
        self._is_narrowed = self._is_pushed = self._has_ended = self._is_at_rest = self._has_chosen_answer = False
        self._is_reasoning = reader.part == "reasoning"
        self._may_reason = not reader.answers
        self._refused: tuple[RefusedValue, ...] = ()  # in the open call
        self._overruled_at: tuple[int, ...] = ()  # the offsets in it of the tokens that the model did not choose
        if prompt.is_prefilled and not self._is_reasoning:
            self._read_prefill(prompt.open_end)
        self._start = self._drafts.scanner.offset = self._scanner.offset
        self._watch_for_call(reader, begins_answer=not self._is_reasoning)
        if options.budget is not None and options.on_budget != "cut":
            self._fit(options.budget, reader)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The valid calls that are complete so far."""
        return self._log.calls

    @property
    def in_call(self) -> bool:
        """Whether the reply is in a call, or in what may become one."""
        return bool(self._scanner.states)

    @property
    def may_hold_calls(self) -> bool:
        """Whether any of the text so far is a call or may become one, as a draft may."""
        return bool(self.in_call or self.calls or self._drafts.scanner.states or self._drafts.calls)

    @property
    def fixed(self) -> bool:
        return self.in_call or self._drafts.scanner.in_call or bool(self._answering and self._answering.fixed)

    @property
    def closing(self) -> bool:
        return self._is_narrowed or bool(self._answering and self._answering.closing)

    @property
    def finished(self) -> bool:
        """A bare processor is not shown the token that ends the reply, so a fault is reported at once."""
        if self._has_ended or (self._log.has_faults and not self._scanner.in_call):
            return True
        return bool(self._answering and self._answering.finished)

    @property
    def broken(self) -> bool:
        return self._log.error is not None or bool(self._answering and self._answering.broken)

    def is_cut(self, reader: Reader) -> bool:
        if self._scanner.in_call or self.calls:
            return not self._is_at_rest
        return self._answering.is_cut(reader) if self._answering else reader.is_in_structure

    def note_push(self) -> None:
        """The loop guard has had a hand in the next token."""
        self._is_pushed = True

    def restrict(self, adjustment: Adjustment) -> None:
        adjustment.schema_mask = fitting = self.allowed()
        if self._answering and self._answering.closing:
            adjustment.over_budget = self._answering.over_budget()
        elif self._is_narrowed and self._masks and fitting is not None:
            valid = self._masks[0]
            adjustment.over_budget = ~fitting if valid is None else valid & ~fitting
        if fitting is not None and len(openers := self._call_openers()):
            adjustment.call_openers = openers[fitting[openers]] if fitting[openers].any() else None

    def allowed(self) -> Mask | None:
        """The tokens that may come next, never none; None if all may. The caller must not change it."""
        if self._masks is None:
            self._masks = valid, fitting = self._next_masks()
            self._is_narrowed = valid is not fitting and (valid is None or bool((valid != fitting).any()))
        return self._masks[1]

    def accept(self, token: int, reader: Reader, override: Override | None = None) -> None:
        if self._has_ended:
            return
        scanner = self._scanner
        piece = self._masker.index.piece(token)
        self._note_choice(piece, override)
        is_call = self._has_schema and bool(scanner.states) and token in self._call_openers()
        if self._is_choosing and not is_call and override and override.masked is not None:
            # The model wanted neither a call nor the document. No later token may turn that into a call.
            self._has_chosen_answer = True
            scanner.states = []
            scanner.may_open = False
        if self._answer:
            self._answer.accept(token, reader, override if self._answering else None)
        self._masks = None
        self._is_narrowed = False
        self._is_pushed = False
        self._tokens_owed -= 1
        self._tokens_left -= self._tokens_left != NEVER
        self._has_ended = token in self._grammar.eos_ids
        if self._has_ended:
            self._end_with_drafts()
            return
        was_reasoning = self._is_reasoning and not scanner.in_call
        self._drafts.read(piece, may_open=was_reasoning and self._may_call)
        if was_reasoning and reader.part == "reasoning":
            scanner.pass_over(piece)
        else:
            self._read(piece)
        scanner.in_call |= is_call and bool(scanner.states)
        self._is_reasoning = reader.part == "reasoning" and not scanner.in_call
        self._may_reason = False
        self._watch_for_call(reader, begins_answer=was_reasoning and not self._is_reasoning)

    def predicted(self) -> bytes:
        if self._scanner.in_call:
            return self._scanner.predicted(self._source)
        return self._answering.predicted() if self._answering and not self._scanner.states else b""

    def look_ahead(self, wanted: bytes, conventions: Conventions) -> LookAhead | None:
        """As a schema's guide does, for a value of a call or of the answer."""
        if not self._scanner.in_call:
            return self._answering.look_ahead(wanted, conventions) if self._answering else None
        found = self._refused_value(wanted)
        return LookAhead(found, conventions) if found else None

    @property
    def revisable(self) -> int:
        """How many bytes at the end of the reply a conversion could still take back."""
        if self._scanner.in_call:
            return revisable_in_call(self._scanner)
        return self._answering.revisable if self._answering else 0

    def outcome(self) -> GuideOutcome:
        error = None
        if self._scanner.in_call or self._is_due:
            error = "the reply ended before its tool call was complete"
        elif not self._log.made and (name := self._scanner.unknown_name):
            error = f"the reply calls {name!r}, which is none of the tools that it may call"
        elif not self._log.made and self._drafts.ends_in_failure:
            error = "the reply ends with a call in its reasoning, which does not fit any tool"
        answer = self._answer.outcome() if self._answer else GuideOutcome(None)
        if not self._answering:
            is_cut = (change for change in answer.changes if change.pointer == REASONING and not self._is_reasoning)
            answer = GuideOutcome(None, changes=tuple(is_cut))
        return self._log.outcome(error, answer)

    def without_calls(self, tokens: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """The reply's tokens and their texts, less the text of its calls."""
        end = self._start
        for token, text in tokens:
            piece = self._masker.index.piece(token)
            start = end
            end = end + len(piece)
            spans = [range(*span) for span in self._scanner.spans if span[0] < end and span[1] > start]
            kept = bytes(byte for at, byte in enumerate(piece, start) if not any(at in span for span in spans))
            yield token, kept.decode(errors="ignore") if spans else text

    def message(self, content: str) -> dict[str, Any]:
        """The assistant's turn in the usual shape, given its text outside reasoning and calls."""
        return self._log.message(content)

    @property
    def _answering(self) -> Guide | None:
        return None if self._scanner.in_call or self._log.made else self._answer

    @property
    def _is_due(self) -> bool:
        return self._grammar.toolset.choice == "required" and not self._log.made

    @property
    def _may_call(self) -> bool:
        is_refused = self._grammar.toolset.choice == "none" or self._has_chosen_answer
        return not is_refused and (self._grammar.is_repeatable or not self._log.made)

    @property
    def _is_choosing(self) -> bool:
        """Whether the model may still either call or answer under a schema."""
        return self._has_schema and self._answering is not None and self._may_call and not self._is_reasoning

    def _refused_value(self, wanted: bytes) -> OpenValue | None:
        found = refused_in_call(self._scanner, wanted)
        if found is None or any(refused.path == found.path for refused in self._refused):
            return None
        start = self._scanner.offset - len(found.written)
        end = start + len(found.written.rstrip(b", \t\r\n"))
        if any(start < at < end for at in self._overruled_at):
            return None
        return replace(found, given=max(self._start - start, 0))

    def _call_openers(self) -> Ids:
        """While choosing, the tokens that only a call can take."""
        scanner = self._scanner
        answers = self._answering.allowed() if self._answering and self._is_choosing else None
        if answers is not None and (leading := [state for state in scanner.states if state.is_leading]):
            tokens = self._masker.choices(leading).tokens
            if len(only := tokens[~answers[tokens]]):
                return only
        # In the prose before a block, the schema masks only the reply's end.
        runs = scanner.openings() if answers is not None and not scanner.states else []
        states = [state for run in runs for state in expand(self._grammar, ParseState(run))]
        return self._masker.choices(states).tokens if states else np.empty(0, np.int64)

    def _read_prefill(self, text: str) -> None:
        closer = ChatFormat.of(self._grammar.vocabulary).reply.reasoning_closer.strip()
        text = text.rpartition(closer)[2] if closer else text
        for token in self._grammar.vocabulary.spell(text) or () if text.strip() else ():
            self._read(self._masker.index.piece(token))
            self._may_reason = False
        if self._log.error:
            raise SchemaError(f"the prompt ends in a tool call that cannot come to fit its tool: {text[-80:]!r}")

    def _fit(self, budget: int, reader: Reader) -> None:
        needed = self._masker.cost(self._scanner.states) if self._scanner.in_call else 0
        if self._is_due and self._is_reasoning:
            needed = self._masker.cost([ParseState(self._way_to_call(reader))])
        if needed == NEVER:
            raise SchemaError("this tokenizer cannot write a call of any of these tools")
        if budget < needed:
            raise SchemaError(
                f"a budget of {budget} tokens is too small for a tool call: max_new_tokens={needed} would do"
            )
        # One token is kept for end-of-sequence, at whose step a bare processor can still warn.
        self._tokens_left = budget - (bool(self._grammar.eos_ids) and budget > needed)
        self._watch_for_call(reader, begins_answer=False)

    def _read(self, piece: bytes) -> None:
        scanner = self._scanner
        ended = scanner.read(piece)
        for call in ended:
            self._log.add(call._replace(refused=self._refused))
            self._refused = ()
            self._overruled_at = ()
        if scanner.in_call and not scanner.states:
            self._log.fail("a tool call took a token that was masked, and could not be completed")
            scanner.in_call = False
        self._is_at_rest = not scanner.in_call and (bool(ended) or (self._is_at_rest and piece.isspace()))

    def _watch_for_call(self, reader: Reader, *, begins_answer: bool) -> None:
        """Outside a call, sees whether one is due, or may take the place of a guided answer."""
        scanner = self._scanner
        answer = self._answering
        if scanner.in_call:
            return
        self._drafts.scanner.look(reader)
        scanner.look(reader)
        scanner.may_open &= not (answer and answer.is_in_document)
        if self._is_due:
            way = self._way_to_call(reader)
            is_time = not self._is_reasoning or self._tokens_left <= self._masker.cost([ParseState(way)]) + _LEEWAY
            if is_time and not self._bind_draft():
                scanner.expect(way, is_due=True)
        elif answer and begins_answer and self._has_schema:
            scanner.expect(self._way_to_call(reader), is_due=False)
        elif answer and self._is_reasoning and answer.fixed and self._drafts.scanner.in_call:
            # The reasoning is about to be ended. With no document to make room for, a draft may first go on.
            is_tight = self._tokens_left <= self._masker.cost(self._drafts.scanner.states) + _LEEWAY
            if self._has_schema or is_tight:
                self._bind_draft()

    def _bind_draft(self) -> bool:
        """Makes a call of the draft that is being written, if there is one and it can close in time."""
        drafts = self._drafts
        if not (drafts.scanner.in_call and self._masker.cost(drafts.scanner.states) <= self._tokens_left):
            return False
        for call in drafts.calls:
            self._log.add(call)
        drafts.scanner.spans = self._scanner.spans + drafts.scanner.spans
        self._scanner = drafts.scanner
        self._drafts = Drafts(self._grammar)
        self._drafts.scanner.offset = self._scanner.offset
        return True

    def _end_with_drafts(self) -> None:
        if self._drafts.are_last:
            for call in self._drafts.calls[: None if self._grammar.is_repeatable else 1]:
                self._log.add(call)
            self._scanner.spans += self._drafts.scanner.spans
            self._scanner.in_call = False

    def _way_to_call(self, reader: Reader) -> Parts:
        may_reason = self._is_due and self._may_reason and not self._is_reasoning
        return self._grammar.way_to_call(reader.to_content, may_reason=may_reason)

    def _next_masks(self) -> tuple[Mask | None, Mask | None]:
        if self._has_ended:
            return None, None
        valid, fitting = self._masks_less_drafts()
        if self._drafts.are_last and fitting is not None:  # so the reply may end with them
            ending = self._masker.eos
            return None if valid is None else valid | ending, fitting | ending
        return valid, fitting

    def _masks_less_drafts(self) -> tuple[Mask | None, Mask | None]:
        scanner = self._scanner
        masker = self._masker
        if scanner.in_call:
            valid, fitting = masker.masks(scanner.states, self._tokens_left)
            return (valid, fitting) if fitting.any() else (None, None)
        if self._log.made and not self._grammar.is_repeatable and self._grammar.eos_ids:
            ending = masker.blank if self._tokens_owed > 0 else masker.eos
            return ending, ending
        answers = self._answering.allowed() if self._answering else None
        if not self._is_reasoning:
            return masker.text_masks(scanner, answers, self._tokens_left if self._may_call else None)
        if not self._has_schema and (self._drafts.scanner.states or self._drafts.calls):
            answers = None
        if self._is_due:
            answers = ~masker.eos if answers is None else answers & ~masker.eos
        return answers, answers

    def _note_choice(self, piece: bytes, override: Override | None) -> None:
        """Records what the mask, the budget or the loop guard did to this token of a call."""
        scanner = self._scanner
        log = self._log
        if self._is_pushed and (scanner.states or self._drafts.scanner.states):
            log.note_forced(scanner.offset, piece.rstrip(b", \n") or piece, "loop")  # the next value is the model's own
        if override and override.masked is not None and scanner.in_call:
            masked = b"" if override.masked in self._grammar.eos_ids else self._masker.index.piece(override.masked)
            whole = override.wanted
            if whole is not None and (found := self._refused_value(masked.strip(CONTROL))):
                self._refused += (RefusedValue(found.path, whole, override.share),)
            log.note_masked(scanner.offset, masked, override.share)
        if override and scanner.in_call and (override.masked is not None or override.over_budget is not None):
            self._overruled_at += (scanner.offset,)
        if not (override or (scanner.in_call and self._tokens_left != NEVER)):
            return
        self.allowed()
        if not self._is_narrowed or self._is_pushed or (self._answering and self._answering.closing):
            return
        # With no word of what the model preferred, a narrowed choice is not its own.
        refused = override.over_budget if override else None
        is_refused = override is None or refused is not None
        wanted = None if refused is None else self._masker.index.piece(refused)
        if scanner.in_call and not all(state.call.is_whole for state in scanner.states):
            log.note_forced(scanner.offset, piece, "budget", wanted, is_refusal=is_refused)
        elif is_refused and (not wanted or scanner.loses_a_call(wanted, piece)):
            log.note_lost_call()
