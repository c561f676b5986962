"""Turns a push into lowered tokens. Nothing is ever raised."""

import functools
import re
from collections.abc import Iterable

import numpy as np

from safedecode._adjustment import Adjustment, Amounts, Ids, Mask
from safedecode._loops import cuts
from safedecode._loops.detector import open_document
from safedecode._loops.json_moves import JsonMoves, Moves, trace
from safedecode._loops.pushes import LONGEST_TOKEN, Push, closer_of
from safedecode._reading import Reader
from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_grammar import JsonState
from safedecode._vocabulary import Vocabulary

_KEPT_TEXTS = 1024
_BLANK_DISCOUNT = 16


def build_guard_tables(vocabulary: Vocabulary) -> None:
    """Build now what the first push would, which takes about half a second."""
    vocabulary.table(Exits)
    vocabulary.table(JsonMoves)


class Exits:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = vocabulary.ids | {vocabulary.piece(token): token for token in vocabulary.special}
        self._blanks = self._matching(rb"\s+")
        self._numbers = self._matching(rb" ?[0-9]+")
        self._going_on = functools.lru_cache(maxsize=_KEPT_TEXTS)(self._find_going_on)

    def keep_whole(self, adjustment: Adjustment, state: JsonState) -> None:
        """Lowering a token only promotes the runner-up, so mask what would break the document, too."""
        adjustment.guard_mask = self._vocabulary.table(JsonMoves).at(state).legal

    def apply(self, adjustment: Adjustment, push: Push, reader: Reader, eos_ids: frozenset[int]) -> None:
        pressure = adjustment.pressure = np.zeros(len(self._vocabulary), np.float32)
        if document := open_document(reader):
            moves = self._vocabulary.table(JsonMoves).at(document.state)
            if push.depth:
                self._end_items(pressure, push, moves, document.state, adjustment.schema_mask)
            else:
                self._leave_value(pressure, push, moves, document.state)
        else:
            self._leave_text(pressure, push, self._endings(push, reader, eos_ids) if push.closes else [])
        if adjustment.schema_mask is not None:
            self._spare_the_only_way(pressure, adjustment.schema_mask)

    def _leave_text(self, pressure: Amounts, push: Push, endings: Ids | list[int]) -> None:
        if push.closes and len(endings):
            pressure[:] = push.strength
        for text in push.against:
            pressure[self._going_on(text)] = push.strength * (1 + push.closes)
        if push.closes:
            pressure[endings] = 0

    def _leave_value(self, pressure: Amounts, push: Push, moves: Moves, state: JsonState) -> None:
        """A string is left as text is. Outside one, only blanks, digits and nesting can go on without a comma."""
        if state.in_string:
            self._leave_text(pressure, push, moves.closing)
        elif push.against[0].isspace():
            pressure[self._blanks] = push.strength
        else:
            pressure[self._numbers if state.expects == grammar.NUMBER else moves.opening] = push.strength

    def _end_items(self, pressure: Amounts, push: Push, moves: Moves, state: JsonState, allowed: Mask | None) -> None:
        """Lower the commas of one container. Where one is due, lower all else too, or the item would grow instead."""
        commas: Ids | list[int] = moves.commas.get(len(state.stack) - push.depth, [])
        item_end = push.against[0] if push.against else b""
        is_due = trace(state, item_end + b",").comma_depths == [push.depth]
        if is_due and not item_end and allowed is not None and not allowed[self._beginnings([b"]", b"}"])].any():
            return
        if is_due:
            pressure[:] = push.strength
            pressure[moves.closing] = pressure[self._beginnings([item_end])] = 0
            # A blank may lead to the bracket, but must be no way to put off the comma for ever.
            pressure[self._blanks] = push.strength / _BLANK_DISCOUNT if len(state.stack) == push.depth else 0
        pressure[commas] = push.strength

    def _spare_the_only_way(self, pressure: Amounts, allowed: Mask) -> None:
        """Where a schema leaves no way out, pushing would only make the model stall in blanks."""
        ways_on = allowed.copy()
        ways_on[self._blanks] = False
        pressure -= pressure.min(where=ways_on, initial=pressure.max())
        pressure.clip(min=0, out=pressure)

    def _endings(self, push: Push, reader: Reader, eos_ids: frozenset[int]) -> list[int]:
        """The tokens that go on closing the open fence, tool call or reasoning, or else end the reply."""
        closer = closer_of(reader)
        if not closer:
            return [token for token in eos_ids if token < len(self._vocabulary)]
        rest = closer[cuts.overlap(push.written, closer) :]
        if rest == closer and not push.written.rstrip(b" ").endswith(b"\n"):
            return self._beginnings([b"\n" + rest])
        return [self._ids[rest]] if rest in self._ids else self._beginnings([rest + b"\n"])

    def _find_going_on(self, text: bytes) -> Ids:
        """The tokens that begin a text, or a twin of it in another case or spacing, or with another number."""
        if text.isspace():
            return self._blanks
        bare = text.lstrip()
        cases = {bare, bare.lower(), bare[:1].upper() + bare[1:]}
        beginnings = self._beginnings([text, *cases, *(b" " + case for case in cases)])
        tokens = [token for token in beginnings if self._vocabulary.pieces[token].strip()]
        return np.array([*tokens, *(self._numbers if bare[:1].isdigit() else ())], np.int64)

    def _beginnings(self, texts: Iterable[bytes]) -> list[int]:
        heads = {text[:size] for text in texts for size in range(1, min(len(text), LONGEST_TOKEN) + 1)}
        return [self._ids[head] for head in heads if head in self._ids]

    def _matching(self, pattern: bytes) -> Ids:
        matches = re.compile(pattern).fullmatch
        return np.array([token for token, piece in enumerate(self._vocabulary.pieces) if matches(piece)], np.int64)
