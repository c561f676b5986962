"""A caller's schema: read and compiled once, and the judge of the finished reply."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safedecode._base import SchemaError, SchemaWarning
from .check import Checker, load_json, with_plain_integers, with_quoted_decimals
from .compile.automaton import START
from .compile.grammar import json_grammar, text_grammar
from .compile.graph import Graph, build_graph, graph_of
from .compile.patterns import Pattern, Series, read_pattern, to_python
from .compile.shapes import ArrayShape, EnumShape, KeyOrder, ObjectShape, SchemaGap, Shape, StringShape
from .compile.written import WrittenSchema
from .specs import SchemaSpec, read_spec

_KEPT_SCHEMAS = 64
_NAMED_GAPS = 20


@dataclass(frozen=True, eq=False)
class CompiledSchema:
    """What follows from a schema's text alone."""

    graph: Graph
    read: Callable[[str], tuple[str, object]]  # a valid reply's text for `build`, and its value; else ValueError
    bare: bool = False  # the reply is a string's characters, with no quotes or escapes, rather than JSON
    warning: str = ""  # why decoding may let an invalid reply through

    @functools.cached_property
    def grammar(self) -> str:
        graph = self.graph
        return text_grammar(graph.root) if self.bare else json_grammar(graph.nodes, graph.has_zero_fractions)


class Members(NamedTuple):
    """An object's values, each as a schema of its own. `other` is for unlisted keys."""

    listed: dict[str, Schema]
    required: tuple[str, ...]
    other: Schema | None


class Items(NamedTuple):
    """The same for an array. None stands where no value fits."""

    prefix: tuple[Schema | None, ...]
    rest: Schema | None
    least: int
    most: int | None


@dataclass(frozen=True)
class Schema:
    compiled: CompiledSchema
    _spec: SchemaSpec
    _order: KeyOrder = "required"

    @staticmethod
    def parse(spec: object, *, strict: bool = False, key_order: KeyOrder | None = None) -> Schema:
        """Reads any kind of schema, and warns once (or if `strict`, raises) of what it cannot enforce.

        With no `key_order` it is "required", or for a `Schema` the one that it has.
        """
        if isinstance(spec, Schema):
            schema = _compile(spec._spec, key_order) if key_order else spec
        else:
            schema = _compile(read_spec(spec), key_order or "required")
        if warning := schema.compiled.warning:
            if strict:
                raise SchemaError(f"{warning}, and strict_schema is set")
            if not isinstance(spec, Schema):
                warnings.warn(warning, SchemaWarning, stacklevel=2)
        return schema

    def __reduce__(self) -> tuple[Any, ...]:
        return _compile, (self._spec, self._order)  # what is compiled cannot be pickled

    @property
    def bare(self) -> bool:
        return self.compiled.bare

    @property
    def json_schema(self) -> str:
        """The JSON Schema as text, with its descriptions; for a `bare` schema, the pattern."""
        return self._spec.text

    @property
    def shortest(self) -> bytes:
        """The shortest valid value, as JSON."""
        return self.compiled.graph.root.shortest or b""

    def read(self, text: str) -> object:
        """The data of a valid reply. Raises ValueError, with the reason, for any other."""
        try:
            text, value = self.compiled.read(text)
        except RecursionError:
            raise ValueError("the document is nested too deeply to be checked") from None
        try:
            return self._spec.build(text) if self._spec.build else value
        except Exception as error:  # the caller's own validators run here, and may raise anything
            raise ValueError(f"the type refused the document: {error}") from None

    def spaced(self) -> Schema:
        """The schema with an optional space before a bare reply, since SentencePiece begins its words with one."""
        return replace(self, compiled=_compile_pattern(self._spec.text, spaced=True)) if self._spec.bare else self

    # The parts below are for formats that write each argument of a call apart. They bind; only the whole can `read`.

    def containers(self) -> list[Members | Items]:
        """Each kind of object and of array that the schema admits."""
        found: list[Members | Items] = []
        for shape in self.compiled.graph.root.shapes:
            if isinstance(shape, ObjectShape):
                listed = {key: part for key, node in shape.listed if (part := self._part(node.shapes))}
                found.append(Members(listed, shape.required, self._part(shape.other.shapes)))
            elif isinstance(shape, ArrayShape):
                *prefix, rest = (self._part(node.shapes) for node in shape.children)
                found.append(Items(tuple(prefix), rest, shape.least, shape.most))
        return found

    def unquoted(self) -> Schema | None:
        """The strings that the schema admits, as bare text; None if it admits none."""
        return self._part(self._kinds(strings=True), bare=True)

    def without_strings(self) -> Schema | None:
        return self._part(self._kinds(strings=False))

    def _kinds(self, *, strings: bool) -> tuple[Shape, ...]:
        """The root's shapes that are strings, or else those that are not. An enum keeps the values of that kind."""
        kept: list[Shape] = []
        for shape in self.compiled.graph.root.shapes:
            if not isinstance(shape, EnumShape):
                if isinstance(shape, StringShape) == strings:
                    kept.append(shape)
            elif values := tuple(value for value in shape.values if isinstance(value, str) == strings):
                kept.append(EnumShape(values))
        return tuple(kept)

    def _part(self, shapes: tuple[Shape, ...], *, bare: bool = False) -> Schema | None:
        if not shapes:
            return None
        graph = graph_of(shapes, self.compiled.graph.has_zero_fractions)
        return Schema(CompiledSchema(graph, lambda text: (text, text), bare), SchemaSpec(self._spec.text))


