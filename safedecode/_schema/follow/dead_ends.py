"""The tokens that the grammar lets through, and after which no valid document is left.

The grammar does not know of repeated keys and items, counts of keys, keys past the 64th, or some bounds and steps of
numbers. The cursor knows all that, but is far too slow to try a whole vocabulary on. So each rule names its suspects.
"""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from safedecode._base import Ids, Mask
from ..compile.graph import Graph
from ..compile.shapes import KEY_BITS, ArrayShape, EnumShape, NumberShape, ObjectShape, Shape, StringShape, escape
from ..compile.shortest import Frame, is_beyond_grammar, is_extreme
from ..compile.work import spend
from .closing import TOKEN_WORK, cache_key, group_tokens, recent
from .cursor import InContainer, InKey, InQuotes, InString, InWord, SchemaCursor, missing_from
from .tokens import PLAIN, TokenTables, rest_of

_keeps_track = operator.attrgetter("keeps_track")


class DeadEnds:
    """For one generation. What it remembers is only a cache, so forks share it."""

    def __init__(self, graph: Graph, tables: TokenTables) -> None:
        self._tables = tables
        self._repeats = Repeats(tables)
        shapes = [shape for node in graph.nodes for shape in node.shapes]
        self._has_own_rules = any(map(_has_own_rule, shapes))
        self._has_wide_objects = any(isinstance(shape, ObjectShape) and shape.is_wide for shape in shapes)
        self._is_plain = not (self._has_own_rules or self._has_wide_objects)
        self._tried: dict[Hashable, dict[int, bool]] = {}

    def remove(self, cursor: SchemaCursor, mask: Mask) -> None:
        """Takes the dead ends out of `mask`, in place."""
        if self._is_plain and not (any(map(_keeps_track, cursor.frames)) or _is_oddly_spelt(cursor)):
            return
        if self._suspects_all(cursor):
            suspects = np.flatnonzero(mask)
        else:
            suspects = np.concatenate([np.asarray(tokens, np.intp) for tokens in self._suspects(cursor, mask)])
            suspects = suspects[mask[suspects]]
        if len(suspects):
            mask[suspects[self._are_dead(cursor, suspects)]] = False

    def _are_dead(self, cursor: SchemaCursor, suspects: Ids) -> Mask:
        """For each suspect, whether no valid ending is left after it."""
        tried = recent(self._tried, cache_key(cursor), dict)
        leaders, groups = group_tokens(self._tables, cursor, suspects)
        for token in leaders:
            if token not in tried:
                spend(TOKEN_WORK * len(cursor.frames))
                after = cursor.feed(self._tables.pieces[token])
                tried[token] = after is None or after.ending() is None
        return np.array([tried[token] for token in leaders])[groups]

    def _suspects_all(self, cursor: SchemaCursor) -> bool:
        """Whether every token of the mask has to be tried here."""
        if isinstance(cursor, InQuotes) and cursor.pending[:1] not in b"\\" and _repeats_ahead(cursor):
            return True  # few tokens can finish a character
        if isinstance(cursor, InWord) and is_extreme(cursor.text):
            return True
        if not self._has_own_rules:
            return False
        if isinstance(cursor, InKey | InContainer) and any(frame.is_tight for frame in cursor.frames):
            return True
        return any(isinstance(shape, NumberShape) and is_beyond_grammar(shape) for shape, _ in cursor.options())

    def _suspects(self, cursor: SchemaCursor, mask: Mask) -> Iterator[Ids | Sequence[int]]:
        """Yields the tokens that have to be tried here. Those that are surely dead it takes out of the mask at once."""
        tables = self._tables
        can_run_out = any(itertools.starmap(_can_run_out, cursor.options()))
        yield from map(self._repeats.in_next_string, cursor.frames)
        if isinstance(cursor, InQuotes):
            dead, suspects = self._repeats.in_this_string(cursor)
            mask[list(dead)] = False
            yield suspects
            yield tables.crossing_after_string if can_run_out or self._suspects_crossings(cursor) else ()
            return
        yield tables.crossing if self._suspects_crossings(cursor) else ()
        if can_run_out:
            yield np.flatnonzero(mask & tables.non_digits)
            begun = cursor.text.decode() if isinstance(cursor, InWord) else ""
            words = [word.decode() for frame in cursor.frames for word in frame.seen if isinstance(word, bytes)]
            yield tables.split.on_the_way_to(missing_from(begun, words))

    def _suspects_crossings(self, cursor: SchemaCursor) -> bool:
        """Whether the tokens that reach past the current value have to be tried.

        One token can leave a string, close a container and begin a number, so a rule there matters here.
        """
        frames = cursor.frames if self._has_wide_objects else ()
        while frames and not any(map(_is_nearly_full, frames)):
            frames = list({parent for frame in frames for parent in frame.parents})
        return self._has_own_rules or bool(frames)


def _has_own_rule(shape: Shape) -> bool:
    """Whether the shape has a rule that the grammar does not enforce."""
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


class Found(NamedTuple):
    dead: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()


