"""The shapes that a schema's own keywords describe, before its applicators are taken into account."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from safedecode._schema.compile.formats import FORMATS, format_pattern
from safedecode._schema.compile.patterns import read_pattern
from safedecode._schema.compile.shapes import (
    ArrayShape,
    EnumShape,
    Node,
    NumberShape,
    ObjectShape,
    SchemaGap,
    Shape,
    StringShape,
)
from safedecode._schema.compile.spelling import exactly

TYPES = ("null", "boolean", "number", "string", "array", "object")

# The node for a value that must fit all the given schemas.
NodeOf = Callable[..., Node]


def own_shapes(schema: dict[str, Any], pointer: str, node_of: NodeOf) -> Iterator[Shape]:
    named = types_of(schema)
    words = (None,) * ("null" in named) + (True, False) * ("boolean" in named)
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
    """Draft 4 marks a bound as exclusive with a flag; later drafts give it a keyword of its own."""
    if closed in schema:
        yield exactly(schema[closed]), schema.get(exclusive) is True
    if not isinstance(schema.get(exclusive, False), bool):
        yield exactly(schema[exclusive]), True


def tightest_high(bounds: list[tuple[Fraction, bool]]) -> tuple[Fraction, bool] | None:
    return min(bounds, key=lambda bound: (bound[0], not bound[1]), default=None)


def _number(schema: dict[str, Any], pointer: str, integer: bool) -> NumberShape:
    step = exactly(schema["multipleOf"]) if "multipleOf" in schema else None
    low = max(_bounds(schema, "minimum", "exclusiveMinimum"), default=None)
    high = tightest_high(list(_bounds(schema, "maximum", "exclusiveMaximum")))
    # A step such as 0.01 is kept in decimal, where validators that divide in binary will disagree.
    inexact = step is not None and step != Fraction(schema["multipleOf"])
    return NumberShape(integer, low, high, step, gaps=_gaps(pointer, multipleOf=inexact))


def _text(schema: dict[str, Any], pointer: str) -> StringShape:
    patterns = [read_pattern(schema["pattern"])] if "pattern" in schema else []
    if schema.get("format") in FORMATS:
        patterns.append(format_pattern(schema["format"]))
    gaps = _gaps(pointer, pattern=not all(pattern.exact for pattern in patterns))
    return StringShape(_size(schema, "minLength") or 0, _size(schema, "maxLength"), tuple(patterns), gaps=gaps)


def _array(schema: dict[str, Any], pointer: str, node_of: NodeOf) -> ArrayShape:
    prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
    if isinstance(rest, list):
        prefix, rest = rest, schema.get("additionalItems", True)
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