def _compile(spec: SchemaSpec, order: KeyOrder) -> Schema:
    try:
        compiled = _compile_pattern(spec.text) if spec.bare else _compile_json(spec.text, bool(spec.build), order)
    except RecursionError:
        raise SchemaError("the schema is too complex: its references or groups nest too deeply") from None
    return Schema(compiled, spec, order)


@functools.lru_cache(maxsize=_KEPT_SCHEMAS)
def _compile_json(text: str, closed: bool, order: KeyOrder) -> CompiledSchema:
    written = WrittenSchema(text)
    checker = Checker(written)
    graph = build_graph(written, checker.accepts, closed=closed, order=order)
    has_decimals = closed and '"decimal"' in text

    def read(reply: str) -> tuple[str, object]:
        checker.check(value := load_json(reply))
        plain = with_plain_integers(reply, graph.root)
        value = value if plain is reply else load_json(plain)
        return with_quoted_decimals(plain, graph.root) if has_decimals else plain, value

    if unknown_keywords := written.unknown_keywords():
        warning = f"the schema allows any JSON: {unknown_keywords!r:.200} are no keywords of JSON Schema"
        return CompiledSchema(graph, read, warning=warning)
    return CompiledSchema(graph, read, warning=_describe(graph.gaps))


@functools.lru_cache(maxsize=_KEPT_SCHEMAS)
def _compile_pattern(text: str, *, spaced: bool = False) -> CompiledSchema:
    try:
        pattern = read_pattern(to_python(text), whole=True)
    except re.error as error:
        raise SchemaError(f"{text!r:.200} is not a usable pattern: {error}") from None
    match = StringShape(patterns=(pattern,))
    if match.finish(START, 0) is None:
        raise SchemaError(f"unsatisfiable pattern: no text matches {text!r:.200}")

    def read(reply: str) -> tuple[str, object]:
        for meant in (reply.removeprefix(" " * spaced), reply):
            if match.admits(meant) and (pattern.exact or pattern.matches(meant, whole=True)):
                return meant, meant
        raise ValueError("the reply does not match the pattern")

    graph = graph_of((StringShape(patterns=(_after_a_space(pattern),)) if spaced else match,))
    gaps = [] if pattern.exact else [SchemaGap("", "pattern")]
    return CompiledSchema(graph, read, bare=True, warning=_describe(gaps))


def _after_a_space(pattern: Pattern) -> Pattern:
    return replace(pattern, tree=Series((read_pattern(" ?", whole=True).tree, pattern.tree)))


def _describe(gaps: list[SchemaGap]) -> str:
    named = ", ".join(f"{gap.keyword} at {gap.pointer!r}" for gap in gaps[:_NAMED_GAPS])
    more = f" and {len(gaps) - _NAMED_GAPS} more" if len(gaps) > _NAMED_GAPS else ""
    return named and f"decoding cannot fully enforce {named}{more} (the final check does)"
