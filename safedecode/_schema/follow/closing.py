"""Which legal tokens leave a valid ending within reach, and how many tokens that ending takes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safedecode._schema.compile.frames import shortest_of
from safedecode._schema.compile.shapes import Array, Choice, Graph, Number, Object, Shape, Text, spell
from safedecode._schema.follow.cursor import Cursor, Quoted
from safedecode._schema.follow.states import InKey, InString, InWord
from safedecode._schema.follow.tokens import Ids, Mask, Speller, TokenTables

NEVER = np.iinfo(np.int32).max
_UNKNOWN = -1
_NO_TOKENS = np.empty(0, np.intp)
_KEPT_TABLES = 8
_VERIFIED_AT_ONCE = 8
# A token such as `":[{"` takes up to three detours at once; half an escape or a character needs a few more.
_DETOURS_IN_A_TOKEN = 3
_ODDS_AND_ENDS = 12
_BLANK_RUN = re.compile(rb"[ \t\r\n]+")


class Closer:
    """Prices tokens for one generation. Its tables are only a cache, so forks share it."""

    def __init__(self, tokens: TokenTables, eos_ids: frozenset[int]) -> None:
        self._tokens = tokens
        self.speller = Speller(tokens, eos_ids)
        self._tables: dict[Hashable, NDArray[np.int32]] = {}

    def ending(self, cursor: Cursor, matcher: Any) -> list[int] | None:
        """The shortest ending that the grammar verifies, from first token to last."""
        for text in _endings(cursor):
            if self.speller.count(text) is not None:
                ending = list(self.speller.spell(text))
                if matcher.validate_tokens([*ending, self._tokens.size]) > len(ending):
                    return ending
        return None

    def costs(self, cursor: Cursor, matcher: Any, legal: Mask) -> NDArray[np.int32]:
        """For each legal token, the length of the verified ending after it, or `NEVER`."""
        likeness = cursor.likeness()
        costs = self._tables.pop(likeness, None)
        if costs is None:
            costs = np.full(self._tokens.size, _UNKNOWN, np.int32)
        self._tables[likeness] = costs
        if len(self._tables) > _KEPT_TABLES:
            del self._tables[next(iter(self._tables))]
        unknown = np.flatnonzero(legal & (costs == _UNKNOWN))
        leaders, groups = self._group(cursor, unknown)
        prices = [self._price(cursor, matcher, token) for token in leaders]
        costs[unknown] = np.array(prices, np.int32)[groups]
        return costs

    def dead_ends(self, cursor: Cursor, legal: Mask, *, watchful: bool) -> Ids:
        """The legal tokens that break a rule which the grammar does not know, such as a repeated key."""
        if cursor.delicate:
            suspects = np.flatnonzero(legal)
        else:
            repeats = list(self._repeats(cursor))
            if not (repeats or watchful):
                return _NO_TOKENS
            suspects = np.array(repeats, np.intp)
            if watchful:
                quoted = isinstance(cursor, Quoted)
                crossing = self._tokens.crossing_after_string if quoted else self._tokens.crossing
                suspects = np.concatenate([suspects, crossing])
            suspects = suspects[legal[suspects]]
        if not len(suspects):
            return suspects
        leaders, groups = self._group(cursor, suspects)
        afters = (cursor.feed(self._tokens.pieces[token]) for token in leaders)
        dead: Mask = np.array([after is None or after.ending() is None for after in afters])[groups]
        return suspects[dead]

    def _repeats(self, cursor: Cursor) -> Iterator[int]:
        """The tokens that could complete a string which the container already holds."""
        if isinstance(cursor, InKey) and cursor.escaped:
            yield from self._tokens.quoting
        for frame in cursor.containers():
            if frame.seen:
                ends = self._tokens.by_string_end
                texts = set(frame.seen.intersection(ends) if len(frame.seen) > len(ends) else frame.seen)
                if isinstance(cursor, InKey) or (isinstance(cursor, InString) and frame.unique):
                    if cursor.pending:
                        yield from self._tokens.quoting
                    texts.update(cursor.repeats(frame, ends))
                yield from (token for text in texts for token in ends.get(text, ()))

    def _price(self, cursor: Cursor, matcher: Any, token: int) -> int:
        after = cursor.feed(self._tokens.pieces[token])
        for text in _endings(after) if after else ():
            if (cost := self.speller.count(text)) is not None:
                # Cursor and grammar can differ only on a value that is half written, so the rest can wait.
                head = [token, *itertools.islice(self.speller.spell(text), _VERIFIED_AT_ONCE)]
                head += [self._tokens.size] * (cost <= _VERIFIED_AT_ONCE)
                if matcher.validate_tokens(head) == len(head):
                    return cost
        return NEVER

    def _group(self, cursor: Cursor, tokens: Ids) -> tuple[list[int], Ids]:
        """Sorts tokens into groups that lead to the same ending: one token of each, and each token's group."""
        if isinstance(cursor, Quoted) and not cursor.pending and len(tokens) > 64:
            kinds = self._kinds_in_string(cursor, tokens)
            _, firsts, groups = np.unique(kinds, return_index=True, return_inverse=True)
            return tokens[firsts].tolist(), groups
        numbers: dict[bytes, tuple[int, int]] = {}
        members = []
        for token in tokens.tolist():
            piece = self._tokens.pieces[token]
            outside = not isinstance(cursor, Quoted) and b'"' not in piece
            kind = _BLANK_RUN.sub(b" ", piece) if outside else piece
            members.append(numbers.setdefault(kind, (len(numbers), token))[0])
        return [token for _, token in numbers.values()], np.array(members, np.intp)

    def _kinds_in_string(self, cursor: Quoted, tokens: Ids) -> Ids:
        split = self._tokens.split
        traits = [split.states_after(automaton, state, tokens) for automaton, state in cursor.automata()]
        if cursor.measured:
            traits.append(split.lengths[tokens])
        kinds: Ids = split.tails[tokens]
        for trait in traits:
            kinds = np.unique(kinds * (int(trait.max()) + 1) + trait, return_inverse=True)[1]
        particular = self._tokens.mask_of(split.on_the_way_to(cursor.landmarks()))[tokens]
        return np.where(particular, -1 - tokens, kinds)


