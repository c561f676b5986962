"""Doing the cursor's work once: for tokens that lead to the same ending, and for places that are alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from safedecode._base.adjustment import Ids
from safedecode._schema.compile.shapes import EnumShape, StringShape
from safedecode._schema.compile.work import spend
from safedecode._schema.follow.cursor import InQuotes, SchemaCursor
from safedecode._schema.follow.states import InKey, InString
from safedecode._schema.follow.tokens import TokenTables

T = TypeVar("T")

TOKEN_WORK = 20  # of trying one token in one reading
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
    """Equal for cursors from which each token leads to the same ending."""
    if not isinstance(cursor, InString | InKey):
        return cursor
    text = cursor.text if cursor.text is not None and (len(cursor.text) < _FILLER_LENGTH or cursor.targets()) else None
    if isinstance(cursor, InString):
        return cursor.readings, text, cursor.length if _length_matters(cursor) else None, cursor.pending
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
    shapes = [reading.shape for reading in cursor.readings if isinstance(reading.shape, StringShape)]
    # With one reading and no pattern, the grammar alone sees to `maxLength`.
    capped = len(cursor.readings) > 1 or cursor.fixed
    rooms = (shape.most - cursor.length - shape.way_out for shape in shapes if capped and shape.most is not None)
    return any(cursor.length < shape.least for shape in shapes) or any(room < _LONGEST_TOKEN for room in rooms)
