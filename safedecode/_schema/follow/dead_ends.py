"""The tokens that the grammar lets through, and after which no valid document is left.

The grammar does not know of repeated keys and items, counts of keys, keys past the 64th, or some bounds and steps of
numbers. The cursor knows all that, but is far too slow to try a whole vocabulary on. So each rule names its suspects.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from safedecode._adjustment import Ids, Mask
from safedecode._schema.compile.frames import Frame
from safedecode._schema.compile.numbers import is_beyond_grammar, is_extreme
from safedecode._schema.compile.shapes import ArrayShape, EnumShape, Graph, NumberShape, ObjectShape, Shape, StringShape
from safedecode._schema.compile.work import spend
from safedecode._schema.follow.cursor import InQuotes, SchemaCursor, missing_from
from safedecode._schema.follow.escapes import is_plain, rest_of
from safedecode._schema.follow.groups import TOKEN_WORK, cache_key, group_tokens, recent
from safedecode._schema.follow.states import InContainer, InKey, InString, InWord
from safedecode._schema.follow.tokens import TokenTables


class DeadEnds:
    """For one generation. What it remembers is only a cache, so forks share it."""

    def __init__(self, graph: Graph, tables: TokenTables) -> None:
        self._tables = tables
        shapes = [shape for node in graph.nodes for shape in node.shapes]
        # One token can leave a string, close a container and begin a number, so these rules matter everywhere.
        self._checks_crossings = any(map(_has_own_rule, shapes))
        self._has_rules = self._checks_crossings or any(isinstance(s, ArrayShape) and s.unique for s in shapes)
        self._known: dict[Hashable, dict[int, bool]] = {}

    def remove(self, cursor: SchemaCursor, mask: Mask) -> None:
        frames = cursor.frames
        if not (self._has_rules or frames[0].seen or frames[1:] or _is_oddly_spelt(cursor)):
            return
        if self._doubts_all(cursor):
            suspects = np.flatnonzero(mask)
        else:
            found = self._in_string(cursor, mask) if isinstance(cursor, InQuotes) else self._outside(cursor, mask)
            suspects = np.concatenate([np.asarray(tokens, np.intp) for tokens in ((), *found)])
            suspects = suspects[mask[suspects]]
        if len(suspects):
            mask[suspects[self._are_dead(cursor, suspects)]] = False

    def _are_dead(self, cursor: SchemaCursor, suspects: Ids) -> Mask:
        known = recent(self._known, cache_key(cursor), dict)
        leaders, groups = group_tokens(self._tables, cursor, suspects)
        for token in leaders:
            if token not in known:
                spend(TOKEN_WORK * len(cursor.frames))
                after = cursor.feed(self._tables.pieces[token])
                known[token] = after is None or after.ending() is None
        return np.array([known[token] for token in leaders])[groups]

    def _doubts_all(self, cursor: SchemaCursor) -> bool:
        if isinstance(cursor, InQuotes) and cursor.pending[:1] not in b"\\" and _repeats_ahead(cursor):
            return True  # few tokens can finish a character
        if isinstance(cursor, InWord) and is_extreme(cursor.text):
            return True
        if not self._checks_crossings:
            return False
        if isinstance(cursor, InKey | InContainer) and any(frame.is_tight for frame in cursor.frames):
            return True
        return any(isinstance(shape, NumberShape) and is_beyond_grammar(shape) for shape, _ in cursor.options())

    def _outside(self, cursor: SchemaCursor, mask: Mask) -> Iterator[Ids | list[int]]:
        tables = self._tables
        if self._checks_crossings:
            yield tables.crossing
        if any(frame.unique and _can_run_out(shape) for shape, frame in cursor.options()):
            yield np.flatnonzero(mask & tables.non_digits)
            words = [word.decode() for frame in cursor.frames for word in frame.seen if isinstance(word, bytes)]
            yield tables.split.on_the_way_to(
                missing_from(cursor.text.decode() if isinstance(cursor, InWord) else "", words)
            )
        for frame in cursor.frames:
            yield self._repeating(frame)

    def _in_string(self, cursor: InQuotes, mask: Mask) -> Iterator[Ids | list[int]]:
        """Takes out of the mask what is surely dead, and yields what may be."""
        tables = self._tables
        if self._checks_crossings or any(frame.unique and _can_run_out(shape) for shape, frame in cursor.options()):
            yield tables.crossing_after_string
        for frame in cursor.frames:
            yield self._repeating(frame, opened=False)
        rests = _repeats_ahead(cursor)
        if cursor.pending:
            yield tables.split.on_the_way_to(_after_escape(cursor.pending, rests))
            return
        if isinstance(cursor, InKey) and cursor.disguised:
            rests = missing_from(cursor.text, *(frame.used_keys for frame in cursor.frames))
        for rest in rests:
            if (closing := tables.by_last_text.get(rest)) and not cursor.may_end_with(rest):
                mask[closing] = False
        for rest in () if all(frame.takes_any_string for frame in cursor.frames) else rests:
            yield from self._used_up(cursor, rest, mask)

    def _used_up(self, cursor: InQuotes, rest: str, mask: Mask) -> Iterator[list[int]]:
        """Walks back from a string that is taken, over those beginnings of it that lead to no other."""
        by_head = self._tables.split.by_head
        for size in range(len(rest), 0, -1):
            tokens, is_split = by_head.get(rest[:size]), not is_plain(rest[size - 1])
            if tokens or is_split:
                if cursor.may_go_on_with(rest[:size]):
                    return
                mask[tokens or []] = False
                if is_split:  # a token may stop halfway through that character
                    yield self._tables.split.unfinished.get(rest[: size - 1], [])

    def _repeating(self, frame: Frame, *, opened: bool = True) -> list[int]:
        """The tokens that hold a whole string which the container has already, or open one that may have to be."""
        if not frame.seen:
            return []
        whole, begun = self._tables.by_inner_string, self._tables.by_opened_string
        tokens = [token for text in whole.keys() & frame.seen for token in whole[text]]
        if opened and not frame.takes_any_string:
            longest = self._tables.longest_opened_string
            heads = {text[:size] for text in frame.seen for size in range(1, min(len(text), longest) + 1)}
            tokens += (token for head in begun.keys() & heads for token in begun[head])
        return tokens


def _has_own_rule(shape: Shape) -> bool:
    if isinstance(shape, ObjectShape):
        kinds = [keys for keys, node in shape.unlisted if node.shortest]
        return shape.counted or shape.is_wide or (bool(kinds) and all(keys.is_scarce for keys in kinds))
    return isinstance(shape, NumberShape) and is_beyond_grammar(shape)


def _is_oddly_spelt(cursor: SchemaCursor) -> bool:
    if isinstance(cursor, InWord):
        return is_extreme(cursor.text)
    return isinstance(cursor, InKey) and (cursor.disguised or bool(cursor.pending))


def _can_run_out(shape: Shape) -> bool:
    return shape.is_scarce if isinstance(shape, StringShape) else isinstance(shape, EnumShape | NumberShape)


def _repeats_ahead(cursor: InQuotes) -> list[str]:
    """What is missing from each string that this one must not become."""
    if cursor.text is None:
        return []
    if isinstance(cursor, InString):
        return missing_from(cursor.text, *(frame.taken for frame in cursor.frames))
    is_escaping = cursor.pending.startswith(b"\\u")
    return missing_from(cursor.text, *(frame.used_keys if is_escaping else frame.seen for frame in cursor.frames))


def _after_escape(pending: bytes, rests: list[str]) -> list[str]:
    """The rests as they would have to be written, once an escape has begun."""
    # No token takes a lone backslash all the way to a plain character, as `u0061` would.
    reachable = (rest for rest in rests if rest and (pending != b"\\" or not is_plain(rest[0])))
    ways = ((rest_of(ord(rest[0]), pending), rest[1:]) for rest in reachable)
    return [case(way.decode()) + more for way, more in ways if way for case in (str.lower, str.upper)]