def largest_leap(graph: Graph, speller: Speller) -> int:
    """A bound on how many tokens longer the ending can become through one token."""
    shapes = [shape for node in graph.nodes for shape in node.shapes]
    worst = max(map(_scalar_detour, shapes))
    for text in sorted({text for shape in shapes for text in _detours(shape)} | _forks(graph), key=len)[::-1]:
        if len(text) <= worst:
            break
        worst = max(worst, speller.count(text) or len(text))
    return _DETOURS_IN_A_TOKEN * worst + _ODDS_AND_ENDS


def _forks(graph: Graph) -> set[bytes]:
    return {shortest_of(s) or b"" for node in graph.nodes if len(node.shapes) > 1 for s in node.shapes}


def _detours(shape: Shape) -> Iterator[bytes]:
    """Text that a token can commit the document to, though a valid one need not have it."""
    if isinstance(shape, Choice):
        yield from map(spell, shape.values)
    elif isinstance(shape, Array):
        yield from (b"," + node.shortest for node in (*shape.prefix, shape.rest) if node.shortest)
    elif isinstance(shape, Object):
        required = set(shape.required)
        members = [(name, node) for name, node in shape.listed if name not in required]
        members += [(keys.finish(0, 0) or "", node) for keys, node in shape.unlisted]
        yield from (b",%s:%s" % (spell(name), node.shortest) for name, node in members if node.shortest)


def _scalar_detour(shape: Shape) -> int:
    """Tokens that a string or number may need beyond its shortest value."""
    if isinstance(shape, Number):
        marks = [bound[0] for bound in (shape.low, shape.high) if bound] + [shape.step or 1]
        return max(len(str(mark)) for mark in marks) + 2
    if isinstance(shape, Text):
        return shape.way_out
    return max(keys.way_out for keys, _ in shape.unlisted) if isinstance(shape, Object) else 0


def _endings(cursor: Cursor) -> Iterator[bytes]:
    ending = cursor.ending()
    if ending is None:
        return
    yield ending
    # Within bounds, llguidance refuses some spellings that end in a zero, such as 0.010.
    if isinstance(cursor, InWord):
        for digit in (b"%d" % value for value in range(1, 10)):
            if (after := cursor.feed(digit)) and (rest := after.ending()) is not None:
                yield digit + rest
