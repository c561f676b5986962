"""One reply under a schema: free text first if it may have any, then the document, then whatever closes it."""

from __future__ import annotations

import copy
import enum
import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import NDArray

from safedecode._errors import SchemaError
from safedecode._schema.follow.binding import Binding
from safedecode._schema.follow.closing import NEVER
from safedecode._schema.follow.cursor import BLANKS
from safedecode._schema.follow.fences import Fences, Owed
from safedecode._schema.follow.tokens import Mask, TokenTables
from safedecode._schema.follow.value import BoundValue, GuideOutcome, Verdict
from safedecode._schema.schema import Schema
from safedecode._vocabulary import Vocabulary

if TYPE_CHECKING:
    from safedecode._reading import Reader

# One token of prose can open a fence or a reasoning block, which would then have to be closed too.
_LEEWAY = 8
_RECENT_BYTES = 512
_SURELY_JSON = re.compile(r'\{\s*"|\[\s*["{\[]')
_JSON_AT_LINE_START = re.compile(r"\{|\[\s*\n")


class _Phase(enum.Enum):
    BEFORE = enum.auto()
    DOCUMENT = enum.auto()
    CLOSING_BLOCK = enum.auto()
    AFTER = enum.auto()
    ENDED = enum.auto()


@dataclass(frozen=True)
class _Setting:
    vocabulary: Vocabulary
    binding: Binding | None
    fences: Fences
    eos_ids: frozenset[int]
    block: bool
    masks: bool
    closes: bool
    min_tokens: int
    answer_tokens: int
    shortest: int  # tokens of the shortest document
    spare: int  # 1 if a token is kept for EOS

    @cached_property
    def eos(self) -> Mask:
        return self.vocabulary.table(TokenTables).mask_of(self.eos_ids)

    @cached_property
    def all_but_eos(self) -> Mask:
        return ~self.eos


def start_guide(
    schema: Schema | None,
    vocabulary: Vocabulary,
    *,
    reader: Reader,
    prefill: bytes,
    budget: int | None,
    eos_ids: frozenset[int],
    scope: Literal["reply", "block"] = "reply",
    answer_tokens: int | None = None,
    on_budget: Literal["close", "cut", "raise"] = "close",
    min_tokens: int = 0,
    masks: bool = True,
) -> Guide:
    """The guide for a reply that continues what `reader` has read. Raises SchemaError if none can be valid."""
    block, fences = scope == "block", Fences(vocabulary)
    if answer_tokens is not None and budget is None:
        raise SchemaError("answer_tokens needs max_new_tokens, to know when that many are left")
    binding, document, shortest, needed = None, None, 0, 0
    if schema is not None:
        if block and schema.bare:
            raise SchemaError('schema_scope="block" binds JSON; a regex or choice binds the whole reply')
        schema = schema.spaced() if vocabulary.prefixes_space else schema
        binding = Binding(schema, vocabulary, eos_ids, masks)
        prefill = b"" if reader.reasoning or schema.bare else prefill
        document, shortest = _start_document(binding, prefill)
        if reader.reasoning or (block and not prefill and not reader.awaits_json):
            document, needed = None, fences.overhead(reader, block=block)
        elif block:
            needed = len(fences.spell(reader.closer))
        needed += shortest
        if budget is not None and budget < needed and (masks or on_budget != "cut"):
            raise SchemaError(
                f"a budget of {budget} tokens is too small for this schema: max_new_tokens={needed} would do"
                " for its shortest valid ending"
            )
    spare = int(bool(eos_ids) and budget is not None and budget > needed)
    closes = on_budget != "cut" and budget is not None
    setting = _Setting(
        vocabulary,
        binding,
        fences,
        eos_ids,
        block,
        masks,
        closes,
        min_tokens,
        answer_tokens or 0,
        shortest,
        spare,
    )
    return Guide(setting, reader, budget, document)


