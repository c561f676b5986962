"""Which tokens leave a valid ending within reach, and how many tokens that ending takes."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Ids, Mask
from safedecode._vocabulary import Vocabulary
from ..compile.graph import Graph
from ..compile.shapes import ArrayShape, EnumShape, NumberShape, ObjectShape, Shape, StringShape, spell
from ..compile.shortest import after_scalar, shortest_of, then
from ..compile.work import spend
from .cursor import BareString, InKey, InQuotes, InString, InWord, SchemaCursor
from .tokens import Speller, TokenTables

NEVER = np.iinfo(np.int32).max
_UNKNOWN = -1
_VERIFIED_AT_ONCE = 8
# A token such as `":[{"` takes up to three detours at once; half an escape or a character needs a few more.
_DETOURS_IN_A_TOKEN = 3
_ODDS_AND_ENDS = 12
_REST_OF_CHARACTER = 3  # bytes


class Endings:
    """Finds each token's cost: the length of the ending after it. It holds only caches, so forks share it."""

    def __init__(self, tables: TokenTables, eos_ids: frozenset[int]) -> None:
        self._tables = tables
        self.speller = Speller(tables, eos_ids)
        self._costs: dict[Hashable, NDArray[np.int32]] = {}

    def shortest(self, cursor: SchemaCursor, matcher: Any) -> list[int] | None:
        """The shortest ending that the grammar verifies, from first token to last."""
        for text in _endings(cursor):
            if self.speller.count(text) is not None:
                ending = list(self.speller.spell(text))
                if matcher.validate_tokens([*ending, self._tables.size]) > len(ending):
                    return ending
        return None

    def costs(self, cursor: SchemaCursor, matcher: Any, valid: Mask, tokens_left: int) -> NDArray[np.int32]:
        """For each valid token, the length of the verified ending after it, or `NEVER`; -1 if it surely fits.

        In free text most kinds of token stop halfway through a character, and cost little more than those that do not.
        """
        costs = recent(self._costs, cache_key(cursor), lambda: np.full(self._tables.size, _UNKNOWN, np.int32))
        if isinstance(cursor, InKey) and not cursor.pending and self._fits_only_listed_keys(cursor, tokens_left):
            split = self._tables.split
            rests = cursor.targets()
            wanted = valid & self._tables.mask_of(split.on_the_way_to(rests))
            if all(map(str.isascii, rests)):
                wanted &= ~split.are_halves
            self._fill(costs, cursor, matcher, wanted)
            return np.where(wanted, costs, NEVER)
        if isinstance(cursor, InString) and (most := self._most_cost_inside(cursor)) < tokens_left:
            split = self._tables.split
            is_sure = split.are_plain
            if most + _REST_OF_CHARACTER < tokens_left:
                is_sure = is_sure | split.are_halves
            self._fill(costs, cursor, matcher, valid & ~is_sure)
            return costs
        if isinstance(cursor, InQuotes) and not (cursor.pending or cursor.automata()) and _is_free(cursor):
            split = self._tables.split
            self._fill(costs, cursor, matcher, valid & ~split.are_halves)
            if not (valid & split.are_plain & (costs >= tokens_left - _ODDS_AND_ENDS)).any():
                return costs
        self._fill(costs, cursor, matcher, valid)
        return costs

    def _most_cost_inside(self, cursor: InString) -> int:
        """A bound on the cost of the tokens that only lengthen a string, or `NEVER` if none is known.

        Under a counted pattern or a length, every step is a new place, at which to sort the whole vocabulary again.
        """
        if cursor.pending:
            return NEVER
        most = 0
        for shape, frame, state in cursor.candidates:
            if not isinstance(shape, StringShape) or len(shape.patterns) > 1 or shape.barred or frame.unique:
                return NEVER
            quote = b"" if isinstance(cursor, BareString) else b'"'
            after = then(quote, after_scalar(frame, ""))
            closing = None if after is None else self.speller.count(after)
            if closing is None:
                return NEVER
            rest = shape.automaton.longest_ending(state)
            if missing := max(shape.least - cursor.length, 0):
                rest = (missing + shape.longest_rest) * shape.automaton.widest
            most = max(most, rest + closing)
        return most

    def _fits_only_listed_keys(self, cursor: InKey, tokens_left: int) -> bool:
        """Whether the budget has no room for an unlisted key, so that most tokens need no cost.

        Such a key would leave all of the ending still to write.
        """
        frames = [frame for frame in cursor.frames if frame.unlisted_keys]
        if not frames or any(isinstance(frame.shape, ObjectShape) and frame.shape.counted for frame in frames):
            return False
        return all((self.speller.count(frame.ending or b"") or 0) >= tokens_left for frame in frames)

    def _fill(self, costs: NDArray[np.int32], cursor: SchemaCursor, matcher: Any, wanted: Mask) -> None:
        """Works out the `costs` that are `wanted` and still unknown, trying one token of each group."""
        if len(unknown := np.flatnonzero(wanted & (costs == _UNKNOWN))):
            leaders, groups = group_tokens(self._tables, cursor, unknown)
            spend(TOKEN_WORK * len(leaders) * len(cursor.frames))
            # In this order the tokens of one key come together, and the speller keeps most of its table.
            ordered = sorted(leaders, key=self._tables.pieces.__getitem__)
            found = {token: self._cost(cursor, matcher, token) for token in ordered}
            costs[unknown] = np.array([found[token] for token in leaders], np.int32)[groups]

    def _cost(self, cursor: SchemaCursor, matcher: Any, token: int) -> int:
        """The length in tokens of the verified ending after this token, or `NEVER` if there is none."""
        after = cursor.feed(self._tables.pieces[token])
        for text in _endings(after) if after else ():
            if (cost := self.speller.count(text)) is not None:
                # Cursor and grammar can differ only on a value that is half written, so the rest can wait.
                head = [token, *itertools.islice(self.speller.spell(text), _VERIFIED_AT_ONCE)]
                if cost <= _VERIFIED_AT_ONCE:
                    head.append(self._tables.size)
                if matcher.validate_tokens(head) == len(head):
                    return cost
        return NEVER


