"""Intersections and unions of shapes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import TypeVar

from safedecode._schema.compile.keywords import tightest_high
from safedecode._schema.compile.shapes import (
    ArrayShape,
    EnumShape,
    Node,
    NumberShape,
    ObjectShape,
    SchemaGap,
    Shape,
    StringShape,
    children,
)
from safedecode._schema.compile.spelling import Constant, spell
from safedecode._schema.compile.work import spend

MAX_ALTERNATIVES = 64
_INTERSECTION_WORK = 3
_PART_WORK = 5

T = TypeVar("T")
Shapes = tuple[Shape, ...]
# The node for a value that must fit all the given nodes.
Join = Callable[..., Node]


def intersect(a: Shape, b: Shape, join: Join) -> Shape | None:
    """The values that have both shapes; None if there are plainly none."""
    both: Shape
    spend(sum(map(_size, (a, b)), _INTERSECTION_WORK))
    if isinstance(a, EnumShape) or isinstance(b, EnumShape):
        both = EnumShape(_common_values(a, b) if isinstance(a, EnumShape) else _common_values(b, a))
    elif isinstance(a, StringShape) and isinstance(b, StringShape):
        both = StringShape(*_sizes(a, b), _distinct(a.patterns + b.patterns))
    elif isinstance(a, NumberShape) and isinstance(b, NumberShape):
        both = _numbers(a, b)
    elif isinstance(a, ArrayShape) and isinstance(b, ArrayShape):
        prefix = tuple(join(a.item(n), b.item(n)) for n in range(max(len(a.prefix), len(b.prefix))))
        both = ArrayShape(join(a.rest, b.rest), prefix, *_sizes(a, b), a.unique or b.unique)
    elif isinstance(a, ObjectShape) and isinstance(b, ObjectShape):
        both = _objects(a, b, join)
    else:
        return None
    if _is_empty(both):
        return None
    if isinstance(both, ArrayShape | ObjectShape) and (any(a.evaluated) or any(b.evaluated)):
        both = dataclasses.replace(both, evaluated=a.evaluated.plus(b.evaluated))
    return with_gaps(both, a.gaps | b.gaps)


def union(shapes: Iterable[Shape]) -> tuple[Shape, ...]:
    """The same values, with repeats dropped and choices gathered into one."""
    distinct: dict[object, Shape] = {}
    choices = []
    for shape in shapes:
        if isinstance(shape, EnumShape):
            choices.append(shape)
        else:
            distinct.setdefault(tuple(getattr(shape, f.name) for f in dataclasses.fields(shape)), shape)
    if len(choices) > 1:
        values = {spell(value): value for choice in choices for value in choice.values}
        choices = [EnumShape(tuple(values.values()), gaps=frozenset().union(*(c.gaps for c in choices)))]
    return (*choices, *distinct.values())


def with_gaps(shape: Shape, gaps: Iterable[SchemaGap]) -> Shape:
    gaps = shape.gaps.union(gaps)
    return shape if gaps == shape.gaps else dataclasses.replace(shape, gaps=gaps)


def loosely(shapes: Iterable[Shape], origin: SchemaGap) -> Shapes:
    return tuple(with_gaps(shape, [origin]) for shape in shapes)


def member(shape: ObjectShape, name: str, join: Join) -> Node:
    """The node for the value of a key."""
    if name in shape.positions:
        return shape.listed[shape.positions[name]][1]
    matching = [node for pattern, node in shape.patterns if pattern.matches(name)]
    return join(*matching) if matching else shape.other


def has_value(shape: Shape, value: Constant) -> bool:
    if isinstance(shape, EnumShape):
        return value in shape.strings if isinstance(value, str) else spell(value) in shape.words
    if isinstance(shape, StringShape) and isinstance(value, str):
        return shape.holds(len(value)) and all(p.matches(value) for p in shape.patterns)
    if isinstance(shape, NumberShape) and isinstance(value, int | float) and not isinstance(value, bool):
        return shape.holds(value)
    return False


def _size(shape: Shape) -> int:
    return _PART_WORK * len(shape.values if isinstance(shape, EnumShape) else children(shape))


def _common_values(choice: Shape, other: Shape) -> tuple[Constant, ...]:
    values = choice.values if isinstance(choice, EnumShape) else ()
    return tuple(value for value in values if has_value(other, value))


def _distinct(items: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def _sizes(
    a: StringShape | ArrayShape | ObjectShape, b: StringShape | ArrayShape | ObjectShape
) -> tuple[int, int | None]:
    return max(a.least, b.least), min((most for most in (a.most, b.most) if most is not None), default=None)


def _numbers(a: NumberShape, b: NumberShape) -> NumberShape:
    step = a.step or b.step
    if a.step and b.step:
        numerator = math.lcm(a.step.numerator, b.step.numerator)
        step = Fraction(numerator, math.gcd(a.step.denominator, b.step.denominator))
    low = max(filter(None, (a.low, b.low)), default=None)
    return NumberShape(a.integer or b.integer, low, tightest_high(list(filter(None, (a.high, b.high)))), step)


def _objects(a: ObjectShape, b: ObjectShape, join: Join) -> ObjectShape:
    names = {**a.positions, **b.positions}
    ours, theirs = dict(a.patterns), dict(b.patterns)
    return ObjectShape(
        join(a.other, b.other),
        tuple((name, join(member(a, name, join), member(b, name, join))) for name in names),
        tuple((key, join(ours.get(key, a.other), theirs.get(key, b.other))) for key in {**ours, **theirs}),
        _distinct(a.required + b.required),
        *_sizes(a, b),
        _distinct(a.names + b.names),
        a.origins | b.origins,
    )


def _is_empty(shape: Shape) -> bool:
    if isinstance(shape, EnumShape):
        return not shape.values
    if isinstance(shape, NumberShape):
        low, high = shape.low, shape.high
        return bool(low and high and (low[0] >= high[0] if low[1] or high[1] else low[0] > high[0]))
    return shape.most is not None and shape.least > shape.most
