"""One reply with tools: the model talks as it likes, and each call that it opens is valid and closes in time."""

from typing import Any, Literal

from safedecode._base.adjustment import Mask
from safedecode._base.changes import Override
from safedecode._base.errors import SchemaError
from safedecode._base.forking import Forkable
from safedecode._chat import ChatFormat, Prompt
from safedecode._reading import Reader
from safedecode._schema import Guide, GuideOutcome, MaskedToken
from safedecode._tools.calls import CallLog, ToolCall
from safedecode._tools.masks import NEVER
from safedecode._tools.parts import Parts
from safedecode._tools.scanner import Scanner
from safedecode._tools.talk import recent_maskers
from safedecode._tools.threads import Thread
from safedecode._tools.toolset import Toolset
from safedecode._vocabulary import Vocabulary

_LEEWAY = 2  # by which one token of reasoning can lengthen the way out of it


class CallGuide(Forkable):
    """It has `Guide`'s interface. `answer` guides a reply that makes no call."""

    __slots__ = (
        "_answer", "_grammar", "_has_ended", "_is_at_rest", "_is_narrowed", "_is_pushed", "_is_reasoning",
        "_log", "_masker", "_masks", "_may_reason", "_room", "_scanner", "_talk", "_unspent",
    )  # fmt: skip
    _owned = ("_scanner", "_log", "_answer")

    def __init__(
        self,
        toolset: Toolset,
        vocabulary: Vocabulary,
        prompt: Prompt,
        reader: Reader,
        *,
        answer: Guide | None,
        budget: int | None,
        eos_ids: frozenset[int],
        on_budget: Literal["close", "cut", "raise"] = "close",
        min_tokens: int = 0,
    ) -> None:
        if toolset.choice == "required" and answer and answer.outcome().valid is not None:
            raise SchemaError("schema= binds an answer, but this tool_choice asks for a call instead: drop one of them")
        self._talk = vocabulary.table(recent_maskers)(toolset, eos_ids)
        self._masker = self._talk.masker
        self._grammar = grammar = self._masker.grammar
        self._scanner, self._log, self._answer = Scanner(grammar), CallLog(grammar.syntax, prompt), answer
        self._room = NEVER  # tokens left for calls
        self._unspent = min_tokens
        self._masks: tuple[Mask | None, Mask | None] | None = None  # with the budget aside, and within it
        self._is_narrowed = self._is_pushed = self._has_ended = self._is_at_rest = False
        self._is_reasoning, self._may_reason = reader.part == "reasoning", not reader.answers
        if prompt.is_prefilled and not self._is_reasoning:
            self._read_prefill(prompt.open_end)
        self._look_ahead(reader, begins_answer=not self._is_reasoning)
        if budget is not None and on_budget != "cut":
            self._fit(budget, reader)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The valid calls that are complete so far."""
        return self._log.calls

    @property
    def in_call(self) -> bool:
        return bool(self._scanner.threads)

    @property
    def fixed(self) -> bool:
        return self.in_call or bool(self._answering and self._answering.fixed)

    @property
    def closing(self) -> bool:
        """Whether the budget narrowed the last mask."""
        return self._is_narrowed or bool(self._answering and self._answering.closing)

    @property
    def finished(self) -> bool:
        """Whether there is an outcome to report. A bare processor is not shown the token that ends the reply."""
        if self._has_ended or (self._scanner.is_talking and self._log.has_faults):
            return True
        return bool(self._answering and self._answering.finished)

    @property
    def broken(self) -> bool:
        """Whether the reply has turned out invalid, which may happen after it was `finished`."""
        return self._log.error is not None or bool(self._answering and self._answering.broken)

    @property
    def cut(self) -> bool:
        """Whether a reply that stops here, with no end-of-sequence token, stops short."""
        return not (self._is_at_rest or (self._answering and self._answering.outcome().valid))

    def touch(self) -> None:
        """A guard against loops has pushed the next token."""
        self._is_pushed = True

    def accept(self, token: int, reader: Reader, override: Override | None = None) -> None:
        """The reader has already read the token. Any token is taken, even one that was masked."""
        if self._has_ended:
            return
        scanner, piece, answer = self._scanner, self._masker.index.piece(token), self._answering
        self._note_choice(piece, override)
        answers = answer.allowed() if answer and scanner.threads else None
        if self._answer:
            self._answer.accept(token, reader, override if answer else None)
        self._masks, self._is_narrowed, self._is_pushed = None, False, False
        self._unspent -= 1
        self._room -= self._room != NEVER
        self._has_ended = token in self._grammar.eos_ids
        if self._has_ended:
            return
        was_reasoning = self._is_reasoning and scanner.is_talking
        if was_reasoning and reader.part == "reasoning":
            scanner.pass_over(piece)
        else:
            self._read(piece)
        if answers is not None and scanner.threads and not answers[token : token + 1].any():
            scanner.is_talking = False  # the token could only be a call's
        self._is_reasoning = reader.part == "reasoning" and scanner.is_talking
        self._may_reason = False
        self._look_ahead(reader, begins_answer=was_reasoning and not self._is_reasoning)

    def allowed(self) -> Mask | None:
        """The tokens that may come next, never none; None if all may. The caller must not change it."""
        if self._masks is None:
            self._masks = valid, fitting = self._next_masks()
            self._is_narrowed = valid is not fitting and (valid is None or bool((valid != fitting).any()))
        return self._masks[1]

    def over_budget(self) -> Mask | None:
        """While `closing`: the tokens that only the budget forbids."""
        fitting = self.allowed()
        if self._answering and self._answering.closing:
            return self._answering.over_budget()
        valid = self._masks and self._masks[0]
        return None if fitting is None else ~fitting if valid is None else valid & ~fitting

    def outcome(self) -> GuideOutcome:
        error = None
        if not self._scanner.is_talking or self._is_due:
            error = "the reply ended before its tool call was complete"
        elif not self._log.made and (name := self._scanner.unknown_name):
            error = f"the reply calls {name!r}, which is none of the tools that it may call"
        return self._log.outcome(error, self._answering.outcome() if self._answering else GuideOutcome(None))

    def message(self, content: str) -> dict[str, Any]:
        """The assistant's turn, given its text outside reasoning and calls."""
        return self._log.message(content)

    @property
    def _answering(self) -> Guide | None:
        return self._answer if self._scanner.is_talking and not self._log.made else None

    @property
    def _is_due(self) -> bool:
        return self._grammar.toolset.choice == "required" and not self._log.made

    def _read_prefill(self, text: str) -> None:
        closer = ChatFormat.of(self._grammar.vocabulary).reply.reasoning_closer.strip()
        text = text.rpartition(closer)[2] if closer else text
        for token in self._grammar.vocabulary.spell(text) or () if text.strip() else ():
            self._read(self._masker.index.piece(token))
            self._may_reason = False
        if self._log.error:
            raise SchemaError(f"the prompt ends in a tool call that cannot come to fit its tool: {text[-80:]!r}")

    def _fit(self, budget: int, reader: Reader) -> None:
        needed = self._masker.cost(self._scanner.threads) if not self._scanner.is_talking else 0
        if self._is_due and self._is_reasoning:
            needed = self._masker.cost([Thread(self._way_to_call(reader))])
        if needed == NEVER:
            raise SchemaError("this tokenizer cannot write a call of any of these tools")
        if budget < needed:
            raise SchemaError(
                f"a budget of {budget} tokens is too small for a tool call: max_new_tokens={needed} would do"
            )
        # One token is kept for end-of-sequence, at whose step a bare processor can still warn.
        self._room = budget - (bool(self._grammar.eos_ids) and budget > needed)
        self._look_ahead(reader, begins_answer=False)

    def _read(self, piece: bytes) -> None:
        scanner = self._scanner
        ended = scanner.read(piece)
        for draft in ended:
            self._log.add(draft)
        if not (scanner.threads or scanner.is_talking):
            self._log.abandon()
            scanner.is_talking = True
        self._is_at_rest = scanner.is_talking and (bool(ended) or (self._is_at_rest and piece.isspace()))

    def _look_ahead(self, reader: Reader, *, begins_answer: bool) -> None:
        """Outside a call, sees whether one is due, or may take the place of a guided answer."""
        scanner = self._scanner
        if not scanner.is_talking:
            return
        scanner.look(reader)
        if self._is_due:
            way = self._way_to_call(reader)
            if not self._is_reasoning or self._room <= self._masker.cost([Thread(way)]) + _LEEWAY:
                scanner.expect(way, is_due=True)
        elif begins_answer and self._answering:
            scanner.expect(self._way_to_call(reader), is_due=False)

    def _way_to_call(self, reader: Reader) -> Parts:
        may_reason = self._is_due and self._may_reason and not self._is_reasoning
        return self._grammar.way_to_call(reader.to_content, may_reason=may_reason)

    def _next_masks(self) -> tuple[Mask | None, Mask | None]:
        scanner = self._scanner
        if self._has_ended:
            return None, None
        if not scanner.is_talking:
            valid, fitting = self._masker.masks(scanner.threads, self._room)
            return (valid, fitting) if fitting.any() else (None, None)
        if self._log.made and not self._grammar.is_repeatable and self._grammar.eos_ids:
            ending = self._talk.blank if self._unspent > 0 else self._talk.eos
            return ending, ending
        answers = self._answering.allowed() if self._answering else None
        if self._is_reasoning:
            answers = self._talk.without_eos(answers) if self._is_due else answers
            return answers, answers
        may_call = self._grammar.toolset.choice != "none" and (self._grammar.is_repeatable or not self._log.made)
        return self._talk.masks(scanner, answers, self._room if may_call else None)

    def _note_choice(self, piece: bytes, override: Override | None) -> None:
        scanner = self._scanner
        if override and override.masked is not None and not scanner.is_talking:
            is_end = override.masked in self._grammar.eos_ids
            masked = b"" if is_end else self._grammar.vocabulary.piece(override.masked)
            self._log.note_masked(MaskedToken(scanner.offset, masked, override.share))
        if override or (not scanner.is_talking and self._room != NEVER):
            self.allowed()
        is_closing = self._is_narrowed and not (self._answering and self._answering.closing)
        is_closing &= bool(override) or not scanner.is_talking
        # With no word of what the model preferred, a narrowed choice is not its own.
        is_refused = is_closing and (override is None or override.over_budget is not None)
        refused = override.over_budget if override and is_refused else None
        wanted = None if refused is None else self._masker.index.pieces[refused]
        if is_closing or self._is_pushed:
            in_arguments = not scanner.is_talking and not all(thread.draft.is_whole for thread in scanner.threads)
            if self._is_pushed and (in_arguments or any(thread.draft.tool for thread in scanner.threads)):
                self._log.touch(scanner.offset, piece, "loop", is_refusal=True)
            elif in_arguments:
                self._log.touch(scanner.offset, piece, "budget", wanted, is_refusal=is_refused)
            elif is_refused and not scanner.leads_to_end(wanted):
                self._log.lose_call()