def most_growth(vocabulary: Vocabulary, graph: Graph) -> int:
    """A bound on how many tokens longer the ending can become through one token."""
    speller = Speller(vocabulary.table(TokenTables))
    shapes = [shape for node in graph.nodes for shape in node.shapes]
    worst = max(map(_scalar_detour, shapes))
    for text in sorted({text for shape in shapes for text in _detours(shape)} | _forks(graph), key=len)[::-1]:
        if len(text) <= worst:
            break
        worst = max(worst, speller.count(text) or len(text))
    return _DETOURS_IN_A_TOKEN * worst + _ODDS_AND_ENDS


def _forks(graph: Graph) -> set[bytes]:
    """The shortest text of each shape that is one of several for its node."""
    return {shortest_of(s) or b"" for node in graph.nodes if len(node.shapes) > 1 for s in node.shapes}


def _detours(shape: Shape) -> Iterator[bytes]:
    """Text that a token can commit the document to, though a valid one need not have it."""
    if isinstance(shape, EnumShape):
        yield from map(spell, shape.values)
    elif isinstance(shape, ArrayShape):
        yield from (b"," + node.shortest for node in shape.children if node.shortest)
    elif isinstance(shape, ObjectShape):
        required = set(shape.required)
        members = [(name, node) for name, node in shape.listed if name not in required]
        members += [(keys.finish(0, 0) or "", node) for keys, node in shape.unlisted]
        yield from (b",%s:%s" % (spell(name), node.shortest) for name, node in members if node.shortest)


def _scalar_detour(shape: Shape) -> int:
    """Tokens that a string or number may need beyond its shortest value."""
    if isinstance(shape, NumberShape):
        marks = [bound[0] for bound in (shape.low, shape.high) if bound] + [shape.step or 1]
        return max(len(str(mark)) for mark in marks) + 2
    if isinstance(shape, StringShape):
        return shape.longest_rest
    return max(keys.longest_rest for keys, _ in shape.unlisted) if isinstance(shape, ObjectShape) else 0


