"""A schema made ready for one tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safedecode._forking import Shared
from safedecode._schema.compile.grammar import start_matcher
from safedecode._schema.compile.numbers import needs_watching
from safedecode._schema.compile.shapes import Number, Object
from safedecode._schema.follow.closing import Closer, largest_leap
from safedecode._schema.follow.states import start_cursor
from safedecode._schema.follow.tokens import Speller, TokenTables
from safedecode._schema.schema import KEPT_SCHEMAS, CompiledSchema, Schema
from safedecode._vocabulary import Vocabulary


class Binding(Shared):
    """What every `BoundValue` of one generation shares. It holds caches, and nothing that depends on a reply.

    `masks` is False where the host's own grammar does the masking.
    """

    def __init__(self, schema: Schema, vocabulary: Vocabulary, eos_ids: frozenset[int], masks: bool = True) -> None:
        self.schema, self.vocabulary, self.eos_ids, self.masks = schema, vocabulary, eos_ids, masks
        self.tables = vocabulary.table(TokenTables)
        self.known_eos = sorted(token for token in eos_ids if 0 <= token < len(vocabulary))
        self.closer = Closer(self.tables, eos_ids)
        self.start = start_cursor(schema.compiled.graph.nodes[0], bare=schema.bare)
        self.verdicts: dict[int, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Binding, (self.schema, self.vocabulary, self.eos_ids, self.masks)

    def new_matcher(self) -> Any:
        return self._prepared[0].deep_copy()

    @functools.cached_property
    def leap(self) -> int:
        return self._prepared[1]

    @functools.cached_property
    def watchful(self) -> bool:
        """Whether there is a count of keys, or a kind of number, that the grammar does not enforce."""
        shapes = (shape for node in self.schema.compiled.graph.nodes for shape in node.shapes)
        return any(needs_watching(s) if isinstance(s, Number) else isinstance(s, Object) and s.counted for s in shapes)

    @functools.cached_property
    def _prepared(self) -> tuple[Any, int]:
        return self.vocabulary.table(_recent_schemas)(self.schema.compiled)


def _recent_schemas(vocabulary: Vocabulary) -> Callable[[CompiledSchema], tuple[Any, int]]:
    tables = vocabulary.table(TokenTables)

    @functools.lru_cache(maxsize=KEPT_SCHEMAS)
    def prepare(schema: CompiledSchema) -> tuple[Any, int]:
        return start_matcher(schema.grammar, tables.engine), largest_leap(schema.graph, Speller(tables))

    return prepare
