"""One document as it is written: the grammar's mask, narrowed so that a valid ending always fits.

The invariant: `_plan` is a verified ending of at most `room` tokens, or the budget is so far off that no single
token can endanger one. TokenTables are priced only in the first case, so an ample budget costs next to nothing.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safedecode._schema.follow.binding import Binding
from safedecode._schema.follow.closing import NEVER
from safedecode._schema.follow.cursor import BLANKS, Cursor, Quoted
from safedecode._schema.follow.forced import Overruled, forced_pointers
from safedecode._schema.follow.tokens import Mask

_BLANKS_AT_TOP = 16
_BLANKS_PER_LEVEL = 4

# Newest first, so that forks share what they have in common.
_History = tuple[bytes, "_History"] | None


class Verdict(NamedTuple):
    """What the budget did at one step. `wanted` is the model's first choice, if the host has told us."""

    narrowed: bool
    overruled: bool
    wanted: bytes | None = None


@dataclass(frozen=True)
class GuideOutcome:
    """`closed`: the budget decided the values at `forced`. `error`: why the reply is not valid."""

    valid: bool | None
    data: object = None
    forced: list[str] = field(default_factory=list)
    closed: bool = False
    error: str | None = None


class BoundValue:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._matcher: Any = binding.new_matcher()
        self.cursor: Cursor | None = binding.start
        self.room: int | None = None  # tokens left for the document; None if it is not to be closed
        self.overruled: tuple[Overruled, ...] = ()
        self.closing = False
        self._history: _History = None
        self._size = 0
        self._step = 0
        self._verdict: Verdict | None = None
        self._ended = False
        self._blanks = 0
        self._depth = 0
        self._plan: list[int] | None = None
        self._look_at = NEVER  # the room at which the ending has to be measured again
        self._legal: Mask | None = None
        self._fitting: Mask | None = None

    def fork(self) -> BoundValue:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def text(self) -> bytes:
        pieces, history = [], self._history
        while history:
            piece, history = history
            pieces.append(piece)
        return b"".join(reversed(pieces))

    @property
    def done(self) -> bool:
        """Whether nothing but whitespace can follow."""
        return self.cursor is not None and not self._depth and (self.cursor.done or self._matcher.is_stopped())

    @property
    def complete(self) -> bool:
        cursor = self.cursor
        return cursor is not None and not self._depth and self._matcher.is_accepting() and cursor.ending() == b""

    @property
    def is_near_budget(self) -> bool:
        return self._plan is not None

    @property
    def fixed(self) -> bool:
        """Whether the schema decides what comes next, so that it must not be penalised."""
        return self.cursor is not None and self.cursor.fixed

    def takes(self, token: int) -> bool:
        return bool(self._matcher.validate_tokens([token]))

    def prefill(self, data: bytes) -> bool:
        """Reads bytes that are no token of their own, at any point. False if no valid ending is left."""
        self._write(data, self._binding.tables.raw(data))
        if self.room is not None:
            self.limit(self.room)
        return self.cursor is not None and self.cursor.ending() is not None

    def shortest_ending(self) -> list[int] | None:
        return self._binding.closer.ending(self.cursor, self._matcher) if self.cursor else None

    def limit(self, room: int) -> None:
        self.room, self._look_at, self._fitting = room, NEVER, None
        self._look_ahead(None)

    def accept(self, token: int) -> None:
        """Any token is taken, even one that was masked; the value is then past saving."""
        piece = self._binding.vocabulary.piece(token)
        self._note_choice(piece)
        self._step = hash((self._step, token))
        on_plan = self._plan[1:] if self._plan and self._plan[0] == token else None
        self._write(piece, [token])
        if self.room is not None:
            self.room -= 1
            self._look_ahead(on_plan)

    def schema_mask(self) -> Mask:
        """EOS and the budget aside, the tokens that may come next."""
        if self._legal is None:
            self._legal = self._legal_tokens()
        return self._legal

    def allowed(self) -> Mask:
        """EOS aside, the tokens that may come next. It may be empty."""
        if self._fitting is None:
            valid = self.schema_mask()
            self._fitting = valid if self._plan is None else self._within_budget(valid)
            self.closing = self._plan is not None and not np.array_equal(valid, self._fitting)
        return self._fitting

    def weigh(self, scores: NDArray[Any]) -> Verdict | None:
        """While `closing`: learns what the model preferred, so that its own ending is not "forced"."""
        fitting = self.allowed()
        if self.closing and self._legal is not None:
            eos = self._binding.known_eos if self.complete else []
            rivals = np.concatenate([np.flatnonzero(self._legal[: len(scores)]), np.array(eos, np.intp)])
            best = rivals[scores[rivals] == scores[rivals].max()] if len(rivals) else rivals
            refused = [token for token in best[~fitting[best]].tolist() if token not in eos]
            wanted = self._binding.tables.pieces[refused[0]] if len(refused) == 1 else None
            self._verdict = self._binding.verdicts[self._step] = Verdict(True, bool(refused) or not len(best), wanted)
        return self._verdict

    def recall(self, verdict: Verdict) -> None:
        """On a replay, stands in for the `weigh` that gave the verdict."""
        self._verdict = verdict

    def end(self) -> None:
        """The next token is no part of the value: the model has ended it, or the reply."""
        self._note_choice(b"")
        self._ended = True

    def outcome(self) -> GuideOutcome:
        schema, text = self._binding.schema, self.text
        if self.cursor is not None and not self.complete:
            return GuideOutcome(False, error="the reply ended before its document was complete")
        # A number or a pattern's match may be valid as it stands, and still have been stopped short.
        cut = self.complete and not (self._ended or self.done)
        forced = [""] if cut or (schema.bare and self.overruled) else []
        if self.overruled and self.complete and not forced:
            forced = forced_pointers(text, self.overruled)
        try:
            return GuideOutcome(True, schema.read(text.decode()), forced, bool(forced))
        except ValueError as error:
            return GuideOutcome(False, None, forced, bool(forced), str(error))

    def _note_choice(self, piece: bytes) -> None:
        """Records the bytes as forced, unless they were the model's own and nothing before them was forced."""
        if self._plan is None:
            return
        self._verdict = self._verdict or self._binding.verdicts.get(self._step)
        if self._verdict is None:
            self.allowed()
        narrowed, overruled, wanted = self._verdict or Verdict(self.closing, self.closing)
        if overruled or (narrowed and self.overruled):
            own = _shared_length(piece, wanted) if wanted and not self.overruled else 0
            own = min(own, max(len(piece) - 1, 0))
            extends = wanted is None or wanted[own : own + 1] not in (b",", b"]", b"}", b" ", b"\n")
            self.overruled += (Overruled(self._size + own, self._size + len(piece), extends),)

    def _write(self, data: bytes, tokens: list[int]) -> None:
        self._history, self._size = (data, self._history), self._size + len(data)
        self._legal = self._fitting = self._verdict = None
        self.closing = False
        marks = len(data.rstrip(BLANKS))
        self._blanks = len(data) - marks + (0 if marks else self._blanks)
        if self.cursor:
            taken = self._matcher.try_consume_tokens(tokens) == len(tokens)
            self.cursor = self.cursor.feed(data) if taken else None
            self._depth = self.cursor.containers()[0].depth if self.cursor else 0

    def _look_ahead(self, on_plan: list[int] | None) -> None:
        self._plan, room, leap = None, self.room or 0, self._binding.leap
        if room > self._look_at or self.cursor is None or self.cursor.done:
            return
        text = self.cursor.ending() or b""
        cost = len(text)
        if cost + leap >= room:
            cost = self._binding.closer.speller.count(text) or cost
        if cost + leap < room:
            self._look_at = room - (room - cost) // (leap + 1)
        else:
            plans = [plan for plan in (on_plan, self.shortest_ending()) if plan is not None]
            self._plan = min(plans, key=len, default=[])

    def _legal_tokens(self) -> Mask:
        binding, cursor = self._binding, self.cursor
        tokens = binding.tables
        if cursor is None:
            return np.zeros(tokens.size, np.bool_)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        legal: Mask = np.unpackbits(bits, count=tokens.size, bitorder="little").view(np.bool_)
        for token in binding.known_eos:
            legal[token] = False
        if not binding.masks:
            return legal
        if not isinstance(cursor, Quoted):
            legal &= tokens.within_blanks(_BLANKS_AT_TOP + _BLANKS_PER_LEVEL * self._depth - self._blanks)
        if len(dead := binding.closer.dead_ends(cursor, legal, watchful=binding.watchful)):
            legal[dead] = False
        return legal

    def _within_budget(self, legal: Mask) -> Mask:
        if self.cursor is None or self.room is None:
            return legal
        costs = self._binding.closer.costs(self.cursor, self._matcher, legal)
        fitting = legal & (costs < self.room)
        if self._plan and len(self._plan) <= self.room:
            fitting[self._plan[0]] = True
        if fitting.any() or self.complete or not legal.any():
            return fitting
        # Nothing fits, as when a beam has taken a masked token: head for the nearest ending.
        nearest: Mask = legal & (costs == costs[legal].min())
        return nearest


def _shared_length(a: bytes, b: bytes) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
