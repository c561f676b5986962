"""Multiplies a schema's applicators out into unions of shapes.

A node stands for a set of terms (subschemas) that must all hold. Nodes are interned and opened on demand,
so recursive schemas come to an end. Where the result admits more than the schema does, it carries a `SchemaGap`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from safedecode._base import SchemaError
from .automaton import START
from .keywords import TYPES, constant_shapes, gap, intersect, member, own_shapes, types_of, union
from .patterns import format_name
from .shapes import ArrayShape, EnumShape, Evaluated, Node, NumberShape, ObjectShape, SchemaGap, Shape, StringShape
from .work import spend
from .written import WrittenSchema, is_nullable

MAX_ALTERNATIVES = 64
MAX_COMBINATIONS = 200_000
_COMBINATION_WORK = 5
_EVERYTHING = Evaluated(everything=True)

Shapes = tuple[Shape, ...]
# Whether the final check finds that a value fits a subschema.
Accepts = Callable[[Any, object], bool]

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

_TAGS_FOR_ONE_INTERSECTION = 10
_COMPARED_DEPTH = 3  # how far into two containers to look for a difference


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
        self.anything = self.node_of(True)
        self.nothing = self.node_of(False)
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
        """Rids a finite choice of its gaps, by keeping only the values that the validator passes."""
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
                self._expanded[term] = union(self._term_shapes(term.schema, term.denied_by, term.annotated))
            finally:
                self._expanding.remove(term)
        return self._expanded[term]

    def _term_shapes(self, schema: dict[str, Any], denied_by: SchemaGap | None, annotated: bool) -> Iterable[Shape]:
        if denied_by is None:
            shapes = self._passing(schema, annotated)
            return (*shapes, EnumShape((None,))) if is_nullable(schema) else shapes
        shapes = tuple(_failing(self, schema, denied_by))
        if is_nullable(schema):
            shapes = self.narrow(shapes, self.other_types({"null"}), denied_by)
        # A subschema that fails evaluates nothing.
        return (dataclasses.replace(s, evaluated=Evaluated()) if any(s.evaluated) else s for s in shapes)

    def other_types(self, named: Collection[str]) -> Shapes:
        return self.shapes({"type": [name for name in TYPES if name not in named]})

    def without_key(self, name: str) -> ObjectShape:
        return ObjectShape(self.anything, ((name, self.nothing),))

    def narrow(self, ours: Shapes, theirs: Shapes, origin: SchemaGap) -> Shapes:
        """The intersection; if that has too many alternatives, `ours` with a gap."""
        if ours is self.every:
            return theirs
        self.count(len(ours) * len(theirs))
        met = (intersect(a, b, self.join) for a in ours for b in theirs)
        shapes = union(shape for shape in met if shape and not self._lacks_a_key(shape))
        if len(shapes) > max(MAX_ALTERNATIVES, len(ours), len(theirs)):
            return _loosely(ours, origin)
        return shapes

    def _lacks_a_key(self, shape: Shape) -> bool:
        return isinstance(shape, ObjectShape) and any(
            member(shape, name, self.join) is self.nothing for name in shape.required
        )

    def _passing(self, written: dict[str, Any], annotated: bool) -> Shapes:
        schema = self.schema.in_force(written)
        pointer = self.schema.pointer(written)
        if self._closed and "properties" in schema:
            schema = {"additionalProperties": False, **schema}
        shapes = union(own_shapes(schema, pointer, self.node_of))
        if annotated := annotated or "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
            shapes = tuple(self._with_evaluated(shape, schema) for shape in shapes)
        for keyword, demanded in self._demands(written, schema, annotated):
            shapes = self.narrow(shapes, union(demanded), gap(pointer, keyword))
        if "oneOf" in schema:
            origin = gap(pointer, "oneOf")
            branches = [self.narrow(shapes, self.shapes(part, None, annotated), origin) for part in schema["oneOf"]]
            shapes = tuple(OneOf(self, origin).exclusive(branches))
        return tuple(self._with_unevaluated(shape, schema) for shape in shapes)

    def _demands(self, written: Any, schema: dict[str, Any], annotated: bool) -> Iterator[tuple[str, Iterable[Shape]]]:
        pointer = self.schema.pointer(written)
        passing = functools.partial(self.shapes, annotated=annotated)
        for keyword in filter(schema.__contains__, self.schema.references):
            shapes = passing(self.schema.target(written, keyword))
            yield keyword, shapes if keyword == "$ref" else _loosely(shapes, gap(pointer, keyword))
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
            met = passing(schema["if"])
            unmet = self.shapes(schema["if"], origin)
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
                return [*shapes, *(dataclasses.replace(s, evaluated=_EVERYTHING) for s in _loosely(shapes, origin))]
        return [*shapes, *combined]

    def _with_evaluated(self, shape: Shape, schema: dict[str, Any]) -> Shape:
        """One of a schema's own shapes, with a note of what its keywords evaluate."""
        if isinstance(shape, ObjectShape):
            evaluated = _EVERYTHING if "additionalProperties" in schema else Evaluated(keys=frozenset(shape.positions))
        elif isinstance(shape, ArrayShape):
            has_rest = ("additionalItems" if isinstance(schema.get("items"), list) else "items") in schema
            contained = (self.node_of(schema["contains"]),) if "contains" in schema else ()
            evaluated = _EVERYTHING if has_rest else Evaluated(prefix=len(shape.prefix), contained=contained)
        else:
            return shape
        return dataclasses.replace(shape, evaluated=evaluated)

    def _with_unevaluated(self, shape: Shape, schema: dict[str, Any]) -> Shape:
        """Applies the schema's rule, if it has one, to whatever the shape has not evaluated."""
        done = shape.evaluated
        if isinstance(shape, ObjectShape) and "unevaluatedProperties" in schema and not done.everything:
            rule = self.node_of(schema["unevaluatedProperties"])
            undone = shape.positions.keys() - done.keys
            left = {key for key in undone if not any(pattern.matches(key) for pattern, _ in shape.patterns)}
            listed = tuple((key, self.join(node, rule) if key in left else node) for key, node in shape.listed)
            return dataclasses.replace(shape, listed=listed, other=self.join(shape.other, rule), evaluated=_EVERYTHING)
        if isinstance(shape, ArrayShape) and "unevaluatedItems" in schema and not done.everything:
            rule = self._either(self.node_of(schema["unevaluatedItems"]), *done.contained)
            prefix = shape.prefix[: done.prefix] + tuple(self.join(node, rule) for node in shape.prefix[done.prefix :])
            return dataclasses.replace(shape, prefix=prefix, rest=self.join(shape.rest, rule), evaluated=_EVERYTHING)
        return shape

    def _either(self, *nodes: Node) -> Node:
        schemas = [{"allOf": [True, *(term.schema for term in self._members[node])]} for node in nodes]
        return self.node_of({"anyOf": schemas}) if len(nodes) > 1 else nodes[0]


