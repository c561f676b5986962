"""What each token of a vocabulary would do to an open JSON document, by the reader's own grammar."""

import functools
import re
from typing import NamedTuple

import numpy as np

from safedecode._base.adjustment import Ids, Mask
from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_grammar import JsonState
from safedecode._vocabulary import Vocabulary

_VISIBLE_DEPTH = 5  # a token that closes more brackets than this is masked; they can be closed one by one
_KEPT_STATES = 64
_ESCAPE = len("u0000")
_ends_plain_text = re.compile(rb'["\\\x00-\x1f]').search
_may_be_syntax = re.compile(rb'\s*(?:[-+.0-9"\[\]{},:]|[truefalsnE]{1,5}(?![^\s,\]}0-9+-])|\Z)').match
_only_closes = re.compile(rb'[.!?]*"?[\s\]},]*').fullmatch


class Trace(NamedTuple):
    state: JsonState | None  # None if the text breaks the document
    comma_depths: list[int]


def trace(state: JsonState, data: bytes) -> Trace:
    """Follow `data` from `state`. Any byte past ASCII is a character of a string, or nothing legal."""
    commas: list[int] = []
    for char in data.decode("latin-1"):
        after = grammar.advance(state, char)
        if after is None:
            return Trace(None, commas)
        if char == "," and not state.in_string:
            commas.append(len(after.stack))
        state = after
    return Trace(state, commas)


class Moves(NamedTuple):
    legal: Mask
    closing: Ids  # close a string or brackets, and begin nothing new
    opening: Ids  # open a bracket
    commas: dict[int, Ids]  # by how many brackets they close before their comma


class JsonMoves:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = {token: piece for token, piece in enumerate(vocabulary.pieces) if piece}
        for token in vocabulary.special:
            self._pieces.pop(token, None)
        self._string_enders = [token for token, piece in self._pieces.items() if _ends_plain_text(piece)]
        self._syntax = [token for token, piece in self._pieces.items() if _may_be_syntax(piece)]
        self._plain_text = np.zeros(len(vocabulary), np.bool_)
        self._plain_text[list(self._pieces)] = True
        self._plain_text[self._string_enders] = False
        self._from = functools.lru_cache(maxsize=_KEPT_STATES)(self._work_out)

    def at(self, state: JsonState) -> Moves:
        return self._from(state._replace(stack=state.stack[-_VISIBLE_DEPTH:]))

    def _work_out(self, state: JsonState) -> Moves:
        if state.in_string and not state.pending:
            legal, candidates = self._plain_text.copy(), self._string_enders
        else:
            # An escape or a literal may go on in letters that begin no other syntax.
            pool = self._pieces if state.pending and state.expects != grammar.NUMBER else self._syntax
            firsts = {byte for byte in range(0x80) if grammar.advance(state, chr(byte))}
            legal, candidates = np.zeros_like(self._plain_text), [t for t in pool if self._pieces[t][0] in firsts]
        closing, opening, commas = [], [], dict[int, list[int]]()
        for token in candidates:
            piece = self._pieces[token]
            after, comma_depths = trace(
                state, piece[:_ESCAPE] if self._plain_text[token] and state.in_string else piece
            )
            if after is None:
                continue
            legal[token] = True
            for depth in comma_depths:
                commas.setdefault(len(state.stack) - depth, []).append(token)
            if len(after.stack) > len(state.stack):
                opening.append(token)
            if not after.in_string and _only_closes(piece):
                closing.append(token)
        ids = functools.partial(np.array, dtype=np.int64)
        return Moves(legal, ids(closing), ids(opening), {up: ids(tokens) for up, tokens in commas.items()})
