"""The shapes of the values that fail a schema, for `not` and `if`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safedecode._schema.compile.intersect import loosely, with_gaps
from safedecode._schema.compile.keywords import TYPES, types_of
from safedecode._schema.compile.shapes import NumberShape, ObjectShape, SchemaGap, Shape

if TYPE_CHECKING:
    from safedecode._schema.compile.rewrite import Rewriter

# For a keyword that sets a limit: the type it concerns, the keyword for the other side, and the offset.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
# These fail only along with another keyword, or never.
_DEPENDENT = ("format", "then", "else", "minContains", "maxContains")
_TYPE_NAMES = {str: "string", int: "number", float: "number", list: "array", dict: "object", bool: "boolean"}


def failing(rewriter: Rewriter, written: dict[str, Any], origin: SchemaGap) -> Iterator[Shape]:
    """A schema fails when any one of its keywords does."""
    schema = rewriter.schema.in_force(written)
    for keyword, value in schema.items():
        if keyword == "$ref":
            yield from rewriter.shapes(rewriter.schema.target(written, keyword), origin)
        elif keyword == "type":
            named = types_of(schema)
            for shape in rewriter.shapes({"type": [name for name in TYPES if name not in named]}):
                yield with_gaps(shape, [origin] * ("integer" in named and isinstance(shape, NumberShape)))
        elif keyword in ("const", "enum"):
            hit = {_TYPE_NAMES.get(type(v), "null") for v in (value if keyword == "enum" else [value])}
            yield from rewriter.shapes({"type": [name for name in TYPES if name not in hit]})
            yield from loosely(rewriter.shapes({"type": sorted(hit)}), origin)
        elif keyword == "required":
            yield from (ObjectShape(rewriter.anything, ((name, rewriter.nothing),)) for name in value)
        elif keyword == "properties":
            for name, part in value.items():
                wrong = rewriter.node_against([part], origin)
                yield ObjectShape(rewriter.anything, ((name, wrong),), required=(name,))
        elif keyword == "not":
            yield from rewriter.shapes(value)
        elif keyword == "allOf":
            yield from (shape for part in value for shape in rewriter.shapes(part, origin))
        elif keyword == "anyOf":
            yield from rewriter.open(rewriter.node_against(value, origin))
        elif keyword in _OPPOSITES:
            kind, opposite, offset = _OPPOSITES[keyword]
            yield from rewriter.shapes(not isinstance(value, bool) and {"type": kind, opposite: value + offset})
        elif keyword not in _DEPENDENT:
            yield from loosely(rewriter.every, origin)
