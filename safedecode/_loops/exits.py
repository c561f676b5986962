"""Turns a push into lowered tokens. Nothing is ever raised, and in JSON no token is left that would break it."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from safedecode._base import Adjustment, Ids, LoopPenalty, Mask
from safedecode._reading import Reader
from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_grammar import JsonState, trace
from safedecode._vocabulary import Vocabulary

LONGEST_TOKEN = 64  # bytes of a text that a push looks at
_KEPT_TEXTS = 1024
_KEPT_STATES = 64
_BLANK_DISCOUNT = 16
_NO_TOKENS = np.zeros(0, np.int64)
_VISIBLE_DEPTH = 5  # a token that closes more brackets than this is masked; they can be closed one by one
_ESCAPE = len("u0000")
_ends_plain_text = re.compile(rb'["\\\x00-\x1f]').search
_may_be_syntax = re.compile(rb'\s*(?:[-+.0-9"\[\]{},:]|[truefalsnE]{1,5}(?![^\s,\]}0-9+-])|\Z)').match
_only_closes = re.compile(rb'[.!?]*"?[\s\]},]*').fullmatch


class Push(NamedTuple):
    strength: float  # in logits, for one step
    against: tuple[bytes, ...] = ()  # what the loop might write next
    closes: bool = False  # lead to the end of the structure or the reply, and not to other words
    depth: int = 0  # of the JSON container to end
    written: bytes = b""  # the end of the text, which may hold the first part of a closer


def rest_of_closer(text: bytes, reader: Reader) -> tuple[bytes, bool]:
    """What is still to write to close the open fence, tool call or reasoning, and whether the text has begun it."""
    closer = (reader.closer or reader.to_content).strip().encode()
    begun = next((size % len(closer) for size in range(len(closer), 0, -1) if text.endswith(closer[:size])), 0)
    return closer[begun:], begun > 0


def build_guard_tables(vocabulary: Vocabulary) -> None:
    """Build now what the first push would, which takes about half a second."""
    vocabulary.table(Exits)
    vocabulary.table(JsonMoves)


class Moves(NamedTuple):
    legal: Mask
    closing: Ids  # close a string or brackets, and begin nothing new
    opening: Ids  # open a bracket
    commas: dict[int, Ids]  # by how many brackets they close before their comma


class JsonMoves:
    """What each token would do to an open JSON document, by the reader's own grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = enumerate(vocabulary.pieces)
        self._pieces = {token: piece for token, piece in pieces if piece and token not in vocabulary.special}
        self._string_enders = [token for token, piece in self._pieces.items() if _ends_plain_text(piece)]
        self._syntax = [token for token, piece in self._pieces.items() if _may_be_syntax(piece)]
        self._plain_text = np.zeros(len(vocabulary), np.bool_)
        self._plain_text[list(self._pieces)] = True
        self._plain_text[self._string_enders] = False
        self._from = functools.lru_cache(maxsize=_KEPT_STATES)(self._work_out)

    def at(self, state: JsonState) -> Moves:
        return self._from(state._replace(stack=state.stack[-_VISIBLE_DEPTH:]))

    def _work_out(self, state: JsonState) -> Moves:
        """Tries the tokens from this state, and sorts the legal ones by what they do."""
        if state.in_string and not state.pending:
            legal = self._plain_text.copy()
            candidates = self._string_enders
        else:
            # An escape or a literal may go on in letters that begin no other syntax.
            pool = self._pieces if state.pending and state.expects != grammar.NUMBER else self._syntax
            firsts = {byte for byte in range(0x80) if grammar.advance(state, chr(byte))}
            legal = np.zeros_like(self._plain_text)
            candidates = [t for t in pool if self._pieces[t][0] in firsts]
        closing = []
        opening = []
        commas = dict[int, list[int]]()
        for token in candidates:
            piece = self._pieces[token]
            is_text = state.in_string and self._plain_text[token]
            after, comma_depths = trace(state, piece[:_ESCAPE] if is_text else piece)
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


def _loop_penalty(*losses: tuple[Ids | list[int], float], rest: float = 0) -> LoopPenalty:
    """Merges pairs of tokens and their loss into one penalty. Of several losses for one token, the last holds."""
    parts = [(_NO_TOKENS, 0.0), *((np.asarray(tokens, np.int64), loss) for tokens, loss in reversed(losses))]
    tokens, first = np.unique(np.concatenate([tokens for tokens, _ in parts]), return_index=True)
    amounts = np.array([loss for _, loss in parts], np.float32).repeat([len(tokens) for tokens, _ in parts])
    return LoopPenalty(tokens, amounts[first], rest)


