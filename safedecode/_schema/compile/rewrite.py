"""Multiplies a schema's applicators out into unions of shapes.

A node stands for a set of terms (subschemas) that must all hold. Nodes are interned and opened on demand,
so recursive schemas come to an end. Where the result admits more than the schema does, it carries a `SchemaGap`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safedecode._base.errors import SchemaError
from safedecode._schema.compile.intersect import MAX_ALTERNATIVES, Shapes, intersect, loosely, member, union
from safedecode._schema.compile.keywords import constant_shapes, gap, own_shapes
from safedecode._schema.compile.negation import failing
from safedecode._schema.compile.one_of import CycleError, OneOf
from safedecode._schema.compile.shapes import EnumShape, Evaluated, Node, ObjectShape, SchemaGap, Shape
from safedecode._schema.compile.unevaluated import EVERYTHING, with_evaluated, with_unevaluated
from safedecode._schema.compile.work import spend
from safedecode._schema.compile.written import WrittenSchema

MAX_COMBINATIONS = 200_000
_COMBINATION_WORK = 5

# The final check's verdict on a subschema and a value.
Accepts = Callable[[Any, object], bool]


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    """A subschema that must hold, or, on behalf of the keyword `denied_by`, must fail."""

    schema: Any
    denied_by: SchemaGap | None
    annotated: bool  # it is within reach of `unevaluatedProperties` or `unevaluatedItems`


class Rewriter:
    def __init__(self, schema: WrittenSchema, accepts: Accepts, *, closed: bool) -> None:
        self.schema = schema
        self._accepts = accepts
        self._closed = closed
        self._terms: dict[tuple[int, SchemaGap | None, bool], _Term] = {}
        self._nodes: dict[frozenset[_Term], Node] = {}
        self._members: dict[Node, tuple[_Term, ...]] = {}
        self._expanded: dict[_Term, Shapes] = {}
        self._expanding: set[_Term] = set()
        self._opened: set[Node] = set()
        self._combinations = 0
        self.anything, self.nothing = self.node_of(True), self.node_of(False)
        self.every = union(own_shapes({}, "", self.node_of))

    def node_of(self, *schemas: Any) -> Node:
        return self._node(self._term(schema) for schema in schemas if schema not in (True, {}))

    def node_against(self, schemas: list[Any], origin: SchemaGap) -> Node:
        """The node for a value that fits none of the schemas."""
        return self._node(self._term(schema, origin) for schema in schemas)

    def join(self, *nodes: Node) -> Node:
        if self.nothing in nodes:
            return self.nothing
        return self._node(term for node in nodes for term in self._members[node])

    def pointer(self, node: Node) -> str | None:
        pointers = (self.schema.pointer(term.schema) for term in self._members[node])
        return next(filter(None, pointers), None)

    def open(self, node: Node) -> Shapes:
        if node not in self._opened:
            shapes = self.every
            for term in self._members[node]:
                origin = term.denied_by or SchemaGap(self.schema.pointer(term.schema), "allOf")
                shapes = self.narrow(shapes, self._expand(term), origin)
            node.shapes = tuple(self._sifted(shape, self._members[node]) for shape in shapes)
            self._opened.add(node)
        return node.shapes

    def _term(self, schema: Any, denied_by: SchemaGap | None = None, annotated: bool = False) -> _Term:
        return self._terms.setdefault((id(schema), denied_by, annotated), _Term(schema, denied_by, annotated))

    def _node(self, terms: Iterable[_Term]) -> Node:
        members = tuple(dict.fromkeys(terms))
        node = self._nodes.setdefault(frozenset(members), Node())
        self._members.setdefault(node, members)
        self.count(1)
        return node

    def count(self, combinations: int) -> None:
        spend(combinations * _COMBINATION_WORK)
        self._combinations += combinations
        if self._combinations > MAX_COMBINATIONS:
            raise SchemaError("the schema is too complex: its allOf, anyOf and oneOf combine in too many ways")

    def _sifted(self, shape: Shape, terms: tuple[_Term, ...]) -> Shape:
        """A finite choice has no need of gaps: the validator can try every value."""
        if not (isinstance(shape, EnumShape) and shape.gaps):
            return shape
        fits = self._accepts
        kept = (v for v in shape.values if all(fits(t.schema, v) == (t.denied_by is None) for t in terms))
        return EnumShape(tuple(kept))

    def shapes(self, schema: Any, denied_by: SchemaGap | None = None, annotated: bool = False) -> Shapes:
        return self._expand(self._term(schema, denied_by, annotated))

    def _expand(self, term: _Term) -> Shapes:
        if isinstance(term.schema, bool):
            return self.every if term.schema == (term.denied_by is None) else ()
        if term not in self._expanded:
            if term in self._expanding:
                pointer = self.schema.pointer(term.schema)
                raise CycleError(f"bad schema at {pointer!r}: it refers to itself without nesting a value")
            self._expanding.add(term)
            try:
                denied_by, schema = term.denied_by, term.schema
                shapes = failing(self, schema, denied_by) if denied_by else self._passing(schema, term.annotated)
                if denied_by:  # a subschema that fails evaluates nothing
                    shapes = (dataclasses.replace(s, evaluated=Evaluated()) if any(s.evaluated) else s for s in shapes)
                self._expanded[term] = union(shapes)
            finally:
                self._expanding.remove(term)
        return self._expanded[term]

    def narrow(self, ours: Shapes, theirs: Shapes, origin: SchemaGap) -> Shapes:
        """The intersection; if that has too many alternatives, `ours` with a gap."""
        if ours is self.every:
            return theirs
        self.count(len(ours) * len(theirs))
        met = (intersect(a, b, self.join) for a in ours for b in theirs)
        shapes = union(shape for shape in met if shape and not self._lacks_a_key(shape))
        if len(shapes) > max(MAX_ALTERNATIVES, len(ours), len(theirs)):
            return loosely(ours, origin)
        return shapes

    def _lacks_a_key(self, shape: Shape) -> bool:
        return isinstance(shape, ObjectShape) and any(
            member(shape, name, self.join) is self.nothing for name in shape.required
        )

    def _passing(self, written: dict[str, Any], annotated: bool) -> Shapes:
        schema, pointer = self.schema.in_force(written), self.schema.pointer(written)
        if self._closed and "properties" in schema:
            schema = {"additionalProperties": False, **schema}
        shapes = union(own_shapes(schema, pointer, self.node_of))
        if annotated := annotated or "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
            shapes = tuple(with_evaluated(shape, schema, self.node_of) for shape in shapes)
        for keyword, demanded in self._demands(written, schema, annotated):
            shapes = self.narrow(shapes, union(demanded), gap(pointer, keyword))
        if "oneOf" in schema:
            origin = gap(pointer, "oneOf")
            branches = [self.narrow(shapes, self.shapes(part, None, annotated), origin) for part in schema["oneOf"]]
            shapes = tuple(OneOf(self, origin).exclusive(branches))
        return tuple(with_unevaluated(shape, schema, self.node_of, self.join, self._either) for shape in shapes)

    def _demands(self, written: Any, schema: dict[str, Any], annotated: bool) -> Iterator[tuple[str, Iterable[Shape]]]:
        pointer, passing = self.schema.pointer(written), functools.partial(self.shapes, annotated=annotated)
        for keyword in filter(schema.__contains__, self.schema.references):
            shapes = passing(self.schema.target(written, keyword))
            yield keyword, shapes if keyword == "$ref" else loosely(shapes, gap(pointer, keyword))
        if "const" in schema:
            yield "const", constant_shapes([schema["const"]], self.node_of)
        if "enum" in schema:
            yield "enum", constant_shapes(schema["enum"], self.node_of)
        for part in schema.get("allOf", ()):
            yield "allOf", passing(part)
        if "anyOf" in schema:
            yield "anyOf", self._alternatives([*map(passing, schema["anyOf"])], gap(pointer, "anyOf"), annotated)
        if "not" in schema:
            yield "not", self.shapes(schema["not"], gap(pointer, "not"))
        if "if" in schema and ("then" in schema or "else" in schema or annotated):
            origin = gap(pointer, "if")
            then, otherwise = (passing(schema.get(keyword, True)) for keyword in ("then", "else"))
            met, unmet = passing(schema["if"]), self.shapes(schema["if"], origin)
            yield "if", self.narrow(met, then, origin) + self.narrow(unmet, otherwise, origin)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.get(keyword, {}).items():
                present = self.shapes({"type": "object", "required": [name]})
                needed = passing({"required": needs} if isinstance(needs, list) else needs)
                absent = self.shapes({"properties": {name: False}, "additionalProperties": True})
                yield keyword, absent + self.narrow(present, needed, gap(pointer, keyword))

    def _alternatives(self, branches: list[Shapes], origin: SchemaGap, annotated: bool) -> list[Shape]:
        """Each branch of an `anyOf`. Every branch that passes evaluates, so then each combination counts too."""
        shapes = [shape for branch in branches for shape in branch]
        combined: Shapes = ()
        for branch in branches if annotated else ():
            evaluating = tuple(shape for shape in branch if any(shape.evaluated) or _has_patterns(shape))
            combined = union([*combined, *evaluating, *self.narrow(combined, evaluating, origin)])
            if len(combined) > MAX_ALTERNATIVES:
                return [*shapes, *(dataclasses.replace(s, evaluated=EVERYTHING) for s in loosely(shapes, origin))]
        return [*shapes, *combined]

    def _either(self, *nodes: Node) -> Node:
        schemas = [{"allOf": [True, *(term.schema for term in self._members[node])]} for node in nodes]
        return self.node_of({"anyOf": schemas}) if len(nodes) > 1 else nodes[0]


def _has_patterns(shape: Shape) -> bool:
    return isinstance(shape, ObjectShape) and bool(shape.patterns)
