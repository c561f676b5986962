"""Unique items: no repeat, no dead end, and no step that tries the whole vocabulary."""

import json

import numpy as np
import pytest

from safedecode._schema import BoundValue, Schema, WorkLimit
from safedecode._schema.follow.value import Binding
from safedecode._vocabulary import Vocabulary
from tests.schema.driver import small_tokenizer


def unique(items):
    return Schema.parse({"type": "array", "items": items, "uniqueItems": True})


def bound(schema, tokenizer):
    return BoundValue(Binding(schema, Vocabulary.of(tokenizer), frozenset()))


@pytest.mark.parametrize(
    "schema",
    [
        unique({"type": "string", "maxLength": 1}),
        unique({"enum": ["a", "ab", "é", "éé", "\n", '"', "", 1, 10, True]}),
        unique({"type": "string", "pattern": "^(a|ab|é|b+)$"}),
        unique({"type": "integer", "minimum": 0, "maximum": 11}),
        Schema.parse(
            {"patternProperties": {"^(a|ab|é)$": {"const": 1}}, "additionalProperties": False, "type": "object"}
        ),
    ],
    ids=["length", "enum", "pattern", "integer", "keys"],
)
def test_the_mask_is_what_trying_every_token_would_give(schema):
    vocabulary, refused = Vocabulary.of(small_tokenizer()), 0
    liked = np.array([not piece.strip(b'",ab01\\n\xc3\xa9') for piece in vocabulary.pieces])
    for seed in range(4):
        value, generator = bound(schema, small_tokenizer()), np.random.default_rng(seed)
        while len(value.text) < 60 and not value.done:
            mask = value.allowed()
            for token, piece in enumerate(vocabulary.pieces):
                if piece.strip() and token not in vocabulary.special and value.takes(token):
                    is_alive = value.fork().prefill(piece)
                    assert mask[token] == is_alive, (value.text, piece)
                    refused += not is_alive
            value.accept(int(np.argmax(mask * (1 + generator.random(len(mask)) + liked))))
    assert refused


NAMES = [f"{first} {second}" for first in ("red", "Émile", "item 1", "tea") for second in range(250)]


@pytest.mark.parametrize("items", [{"type": "string", "maxLength": 10}, {"enum": NAMES}], ids=["maxLength", "enum"])
def test_a_step_tries_few_tokens(tokenizer, items):
    value = bound(unique(items), tokenizer)
    for token in Vocabulary.of(tokenizer).spell(json.dumps(NAMES[::17], ensure_ascii=False)):
        with WorkLimit(1000):  # enough for 50 tokens
            assert value.allowed()[token]
        value.accept(token)
    assert value.outcome().data == NAMES[::17]
