"""Each listed architecture gives, on its engine, the logits of a plain forward pass over the whole row."""

import platform
import random

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

from harness.architectures import WIDTH, tiny_architecture
from safedecode._hosts.decoding.cache import Query, SlotCache
from safedecode._hosts.transformers import architectures
from safedecode._hosts.transformers.packing import PackedLinear, pack
from safedecode._hosts.transformers.sharing_engine import SharingEngine
from safedecode._hosts.transformers.single_engine import SingleEngine

WITH_MAMBA = {"layer_types": ["mamba", "attention"] * 2}


def build(name, **changes):
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {name}")
    return tiny_architecture(name, **changes)


def logits_after(cache, queries):
    found = {}
    while waiting := {slot: query for slot, query in queries.items() if slot not in found}:
        found |= {slot: np.array(rows) for slot, rows in cache.evaluate(cache.plan(waiting), waiting).items()}
    return found


def assert_gives_plain_logits(engine, model):
    """Rows that share a start are extended, cut and given drafts, side by side."""
    rng = random.Random(0)
    engine.pass_size = 24
    cache = SlotCache(engine)

    def some(count):
        return rng.choices(range(3, WIDTH - 10), k=count)

    start = some(14)
    rows = {}
    for turn in range(6):
        if turn < 3:
            row = start + some(3 + 9 * turn)
            rows[cache.claim(row[:-1], rows)] = row
        queries = {slot: Query(row, rng.randint(1, 3), {len(start)}) for slot, row in rows.items()}
        for slot, logits in logits_after(cache, queries).items():
            with torch.no_grad():
                plain = model(torch.tensor([rows[slot]]), use_cache=False).logits[0, -len(logits) :].numpy()
            assert np.abs(logits - plain).max() < 1e-3 * plain.std()
            rows[slot] = rows[slot][: len(rows[slot]) - rng.choice([0, 0, 1, 4])] + some(rng.randint(1, 4))


@pytest.mark.parametrize("name", sorted(architectures.SHARING))
def test_rows_share_a_pass(name):
    model = build(name)
    before = model.config.to_dict(), model.config._attn_implementation
    assert architectures.can_loop(model)
    assert architectures.can_share_passes(model)
    assert_gives_plain_logits(SharingEngine(model), model)
    assert (model.config.to_dict(), model.config._attn_implementation) == before


@pytest.mark.parametrize("name", sorted(architectures.SHARING | architectures.SINGLE))
def test_rows_run_one_at_a_time_packed_or_not(name):
    model = build(name).bfloat16().float()
    packed = build(name).bfloat16().float()
    pack(packed)
    assert isinstance(packed.get_output_embeddings(), PackedLinear) or platform.machine() != "x86_64"
    assert architectures.can_loop(model)
    assert_gives_plain_logits(SingleEngine(packed), model)


def test_a_listed_architecture_with_recurrent_layers_shares_no_pass():
    model = build("granitemoehybrid", **WITH_MAMBA)
    assert not architectures.can_share_passes(model)
    assert_gives_plain_logits(SingleEngine(model), model)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
def test_the_check_fails_where_sharing_is_wrong(name):
    model = build(name)
    with pytest.raises(AssertionError):
        assert_gives_plain_logits(SharingEngine(model), model)


def test_a_model_whose_positions_shift_with_its_length_is_left_to_generate():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert not architectures.can_loop(build("llama", rope_parameters=rope))
