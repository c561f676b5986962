"""`oneOf`: keeping each branch apart from the others, or noting a gap where they may overlap."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from safedecode._base.errors import SchemaError
from safedecode._schema.compile.automaton import START
from safedecode._schema.compile.formats import format_name
from safedecode._schema.compile.intersect import MAX_ALTERNATIVES, Shapes, intersect, loosely, member, union, with_gaps
from safedecode._schema.compile.shapes import ArrayShape, EnumShape, Node, ObjectShape, SchemaGap, Shape, StringShape
from safedecode._schema.compile.spelling import Constant

if TYPE_CHECKING:
    from safedecode._schema.compile.rewrite import Rewriter

_TAGS_FOR_ONE_INTERSECTION = 10
_TELLING_DEPTH = 3  # how far into two containers to look for a difference


class CycleError(SchemaError):
    """A subschema was needed in order to work itself out."""


class OneOf:
    def __init__(self, rewriter: Rewriter, origin: SchemaGap) -> None:
        self._rewriter, self._origin = rewriter, origin

    def exclusive(self, branches: list[Shapes]) -> Iterator[Shape]:
        """The values of just one branch. Constants and tags are compared in bulk: there may be thousands."""
        shapes = [(index, shape, self._tags(shape)) for index, branch in enumerate(branches) for shape in branch]
        choices = [shape for _, shape, _ in shapes if isinstance(shape, EnumShape)]
        others = [entry for entry in shapes if not isinstance(entry[1], EnumShape)]
        constants = union(choices)
        for choice in constants:
            repeats = isinstance(choice, EnumShape) and len(choice.values) < sum(len(c.values) for c in choices)
            overlaps = repeats or not all(self._disjoint(choice, shape, 0) for _, shape, _ in others)
            yield with_gaps(choice, [self._origin] * overlaps)
        for index, shape, tags in others:
            self._rewriter.count(len(others) // _TAGS_FOR_ONE_INTERSECTION)
            rivals = (rival for n, rival, theirs in others if n != index and not _differ(tags, theirs))
            parts: Shapes = (shape,)
            for rival in (*constants, *rivals):
                parts = union(kept for part in parts for kept in self._apart(part, rival))
                if len(parts) > MAX_ALTERNATIVES:
                    parts = loosely([shape], self._origin)
                    break
            yield from parts

    def _tags(self, shape: Shape) -> dict[str, Constant]:
        """The required keys that have a constant value."""
        tags: dict[str, Constant] = {}
        if not isinstance(shape, ObjectShape):
            return tags
        for name in shape.required:
            with contextlib.suppress(CycleError):
                match self._rewriter.open(member(shape, name, self._rewriter.join)):
                    case [EnumShape(values=[value])]:
                        tags[name] = value
        return tags

    def _apart(self, shape: Shape, rival: Shape) -> Iterable[Shape]:
        """`shape` without `rival`. One object is told from another by lacking a key that the other needs."""
        if self._disjoint(shape, rival, _TELLING_DEPTH):
            return [shape]
        if isinstance(shape, ObjectShape) and isinstance(rival, ObjectShape):
            telling = [name for name in rival.required if name not in shape.required]
            lacking = tuple(ObjectShape(self._rewriter.anything, ((name, self._rewriter.nothing),)) for name in telling)
            if lacking:
                return self._rewriter.narrow((shape,), lacking, self._origin)
        return [with_gaps(shape, [self._origin])]

    def _disjoint(self, a: Shape, b: Shape, depth: int) -> bool:
        self._rewriter.count(1)
        if isinstance(a, ObjectShape) and isinstance(b, ObjectShape):
            pairs = (
                (member(a, key, self._rewriter.join), member(b, key, self._rewriter.join))
                for key in a.required + b.required
            )
            return any(self._disjoint_nodes(ours, theirs, depth) for ours, theirs in pairs)
        both = intersect(_without_format(a), _without_format(b), self._rewriter.join)
        if isinstance(a, ArrayShape) and isinstance(b, ArrayShape) and isinstance(both, ArrayShape):
            needed = range(min(both.least, len(both.prefix) + 1))
            return any(self._disjoint_nodes(a.item(n), b.item(n), depth) for n in needed)
        return both is None or (isinstance(both, StringShape) and both.finish(START, 0) is None)

    def _disjoint_nodes(self, a: Node, b: Node, depth: int) -> bool:
        try:
            pairs = [(ours, theirs) for ours in self._rewriter.open(a) for theirs in self._rewriter.open(b)]
        except CycleError:
            return False
        return not pairs or (depth > 0 and all(self._disjoint(*pair, depth - 1) for pair in pairs))


def _without_format(shape: Shape) -> Shape:
    """To a validator `format` is an annotation, and tells no two branches apart."""
    if not (isinstance(shape, StringShape) and shape.patterns):
        return shape
    return dataclasses.replace(shape, patterns=tuple(p for p in shape.patterns if not format_name(p)))


def _differ(ours: dict[str, Constant], theirs: dict[str, Constant]) -> bool:
    return any(theirs.get(name, value) != value for name, value in ours.items())