def _start_document(binding: Binding, prefill: bytes) -> tuple[BoundValue, int]:
    document = BoundValue(binding)
    if not document.prefill(prefill):
        shown = prefill[-80:].decode(errors="replace")
        raise SchemaError(
            f"the prompt ends in a document that cannot come to fit the schema, keys in its order: {shown!r}"
        )
    ending = document.shortest_ending()
    if ending is None:
        shown = ((document.cursor and document.cursor.ending()) or b"")[:80].decode(errors="replace")
        raise SchemaError(f"this tokenizer cannot write a document that fits the schema, such as {shown!r}")
    return document, len(ending)


class Guide:
    """Its state is a function of the accepted tokens alone. `closing`: the budget narrowed the last mask."""

    def __init__(self, setting: _Setting, reader: Reader, budget: int | None, document: BoundValue | None) -> None:
        self._setting = setting
        self.closing = False
        self._phase = _Phase.BEFORE
        self._left = budget
        self._count = 0
        self._document: BoundValue | None = None
        self._script: tuple[int, ...] = ()  # tokens that must come next
        self._opening = False  # the script ends where the document begins
        self._recent = b"\n" if reader.at_line_start else b""
        self._owed = Owed()
        if document:
            self._bind(document, reader)
        else:
            self._watch_prose(reader)

    def fork(self) -> Guide:
        twin = copy.copy(self)
        if self._phase is _Phase.DOCUMENT and self._document:
            twin._document = self._document.fork()
        return twin

    @property
    def fixed(self) -> bool:
        if self._phase is _Phase.DOCUMENT and self._document:
            return self._document.fixed
        return bool(self._script) or self._phase is _Phase.CLOSING_BLOCK

    @property
    def finished(self) -> bool:
        """Whether the document is over, so that no later token can change `outcome`."""
        return self._phase not in (_Phase.BEFORE, _Phase.DOCUMENT)

    def accept(self, token: int, reader: Reader) -> None:
        """The reader has already read the token. Any token is taken, even one that was masked."""
        setting, phase = self._setting, self._phase
        piece = setting.vocabulary.piece(token)
        self._count, self.closing = self._count + 1, False
        if self._left is not None:
            self._left -= 1
        if phase is _Phase.DOCUMENT and self._document:
            self._accept_in_document(self._document, token, piece, reader)
        elif token in setting.eos_ids:
            self._phase, self._script = _Phase.ENDED, ()
        elif phase is _Phase.BEFORE:
            self._accept_in_prose(token, piece, reader)
        elif phase is _Phase.CLOSING_BLOCK:
            self._pay(piece)

    def allowed(self) -> Mask | None:
        """The tokens that may come next, never none; None if all may. The caller must not change it."""
        setting, self.closing = self._setting, False
        if self._script:
            return setting.vocabulary.table(TokenTables).mask_of(self._script[:1])
        if self._phase is _Phase.DOCUMENT and self._document:
            return self._allowed_in_document(self._document)
        if not setting.masks or setting.binding is None or self._phase is _Phase.ENDED:
            return None
        if self._phase is _Phase.BEFORE:
            return setting.all_but_eos
        if self._phase is _Phase.CLOSING_BLOCK:
            return setting.fences.closers(self._owed, NEVER if self._left is None else self._left - setting.spare)
        return None if setting.block else self._ending_mask()

    def weigh(self, scores: NDArray[Any]) -> Verdict | None:
        """While `closing`, tells this guide what the model preferred, so that its own ending is not "forced"."""
        return self._document.weigh(scores) if self.closing and self._document else None

    def recall(self, verdict: Verdict) -> None:
        """On a replay, stands in for the `weigh` that gave the verdict, before the same token."""
        if self._phase is _Phase.DOCUMENT and self._document:
            self._document.recall(verdict)

    def outcome(self) -> GuideOutcome:
        if self._setting.binding is None:
            return GuideOutcome(None)
        if self._document is None:
            return GuideOutcome(False, error="the reply ended before its document began")
        return self._document.outcome()

    def _accept_in_prose(self, token: int, piece: bytes, reader: Reader) -> None:
        self._recent = (self._recent + piece)[-_RECENT_BYTES:]
        if self._script[:1] == (token,) and (self._script[1:] or self._opening):
            self._script = self._script[1:]
            if not self._script and self._setting.binding:
                self._bind(BoundValue(self._setting.binding), reader)
        else:
            self._script, self._opening = (), False
            self._watch_prose(reader)

    def _watch_prose(self, reader: Reader) -> None:
        setting = self._setting
        if setting.binding and not reader.reasoning:
            if not setting.block or reader.awaits_json:
                self._bind(BoundValue(setting.binding), reader)
            elif reader.document_length and (document := self._begun_document(setting.binding, reader)):
                self._bind(document, reader)
        if self._phase is _Phase.BEFORE and self._left is not None and self._left <= self._reserve(reader):
            block = setting.block and setting.binding is not None
            self._script = setting.fences.opener(reader, block=block)
            self._opening = setting.binding is not None
            if setting.binding and not self._script:  # the tokenizer cannot write a fence
                self._bind(BoundValue(setting.binding), reader)

    def _reserve(self, reader: Reader) -> int:
        """How many tokens are left when free text has to end."""
        setting = self._setting
        if setting.binding is None or not setting.closes:
            return setting.answer_tokens or -1
        overhead = setting.fences.overhead(reader, block=setting.block)
        return max(setting.answer_tokens, overhead + setting.shortest + setting.spare + _LEEWAY)

    def _begun_document(self, binding: Binding, reader: Reader) -> BoundValue | None:
        """The document that the model has begun by itself, if it is one, and can still come to fit."""
        recent = self._recent.decode(errors="ignore")
        before, begun = recent[: -reader.document_length], recent[-reader.document_length :]
        starts_line = bool(reader.closer) or before.rstrip(" \t")[-1:] == "\n" or not before.strip()
        evident = _SURELY_JSON.match(begun) or (starts_line and _JSON_AT_LINE_START.match(begun))
        if len(begun) < reader.document_length or not (evident or reader.document_settled):
            return None
        document = BoundValue(binding)
        ending = document.shortest_ending() if document.prefill(begun.encode() + reader.partial) else None
        room = self._room(reader)
        return document if ending is not None and (room is None or len(ending) <= room) else None

    def _room(self, reader: Reader) -> int | None:
        setting = self._setting
        if not setting.closes or self._left is None:
            return None
        return self._left - setting.spare - (len(setting.fences.spell(reader.closer)) if setting.block else 0)

    def _bind(self, document: BoundValue, reader: Reader) -> None:
        self._phase, self._document = _Phase.DOCUMENT, document
        self._owed = Owed(reader.closer.encode() if self._setting.block else b"")
        if (room := self._room(reader)) is not None:
            document.limit(room)
        if document.done:
            self._pay(b"")

    def _accept_in_document(self, document: BoundValue, token: int, piece: bytes, reader: Reader) -> None:
        setting = self._setting
        if reader.reasoning and not setting.masks:  # the host's grammar waits while the model reasons
            self._phase, self._document = _Phase.BEFORE, None
        elif self._owed.text and document.complete and not document.takes(token):
            document.end()
            self._pay(piece)
        elif token in setting.eos_ids or token in setting.vocabulary.special:
            document.end()
            self._phase = _Phase.ENDED
        else:
            document.accept(token)
            if document.done:
                self._pay(piece[len(piece.rstrip(BLANKS)) :])

    def _pay(self, piece: bytes) -> None:
        self._owed = self._owed.after(piece) or Owed()
        self._phase = _Phase.CLOSING_BLOCK if self._owed.text else _Phase.AFTER

    def _allowed_in_document(self, document: BoundValue) -> Mask | None:
        setting = self._setting
        if not (setting.masks or document.is_near_budget):
            return None
        mask = document.allowed()
        self.closing = document.closing
        if not (setting.masks or self.closing):
            return None
        complete = document.complete
        if complete and self._owed.text:
            closers = setting.fences.closers(self._owed, 0)
            return mask if closers is None else mask | closers
        if complete and self._count >= setting.min_tokens:
            mask = mask | setting.eos
        return mask if mask.any() else self._ending_mask()

    def _ending_mask(self) -> Mask | None:
        """EOS, or whitespace for as long as the reply may not end."""
        setting = self._setting
        blank = setting.vocabulary.table(TokenTables).single_blank
        ways = (blank, setting.eos) if self._count < setting.min_tokens else (setting.eos, blank)
        return next((mask for mask in ways if mask.any()), None)