def _loosely(shapes: Iterable[Shape], origin: SchemaGap) -> Shapes:
    return tuple(shape.with_gaps([origin]) for shape in shapes)


def _has_patterns(shape: Shape) -> bool:
    return isinstance(shape, ObjectShape) and bool(shape.patterns)


def _failing(rewriter: Rewriter, written: dict[str, Any], origin: SchemaGap) -> Iterator[Shape]:
    """The shapes of the values that fail a schema, for `not` and `if`. It fails when any one of its keywords does."""
    schema = rewriter.schema.in_force(written)
    for keyword, value in schema.items():
        if keyword == "$ref":
            yield from rewriter.shapes(rewriter.schema.target(written, keyword), origin)
        elif keyword == "type":
            named = types_of(schema)
            for shape in rewriter.other_types(named):
                yield shape.with_gaps([origin] * ("integer" in named and isinstance(shape, NumberShape)))
        elif keyword in ("const", "enum"):
            hit = {_TYPE_NAMES.get(type(v), "null") for v in (value if keyword == "enum" else [value])}
            yield from rewriter.other_types(hit)
            yield from _loosely(rewriter.shapes({"type": sorted(hit)}), origin)
        elif keyword == "required":
            yield from map(rewriter.without_key, value)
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
            yield from _loosely(rewriter.every, origin)


class CycleError(SchemaError):
    """A subschema was needed in order to work itself out."""


class OneOf:
    """Keeps each branch of a `oneOf` apart from the others, or notes a gap where they may overlap."""

    def __init__(self, rewriter: Rewriter, origin: SchemaGap) -> None:
        self._rewriter = rewriter
        self._origin = origin

    def exclusive(self, branches: list[Shapes]) -> Iterator[Shape]:
        """The values of just one branch. Constants and tags are compared in bulk: there may be thousands."""
        shapes = [(index, shape, self._tags(shape)) for index, branch in enumerate(branches) for shape in branch]
        choices = [shape for _, shape, _ in shapes if isinstance(shape, EnumShape)]
        others = [entry for entry in shapes if not isinstance(entry[1], EnumShape)]
        constants = union(choices)
        for choice in constants:
            repeats = isinstance(choice, EnumShape) and len(choice.values) < sum(len(c.values) for c in choices)
            overlaps = repeats or not all(self._disjoint(choice, shape, 0) for _, shape, _ in others)
            yield choice.with_gaps([self._origin] * overlaps)
        for index, shape, tags in others:
            self._rewriter.count(len(others) // _TAGS_FOR_ONE_INTERSECTION)
            rivals = (rival for n, rival, theirs in others if n != index and not _differ(tags, theirs))
            parts: Shapes = (shape,)
            for rival in (*constants, *rivals):
                parts = union(kept for part in parts for kept in self._apart(part, rival))
                if len(parts) > MAX_ALTERNATIVES:
                    parts = _loosely([shape], self._origin)
                    break
            yield from parts

    def _tags(self, shape: Shape) -> dict[str, object]:
        """The required keys that have a constant value."""
        tags: dict[str, object] = {}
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
        if self._disjoint(shape, rival, _COMPARED_DEPTH):
            return [shape]
        if isinstance(shape, ObjectShape) and isinstance(rival, ObjectShape):
            rivals_own = [name for name in rival.required if name not in shape.required]
            if rivals_own:
                return self._rewriter.narrow((shape,), tuple(map(self._rewriter.without_key, rivals_own)), self._origin)
        return [shape.with_gaps([self._origin])]

    def _disjoint(self, a: Shape, b: Shape, depth: int) -> bool:
        self._rewriter.count(1)
        if isinstance(a, ObjectShape) and isinstance(b, ObjectShape):
            join = self._rewriter.join
            pairs = ((member(a, key, join), member(b, key, join)) for key in a.required + b.required)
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
    """The shape less its `format`, which to a validator is an annotation, and tells no two branches apart."""
    if not (isinstance(shape, StringShape) and shape.patterns):
        return shape
    return dataclasses.replace(shape, patterns=tuple(p for p in shape.patterns if not format_name(p)))


def _differ(ours: dict[str, object], theirs: dict[str, object]) -> bool:
    return any(theirs.get(name, value) != value for name, value in ours.items())
