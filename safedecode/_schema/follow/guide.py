"""One reply under a schema: free text first if it may have any, then the document, then whatever closes it."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from safedecode._base import REASONING, Adjustment, Change, Forkable, Mask, Override, SchemaError
from safedecode._reading import Reader
from safedecode._values import Conventions
from safedecode._vocabulary import Vocabulary
from ..ahead.look_ahead import LookAhead, OpenValue
from ..changes import RefusedValue
from ..schema import Schema
from .blocks import RECENT_BYTES, Fences, LaterBlocks, MissingCloser, begun_block
from .closing import NEVER
from .open_values import refused_in_document
from .reasoning import WayToReason, ways_to_reason
from .tokens import BLANKS, TokenTables
from .value import Binding, BoundValue, GuideOutcome

# One token of prose can open a fence or a reasoning block, which would then have to be closed too.
_LEEWAY = 8

_SHOWN_BYTES = 80


class _Phase(enum.Enum):
    BEFORE = enum.auto()
    DOCUMENT = enum.auto()
    CLOSING_BLOCK = enum.auto()
    AFTER = enum.auto()
    ENDED = enum.auto()


_DOCUMENT = _Phase.DOCUMENT  # the phase of most steps, and an enum is slow to look in


@dataclass(frozen=True, kw_only=True)
class GuideOptions:
    """How a reply may end, and what a guide does as that end nears."""

    eos_ids: frozenset[int]
    budget: int | None = None
    min_tokens: int = 0
    schema_scope: Literal["reply", "block"] = "reply"
    answer_tokens: int | None = None
    max_reasoning_tokens: int | None = None
    on_budget: Literal["close", "cut", "raise"] = "close"
    masks: bool = True  # False where the host's own grammar does the masking


@dataclass(frozen=True)
class GuideSettings:
    options: GuideOptions
    vocabulary: Vocabulary
    binding: Binding | None
    fences: Fences
    block: bool
    closes: bool
    source: str  # the prompt's text
    shortest: int  # tokens of the shortest document
    eos_reserve: int  # 1 if a token is kept for EOS

    @cached_property
    def eos(self) -> Mask:
        return self.vocabulary.table(TokenTables).mask_of(self.options.eos_ids)

    @cached_property
    def all_but_eos(self) -> Mask:
        return ~self.eos


class Guide(Forkable):
    """Its state is a function of the accepted tokens alone. `closing`: the budget narrowed the last mask."""

    __slots__ = (
        "_closer", "_count", "_forced", "_given", "_has_cut_reasoning", "_header_endings", "_later", "_left",
        "_opening", "_phase", "_reasoned", "_recent", "_settings", "_value", "_ways_to_reason", "_written_at",
        "closing",
    )  # fmt: skip
    _owned = ("_value", "_later")
    # With no tools, whatever looks like a call is text.
    calls: tuple[()] = ()
    in_call = False
    may_hold_calls = False

    def __init__(self, settings: GuideSettings, reader: Reader, value: BoundValue | None) -> None:
        self._settings = settings
        self.closing = False
        self._phase = _Phase.BEFORE
        self._left = settings.options.budget
        self._count = self._reasoned = 0  # tokens in all, and of reasoning
        self._has_cut_reasoning = False
        self._value: BoundValue | None = None
        self._later: LaterBlocks | None = None
        self._forced: tuple[int, ...] = ()  # tokens that must come next
        self._opening = False  # the forced text ends where the document begins
        self._header_endings: tuple[str, ...] = ()
        self._recent = b"\n" if reader.at_line_start else b""
        self._closer = MissingCloser()
        self._given = len(value.text) if value else 0  # bytes of the document that the prompt wrote
        self._written_at = 0  # the count of tokens when the document last grew
        self._ways_to_reason: dict[int, WayToReason] = {}  # while the document has not begun; forks share it
        if value:
            self._bind(value, reader)
        else:
            self._watch_prose(reader)

    @property
    def fixed(self) -> bool:
        """Whether the next token is not the model's to choose, so that it must not be penalised."""
        if self._phase is _DOCUMENT and self._value:
            return self._value.fixed
        return bool(self._forced or self._header_endings) or self._phase is _Phase.CLOSING_BLOCK

    @property
    def finished(self) -> bool:
        """Whether the document is over. Only a block that is `broken` can change `outcome` after that."""
        return self._phase not in (_Phase.BEFORE, _DOCUMENT)

    @property
    def is_in_document(self) -> bool:
        """Whether the document has begun and is not complete, so that an end here would cut it."""
        return self._phase is _DOCUMENT and self._value is not None and not self._value.complete

    @property
    def broken(self) -> bool:
        """Whether the reply has turned out invalid, which may happen after it was `finished`."""
        return bool(self._later and self._later.error)

    def accept(self, token: int, reader: Reader, override: Override | None = None) -> None:
        """Takes in a token that the reader has already read. Any token is taken, even one that was masked."""
        settings = self._settings
        phase = self._phase
        if override and self._value:
            self._note_override(self._value, override)
        way = self._way_to_reason(token) if token in self._ways_to_reason else None
        self._count += 1
        self.closing = False
        if self._left is not None:
            self._left -= 1
        if way:
            self._begin_reasoning(way, reader)
        elif phase is _DOCUMENT and self._value:
            if settings.options.masks or not self._value.skips(token):
                self._accept_in_document(self._value, token, reader, override)
        elif token in settings.options.eos_ids:
            self._phase = _Phase.ENDED
            self._forced = ()
            self._header_endings = ()
        elif phase is _Phase.BEFORE:
            self._accept_in_prose(token, reader)
        elif phase is _Phase.CLOSING_BLOCK:
            self._go_on_closing(settings.vocabulary.piece(token))
        elif phase is _Phase.AFTER and self._later:
            self._later.accept(settings.vocabulary.piece(token), reader)

    def note_push(self) -> None:
        """Does nothing, since the loop guard itself lists what it changes in a document."""

    def without_calls(self, tokens: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        return iter(tokens)

    def message(self, content: str) -> dict[str, Any]:
        return {"role": "assistant", "content": content}

    def is_cut(self, reader: Reader) -> bool:
        return self.is_in_document or reader.is_in_structure

    def restrict(self, adjustment: Adjustment) -> None:
        adjustment.schema_mask = self.allowed()
        adjustment.over_budget = self.over_budget() if self.closing else None

    def allowed(self) -> Mask | None:
        """The tokens that may come next, never none; None if all may. The caller must not change it."""
        settings = self._settings
        self.closing = False
        if self._phase is _DOCUMENT and self._value:
            return self._allowed_in_document(self._value) if settings.options.masks or settings.closes else None
        if self._forced:
            return settings.vocabulary.table(TokenTables).mask_of(self._forced[:1])
        if not settings.options.masks or settings.binding is None or self._phase is _Phase.ENDED:
            return None
        if self._phase is _Phase.BEFORE:
            return settings.fences.beginnings(self._header_endings) if self._header_endings else settings.all_but_eos
        if self._phase is _Phase.CLOSING_BLOCK:
            tokens_left = NEVER if self._left is None else self._left - settings.eos_reserve
            return settings.fences.closers(self._closer, tokens_left)
        return None if settings.block else self._ending_mask()

    def predicted(self) -> bytes:
        """The text that most likely comes next, as far as the structure can tell."""
        if self._phase is _DOCUMENT and self._value:
            return self._value.predicted(self._settings.source)
        return self._settings.vocabulary.join(self._forced)

    def look_ahead(self, wanted: bytes, conventions: Conventions) -> LookAhead | None:
        """Begins to find out what the model meant by a token that the mask has removed. End-of-sequence has no bytes.

        None if the token is neither in a value nor just after one, or if that value is no longer the model's own.
        """
        found = self._refused_value(wanted)
        return LookAhead(found, conventions) if found else None

    @property
    def revisable(self) -> int:
        """How many bytes at the end of the reply a conversion could still take back. A stream holds them back."""
        value = self._open_document
        return min(value.revisable, len(value.text) - self._given) if value else 0

    def over_budget(self) -> Mask | None:
        """While `closing`: the tokens that only the budget forbids."""
        return self._value.over_budget() if self._value else None

    def outcome(self) -> GuideOutcome:
        if self._settings.binding is None:
            outcome = GuideOutcome(None)
        elif self._value is None:
            outcome = GuideOutcome(False, error="the reply ended before its document began")
        else:
            outcome = self._value.outcome(self._settings.source)
        if self._later and outcome.valid and (error := self._later.final_error()):
            outcome = replace(outcome, valid=False, data=None, error=error)
        cut = [Change(REASONING, "budget")] if self._has_cut_reasoning else []
        return replace(outcome, changes=(*cut, *outcome.changes))

    @property
    def _open_document(self) -> BoundValue | None:
        """The document, if the reply ends where its text does."""
        is_at_its_end = self._phase is not _Phase.ENDED and self._count == self._written_at
        return self._value if is_at_its_end and self._settings.options.masks else None

    def _refused_value(self, wanted: bytes) -> OpenValue | None:
        """The value that the bytes `wanted` were refused in or after, unless its refusal is on record already."""
        value = self._open_document
        found = refused_in_document(value, wanted, self._given) if value else None
        return None if value and found and value.has_refused(found.path) else found

    def _note_override(self, value: BoundValue, override: Override) -> None:
        """Records that the mask removed the model's likeliest token, and what a look ahead found that it meant."""
        if override.masked is None:
            return
        settings = self._settings
        piece = b"" if override.masked in settings.options.eos_ids else settings.vocabulary.piece(override.masked)
        wanted = override.wanted
        if wanted is not None and (found := self._refused_value(piece)):
            value.note_refused(RefusedValue(found.path, wanted, override.share))
        value.note_masked(piece, override.share)

    def _way_to_reason(self, token: int) -> WayToReason | None:
        """Returns the way that the token begins, if the budget has room for it and the document has no use for it."""
        way = self._ways_to_reason[token]
        if self._phase is not _DOCUMENT or self._value is None or self._value.schema_mask()[token]:
            return None
        return way if self._left is None or self._left > way.cost else None

    def _begin_reasoning(self, way: WayToReason, reader: Reader) -> None:
        self._phase = _Phase.BEFORE
        self._value = None
        self._ways_to_reason = {}
        self._forced = way.tokens
        self._opening = False
        self._accept_in_prose(way.tokens[0], reader)

    def _accept_in_prose(self, token: int, reader: Reader) -> None:
        self._recent = (self._recent + self._settings.vocabulary.piece(token))[-RECENT_BYTES:]
        if self._forced[:1] == (token,) and (self._forced[1:] or self._opening):
            self._forced = self._forced[1:]
            if not self._forced and self._settings.binding:
                self._bind(BoundValue(self._settings.binding), reader)
        else:
            self._forced = ()
            self._opening = False
            if reader.part == "reasoning":
                self._reasoned += 1
            self._watch_prose(reader)

    def _watch_prose(self, reader: Reader) -> None:
        """Begins the document if free text has reached it, or forces the way there if that text is out of tokens."""
        settings = self._settings
        binding = self._settings.binding
        self._header_endings = reader.header_endings if binding else ()
        if binding and reader.is_answering:
            if not settings.block:
                self._bind(self._value_after_reasoning(binding, reader), reader)
            elif reader.awaits_json:
                self._bind(BoundValue(binding), reader)
            elif value := self._begun_value(binding, reader):
                self._bind(value, reader)
        if self._phase is not _Phase.BEFORE:
            return
        is_reasoning = reader.part == "reasoning"
        most = settings.options.max_reasoning_tokens
        if self._left is not None and self._left <= self._reserve(reader):
            self._opening = binding is not None
            self._forced = settings.fences.opener(reader, block=settings.block and self._opening, recent=self._recent)
            if binding and not self._forced:  # the tokenizer cannot write a fence
                self._bind(BoundValue(binding), reader)
        elif is_reasoning and most is not None and self._reasoned >= most:
            self._forced = settings.fences.opener(reader, block=False)
        self._has_cut_reasoning |= is_reasoning and bool(self._forced)

    def _reserve(self, reader: Reader) -> int:
        """How many tokens are left when free text has to end."""
        settings = self._settings
        if settings.binding is None or not settings.closes:
            return settings.options.answer_tokens or -1
        overhead = settings.fences.overhead(reader, block=settings.block)
        leeway = max(_LEEWAY, settings.fences.detour(reader))
        return max(settings.options.answer_tokens or 0, overhead + settings.shortest + settings.eos_reserve + leeway)

    def _value_after_reasoning(self, binding: Binding, reader: Reader) -> BoundValue:
        """A new value that holds whatever the token that ended the reasoning has begun of it, as `>{` does."""
        length = reader.layout.part_length if reader.answers else 0
        begun = self._recent[max(len(self._recent) - length, 0) :].lstrip(BLANKS)
        value = BoundValue(binding)
        return value if not begun or value.prefill(begun) else BoundValue(binding)

    def _begun_value(self, binding: Binding, reader: Reader) -> BoundValue | None:
        """The document that the model has begun by itself, if it is one, and can still come to fit."""
        begun = begun_block(reader, self._recent)
        if begun is None or not (value := BoundValue(binding)).prefill(begun):
            return None
        if not binding.uses_grammar:
            return value
        ending = value.shortest_ending()
        tokens_left = self._tokens_for_value(reader)
        return value if ending is not None and (tokens_left is None or len(ending) <= tokens_left) else None

    def _tokens_for_value(self, reader: Reader) -> int | None:
        """The tokens left for the document, less its closer and EOS. None if the guide does not close it."""
        settings = self._settings
        if not settings.closes or self._left is None:
            return None
        return self._left - settings.eos_reserve - (len(settings.fences.spell(reader.closer)) if settings.block else 0)

    def _bind(self, value: BoundValue, reader: Reader) -> None:
        """Enters the document phase: from here on the tokens go to `value`."""
        settings = self._settings
        self._phase = _DOCUMENT
        self._value = value
        self._header_endings = ()
        self._written_at = self._count
        may_reason = settings.options.masks and settings.options.max_reasoning_tokens != 0
        if may_reason and not (settings.block or value.text.strip()):
            self._ways_to_reason = ways_to_reason(reader, settings.vocabulary, settings.source, self._reserve)
        self._closer = MissingCloser(reader.closer.encode() if settings.block else b"")
        if settings.block and settings.options.masks and settings.binding:
            self._later = LaterBlocks(settings.binding.schema)
        if (tokens_left := self._tokens_for_value(reader)) is not None:
            value.limit(tokens_left)
        if value.done:
            self._go_on_closing(b"")

    def _accept_in_document(self, value: BoundValue, token: int, reader: Reader, override: Override | None) -> None:
        settings = self._settings
        if not settings.options.masks and not reader.is_answering:  # the host's grammar waits while the model reasons
            self._phase = _Phase.BEFORE
            self._value = None
        elif self._closer.text and value.complete and not value.takes(token):
            value.end(override)
            self._go_on_closing(settings.vocabulary.piece(token))
        elif token in settings.options.eos_ids or (token in settings.vocabulary.special and not value.mentions(token)):
            value.end(override)
            self._phase = _Phase.ENDED
        else:
            value.accept(token, override)
            self._written_at = self._count
            if self._ways_to_reason and value.text.strip():
                self._ways_to_reason = {}
            if value.done:
                piece = settings.vocabulary.piece(token)
                self._go_on_closing(piece[len(piece.rstrip(BLANKS)) :])

    def _go_on_closing(self, piece: bytes) -> None:
        """Takes these bytes off the block's closer, and moves on to the last phase once none of it is missing."""
        self._closer = self._closer.after(piece) or MissingCloser()
        self._phase = _Phase.CLOSING_BLOCK if self._closer.text else _Phase.AFTER

    def _allowed_in_document(self, value: BoundValue) -> Mask | None:
        settings = self._settings
        if not (settings.options.masks or value.is_near_budget):
            return None
        mask = value.allowed()
        self.closing = value.closing
        if not (settings.options.masks or self.closing):
            return None
        if self._ways_to_reason:
            openers = filter(self._way_to_reason, self._ways_to_reason)
            mask = mask | settings.vocabulary.table(TokenTables).mask_of(openers)
        if value.complete:
            if self._closer.text:
                closers = settings.fences.closers(self._closer, 0)
                return mask if closers is None else mask | closers
            if self._count >= settings.options.min_tokens:
                mask = mask | settings.eos
        return mask if mask[mask.argmax()] else self._ending_mask()

    def _ending_mask(self) -> Mask | None:
        """EOS, or whitespace for as long as the reply may not end."""
        settings = self._settings
        blank = settings.vocabulary.table(TokenTables).single_blank
        ways = (blank, settings.eos) if self._count < settings.options.min_tokens else (settings.eos, blank)
        return next((mask for mask in ways if mask.any()), None)


def start_guide(
    schema: Schema | None, options: GuideOptions, vocabulary: Vocabulary, reader: Reader, prefill: bytes, source: str
) -> Guide:
    """The guide for a reply that continues what `reader` has read. Raises SchemaError if none can be valid."""
    budget = options.budget
    eos_ids = options.eos_ids
    fences = Fences(vocabulary)
    block = options.schema_scope == "block"
    closes = options.on_budget != "cut" and budget is not None
    if options.answer_tokens is not None and budget is None:
        raise SchemaError("answer_tokens needs max_new_tokens, to know when that many are left")
    binding = None
    value = None
    shortest = 0
    needed = 0
    if schema is not None:
        if block and schema.bare:
            raise SchemaError('schema_scope="block" binds JSON; a regex or choice binds the whole reply')
        schema = schema.spaced() if vocabulary.prefixes_space else schema
        binding = Binding(schema, vocabulary, eos_ids, options.masks, closes)
        prefill = prefill if reader.is_answering and not schema.bare else b""
        value, shortest = _prefilled_value(binding, prefill)
        if not reader.is_answering or (block and not prefill and not reader.awaits_json):
            value = None
            needed = fences.overhead(reader, block=block)
        elif block:
            needed = len(fences.spell(reader.closer))
        needed += shortest
        if budget is not None and budget < needed and binding.uses_grammar:
            raise SchemaError(
                f"a budget of {budget} tokens is too small for this schema: max_new_tokens={needed} would do"
                " for its shortest valid ending"
            )
    eos_reserve = int(bool(eos_ids) and budget is not None and budget > needed)
    settings = GuideSettings(options, vocabulary, binding, fences, block, closes, source, shortest, eos_reserve)
    return Guide(settings, reader, value)


def _prefilled_value(binding: Binding, prefill: bytes) -> tuple[BoundValue, int]:
    """The value that the prompt has begun, if any, and the tokens of its shortest ending."""
    value = BoundValue(binding)
    fits = value.prefill(prefill)
    if not binding.uses_grammar:
        return value, 0
    if not fits:
        shown = prefill[-_SHOWN_BYTES:].decode(errors="replace")
        raise SchemaError(f"the prompt ends in a document that cannot come to fit the schema and key_order: {shown!r}")
    ending = value.shortest_ending()
    if ending is None:
        shown = ((value.cursor and value.cursor.ending()) or b"")[:_SHOWN_BYTES].decode(errors="replace")
        raise SchemaError(f"this tokenizer cannot write a document that fits the schema, such as {shown!r}")
    return value, len(ending)
