"""A schema made ready for one tokenizer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safedecode._base.forking import Shared
from safedecode._schema.compile.grammar import start_matcher
from safedecode._schema.follow.closing import Endings, most_growth
from safedecode._schema.follow.dead_ends import DeadEnds
from safedecode._schema.follow.speller import Speller
from safedecode._schema.follow.states import start_cursor
from safedecode._schema.follow.tokens import TokenTables
from safedecode._schema.schema import KEPT_SCHEMAS, CompiledSchema, Schema
from safedecode._vocabulary import Vocabulary


class Binding(Shared):
    """What every `BoundValue` of one generation shares. It holds caches, and nothing that depends on a reply.

    `masks` is False where the host's own grammar does the masking. If nothing `closes` either, we build no grammar.
    """

    def __init__(
        self, schema: Schema, vocabulary: Vocabulary, eos_ids: frozenset[int], masks: bool = True, closes: bool = True
    ) -> None:
        self.schema, self.vocabulary, self.eos_ids, self.masks = schema, vocabulary, eos_ids, masks
        self.uses_grammar = masks or closes
        self.tables = vocabulary.table(TokenTables)
        self.known_eos = sorted(token for token in eos_ids if 0 <= token < len(vocabulary))
        self.ordinary_eos = [token for token in self.known_eos if self.tables.pieces[token]]
        self.endings = Endings(self.tables, eos_ids)
        self.start = start_cursor(schema.compiled.graph.root, bare=schema.bare)

    def __reduce__(self) -> tuple[object, ...]:
        return Binding, (self.schema, self.vocabulary, self.eos_ids, self.masks, self.uses_grammar)

    def new_matcher(self) -> Any:
        return self._prepared[0].deep_copy()

    @functools.cached_property
    def most_growth(self) -> int:
        return self._prepared[1]

    @functools.cached_property
    def dead_ends(self) -> DeadEnds:
        return DeadEnds(self.schema.compiled.graph, self.tables)

    @functools.cached_property
    def _prepared(self) -> tuple[Any, int]:
        return self.vocabulary.table(_recent_schemas)(self.schema.compiled)


def _recent_schemas(vocabulary: Vocabulary) -> Callable[[CompiledSchema], tuple[Any, int]]:
    tables = vocabulary.table(TokenTables)

    @functools.lru_cache(maxsize=KEPT_SCHEMAS)
    def prepare(schema: CompiledSchema) -> tuple[Any, int]:
        return start_matcher(schema.grammar, tables.engine), most_growth(schema.graph, Speller(tables))

    return prepare