def _is_free(cursor: InQuotes) -> bool:
    if isinstance(cursor, InKey):
        return any(keys.endless for frame in cursor.frames for keys in frame.unlisted_keys)
    return not cursor.fixed


def _endings(cursor: SchemaCursor) -> Iterator[bytes]:
    """Yields the cursor's shortest ending, and then others to try if the grammar refuses that one."""
    ending = cursor.ending()
    if ending is None:
        return
    yield ending
    # Within bounds, llguidance refuses some spellings that end in a zero, such as 0.010.
    if isinstance(cursor, InWord):
        for digit in (b"%d" % value for value in range(1, 10)):
            if (after := cursor.feed(digit)) and (rest := after.ending()) is not None:
                yield digit + rest


T = TypeVar("T")

TOKEN_WORK = 20  # of trying one token under one candidate
_KEPT_PLACES = 8
_FEW_TOKENS = 16  # are quicker tried than sorted
_TOKENS_SORTED_PER_UNIT = 10
_LONGEST_TOKEN = 128
# A shorter text may turn out to be the filler that an ending would use, so it is told from others.
_FILLER_LENGTH = 4


def recent(kept: dict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    """`kept[key]`, made if need be. Only the last few are kept."""
    value = kept.pop(key, None)
    kept[key] = value = make() if value is None else value
    if len(kept) > _KEPT_PLACES:
        del kept[next(iter(kept))]
    return value


def cache_key(cursor: SchemaCursor) -> Hashable:
    """A key that is equal for cursors from which each token leads to the same ending."""
    if not isinstance(cursor, InString | InKey):
        return cursor
    text = cursor.text if cursor.text is not None and (len(cursor.text) < _FILLER_LENGTH or cursor.targets()) else None
    if isinstance(cursor, InString):
        return cursor.candidates, text, cursor.length if _length_matters(cursor) else None, cursor.pending
    return cursor if text is not None else (cursor.frames, tuple(cursor.automata()), cursor.pending)


def group_tokens(tables: TokenTables, cursor: SchemaCursor, tokens: Ids) -> tuple[list[int], Ids]:
    """Sorts tokens into groups that lead to the same ending: one token of each, and each token's group."""
    spend(len(tokens) // _TOKENS_SORTED_PER_UNIT)
    if not isinstance(cursor, InQuotes):
        kinds = tables.kinds_outside_strings[tokens]
    elif cursor.pending or len(tokens) <= _FEW_TOKENS or _is_choice(cursor):
        kinds = tokens
    else:
        kinds = _kinds_in_string(tables, cursor, tokens)
    _, firsts, groups = np.unique(kinds, return_index=True, return_inverse=True)
    return tokens[firsts].tolist(), groups


def _is_choice(cursor: InQuotes) -> bool:
    return isinstance(cursor, InString) and all(isinstance(shape, EnumShape) for shape, _ in cursor.options())


def _kinds_in_string(tables: TokenTables, cursor: InQuotes, tokens: Ids) -> Ids:
    split = tables.split
    traits = [split.states_after(automaton, state, tokens) for automaton, state in cursor.automata()]
    if isinstance(cursor, InString) and _length_matters(cursor):
        traits.append(split.lengths[tokens])
    kinds: Ids = split.tails[tokens]
    for trait in traits:
        kinds = np.unique(kinds * (int(trait.max()) + 1) + trait, return_inverse=True)[1]
    particular = tables.mask_of(split.on_the_way_to(cursor.targets()))[tokens]
    return np.where(particular, -1 - tokens, kinds)


def _length_matters(cursor: InString) -> bool:
    """Whether the string is under its least length, or near enough to its most for a token's length to count."""
    shapes = [candidate.shape for candidate in cursor.candidates if isinstance(candidate.shape, StringShape)]
    # With one candidate and no pattern, the grammar alone sees to `maxLength`.
    capped = len(cursor.candidates) > 1 or cursor.fixed
    margins = (shape.most - cursor.length - shape.longest_rest for shape in shapes if capped and shape.most is not None)
    return any(cursor.length < shape.least for shape in shapes) or any(margin < _LONGEST_TOKEN for margin in margins)