class Exits:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = vocabulary.ids | {vocabulary.piece(token): token for token in vocabulary.special}
        self._blanks = np.flatnonzero([piece.isspace() for piece in vocabulary.pieces])
        self._numbers = np.flatnonzero([piece.removeprefix(b" ").isdigit() for piece in vocabulary.pieces])
        self._going_on = functools.lru_cache(maxsize=_KEPT_TEXTS)(self._find_going_on)

    def apply(self, adjustment: Adjustment, push: Push, reader: Reader, eos_ids: frozenset[int]) -> None:
        """Sets the adjustment's loop penalty to what the push means at the reader's place."""
        allowed = adjustment.schema_mask
        if document := reader.open_document:
            state = document.state
            moves = self._vocabulary.table(JsonMoves).at(document.state)
            penalty = (
                self._end_items(push, moves, state, allowed) if push.depth else self._end_value(push, moves, state)
            )
        else:
            penalty = self._leave_text(push, self._endings(push, reader, eos_ids) if push.closes else [])
        adjustment.loop_penalty = penalty if allowed is None else self._keep_the_only_way(penalty, allowed)

    def _leave_text(self, push: Push, endings: Ids | list[int]) -> LoopPenalty:
        """Lowers the tokens that go on with the loop. A push that closes also lowers all others but `endings`."""
        against = [(self._going_on(text), push.strength * (1 + push.closes)) for text in push.against]
        if push.closes and len(endings):
            return _loop_penalty(*against, (endings, 0), rest=push.strength)
        return _loop_penalty(*against)

    def _end_value(self, push: Push, moves: Moves, state: JsonState) -> LoopPenalty:
        """Lowers the tokens that go on with a loop inside one JSON value.

        A string is left as text is. Outside one, only blanks, digits and nesting can go on without a comma.
        """
        if state.in_string:
            return self._leave_text(push, moves.closing)
        if push.against[0].isspace():
            return _loop_penalty((self._blanks, push.strength))
        return _loop_penalty((self._numbers if state.expects == grammar.NUMBER else moves.opening, push.strength))

    def _end_items(self, push: Push, moves: Moves, state: JsonState, allowed: Mask | None) -> LoopPenalty:
        """Lower the commas of one container. Where one is due, lower all else too, or the item would grow instead."""
        commas = moves.commas.get(len(state.stack) - push.depth, _NO_TOKENS), push.strength
        item_end = push.against[0] if push.against else b""
        if trace(state, item_end + b",")[1] != [push.depth]:
            return _loop_penalty(commas)
        if not item_end and allowed is not None and not allowed[self._beginnings([b"]", b"}"])].any():
            return _loop_penalty()
        # A blank may lead to the bracket, but must be no way to put off the comma for ever.
        blanks = self._blanks, push.strength / _BLANK_DISCOUNT if len(state.stack) == push.depth else 0
        return _loop_penalty((moves.closing, 0), (self._beginnings([item_end]), 0), blanks, commas, rest=push.strength)

    def _keep_the_only_way(self, penalty: LoopPenalty, allowed: Mask) -> LoopPenalty:
        """Reduces the penalty so that some allowed token that is not blank loses nothing.

        Where a schema leaves no way out, pushing would only make the model stall in blanks.
        """
        tokens, amounts, rest = penalty
        ways_on = allowed.copy()
        ways_on[self._blanks] = False
        named = amounts[ways_on[tokens]]
        least = named.min(initial=rest if np.count_nonzero(ways_on) > len(named) else np.inf)
        return LoopPenalty(tokens, (amounts - least).clip(min=0), max(rest - float(least), 0))

    def _endings(self, push: Push, reader: Reader, eos_ids: frozenset[int]) -> list[int]:
        """The tokens that go on closing the open fence, tool call or reasoning, or else end the reply."""
        rest, is_begun = rest_of_closer(push.written, reader)
        if not rest:
            return [token for token in eos_ids if token < len(self._vocabulary)]
        if not is_begun and not push.written.rstrip(b" ").endswith(b"\n"):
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
        """The tokens that one of these texts begins with."""
        heads = {text[:size] for text in texts for size in range(1, min(len(text), LONGEST_TOKEN) + 1)}
        return [self._ids[head] for head in heads if head in self._ids]
