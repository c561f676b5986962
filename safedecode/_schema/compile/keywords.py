"""The shapes that a schema's own keywords describe, and their intersections and unions."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, TypeVar

from .patterns import FORMATS, read_pattern
from .shapes import ArrayShape, EnumShape, Node, NumberShape, ObjectShape, SchemaGap, Shape, StringShape, exactly, spell
from .work import spend

TYPES = ("null", "boolean", "number", "string", "array", "object")

# The node for a value that must fit all the given schemas.
NodeOf = Callable[..., Node]

_INTERSECTION_WORK = 3
_PART_WORK = 5

T = TypeVar("T")
Sized = StringShape | ArrayShape | ObjectShape
# The node for a value that must fit all the given nodes.
Join = Callable[..., Node]


def own_shapes(schema: dict[str, Any], pointer: str, node_of: NodeOf) -> Iterator[Shape]:
    named = types_of(schema)
    words: tuple[bool | None, ...] = ()
    if "null" in named:
        words += (None,)
    if "boolean" in named:
        words += (True, False)
    if words:
        yield EnumShape(words)
    if "number" in named or "integer" in named:
        yield _number(schema, pointer, integer="number" not in named)
    if "string" in named:
        yield _text(schema, pointer)
    if "array" in named:
        yield _array(schema, pointer, node_of)
    if "object" in named:
        yield _object(schema, pointer, node_of)


def types_of(schema: dict[str, Any]) -> list[str]:
    named = schema.get("type", TYPES)
    return [named] if isinstance(named, str) else list(named)


def constant_shapes(values: list[Any], node_of: NodeOf) -> Iterator[Shape]:
    if scalars := tuple(value for value in values if not isinstance(value, list | dict)):
        yield EnumShape(scalars)
    for value in values:
        if isinstance(value, list):
            items = tuple(node_of({"const": item}) for item in value)
            yield ArrayShape(node_of(False), items, least=len(items))
        elif isinstance(value, dict):
            members = tuple((name, node_of({"const": item})) for name, item in value.items())
            yield ObjectShape(node_of(False), members, required=tuple(value))


def gap(pointer: str, keyword: str) -> SchemaGap:
    return SchemaGap(f"{pointer}/{keyword}", keyword)


def _gaps(pointer: str, **unenforced: object) -> frozenset[SchemaGap]:
    return frozenset(gap(pointer, keyword) for keyword, present in unenforced.items() if present)


def _size(schema: dict[str, Any], keyword: str) -> int | None:
    return int(schema[keyword]) if keyword in schema else None


def _bounds(schema: dict[str, Any], closed: str, exclusive: str) -> Iterator[tuple[Fraction, bool]]:
    """Yields each bound on one side of a number, and whether it is exclusive.

    Draft 4 marks a bound as exclusive with a flag; later drafts give it a keyword of its own.
    """
    if closed in schema:
        yield exactly(schema[closed]), schema.get(exclusive) is True
    if not isinstance(schema.get(exclusive, False), bool):
        yield exactly(schema[exclusive]), True


def _tightest_high(bounds: Iterable[tuple[Fraction, bool]]) -> tuple[Fraction, bool] | None:
    return min(bounds, key=lambda bound: (bound[0], not bound[1]), default=None)


def _number(schema: dict[str, Any], pointer: str, integer: bool) -> NumberShape:
    step = exactly(schema["multipleOf"]) if "multipleOf" in schema else None
    low = max(_bounds(schema, "minimum", "exclusiveMinimum"), default=None)
    high = _tightest_high(_bounds(schema, "maximum", "exclusiveMaximum"))
    # A step such as 0.01 is kept in decimal, where validators that divide in binary will disagree.
    inexact = step is not None and step != Fraction(schema["multipleOf"])
    is_decimal = schema.get("format") == "decimal"
    return NumberShape(integer, low, high, step, is_decimal, gaps=_gaps(pointer, multipleOf=inexact))


def _text(schema: dict[str, Any], pointer: str) -> StringShape:
    patterns = [read_pattern(schema["pattern"])] if "pattern" in schema else []
    if schema.get("format") in FORMATS:
        patterns.append(read_pattern(FORMATS[schema["format"]]))
    gaps = _gaps(pointer, pattern=not all(pattern.exact for pattern in patterns))
    return StringShape(_size(schema, "minLength") or 0, _size(schema, "maxLength"), tuple(patterns), gaps=gaps)


def _array(schema: dict[str, Any], pointer: str, node_of: NodeOf) -> ArrayShape:
    prefix = schema.get("prefixItems", [])
    rest = schema.get("items", True)
    if isinstance(rest, list):
        prefix = rest
        rest = schema.get("additionalItems", True)
    contained = int(schema.get("minContains", 1)) if "contains" in schema else 0
    return ArrayShape(
        node_of(rest),
        tuple(map(node_of, prefix)),
        max(_size(schema, "minItems") or 0, contained),
        _size(schema, "maxItems"),
        gap(pointer, "uniqueItems") if schema.get("uniqueItems") else None,
        gaps=_gaps(pointer, contains=contained or ("contains" in schema and "maxContains" in schema)),
    )


def _object(schema: dict[str, Any], pointer: str, node_of: NodeOf) -> ObjectShape:
    # A key that misses a pattern falls to `additionalProperties`, so these must match just as `re` does.
    sources = schema.get("patternProperties", {})
    patterns = [(read_pattern(source, unicode=True), value) for source, value in sources.items()]
    listed = [
        (name, node_of(own, *(value for pattern, value in patterns if pattern.matches(name))))
        for name, own in schema.get("properties", {}).items()
    ]
    return ObjectShape(
        node_of(schema.get("additionalProperties", True)),
        tuple(listed),
        tuple((pattern, node_of(value)) for pattern, value in patterns),
        tuple(schema.get("required", ())),
        _size(schema, "minProperties") or 0,
        _size(schema, "maxProperties"),
        (node_of(schema["propertyNames"]),) if "propertyNames" in schema else (),
        _gaps(pointer, patternProperties=patterns, propertyNames="propertyNames" in schema),
        gaps=_gaps(pointer, patternProperties=not all(pattern.exact for pattern, _ in patterns)),
    )


def intersect(a: Shape, b: Shape, join: Join) -> Shape | None:
    """The values that have both shapes; None if there are plainly none."""
    both: Shape
    spend(sum(map(_work, (a, b)), _INTERSECTION_WORK))
    if isinstance(a, EnumShape):
        both = EnumShape(tuple(filter(b.has_value, a.values)))
    elif isinstance(b, EnumShape):
        both = EnumShape(tuple(filter(a.has_value, b.values)))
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
    return both.with_gaps(a.gaps | b.gaps)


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


def member(shape: ObjectShape, name: str, join: Join) -> Node:
    """The node for the value of a key."""
    if name in shape.positions:
        return shape.listed[shape.positions[name]][1]
    matching = [node for pattern, node in shape.patterns if pattern.matches(name)]
    return join(*matching) if matching else shape.other


def _work(shape: Shape) -> int:
    return _PART_WORK * len(shape.values if isinstance(shape, EnumShape) else shape.children)


def _distinct(items: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def _sizes(a: Sized, b: Sized) -> tuple[int, int | None]:
    return max(a.least, b.least), min((most for most in (a.most, b.most) if most is not None), default=None)


def _numbers(a: NumberShape, b: NumberShape) -> NumberShape:
    step = a.step or b.step
    if a.step and b.step:
        numerator = math.lcm(a.step.numerator, b.step.numerator)
        step = Fraction(numerator, math.gcd(a.step.denominator, b.step.denominator))
    low = max(filter(None, (a.low, b.low)), default=None)
    high = _tightest_high(filter(None, (a.high, b.high)))
    return NumberShape(a.integer or b.integer, low, high, step, a.decimal or b.decimal)


def _objects(a: ObjectShape, b: ObjectShape, join: Join) -> ObjectShape:
    names = {**a.positions, **b.positions}
    ours = dict(a.patterns)
    theirs = dict(b.patterns)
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
        low = shape.low
        high = shape.high
        return bool(low and high and (low[0] >= high[0] if low[1] or high[1] else low[0] > high[0]))
    return shape.most is not None and shape.least > shape.most
