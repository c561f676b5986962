"""`unevaluatedProperties` and `unevaluatedItems`: what a shape has evaluated, and the rule for all else."""

from __future__ import annotations

import dataclasses
from typing import Any

from safedecode._schema.compile.intersect import Join
from safedecode._schema.compile.keywords import NodeOf
from safedecode._schema.compile.shapes import ArrayShape, Evaluated, ObjectShape, Shape

EVERYTHING = Evaluated(everything=True)


def with_evaluated(shape: Shape, schema: dict[str, Any], node_of: NodeOf) -> Shape:
    """One of a schema's own shapes, with a note of what its keywords evaluate."""
    if isinstance(shape, ObjectShape):
        evaluated = EVERYTHING if "additionalProperties" in schema else Evaluated(keys=frozenset(shape.positions))
    elif isinstance(shape, ArrayShape):
        has_rest = ("additionalItems" if isinstance(schema.get("items"), list) else "items") in schema
        contained = (node_of(schema["contains"]),) if "contains" in schema else ()
        evaluated = EVERYTHING if has_rest else Evaluated(prefix=len(shape.prefix), contained=contained)
    else:
        return shape
    return dataclasses.replace(shape, evaluated=evaluated)


def with_unevaluated(shape: Shape, schema: dict[str, Any], node_of: NodeOf, join: Join, either: Join) -> Shape:
    """Applies the schema's rule, if it has one, to whatever the shape has not evaluated."""
    done = shape.evaluated
    if isinstance(shape, ObjectShape) and "unevaluatedProperties" in schema and not done.everything:
        rule = node_of(schema["unevaluatedProperties"])
        left = {key for key in shape.positions.keys() - done.keys if not any(p.matches(key) for p, _ in shape.patterns)}
        listed = tuple((key, join(node, rule) if key in left else node) for key, node in shape.listed)
        return dataclasses.replace(shape, listed=listed, other=join(shape.other, rule), evaluated=EVERYTHING)
    if isinstance(shape, ArrayShape) and "unevaluatedItems" in schema and not done.everything:
        rule = either(node_of(schema["unevaluatedItems"]), *done.contained)
        prefix = shape.prefix[: done.prefix] + tuple(join(node, rule) for node in shape.prefix[done.prefix :])
        return dataclasses.replace(shape, prefix=prefix, rest=join(shape.rest, rule), evaluated=EVERYTHING)
    return shape
