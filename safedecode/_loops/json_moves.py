"""What each token of a vocabulary would do to an open JSON document."""

import functools
import re
from typing import NamedTuple

import numpy as np

from safedecode._adjustment import Ids, Mask
from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_grammar import JsonState
from safedecode._vocabulary import Vocabulary

_VISIBLE_DEPTH = 5  # a token that closes more brackets than this is masked; they can be closed one by one
_ENDS_PLAIN_TEXT = re.compile(rb'["\\\x00-\x1f]').search
_MAY_BE_SYNTAX = re.compile(rb'\s*(?:[-+.0-9"\[\]{},:]|[truefalsnE]{1,5}(?![^\s,\]}0-9+-])|\Z)').match
_ONLY_CLOSES = re.compile(rb'[.!?]*"?[\s\]},]*').fullmatch


class Outcome(NamedTuple):
    state: JsonState | None  # None if the text breaks the document
    comma_depths: list[int]
    shallowest: int


def run(state: JsonState, data: bytes) -> Outcome:
    """Follow `data` from `state`. Any byte past ASCII is a character of a string, or nothing legal."""
    commas, shallowest = list[int](), len(state.stack)
    for char in data.decode("latin-1"):
        after = grammar.advance(state, char)
        if after is None:
            return Outcome(None, commas, shallowest)
        if char == "," and not state.in_string:
            commas.append(len(after.stack))
        state, shallowest = after, min(shallowest, len(after.stack))
    return Outcome(state, commas, shallowest)


class Moves(NamedTuple):
    legal: Mask
    closing: Ids  # close a string or brackets, and begin nothing new
    opening: Ids  # open a bracket
    commas: dict[int, Ids]  # by how many brackets they close before their comma


class JsonMoves:
    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = {token: piece for token, piece in enumerate(vocabulary.pieces) if piece}
        self._pieces = {token: piece for token, piece in pieces.items() if token not in vocabulary.special}
        self._in_strings = [token for token, piece in self._pieces.items() if _ENDS_PLAIN_TEXT(piece)]
        self._by_first_byte: dict[int, list[int]] = {}
        self._syntax_by_first_byte: dict[int, list[int]] = {}
        for token, piece in self._pieces.items():
            self._by_first_byte.setdefault(piece[0], []).append(token)
            if _MAY_BE_SYNTAX(piece):
                self._syntax_by_first_byte.setdefault(piece[0], []).append(token)
        self._plain_text = np.zeros(len(vocabulary), np.bool_)
        self._plain_text[list(self._pieces)] = True
        self._plain_text[self._in_strings] = False
        self._from = functools.lru_cache(maxsize=64)(self._work_out)

    def at(self, state: JsonState) -> Moves:
        return self._from(state._replace(stack=state.stack[-_VISIBLE_DEPTH:]))

    def _work_out(self, state: JsonState) -> Moves:
        if state.in_string and not state.pending:
            legal, candidates = self._plain_text.copy(), self._in_strings
        else:
            # An escape or a literal may go on in letters that begin no other syntax.
            pool = (
                self._by_first_byte if state.pending and state.expects != grammar.NUMBER else self._syntax_by_first_byte
            )
            legal = np.zeros_like(self._plain_text)
            candidates = [token for byte in pool if grammar.advance(state, chr(byte)) for token in pool[byte]]
        closing, opening, commas = [], [], dict[int, list[int]]()
        for token in candidates:
            piece = self._pieces[token]
            if state.in_string and self._plain_text[token]:  # only the rest of the escape can go wrong
                piece = piece[:5]
            after, comma_depths, _ = run(state, piece)
            if after is None:
                continue
            legal[token] = True
            for depth in comma_depths:
                commas.setdefault(len(state.stack) - depth, []).append(token)
            if len(after.stack) > len(state.stack):
                opening.append(token)
            if not after.in_string and _ONLY_CLOSES(piece):
                closing.append(token)
        return Moves(
            legal,
            np.array(closing, np.int64),
            np.array(opening, np.int64),
            {up: np.array(ids, np.int64) for up, ids in commas.items()},
        )
