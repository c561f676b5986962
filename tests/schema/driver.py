"""Runs a guide without a model: scores come from a random generator or from a script."""

import functools
import json
import re
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

from harness.replay import choose
from safedecode._base.errors import SchemaError, SchemaWarning
from safedecode._reading import Reader
from safedecode._schema import Guide, GuideOptions, GuideOutcome, Schema, start_guide
from safedecode._vocabulary import Vocabulary
from tests.chat.families import start_of, tokenizer_with

ORDERS = ["required", "any", "schema"]


@dataclass
class Run:
    tokens: list[int]
    text: str
    outcome: GuideOutcome
    narrowed: bool


@functools.cache
def small_tokenizer():
    """Every byte, and tokens that reach across the parts of JSON in every awkward way."""
    tokenizer = tokenizer_with(None)
    tokenizer.add_tokens(r""""," ":" {" "} "] [" ", "a "ab ","a {"a "a" "" }] ], 10 11 .0 ab a" b" \" \n k6""".split())
    return tokenizer


def parse_quietly(spec, key_order=None):
    """The schema, and whether it came with a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SchemaWarning)
        return Schema.parse(spec, key_order=key_order), bool(caught)


def begin(
    spec, tokenizer, budget, *, prompt="", prefill="", key_order=None, chat=False, **options
) -> tuple[Guide, Reader]:
    reader = start_of(tokenizer) if chat else Reader()
    reader.feed((prompt + prefill).encode())
    options.setdefault("eos_ids", frozenset([tokenizer.eos_token_id]))
    schema = None if spec is None else Schema.parse(spec, key_order=key_order)
    vocabulary = Vocabulary.of(tokenizer)
    source, scope = options.pop("source", ""), options.pop("scope", "reply")
    options = GuideOptions(budget=budget, schema_scope=scope, **options)
    return start_guide(schema, options, vocabulary, reader, prefill.encode(), source), reader


def least_budget(schema, tokenizer, **options):
    with pytest.raises(SchemaError, match="too small") as refusal:
        begin(schema, tokenizer, 0, **options)
    return int(re.search(r"max_new_tokens=(\d+)", str(refusal.value))[1])


def run(spec, tokenizer, budget, scores_for, *, steps=None, records_overrides=True, overrules=False, **options):
    """Decodes greedily as a host does, and takes the outcome from a replay. `overrules` adds the schema's changes."""
    vocabulary = Vocabulary.of(tokenizer)
    start, start_reader = begin(spec, tokenizer, budget, **options)
    eos_ids = options.get("eos_ids", {tokenizer.eos_token_id})
    guide, reader, tokens, text, narrowed = start.fork(), start_reader.fork(), [], b"", False
    overrides = {}
    for _ in range(steps or budget):
        scores, mask = scores_for(text), guide.allowed()
        assert mask is None or mask.any()
        narrowed |= guide.closing
        token, override = choose(guide, scores)
        if override and records_overrides:
            overrides[len(tokens)] = override if overrules else override._replace(masked=None)
        tokens.append(token)
        reader.feed(vocabulary.piece(token), token)
        guide.accept(token, reader)
        if token in eos_ids:
            break
        text += vocabulary.piece(token)
    outcome = replay(start.fork(), start_reader, vocabulary, tokens, overrides).outcome()
    return Run(tokens, text.decode(errors="replace"), outcome, narrowed)


def replay(guide, reader, vocabulary, tokens, overrides=None):
    for at, token in enumerate(tokens):
        reader.feed(vocabulary.piece(token), token)
        guide.accept(token, reader, (overrides or {}).get(at))
    return guide


def random_scores(tokenizer, seed, *, punctuation=0.0):
    """With `punctuation`, short tokens of JSON syntax get a head start, so that strings end and arrays fill."""
    generator, vocabulary = np.random.default_rng(seed), Vocabulary.of(tokenizer)
    boost = vocabulary.table(_syntax_tokens) * np.float32(punctuation)
    return lambda _: generator.random(len(vocabulary), np.float32) * (1 + boost * generator.random())


def _syntax_tokens(vocabulary):
    return np.array([bool(piece) and not piece.strip(b'"{}[],:ab01.-\\') for piece in vocabulary.pieces])


def scripted(tokenizer, reply):
    """A model that wants to write `reply` in the longest tokens it has, then EOS; and filler once it cannot."""
    vocabulary, wanted = Vocabulary.of(tokenizer), reply.encode()
    ids = {**{vocabulary.pieces[token]: token for token in vocabulary.special}, **vocabulary.ids}

    def scores_for(text):
        scores = -vocabulary.table(_tie_breaks)
        scores[ids.get(b" more") or ids[b"m"]] = 1
        rest = wanted[len(text) :] if wanted.startswith(text) else b""
        for size in range(1, min(len(rest), 16) + 1):
            if rest[:size] in ids:
                scores[ids[rest[:size]]] = 10 + size
        if text == wanted:
            scores[tokenizer.eos_token_id] = 10
        return scores

    return scores_for


def _tie_breaks(vocabulary):
    return np.linspace(0, 1, len(vocabulary), dtype=np.float32)


def can_write(spec, tokenizer, value, budget=None, *, text=None, key_order=None):
    """Whether the guide lets every token of the value through, and then EOS."""
    vocabulary = Vocabulary.of(tokenizer)
    guide, reader = begin(spec, tokenizer, budget, key_order=key_order)
    for token in [
        *vocabulary.spell(json.dumps(value, ensure_ascii=False) if text is None else text),
        tokenizer.eos_token_id,
    ]:
        if not guide.allowed()[token]:
            return False
        replay(guide, reader, vocabulary, [token])
    return True
