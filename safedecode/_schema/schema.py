"""A caller's schema: read once, compiled once for each tokenizer, and the judge of the finished reply."""

from __future__ import annotations

import functools
import json
import math
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from safedecode._errors import SchemaError, SchemaWarning
from safedecode._schema.compile.automaton import START
from safedecode._schema.compile.grammar import json_grammar, pattern_grammar, start_matcher
from safedecode._schema.compile.graph import build_graph
from safedecode._schema.compile.numbers import needs_watching
from safedecode._schema.compile.patterns import Series, read_pattern, to_python
from safedecode._schema.compile.shapes import Gap, Graph, Node, Number, Object, Text
from safedecode._schema.compile.source import Source
from safedecode._schema.follow.closing import largest_leap
from safedecode._schema.follow.cursor import Cursor
from safedecode._schema.follow.frames import Frame
from safedecode._schema.follow.states import Bare, Reading, before_document
from safedecode._schema.follow.tokens import Speller, Tokens
from safedecode._schema.types.outputs import read_output
from safedecode._vocabulary import Vocabulary

_KEPT_SCHEMAS = 64
_NAMED_GAPS = 20


@dataclass(frozen=True, eq=False)
class _Rules:
    """What follows from a schema's text alone."""

    graph: Graph
    grammar: str
    start: Cursor
    read: Callable[[str], object]  # the value of a valid reply; raises ValueError for any other
    pattern: str | None = None  # if the reply is plain text that matches it, rather than JSON


@dataclass(frozen=True)
class Schema:
    _rules: _Rules
    _build: Callable[[str], object] | None

    @classmethod
    def parse(cls, spec: object, *, strict: bool = False) -> Schema:
        """Reads any kind of schema, and warns once (or if `strict`, raises) of what it cannot enforce."""
        if isinstance(spec, Schema):
            schema = spec
        else:
            text, bare, build = read_output(spec)
            try:
                schema = cls(_pattern_rules(text) if bare else _json_rules(text, build is not None), build)
            except RecursionError:
                raise SchemaError("the schema is too complex: its references or groups nest too deeply") from None
        if gaps := schema._rules.graph.gaps:
            if strict:
                raise SchemaError(f"{_describe(gaps)}, and strict_schema is set")
            if schema is not spec:
                warnings.warn(f"{_describe(gaps)}; the final check decides", SchemaWarning, stacklevel=2)
        return schema

    @property
    def start(self) -> Cursor:
        return self._rules.start

    @property
    def bare(self) -> bool:
        return self._rules.pattern is not None

    def spaced(self) -> Schema:
        """For SentencePiece, whose words begin with a space that is no part of the reply."""
        pattern = self._rules.pattern
        return self if pattern is None else Schema(_pattern_rules(pattern, spaced=True), self._build)

    def read(self, text: str) -> object:
        """The data of a valid reply. Raises ValueError, with the reason, for any other."""
        try:
            value = self._rules.read(text)
        except RecursionError:
            raise ValueError("the document is nested too deeply to be checked") from None
        try:
            return self._build(str(value) if self.bare else text) if self._build else value
        except Exception as error:  # the caller's own validators run here, and may raise anything
            raise ValueError(f"the type refused the document: {error}") from None

    def compile(self, vocabulary: Vocabulary) -> Compiled:
        tokens = vocabulary.table(Tokens)
        matcher, leap = vocabulary.table(_Matchers).get(self._rules, tokens)
        return Compiled(self, tokens, matcher, leap)


@dataclass(frozen=True)
class Compiled:
    """A schema with one tokenizer. The matcher is only ever copied."""

    schema: Schema
    tokens: Tokens
    matcher: Any
    leap: int

    @functools.cached_property
    def watchful(self) -> bool:
        """Whether there is a count of keys, or a kind of number, that the grammar does not enforce."""
        shapes = (shape for node in self.schema._rules.graph.nodes for shape in node.shapes)
        return any(needs_watching(s) if isinstance(s, Number) else isinstance(s, Object) and s.counted for s in shapes)


class _Matchers:
    """The schemas most recently used with one vocabulary."""

    def __init__(self, _: Vocabulary) -> None:
        self._kept: dict[_Rules, tuple[Any, int]] = {}
        self._lock = threading.Lock()

    def get(self, rules: _Rules, tokens: Tokens) -> tuple[Any, int]:
        with self._lock:
            entry = self._kept.pop(rules, None)
            if entry is None:
                entry = (
                    start_matcher(rules.grammar, tokens.engine),
                    largest_leap(rules.graph, Speller(tokens)),
                )
            self._kept[rules] = entry
            if len(self._kept) > _KEPT_SCHEMAS:
                del self._kept[next(iter(self._kept))]
            return entry


def _describe(gaps: list[Gap]) -> str:
    named = [f"{gap.keyword} at {gap.pointer!r}" for gap in gaps[:_NAMED_GAPS]]
    more = f" and {len(gaps) - _NAMED_GAPS} more" if len(gaps) > _NAMED_GAPS else ""
    return f"decoding cannot fully enforce {', '.join(named)}{more}"


@functools.lru_cache(maxsize=_KEPT_SCHEMAS)
def _json_rules(text: str, closed: bool) -> _Rules:
    source = Source(text)
    graph = build_graph(source, closed=closed)

    def read(reply: str) -> object:
        value = json.loads(reply, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)
        if complaint := source.complaint(value):
            raise ValueError(f"the document fails the schema {complaint}")
        return value

    return _Rules(graph, json_grammar(graph), before_document(graph.nodes[0]), read)


@functools.lru_cache(maxsize=_KEPT_SCHEMAS)
def _pattern_rules(text: str, *, spaced: bool = False) -> _Rules:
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
    root.shapes = (shape := Text(patterns=(written,)),)
    graph = Graph([root], Node(), [] if pattern.exact else [Gap("", "pattern")])
    start = Bare((Reading(shape, Frame(None), START),), None)
    return _Rules(graph, pattern_grammar(written), start, read, text)


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object in the document repeats a key")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return float(text)
