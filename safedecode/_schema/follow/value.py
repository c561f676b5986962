"""One JSON value as it is written: the grammar's mask, narrowed so that a valid ending always fits.

The invariant: `_plan` is a verified ending of at most `tokens_left`, or the budget is so far off that no single
token can endanger one. Tokens' costs are found only in the first case, so an ample budget takes no time.
"""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import regex  # type: ignore[import-untyped]

from safedecode._base import Change, Forkable, Mask, Override, pointers_of
from safedecode._reading import JsonPath
from safedecode._vocabulary import Vocabulary
from ..changes import ForcedBytes, MaskedToken, OverruledValue, RefusedValue, Written, forced_values, overruled_values
from ..compile.grammar import start_matcher
from ..compile.work import spend
from ..schema import CompiledSchema, Schema
from .closing import NEVER, Endings, most_growth
from .cursor import InQuotes, InString, SchemaCursor, start_cursor
from .dead_ends import DeadEnds
from .prediction import predict
from .tokens import BLANKS, TokenTables

# A run of whitespace allows for a line break and an indentation of four, but is no place to loop in.
_BLANKS_AT_TOP = 16
_BLANKS_PER_LEVEL = 4
_CANDIDATE_WORK = 5
_is_words = re.compile(rb"[ \w.,]+").fullmatch
# These two are matched backwards from the end of a document. Of a closed string, only its last quote can change.
_OPENING_QUOTE = regex.compile(rb'(?r)(?<!\\)"')
_LAST_SCALAR = regex.compile(rb'(?r)(?:(?:"|[\w.+-]+)\s*,?\s*)?')


class Binding:
    """What every `BoundValue` of one generation shares. It holds caches, and nothing that depends on a reply.

    `masks` is False where the host's own grammar does the masking. If nothing `closes` either, we build no grammar.
    """

    def __init__(
        self, schema: Schema, vocabulary: Vocabulary, eos_ids: frozenset[int], masks: bool = True, closes: bool = True
    ) -> None:
        self.schema = schema
        self.vocabulary = vocabulary
        self.eos_ids = eos_ids
        self.masks = masks
        self.uses_grammar = masks or closes
        self.tables = vocabulary.table(TokenTables)
        # The grammar would take these for text. Only a JSON string can show that a marker is merely mentioned.
        self.never_text = [token for token in eos_ids if 0 <= token < len(vocabulary) and self.tables.pieces[token]]
        self.never_text += self.tables.markers if schema.bare else []
        self.endings = Endings(self.tables, eos_ids)
        self.start = start_cursor(schema.compiled.graph.root, bare=schema.bare)

    @functools.cached_property
    def first_matcher(self) -> Any:
        """The grammar's matcher before any token. Each value takes a copy."""
        return self.vocabulary.table(_first_matcher, self.schema.compiled)

    @functools.cached_property
    def most_growth(self) -> int:
        return self.vocabulary.table(most_growth, self.schema.compiled.graph)

    @functools.cached_property
    def dead_ends(self) -> DeadEnds:
        return DeadEnds(self.schema.compiled.graph, self.tables)


def _first_matcher(vocabulary: Vocabulary, schema: CompiledSchema) -> Any:
    return start_matcher(schema.grammar, vocabulary.table(TokenTables).engine)


@dataclass(frozen=True)
class GuideOutcome:
    """`error`: why the reply is not valid. `overruled`: more about those of the `changes` that the schema made."""

    valid: bool | None
    data: object = None
    changes: tuple[Change, ...] = ()
    error: str | None = None
    overruled: tuple[OverruledValue, ...] = ()
    documents: tuple[Written, ...] = ()

    @property
    def forced(self) -> list[str]:
        return pointers_of(self.changes)

    @property
    def closed(self) -> bool:
        """Whether the budget decided a value."""
        return bool(pointers_of(change for change in self.changes if change.cause == "budget"))