class Repeats:
    """The tokens that would repeat a key, or a string of a unique array, or leave no other way to go on.

    They are looked up from the strings already used, in tables of the vocabulary, so few tokens are ever tried.
    """

    def __init__(self, tables: TokenTables) -> None:
        self._tables = tables
        self._by_container: dict[Hashable, list[int]] = {}
        self._by_text: dict[Hashable, list[tuple[frozenset[str | bytes], Found]]] = {}

    def in_next_string(self, frame: Frame) -> list[int]:
        """Suspects that hold a whole string which the container has already, or open one that may have to be."""

        def find() -> list[int]:
            whole = self._tables.by_inner_string
            tokens = [token for text in frame.seen.intersection(whole) for token in whole[text]]
            return tokens + self._opening(frame, frame.seen)

        return recent(self._by_container, (frame.shape, frame.seen), find) if frame.seen else []

    def in_this_string(self, cursor: InQuotes) -> Found:
        """The tokens that would, or might, make the open string a repeat."""
        if cursor.pending:
            return Found((), tuple(self._tables.split.on_the_way_to(_after_escape(cursor))))
        is_one_item = isinstance(cursor, InString) and len(cursor.candidates) == 1
        dead, suspects = self._among_items(cursor) if is_one_item else self._leading_to(cursor, _repeats_ahead(cursor))
        for frame in cursor.frames:
            if frame.unique and cursor.text:  # `","a` ends "a", and begins it again
                suspects += tuple(self._opening(frame, [cursor.text]))
        return Found(dead, suspects)

    def _among_items(self, cursor: InQuotes) -> Found:
        """The dead and the suspect tokens for a string that must differ from the earlier items of its array.

        A further item can use up only beginnings of itself, so what was found for the earlier ones stands.
        """
        ((shape, frame),) = cursor.options()
        text = cursor.text or ""
        if len(rests := _repeats_ahead(cursor)) <= 1:
            return self._leading_to(cursor, rests)
        last = recent(self._by_text, (shape, text), list)
        earlier, found = last[0] if last and last[0][0] <= frame.seen else (frozenset(), Found())
        more = self._leading_to(cursor, missing_from(text, frame.seen - earlier))
        last[:] = [(frame.seen, Found(found.dead + more.dead, found.suspects + more.suspects))]
        return last[0][1]

    def _leading_to(self, cursor: InQuotes, rests: list[str]) -> Found:
        """The dead and the suspect tokens on the way to the used strings, of which `rests` are still missing.

        It walks back from each string, over those beginnings of it that lead to no other.
        """
        tables = self._tables
        dead: list[int] = []
        suspects: list[int] = []
        is_endless = rests and any(kind.endless for frame in cursor.frames for kind in _next_strings(frame))
        for rest in rests:
            if rest in tables.by_last_text and not cursor.may_end_with(rest):
                dead += tables.by_last_text[rest]
            for size in () if is_endless else range(len(rest), 0, -1):
                if cursor.may_go_on_with(rest[:size]):
                    break
                dead += tables.split.by_head.get(rest[:size], ())
                if rest[size - 1] not in PLAIN:  # a token may stop halfway through that character
                    halves = tables.split.unfinished.get(rest[: size - 1], ())
                    whole = escape(rest[:size])
                    suspects += (token for token in halves if whole.startswith(tables.pieces[token]))
        return Found(tuple(dead), tuple(suspects))

    def _opening(self, frame: Frame, texts: Iterable[str | bytes]) -> list[int]:
        """The tokens that end in a quote and a beginning of one of the texts, unless it surely leads to another."""
        opened = self._tables.by_opened_string
        kinds = _next_strings(frame)
        if any(kind.endless for kind in kinds):
            return []
        used = frame.seen.union(texts, frame.used_keys)
        beginnings = (itertools.accumulate(text) for text in texts if isinstance(text, str))
        heads = {head for growing in beginnings for head in itertools.takewhile(opened.__contains__, growing)}
        doubtful = (head for head in heads if opened[head] and not any(kind.has_fresh(head, used) for kind in kinds))
        return [token for head in doubtful for token in opened[head]]


def _repeats_ahead(cursor: InQuotes) -> list[str]:
    """What is missing from each string that this one must not become."""
    if not isinstance(cursor, InKey):
        return [] if cursor.text is None else missing_from(cursor.text, *(frame.used for frame in cursor.frames))
    is_disguised = cursor.disguised or cursor.pending.startswith(b"\\u")
    return missing_from(cursor.text, *(frame.used_keys if is_disguised else frame.seen for frame in cursor.frames))


def _after_escape(cursor: InQuotes) -> Iterator[str]:
    """Yields `_repeats_ahead` as they would have to be written, once an escape has begun."""
    for rest in _repeats_ahead(cursor):
        # No token takes a lone backslash all the way to a plain character, as `u0061` would.
        is_reachable = rest and (cursor.pending != b"\\" or rest[0] not in PLAIN)
        if is_reachable and (way := rest_of(ord(rest[0]), cursor.pending)):
            yield from (case(way.decode()) + rest[1:] for case in (str.lower, str.upper))


def _next_strings(frame: Frame) -> Sequence[EnumShape | StringShape]:
    """Some of what a container's next key or item can be."""
    if not isinstance(frame.shape, ArrayShape):
        return frame.unlisted_keys
    shapes = () if frame.shape.prefix else frame.shape.rest.shapes
    return [shape for shape in shapes if isinstance(shape, EnumShape | StringShape)]
