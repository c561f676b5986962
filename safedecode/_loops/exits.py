"""Turns a push into lowered tokens. Nothing is ever raised."""

import functools
import re
from collections.abc import Iterable

import numpy as np

from safedecode._base.adjustment import Adjustment, Ids, Mask, Pressure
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
_NO_TOKENS = np.zeros(0, np.int64)


def build_guard_tables(vocabulary: Vocabulary) -> None:
    """Build now what the first push would, which takes about half a second."""
    vocabulary.table(Exits)
    vocabulary.table(JsonMoves)


def _pressure(*losses: tuple[Ids | list[int], float], rest: float = 0) -> Pressure:
    """Of several losses for one token, the last holds."""
    parts = [(_NO_TOKENS, 0.0), *((np.asarray(tokens, np.int64), loss) for tokens, loss in reversed(losses))]
    tokens, first = np.unique(np.concatenate([tokens for tokens, _ in parts]), return_index=True)
    amounts = np.array([loss for _, loss in parts], np.float32).repeat([len(tokens) for tokens, _ in parts])
    return Pressure(tokens, amounts[first], rest)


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
        document = open_document(reader)
        if document and push.depth:
            moves = self._vocabulary.table(JsonMoves).at(document.state)
            pressure = self._end_items(push, moves, document.state, adjustment.schema_mask)
        elif document:
            pressure = self._leave_value(push, self._vocabulary.table(JsonMoves).at(document.state), document.state)
        else:
            pressure = self._leave_text(push, self._endings(push, reader, eos_ids) if push.closes else [])
        allowed = adjustment.schema_mask
        adjustment.pressure = pressure if allowed is None else self._spare_the_only_way(pressure, allowed)

    def _leave_text(self, push: Push, endings: Ids | list[int]) -> Pressure:
        against = [(self._going_on(text), push.strength * (1 + push.closes)) for text in push.against]
        if push.closes and len(endings):
            return _pressure(*against, (endings, 0), rest=push.strength)
        return _pressure(*against)

    def _leave_value(self, push: Push, moves: Moves, state: JsonState) -> Pressure:
        """A string is left as text is. Outside one, only blanks, digits and nesting can go on without a comma."""
        if state.in_string:
            return self._leave_text(push, moves.closing)
        if push.against[0].isspace():
            return _pressure((self._blanks, push.strength))
        return _pressure((self._numbers if state.expects == grammar.NUMBER else moves.opening, push.strength))

    def _end_items(self, push: Push, moves: Moves, state: JsonState, allowed: Mask | None) -> Pressure:
        """Lower the commas of one container. Where one is due, lower all else too, or the item would grow instead."""
        commas = moves.commas.get(len(state.stack) - push.depth, _NO_TOKENS), push.strength
        item_end = push.against[0] if push.against else b""
        if trace(state, item_end + b",").comma_depths != [push.depth]:
            return _pressure(commas)
        if not item_end and allowed is not None and not allowed[self._beginnings([b"]", b"}"])].any():
            return _pressure()
        # A blank may lead to the bracket, but must be no way to put off the comma for ever.
        blanks = self._blanks, push.strength / _BLANK_DISCOUNT if len(state.stack) == push.depth else 0
        return _pressure((moves.closing, 0), (self._beginnings([item_end]), 0), blanks, commas, rest=push.strength)

    def _spare_the_only_way(self, pressure: Pressure, allowed: Mask) -> Pressure:
        """Where a schema leaves no way out, pushing would only make the model stall in blanks."""
        tokens, amounts, rest = pressure
        ways_on = allowed.copy()
        ways_on[self._blanks] = False
        named = amounts[ways_on[tokens]]
        least = named.min(initial=rest if np.count_nonzero(ways_on) > len(named) else np.inf)
        return Pressure(tokens, (amounts - least).clip(min=0), max(rest - float(least), 0))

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