class BoundValue(Forkable):
    """`closing`: the budget narrowed the last mask. `done`: nothing but whitespace can follow.

    `fixed`: the schema decides what comes next, so it must not be penalised.
    """

    __slots__ = (
        "_blanks", "_depth", "_ended", "_fitting", "_forced", "_is_idle", "_masked", "_matcher", "_measure_at", "_plan",
        "_refused", "_skipped", "_valid", "binding", "closing", "cursor", "done", "fixed", "text", "tokens_left",
    )  # fmt: skip

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self._matcher: Any = binding.first_matcher.deep_copy() if binding.uses_grammar else None
        self.cursor: SchemaCursor | None = binding.start
        self.text = b""
        self.tokens_left: int | None = None  # None if the value is not to be closed
        self._forced: tuple[ForcedBytes, ...] = ()
        self._masked: tuple[MaskedToken, ...] = ()
        self._refused: tuple[RefusedValue, ...] = ()
        self.closing = self.done = self._ended = False
        self.fixed = binding.start.fixed
        self._is_idle = False  # in free text, with no grammar to keep up
        self._skipped = 0  # bytes at the end of the text that the cursor has yet to read
        self._blanks = self._depth = 0
        self._plan: list[int] | None = None
        self._measure_at = NEVER  # the tokens left when the ending has to be measured again
        self._valid: Mask | None = None
        self._fitting: Mask | None = None

    def fork(self) -> Self:
        twin = super().fork()
        twin._matcher = self._matcher and self._matcher.deep_copy()
        return twin

    @property
    def complete(self) -> bool:
        if self.cursor is None or self._depth:
            return False
        return (not self._matcher or self._matcher.is_accepting()) and self.cursor.ending() == b""

    @property
    def is_near_budget(self) -> bool:
        return self._plan is not None

    def takes(self, token: int) -> bool:
        if self._matcher:
            return bool(self._matcher.validate_tokens([token]))
        return self.cursor is not None and self.cursor.feed(self.binding.vocabulary.piece(token)) is not None

    def mentions(self, token: int) -> bool:
        """Whether a control token would be part of a string here."""
        binding = self.binding
        return isinstance(self.cursor, InQuotes) and token in binding.tables.markers and token not in binding.never_text

    def prefill(self, data: bytes) -> bool:
        """Reads bytes that are no token of their own, at any point. False if no valid ending is left."""
        self._write(data, self.binding.tables.raw(data))
        if self.tokens_left is not None:
            self.limit(self.tokens_left)
        return self.cursor is not None and self.cursor.ending() is not None

    def shortest_ending(self) -> list[int] | None:
        return self.binding.endings.shortest(self.cursor, self._matcher) if self.cursor else None

    def limit(self, tokens_left: int) -> None:
        """Sets how many tokens the value has left, and plans an ending for them."""
        self.tokens_left = tokens_left
        self._measure_at = NEVER
        self._fitting = None
        self._plan_ending(tokens_left, None)

    def accept(self, token: int, override: Override | None = None) -> None:
        """Takes in a token. One that was masked is taken too, and the value is then past saving."""
        piece = self.binding.vocabulary.piece(token)
        plan = self._plan
        if plan is not None:
            self._note_closing(piece, override)
        self._write(piece, [token])
        if self.tokens_left is not None:
            self.tokens_left -= 1
            if self.tokens_left <= self._measure_at:
                self._plan_ending(self.tokens_left, plan[1:] if plan and plan[0] == token else None)

    def skips(self, token: int) -> bool:
        """Takes in a token cheaply if it only adds words to a free string. Returns False if it needs `accept`."""
        if not (self._is_idle and _is_words(piece := self.binding.vocabulary.piece(token))):
            return False
        self.text += piece
        self._skipped += len(piece)
        return True

    def end(self, override: Override | None) -> None:
        """Marks the value as ended: the next token is no part of it, because the model has ended it or the reply."""
        if self._plan is not None:
            self._note_closing(b"", override)
        self._ended = True

    def schema_mask(self) -> Mask:
        """EOS and the budget aside, the tokens that may come next."""
        if self._valid is None:
            self._valid = self._valid_tokens()
        return self._valid

    def allowed(self) -> Mask:
        """EOS aside, the tokens that may come next. It may be empty."""
        if self._plan is None:
            return self.schema_mask()
        if self._fitting is None:
            self._fitting = self._within_budget(self.schema_mask(), self._plan)
            self.closing = not np.array_equal(self.schema_mask(), self._fitting)
        return self._fitting

    def over_budget(self) -> Mask:
        """While `closing`: the tokens that only the budget forbids."""
        return self.schema_mask() & ~self.allowed()

    def predicted(self, source: str) -> bytes:
        return predict(self.cursor, self.text, source)

    def note_masked(self, piece: bytes, share: float) -> None:
        """Records the model's likeliest token, which the mask removed here."""
        self._masked += (MaskedToken(len(self.text), piece, share),)

    def note_refused(self, refused: RefusedValue) -> None:
        self._refused += (refused,)

    def has_refused(self, path: JsonPath) -> bool:
        return any(refused.path == path for refused in self._refused)

    def is_overruled_since(self, start: int) -> bool:
        """Whether the mask or the budget has chosen any of the text from an offset on, its last comma aside."""
        end = len(self.text.rstrip(BLANKS + b","))
        return any(start < token.offset < end for token in self._masked) or any(f.end > start for f in self._forced)

    @property
    def revisable(self) -> int:
        """How many bytes at the end of the text a conversion could still take back."""
        cursor = self.cursor
        if isinstance(cursor, InString) and not cursor.fixed:
            return len(cursor.pending)
        if self.binding.schema.bare:
            return len(self.text)
        if isinstance(cursor, InString):
            return len(self.text) - int(_OPENING_QUOTE.search(self.text).start())
        return 0 if isinstance(cursor, InQuotes) else len(_LAST_SCALAR.match(self.text)[0])

    def outcome(self, source: str = "") -> GuideOutcome:
        """Checks the text against the schema, and lists what was changed in it. `source` is the prompt's text."""
        schema = self.binding.schema
        is_complete = self.complete
        if self.cursor is not None and not is_complete:
            return GuideOutcome(False, error="the reply ended before its document was complete")
        overruled = []
        if is_complete:
            overruled = overruled_values(self.text, self._masked, source, bare=schema.bare, refused=self._refused)
        changes = [value.change for value in overruled]
        # A number or a pattern's match may be valid as it stands, and still have been stopped short.
        if (is_complete and not (self._ended or self.done)) or (schema.bare and self._forced):
            changes.insert(0, Change("", "budget"))
        elif self._forced and is_complete:
            changes[:0] = forced_values(self.text, self._forced, schema)
        written = Written("", self.text.decode(errors="replace"), schema.bare)
        outcome = GuideOutcome(True, None, tuple(changes), None, tuple(overruled), (written,))
        try:
            return replace(outcome, data=schema.read(self.text.decode()))
        except ValueError as error:
            return replace(outcome, valid=False, error=str(error))

    def _note_closing(self, piece: bytes, override: Override | None) -> None:
        """Records the bytes as forced, unless they were the model's own and nothing before them was forced."""
        if override is None:  # with no word of what the model preferred, a narrowed choice is not its own
            self.allowed()
        is_closing = override.is_closing if override else self.closing
        refused = override.over_budget if override else None
        if is_closing and (self._forced or not override or refused is not None):
            wanted = None if self._forced or refused is None else self.binding.tables.pieces[refused]
            self._forced += (ForcedBytes.of(len(self.text), piece, wanted),)

    def _write(self, data: bytes, tokens: list[int]) -> None:
        """Adds bytes to the text, and moves the cursor and the matcher on. `tokens` spell them for the matcher."""
        self.text += data
        self._valid = self._fitting = None
        marks = len(data.rstrip(BLANKS))
        self._blanks = len(data) - marks + (0 if marks else self._blanks)
        cursor = self.cursor
        matcher = self._matcher
        if cursor and matcher and matcher.try_consume_tokens(tokens) < len(tokens):
            cursor = None
        unread = self.text[-len(data) - self._skipped :] if self._skipped else data
        self._skipped = 0
        self.cursor = cursor = cursor and cursor.feed(unread)
        self.closing = self.done = self.fixed = self._is_idle = False
        if cursor:
            frames = cursor.frames
            spend(_CANDIDATE_WORK * len(frames))
            self._depth = frames[0].depth
            self.fixed = cursor.fixed
            self._is_idle = not (matcher or self.fixed) and type(cursor) is InString and cursor.text is None
            self.done = not self._depth and (cursor.done or bool(matcher and matcher.is_stopped()))

    def _plan_ending(self, tokens_left: int, on_plan: list[int] | None) -> None:
        """Sets `_plan` if the budget is near, or else notes when to measure the ending again.

        `on_plan` is the rest of the last plan, if the model has followed it.
        """
        self._plan = None
        growth = self.binding.most_growth
        if self.cursor is None or self.cursor.done:
            return
        text = self.cursor.ending() or b""
        cost = len(text)
        if cost + growth >= tokens_left:
            cost = self.binding.endings.speller.count(text) or cost
        if cost + growth < tokens_left:
            self._measure_at = tokens_left - (tokens_left - cost) // (growth + 1)
        else:
            plans = [plan for plan in (on_plan, self.shortest_ending()) if plan is not None]
            self._plan = min(plans, key=len, default=[])

    def _valid_tokens(self) -> Mask:
        """The grammar's mask, less control tokens, overlong whitespace and dead ends."""
        binding = self.binding
        cursor = self.cursor
        tables = binding.tables
        if cursor is None:
            return np.zeros(tables.size, np.bool_)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask: Mask = np.unpackbits(bits, count=tables.size, bitorder="little").view(np.bool_)
        for token in binding.never_text:
            mask[token] = False
        if binding.masks:
            if not isinstance(cursor, InQuotes):
                mask[tables.with_more_blanks(_BLANKS_AT_TOP + _BLANKS_PER_LEVEL * self._depth - self._blanks)] = False
            binding.dead_ends.remove(cursor, mask)
        return mask

    def _within_budget(self, valid: Mask, plan: list[int]) -> Mask:
        """The `valid` tokens after which an ending still fits in the tokens left."""
        if self.cursor is None or self.tokens_left is None:
            return valid
        costs = self.binding.endings.costs(self.cursor, self._matcher, valid, self.tokens_left)
        fitting = valid & (costs < self.tokens_left)
        if plan and len(plan) <= self.tokens_left:
            fitting[plan[0]] = True
        if fitting.any() or self.complete or not valid.any():
            return fitting
        # Nothing fits, as when a beam has taken a masked token: head for the nearest ending.
        nearest: Mask = valid & (costs == costs[valid].min())
        return nearest
