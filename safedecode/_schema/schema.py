"""A caller's schema: read once, compiled once for each tokenizer, and the judge of the finished reply."""

from __future__ import annotations

import functools
import json
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from safedecode._errors import SchemaError, SchemaWarning
from safedecode._schema.compile.automaton import START
from safedecode._schema.compile.grammar import json_grammar, pattern_grammar
from safedecode._schema.compile.graph import build_graph
from safedecode._schema.compile.patterns import Series, read_pattern, to_python
from safedecode._schema.compile.shapes import Gap, Graph, KeyOrder, Node, Text
from safedecode._schema.compile.source import Source
from safedecode._schema.follow.states import start_cursor
from safedecode._schema.types.specs import read_spec

KEPT_SCHEMAS = 64
_NAMED_GAPS = 20


@dataclass(frozen=True, eq=False)
class CompiledSchema:
    """What follows from a schema's text alone."""

    text: str
    graph: Graph
    grammar: str
    read: Callable[[str], object]  # the value of a valid reply; raises ValueError for any other
    bare: bool = False  # the reply is plain text that matches the pattern `text`, rather than JSON


@dataclass(frozen=True)
class Schema:
    compiled: CompiledSchema
    _build: Callable[[str], object] | None

    @classmethod
    def parse(cls, spec: object, *, strict: bool = False, key_order: KeyOrder | None = None) -> Schema:
        """Reads any kind of schema, and warns once (or if `strict`, raises) of what it cannot enforce."""
        if isinstance(spec, Schema):
            schema = spec
        else:
            text, bare, build = read_spec(spec)
            try:
                schema = cls(_pattern_rules(text) if bare else _json_rules(text, build is not None), build)
            except RecursionError:
                raise SchemaError("the schema is too complex: its references or groups nest too deeply") from None
        if gaps := schema.compiled.graph.gaps:
            if strict:
                raise SchemaError(f"{_describe(gaps)}, and strict_schema is set")
            if schema is not spec:
                warnings.warn(f"{_describe(gaps)}; the final check decides", SchemaWarning, stacklevel=2)
        return schema

    @property
    def start(self) -> Any:
        return start_cursor(self.compiled.graph.nodes[0], bare=self.bare)

    @property
    def shortest(self) -> bytes:
        """The shortest valid reply."""
        return self.start.ending() or b""

    @property
    def json_schema(self) -> str:
        """The JSON Schema as text, with its descriptions; for a `bare` schema, the pattern."""
        return self.compiled.text

    @property
    def bare(self) -> bool:
        return self.compiled.bare

    def spaced(self) -> Schema:
        """For SentencePiece, whose words begin with a space that is no part of the reply."""
        return Schema(_pattern_rules(self.compiled.text, spaced=True), self._build) if self.bare else self

    def read(self, text: str) -> object:
        """The data of a valid reply. Raises ValueError, with the reason, for any other."""
        try:
            value = self.compiled.read(text)
        except RecursionError:
            raise ValueError("the document is nested too deeply to be checked") from None
        try:
            return self._build(str(value) if self.bare else text) if self._build else value
        except Exception as error:  # the caller's own validators run here, and may raise anything
            raise ValueError(f"the type refused the document: {error}") from None


def _describe(gaps: list[Gap]) -> str:
    named = [f"{gap.keyword} at {gap.pointer!r}" for gap in gaps[:_NAMED_GAPS]]
    more = f" and {len(gaps) - _NAMED_GAPS} more" if len(gaps) > _NAMED_GAPS else ""
    return f"decoding cannot fully enforce {', '.join(named)}{more}"


@functools.lru_cache(maxsize=KEPT_SCHEMAS)
def _json_rules(text: str, closed: bool) -> CompiledSchema:
    source = Source(text)
    graph = build_graph(source, closed=closed)

    def read(reply: str) -> object:
        value = json.loads(reply, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)
        if complaint := source.complaint(value):
            raise ValueError(f"the document fails the schema {complaint}")
        return value

    return CompiledSchema(text, graph, json_grammar(graph), read)


@functools.lru_cache(maxsize=KEPT_SCHEMAS)
def _pattern_rules(text: str, *, spaced: bool = False) -> CompiledSchema:
    try:
        pattern = read_pattern(to_python(text), whole=True)
    except re.error as error:
        raise SchemaError(f"{text!r:.200} is not a usable pattern: {error}") from None
    match = Text(patterns=(pattern,))
    if match.finish(START, 0) is None:
        raise SchemaError(f"unsatisfiable pattern: no text matches {text!r:.200}")

    def read(reply: str) -> object:
        for meant in (reply.removeprefix(" " * spaced), reply):
            if match.admits(meant) and (pattern.exact or pattern.compiled.fullmatch(meant)):
                return meant
        raise ValueError("the reply does not match the pattern")

    written = replace(pattern, tree=Series((read_pattern(" ?", whole=True).tree, pattern.tree))) if spaced else pattern
    root = Node()
    root.shapes = (Text(patterns=(written,)),)
    graph = Graph([root], Node(), [] if pattern.exact else [Gap("", "pattern")])
    return CompiledSchema(text, graph, pattern_grammar(written), read, bare=True)


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object in the document repeats a key")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return float(text)
