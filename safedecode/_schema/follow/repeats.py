"""The tokens that would repeat a key, or a string of a unique array, or leave no other way to go on.

They are found from the strings that are taken, through tables of the vocabulary, so few tokens are ever looked at.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from safedecode._schema.compile.frames import Frame
from safedecode._schema.compile.shapes import ArrayShape, EnumShape, StringShape
from safedecode._schema.compile.spelling import escape
from safedecode._schema.follow.cursor import InQuotes, missing_from
from safedecode._schema.follow.escapes import PLAIN, rest_of
from safedecode._schema.follow.groups import recent
from safedecode._schema.follow.states import InKey, InString
from safedecode._schema.follow.tokens import TokenTables


class Found(NamedTuple):
    dead: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()


class Repeats:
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
        if cursor.pending:
            return Found((), tuple(self._tables.split.on_the_way_to(_after_escape(cursor))))
        is_one_item = isinstance(cursor, InString) and len(cursor.readings) == 1
        dead, suspects = self._among_items(cursor) if is_one_item else self._leading_to(cursor, repeats_ahead(cursor))
        for frame in cursor.frames:
            if frame.unique and cursor.text:  # `","a` ends "a", and begins it again
                suspects += tuple(self._opening(frame, [cursor.text]))
        return Found(dead, suspects)

    def _among_items(self, cursor: InQuotes) -> Found:
        """A further item can use up only beginnings of itself, so what was found for the earlier ones stands."""
        ((shape, frame),), text = cursor.options(), cursor.text or ""
        if len(rests := repeats_ahead(cursor)) <= 1:
            return self._leading_to(cursor, rests)
        last = recent(self._by_text, (shape, text), list)
        earlier, found = last[0] if last and last[0][0] <= frame.seen else (frozenset(), Found())
        more = self._leading_to(cursor, missing_from(text, frame.seen - earlier))
        last[:] = [(frame.seen, Found(found.dead + more.dead, found.suspects + more.suspects))]
        return last[0][1]

    def _leading_to(self, cursor: InQuotes, rests: list[str]) -> Found:
        """Walks back from each string that is taken, over those beginnings of it that lead to no other."""
        tables, dead, suspects = self._tables, list[int](), list[int]()
        is_endless = rests and any(kind.endless for frame in cursor.frames for kind in _next_strings(frame))
        for rest in rests:
            if rest in tables.by_last_text and not cursor.may_end_with(rest):
                dead += tables.by_last_text[rest]
            for size in () if is_endless else range(len(rest), 0, -1):
                if cursor.may_go_on_with(rest[:size]):
                    break
                dead += tables.split.by_head.get(rest[:size], ())
                if rest[size - 1] not in PLAIN:  # a token may stop halfway through that character
                    halves, whole = tables.split.unfinished.get(rest[: size - 1], ()), escape(rest[:size])
                    suspects += (token for token in halves if whole.startswith(tables.pieces[token]))
        return Found(tuple(dead), tuple(suspects))

    def _opening(self, frame: Frame, texts: Iterable[str | bytes]) -> list[int]:
        """The tokens that end in a quote and a beginning of one of the texts, unless it surely leads to another."""
        opened, kinds = self._tables.by_opened_string, _next_strings(frame)
        if any(kind.endless for kind in kinds):
            return []
        taken = frame.seen.union(texts, frame.used_keys)
        beginnings = (itertools.accumulate(text) for text in texts if isinstance(text, str))
        heads = {head for growing in beginnings for head in itertools.takewhile(opened.__contains__, growing)}
        doubtful = (head for head in heads if opened[head] and not any(kind.has_fresh(head, taken) for kind in kinds))
        return [token for head in doubtful for token in opened[head]]


def repeats_ahead(cursor: InQuotes) -> list[str]:
    """What is missing from each string that this one must not become."""
    if not isinstance(cursor, InKey):
        return [] if cursor.text is None else missing_from(cursor.text, *(frame.taken for frame in cursor.frames))
    is_disguised = cursor.disguised or cursor.pending.startswith(b"\\u")
    return missing_from(cursor.text, *(frame.used_keys if is_disguised else frame.seen for frame in cursor.frames))


def _after_escape(cursor: InQuotes) -> Iterator[str]:
    """`repeats_ahead` as they would have to be written, once an escape has begun."""
    for rest in repeats_ahead(cursor):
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
