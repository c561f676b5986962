"""Multiplies a schema's applicators out into unions of shapes.

A node stands for a set of terms (subschemas) that must all hold. Nodes are interned and opened on demand,
so recursive schemas come to an end. Where the result admits more than the schema does, it carries a `Gap`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from safedecode._errors import SchemaError
from safedecode._schema.compile.automaton import START
from safedecode._schema.compile.formats import is_format
from safedecode._schema.compile.intersect import meet, member, union, with_gaps
from safedecode._schema.compile.keywords import TYPES, constant_shapes, gap, own_shapes, types_of
from safedecode._schema.compile.shapes import Array, Choice, Gap, Node, Number, Object, Scalar, Shape, Text
from safedecode._schema.compile.source import Source

MAX_ALTERNATIVES = 64
MAX_WORK = 200_000
_TAGS_FOR_ONE_MEET = 10

Shapes = tuple[Shape, ...]

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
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


class _CycleError(SchemaError):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    """A subschema that must hold, or, on behalf of the keyword `denied_by`, must fail."""

    schema: Any
    denied_by: Gap | None


class Rewriter:
    def __init__(self, source: Source, *, closed: bool) -> None:
        self._source = source
        self._closed = closed
        self._terms: dict[tuple[int, Gap | None], _Term] = {}
        self._nodes: dict[frozenset[_Term], Node] = {}
        self._members: dict[Node, tuple[_Term, ...]] = {}
        self._expanded: dict[_Term, Shapes] = {}
        self._expanding: set[_Term] = set()
        self._opened: set[Node] = set()
        self._work = 0
        self.anything, self.nothing = self.node_of(True), self.node_of(False)
        self._every = union(own_shapes({}, "", self.node_of))

    def node_of(self, *schemas: Any) -> Node:
        return self._node(self._term(schema) for schema in schemas if schema not in (True, {}))

    def join(self, *nodes: Node) -> Node:
        if self.nothing in nodes:
            return self.nothing
        return self._node(term for node in nodes for term in self._members[node])

    def pointer(self, node: Node) -> str | None:
        pointers = (self._source.pointer(term.schema) for term in self._members[node])
        return next(filter(None, pointers), None)

    def open(self, node: Node) -> Shapes:
        if node not in self._opened:
            shapes = self._every
            for term in self._members[node]:
                origin = term.denied_by or Gap(self._source.pointer(term.schema), "allOf")
                shapes = self._narrow(shapes, self._expand(term), origin)
            node.shapes = tuple(self._sifted(shape, self._members[node]) for shape in shapes)
            self._opened.add(node)
        return node.shapes

    def _term(self, schema: Any, denied_by: Gap | None = None) -> _Term:
        return self._terms.setdefault((id(schema), denied_by), _Term(schema, denied_by))

    def _node(self, terms: Iterable[_Term]) -> Node:
        members = tuple(dict.fromkeys(terms))
        node = self._nodes.setdefault(frozenset(members), Node())
        self._members.setdefault(node, members)
        self._spend(1)
        return node

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise SchemaError("the schema is too complex: its allOf, anyOf and oneOf combine in too many ways")

    def _sifted(self, shape: Shape, terms: tuple[_Term, ...]) -> Shape:
        """A finite choice has no need of gaps: the validator can try every value."""
        if not (isinstance(shape, Choice) and shape.gaps):
            return shape
        fits = self._source.accepts
        kept = (v for v in shape.values if all(fits(t.schema, v) == (t.denied_by is None) for t in terms))
        return Choice(tuple(kept))

    def _shapes(self, schema: Any, denied_by: Gap | None = None) -> Shapes:
        return self._expand(self._term(schema, denied_by))

    def _expand(self, term: _Term) -> Shapes:
        if isinstance(term.schema, bool):
            return self._every if term.schema == (term.denied_by is None) else ()
        if term not in self._expanded:
            if term in self._expanding:
                pointer = self._source.pointer(term.schema)
                raise _CycleError(f"bad schema at {pointer!r}: it refers to itself without nesting a value")
            self._expanding.add(term)
            try:
                denied_by, schema = term.denied_by, term.schema
                shapes = self._failing(schema, denied_by) if denied_by else self._passing(schema)
                self._expanded[term] = union(shapes)
            finally:
                self._expanding.remove(term)
        return self._expanded[term]

    def _narrow(self, ours: Shapes, theirs: Shapes, origin: Gap) -> Shapes:
        """The intersection; if that has too many alternatives, `ours` with a gap."""
        if ours is self._every:
            return theirs
        self._spend(len(ours) * len(theirs))
        met = (meet(a, b, self.join) for a in ours for b in theirs)
        shapes = union(shape for shape in met if shape and not self._lacks_a_key(shape))
        if len(shapes) > max(MAX_ALTERNATIVES, len(ours), len(theirs)):
            return tuple(with_gaps(shape, [origin]) for shape in ours)
        return shapes

    def _lacks_a_key(self, shape: Shape) -> bool:
        return isinstance(shape, Object) and any(
            member(shape, name, self.join) is self.nothing for name in shape.required
        )

    def _passing(self, written: dict[str, Any]) -> Shapes:
        schema, pointer = self._source.in_force(written), self._source.pointer(written)
        if self._closed and "properties" in schema:
            schema = {"additionalProperties": False, **schema}
        shapes = union(own_shapes(schema, pointer, self.node_of))
        for keyword, demanded in self._demands(written, schema, pointer):
            shapes = self._narrow(shapes, union(demanded), gap(pointer, keyword))
        if "oneOf" in schema:
            origin = gap(pointer, "oneOf")
            branches = [self._narrow(shapes, self._shapes(branch), origin) for branch in schema["oneOf"]]
            shapes = tuple(self._exclusive(branches, origin))
        return tuple(self._unevaluated(shape, schema, pointer) for shape in shapes)

    def _demands(self, written: Any, schema: dict[str, Any], pointer: str) -> Iterator[tuple[str, Iterable[Shape]]]:
        for keyword in filter(schema.__contains__, _REFERENCES):
            shapes = self._shapes(self._source.target(written, keyword))
            yield keyword, shapes if keyword == "$ref" else self._loosely(shapes, gap(pointer, keyword))
        if "const" in schema:
            yield "const", constant_shapes([schema["const"]], self.node_of)
        if "enum" in schema:
            yield "enum", constant_shapes(schema["enum"], self.node_of)
        for part in schema.get("allOf", ()):
            yield "allOf", self._shapes(part)
        if "anyOf" in schema:
            yield "anyOf", (shape for branch in schema["anyOf"] for shape in self._shapes(branch))
        if "not" in schema:
            yield "not", self._shapes(schema["not"], gap(pointer, "not"))
        if "if" in schema and ("then" in schema or "else" in schema):
            origin = gap(pointer, "if")
            then, otherwise = (self._shapes(schema.get(keyword, True)) for keyword in ("then", "else"))
            met, unmet = self._shapes(schema["if"]), self._shapes(schema["if"], origin)
            yield "if", self._narrow(met, then, origin) + self._narrow(unmet, otherwise, origin)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.get(keyword, {}).items():
                present = self._shapes({"type": "object", "required": [name]})
                needed = self._shapes({"required": needs} if isinstance(needs, list) else needs)
                absent = self._shapes({"properties": {name: False}, "additionalProperties": True})
                yield keyword, absent + self._narrow(present, needed, gap(pointer, keyword))

    def _loosely(self, shapes: Iterable[Shape], origin: Gap) -> Shapes:
        return tuple(with_gaps(shape, [origin]) for shape in shapes)

    def _unevaluated(self, shape: Shape, schema: dict[str, Any], pointer: str) -> Shape:
        if isinstance(shape, Object) and "unevaluatedProperties" in schema and shape.other is self.anything:
            keyword = "unevaluatedProperties"
            shape = dataclasses.replace(shape, other=self.node_of(schema[keyword]))
        elif isinstance(shape, Array) and "unevaluatedItems" in schema and shape.rest is self.anything:
            keyword = "unevaluatedItems"
            shape = dataclasses.replace(shape, rest=self.node_of(schema[keyword]))
        else:
            return shape
        # A subschema that fails lists keys without evaluating them.
        return with_gaps(shape, [gap(pointer, keyword)] if "if" in schema or "not" in schema else [])

    def _exclusive(self, branches: list[Shapes], origin: Gap) -> Iterator[Shape]:
        """The values of just one branch. Constants and tags are compared in bulk: there may be thousands."""
        shapes = [(index, shape, self._tags(shape)) for index, branch in enumerate(branches) for shape in branch]
        choices = [shape for _, shape, _ in shapes if isinstance(shape, Choice)]
        others = [entry for entry in shapes if not isinstance(entry[1], Choice)]
        constants = union(choices)
        for choice in constants:
            repeats = isinstance(choice, Choice) and len(choice.values) < sum(len(c.values) for c in choices)
            overlaps = repeats or not all(self._disjoint(choice, shape, 0) for _, shape, _ in others)
            yield with_gaps(choice, [origin] * overlaps)
        for index, shape, tags in others:
            self._spend(len(others) // _TAGS_FOR_ONE_MEET)
            rivals = (rival for n, rival, theirs in others if n != index and not _differ(tags, theirs))
            parts: Shapes = (shape,)
            for rival in (*constants, *rivals):
                parts = union(kept for part in parts for kept in self._apart(part, rival, origin))
                if len(parts) > MAX_ALTERNATIVES:
                    parts = self._loosely([shape], origin)
                    break
            yield from parts

    def _tags(self, shape: Shape) -> dict[str, Scalar]:
        """The required keys that have a constant value."""
        tags: dict[str, Scalar] = {}
        if not isinstance(shape, Object):
            return tags
        for name in shape.required:
            with contextlib.suppress(_CycleError):
                match self.open(member(shape, name, self.join)):
                    case [Choice(values=[value])]:
                        tags[name] = value
        return tags

    def _apart(self, shape: Shape, rival: Shape, origin: Gap) -> Iterable[Shape]:
        """`shape` without `rival`. One object is told from another by lacking a key that the other needs."""
        if self._disjoint(shape, rival, depth=3):
            return [shape]
        if isinstance(shape, Object) and isinstance(rival, Object):
            telling = [name for name in rival.required if name not in shape.required]
            lacking = tuple(Object(self.anything, ((name, self.nothing),)) for name in telling)
            if lacking:
                return self._narrow((shape,), lacking, origin)
        return [with_gaps(shape, [origin])]

    def _disjoint(self, a: Shape, b: Shape, depth: int) -> bool:
        self._spend(1)
        if isinstance(a, Object) and isinstance(b, Object):
            pairs = ((member(a, key, self.join), member(b, key, self.join)) for key in a.required + b.required)
            return any(self._disjoint_nodes(ours, theirs, depth) for ours, theirs in pairs)
        both = meet(_without_format(a), _without_format(b), self.join)
        if isinstance(a, Array) and isinstance(b, Array) and isinstance(both, Array):
            needed = range(min(both.least, len(both.prefix) + 1))
            return any(self._disjoint_nodes(a.item(n), b.item(n), depth) for n in needed)
        return both is None or (isinstance(both, Text) and both.finish(START, 0) is None)

    def _disjoint_nodes(self, a: Node, b: Node, depth: int) -> bool:
        try:
            pairs = [(ours, theirs) for ours in self.open(a) for theirs in self.open(b)]
        except _CycleError:
            return False
        return not pairs or (depth > 0 and all(self._disjoint(*pair, depth - 1) for pair in pairs))

    def _failing(self, written: dict[str, Any], origin: Gap) -> Iterator[Shape]:
        """A schema fails when any one of its keywords does."""
        schema = self._source.in_force(written)
        for keyword, value in schema.items():
            if keyword == "$ref":
                yield from self._shapes(self._source.target(written, keyword), origin)
            elif keyword == "type":
                named = types_of(schema)
                for shape in self._shapes({"type": [name for name in TYPES if name not in named]}):
                    yield with_gaps(shape, [origin] * ("integer" in named and isinstance(shape, Number)))
            elif keyword in ("const", "enum"):
                hit = {_TYPE_NAMES.get(type(v), "null") for v in (value if keyword == "enum" else [value])}
                yield from self._shapes({"type": [name for name in TYPES if name not in hit]})
                yield from self._loosely(self._shapes({"type": sorted(hit)}), origin)
            elif keyword == "required":
                yield from (Object(self.anything, ((name, self.nothing),)) for name in value)
            elif keyword == "properties":
                for name, part in value.items():
                    wrong = self._node([self._term(part, origin)])
                    yield Object(self.anything, ((name, wrong),), required=(name,))
            elif keyword == "not":
                yield from self._shapes(value)
            elif keyword == "allOf":
                yield from (shape for part in value for shape in self._shapes(part, origin))
            elif keyword == "anyOf":
                yield from self.open(self._node(self._term(branch, origin) for branch in value))
            elif keyword in _OPPOSITES:
                kind, opposite, offset = _OPPOSITES[keyword]
                yield from self._shapes(not isinstance(value, bool) and {"type": kind, opposite: value + offset})
            elif keyword not in _DEPENDENT:
                yield from self._loosely(self._every, origin)


def _without_format(shape: Shape) -> Shape:
    """To a validator `format` is an annotation, and tells no two branches apart."""
    if not (isinstance(shape, Text) and shape.patterns):
        return shape
    return dataclasses.replace(shape, patterns=tuple(p for p in shape.patterns if not is_format(p)))


def _differ(ours: dict[str, Scalar], theirs: dict[str, Scalar]) -> bool:
    return any(theirs.get(name, value) != value for name, value in ours.items())
