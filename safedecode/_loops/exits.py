"""How the guard pushes: turns a `Push` into lowered tokens. It never raises one."""

import functools
import re
from collections.abc import Iterable

import numpy as np

from safedecode._adjustment import Adjustment, Amounts, Ids, Mask
from safedecode._loops.json_moves import JsonMoves, Moves, run
from safedecode._loops.numerals import IN_DIGITS
from safedecode._loops.places import Push
from safedecode._reading import Reader
from safedecode._reading import json_grammar as grammar
from safedecode._reading.document import Document
from safedecode._vocabulary import Vocabulary

_LONGEST_TOKEN = 64
_KEYS_WATCHED = 64
_TO_NEXT_ITEM = re.compile(rb'"?[\s\]}]*,')


class Exits:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._blanks = self._matching(rb"\s+")
        self._numbers = self._matching(rb" ?[0-9]+")
        self._number_words = [vocabulary.ids[word] for word in IN_DIGITS if word in vocabulary.ids]
        self._recent_continuations = functools.lru_cache(maxsize=256)(self._find_continuations)

    def _matching(self, pattern: bytes) -> Ids:
        matches = re.compile(pattern).fullmatch
        return np.array([token for token, piece in enumerate(self._vocabulary.pieces) if matches(piece)], np.int64)

    def in_text(self, adjustment: Adjustment, push: Push, reader: Reader, eos_ids: frozenset[int]) -> None:
        looping = self._continuations(push)
        if not push.closes:
            adjustment.shift(looping, np.full(len(looping), -push.strength, np.float32))
            return
        pressure = self._uniform(push.strength)
        pressure[self._endings(reader, eos_ids)] = 0
        pressure[looping] = 2 * push.strength
        adjustment.pressure = pressure

    def in_json(self, adjustment: Adjustment, push: Push | None, document: Document) -> None:
        """Lowering a token only promotes the runner-up, so mask what would break the document, too."""
        moves = self._vocabulary.table(JsonMoves).at(document.state)
        adjustment.guard_mask = moves.legal
        if push is None:
            return
        pressure = adjustment.pressure = self._uniform(0)
        if push.shape.item_depth:
            self._end_items(pressure, push, moves, document)
        elif push.shape.nests:
            pressure[moves.opening] = push.strength
        elif push.upcoming:
            if document.state.in_string:
                pressure[:], pressure[moves.closing] = push.strength / (1 if push.closes else 2), 0
            pressure[self._continuations(push)] = 1.5 * push.strength
            if document.state.expects == grammar.NUMBER:
                pressure[self._numbers] = 1.5 * push.strength
        if push.closes:  # and on towards the end of the document
            for tokens in moves.commas.values():
                pressure[tokens] += push.strength / 2
            if not document.state.in_string:
                pressure[self._blanks] += push.strength / 8
        if adjustment.schema_mask is not None:
            self._spare_the_unavoidable(pressure, adjustment.schema_mask)

    def _spare_the_unavoidable(self, pressure: Amounts, allowed: Mask) -> None:
        """Where a schema leaves no way out (`minItems`), pushing would only make the model stall in blanks."""
        ways_on = allowed.copy()
        ways_on[self._blanks] = False
        pressure -= pressure.min(where=ways_on, initial=pressure.max())
        pressure.clip(min=0, out=pressure)

    def _end_items(self, pressure: Amounts, push: Push, moves: Moves, document: Document) -> None:
        """An array is left by ending it. An object can also be left for a new key."""
        state, depth = document.state, push.shape.item_depth
        may_go_on = state.stack[depth - 1 : depth] == "{" and not push.closes
        # A string's closing quote often shares a token with the comma, so the item's end is the place to push.
        item_end = _TO_NEXT_ITEM.match(push.upcoming)
        if item_end and not may_go_on and run(state, item_end[0]).comma_depths == [depth]:
            pressure[:], pressure[moves.closing] = push.strength, 0
        pressure[moves.commas.get(len(state.stack) - depth, [])] = push.strength / (2 if may_go_on else 1)
        if len(state.stack) == depth and state.expects == grammar.NEXT:
            pressure[self._blanks] = push.strength / 4
        if len(state.stack) == depth and state.expects == grammar.KEY_STRING:
            keys = sorted(key for key in document.keys[-1] if key.startswith(document.key))[:_KEYS_WATCHED]
            pressure[self._beginnings(key[len(document.key) :].encode() + b'":' for key in keys)] = push.strength

    def _uniform(self, amount: float) -> Amounts:
        return np.full(len(self._vocabulary), amount, np.float32)

    def _endings(self, reader: Reader, eos_ids: frozenset[int]) -> list[int]:
        """The tokens that begin to close the open fence, tool call or reasoning, or else end the reply."""
        closer = reader.closer or reader.reasoning
        if not closer:
            return [token for token in eos_ids if token < len(self._vocabulary)]
        first = (self._vocabulary.spell(closer.lstrip()) or [])[:1]
        return first + self._beginnings([closer.encode(), closer.lstrip().encode()])

    def _continuations(self, push: Push) -> Ids:
        """The tokens that would go on with the loop, or with a twin of it in another case or spacing."""
        return self._recent_continuations(push.upcoming[:_LONGEST_TOKEN], push.openings, push.numberless)

    def _find_continuations(self, turn: bytes, openings: tuple[bytes, ...], numberless: bool) -> Ids:
        upcoming = (turn * _LONGEST_TOKEN)[:_LONGEST_TOKEN]
        if upcoming.isspace():
            return self._blanks
        texts = {text.lstrip() for text in (upcoming, *openings)}
        cases = {case for text in texts for case in (text, text.lower(), text.capitalize())}
        beginnings = self._beginnings([upcoming, *cases, *(b" " + case for case in cases)])
        tokens = [token for token in beginnings if self._vocabulary.pieces[token].strip()]
        if re.match(rb" [0-9]", upcoming):  # digits follow their space in a token of their own
            tokens += self._beginnings([upcoming])
        if numberless and upcoming.lstrip()[:1] == b"0":
            tokens += [*self._numbers, *self._number_words]
        return np.unique(np.array(tokens, np.int64))

    def _beginnings(self, texts: Iterable[bytes]) -> list[int]:
        ids = self._vocabulary.ids
        heads = {text[:size] for text in texts for size in range(1, min(len(text), _LONGEST_TOKEN) + 1)}
        return [ids[head] for head in heads if head in ids]


def build_guard_tables(vocabulary: Vocabulary) -> None:
    """Build now what the first push would, which takes about half a second."""
    vocabulary.table(Exits)
    vocabulary.table(JsonMoves)
