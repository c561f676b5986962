"""The tokens that the grammar lets through, and after which no valid document is left.

The grammar does not know of repeated keys and items, counts of keys, keys past the 64th, or some bounds and steps of
numbers. The cursor knows all that, but is far too slow to try a whole vocabulary on. So each rule names its suspects.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from safedecode._base.adjustment import Ids, Mask
from safedecode._schema.compile.frames import Frame
from safedecode._schema.compile.numbers import is_beyond_grammar, is_extreme
from safedecode._schema.compile.shapes import (
    KEY_BITS,
    EnumShape,
    Graph,
    NumberShape,
    ObjectShape,
    Shape,
    StringShape,
)
from safedecode._schema.compile.work import spend
from safedecode._schema.follow.cursor import InQuotes, SchemaCursor, missing_from
from safedecode._schema.follow.groups import TOKEN_WORK, cache_key, group_tokens, recent
from safedecode._schema.follow.repeats import Repeats, repeats_ahead
from safedecode._schema.follow.states import InContainer, InKey, InWord
from safedecode._schema.follow.tokens import TokenTables

_keeps_track = operator.attrgetter("keeps_track")


class DeadEnds:
    """For one generation. What it remembers is only a cache, so forks share it."""

    def __init__(self, graph: Graph, tables: TokenTables) -> None:
        self._tables, self._repeats = tables, Repeats(tables)
        shapes = [shape for node in graph.nodes for shape in node.shapes]
        self._has_own_rules = any(map(_has_own_rule, shapes))
        self._has_wide_objects = any(isinstance(shape, ObjectShape) and shape.is_wide for shape in shapes)
        self._is_plain = not (self._has_own_rules or self._has_wide_objects)
        self._tried: dict[Hashable, dict[int, bool]] = {}

    def remove(self, cursor: SchemaCursor, mask: Mask) -> None:
        if self._is_plain and not (any(map(_keeps_track, cursor.frames)) or _is_oddly_spelt(cursor)):
            return
        if self._doubts_all(cursor):
            suspects = np.flatnonzero(mask)
        else:
            suspects = np.concatenate([np.asarray(tokens, np.intp) for tokens in self._suspects(cursor, mask)])
            suspects = suspects[mask[suspects]]
        if len(suspects):
            mask[suspects[self._are_dead(cursor, suspects)]] = False

    def _are_dead(self, cursor: SchemaCursor, suspects: Ids) -> Mask:
        tried = recent(self._tried, cache_key(cursor), dict)
        leaders, groups = group_tokens(self._tables, cursor, suspects)
        for token in leaders:
            if token not in tried:
                spend(TOKEN_WORK * len(cursor.frames))
                after = cursor.feed(self._tables.pieces[token])
                tried[token] = after is None or after.ending() is None
        return np.array([tried[token] for token in leaders])[groups]

    def _doubts_all(self, cursor: SchemaCursor) -> bool:
        if isinstance(cursor, InQuotes) and cursor.pending[:1] not in b"\\" and repeats_ahead(cursor):
            return True  # few tokens can finish a character
        if isinstance(cursor, InWord) and is_extreme(cursor.text):
            return True
        if not self._has_own_rules:
            return False
        if isinstance(cursor, InKey | InContainer) and any(frame.is_tight for frame in cursor.frames):
            return True
        return any(isinstance(shape, NumberShape) and is_beyond_grammar(shape) for shape, _ in cursor.options())

    def _suspects(self, cursor: SchemaCursor, mask: Mask) -> Iterator[Ids | Sequence[int]]:
        """What is surely dead it takes out of the mask at once."""
        tables, can_run_out = self._tables, any(itertools.starmap(_can_run_out, cursor.options()))
        yield from map(self._repeats.in_next_string, cursor.frames)
        if isinstance(cursor, InQuotes):
            dead, suspects = self._repeats.in_this_string(cursor)
            mask[list(dead)] = False
            yield suspects
            yield tables.crossing_after_string if can_run_out or self._doubts_crossings(cursor) else ()
            return
        yield tables.crossing if self._doubts_crossings(cursor) else ()
        if can_run_out:
            yield np.flatnonzero(mask & tables.non_digits)
            begun = cursor.text.decode() if isinstance(cursor, InWord) else ""
            words = [word.decode() for frame in cursor.frames for word in frame.seen if isinstance(word, bytes)]
            yield tables.split.on_the_way_to(missing_from(begun, words))

    def _doubts_crossings(self, cursor: SchemaCursor) -> bool:
        """One token can leave a string, close a container and begin a number, so a rule there matters here."""
        frames = cursor.frames if self._has_wide_objects else ()
        while frames and not any(map(_is_nearly_full, frames)):
            frames = list({parent for frame in frames for parent in frame.parents})
        return self._has_own_rules or bool(frames)


def _has_own_rule(shape: Shape) -> bool:
    if isinstance(shape, ObjectShape):
        kinds = [keys for keys, node in shape.unlisted if node.shortest]
        is_past_counting = shape.order == "any" and len(shape.needed) > KEY_BITS
        return shape.counted or is_past_counting or (bool(kinds) and all(keys.is_scarce for keys in kinds))
    return isinstance(shape, NumberShape) and is_beyond_grammar(shape)


def _is_nearly_full(frame: Frame) -> bool:
    shape = frame.shape
    return isinstance(shape, ObjectShape) and shape.is_wide and frame.count + 1 >= len(shape.usable)


def _is_oddly_spelt(cursor: SchemaCursor) -> bool:
    if type(cursor) is InWord:
        return is_extreme(cursor.text)
    return type(cursor) is InKey and (cursor.disguised or bool(cursor.pending))


def _can_run_out(shape: Shape, frame: Frame) -> bool:
    """Whether a comma, or a value's first character, may already lead to nothing but repeats."""
    if not frame.unique:
        return False
    if isinstance(shape, EnumShape):
        return bool(shape.words) or len(shape.strings) <= len(frame.seen) + 1
    return shape.is_scarce if isinstance(shape, StringShape) else isinstance(shape, NumberShape)
