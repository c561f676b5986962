"""Stepping a logits processor along known tokens, and llguidance on its own as such a processor."""

import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np
import torch

import safedecode
from safedecode._reading import Reader
from safedecode._schema import GuideOptions, Schema, start_guide
from safedecode._vocabulary import Vocabulary

ORDERS = ("required", "schema", "any")

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Llguidance:
    """The engine on its own, as lenient as it can be made: one matcher, its mask, and its own application."""

    def __init__(self, engine: Any, schema: Any, apply: Callable[[torch.Tensor, np.ndarray], None]) -> None:
        options = {"lenient": True, "coerce_one_of": True, "json_allow_general_unicode_escapes": True}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)
        self.matcher, self.apply = llguidance.LLMatcher(engine, grammar, log_level=0), apply
        self.bits = llguidance.numpy.allocate_token_bitmask(1, engine.vocab_size)
        if self.matcher.is_error():
            raise ValueError(self.matcher.get_error())

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] > 1:
            self.matcher.consume_token(int(ids[0, -1]))
        llguidance.numpy.fill_next_token_bitmask(self.matcher, self.bits)
        self.apply(scores, self.bits)
        return scores


def apply_with_numpy(scores: torch.Tensor, bits: np.ndarray) -> None:
    llguidance.numpy.apply_token_bitmask_inplace(scores.numpy(), bits)


def apply_compiled(scores: torch.Tensor, bits: np.ndarray) -> None:
    import llguidance.torch

    llguidance.torch.apply_token_bitmask_inplace(scores, torch.from_numpy(bits))


def encode(tokenizer: Any, value: Any) -> list[int]:
    return [*tokenizer.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False), tokenizer.eos_token_id]


def prefixes(tokenizer: Any, tokens: list[int]) -> Iterator[tuple[torch.Tensor, int]]:
    ids = torch.tensor([tokenizer.encode("\n", add_special_tokens=False)[-1:] + tokens])
    return ((ids[:, : at + 1], token) for at, token in enumerate(tokens))


def can_write(schema: Schema, vocabulary: Vocabulary, tokens: list[int]) -> bool:
    """Whether the mask lets each token through. The last is EOS."""
    reader = Reader()
    guide = start_guide(schema, GuideOptions(eos_ids=frozenset(tokens[-1:])), vocabulary, reader, b"", "")
    for token in tokens:
        if not guide.allowed()[token]:
            return False
        guide.accept(token, reader)
    return True


def is_warned_of(schema: Any) -> bool:
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", safedecode.SchemaWarning)
        Schema.parse(schema)
    return bool(warned)


def schema_alone(tokenizer: Any, schema: Any, **options: Any) -> Processor:
    return safedecode.SafeLogitsProcessor(tokenizer, "faithful", loop_guard=False, schema=schema, **options)
