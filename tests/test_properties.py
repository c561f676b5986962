"""What holds for any reply. `make fuzz` runs the same properties unseeded, for much longer."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safedecode import SafeLogitsProcessor
from safedecode._penalties.roles import CONTENT
from safedecode._policy.checks import ROLES
from safedecode._vocabulary import Vocabulary
from tests.strategies import loopy_replies, replies
from tests.support import STRONG, encode

FEWER = settings(max_examples=settings().max_examples // 2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
policies = st.fixed_dictionaries(
    {"frequency_penalty": st.sampled_from([0.5, -0.5, 1e6])},
    optional={
        "repetition_penalty": st.sampled_from([1e-6, 0.8, 1.3, 1e6]),
        "repetition_form": st.just("logprob"),
        "no_repeat_ngram_size": st.integers(1, 3),
        "dry_multiplier": st.just(2.0),
        "window": st.integers(1, 20),
        "count_prompt": st.sampled_from([True, "assistant"]),
        "exempt": st.just({"the boat": 0.5}),
        "mode": st.sampled_from(["prose", "code", "json"]),
        "loop_exit": st.just("close"),
        "loop_patience": st.sampled_from([0.01, 0.5]),
    },
)


def started(tokenizer, prompt, **options):
    processor, row = SafeLogitsProcessor(tokenizer, **options), encode(tokenizer, prompt)
    processor(torch.tensor([row], dtype=torch.long), torch.zeros(1, len(tokenizer)))
    return processor, row


def step(processor, row, scores):
    return processor(torch.tensor([row], dtype=torch.long, device=scores.device), scores)


@FEWER
@given(replies, replies, policies, st.sets(st.sampled_from(ROLES)))
def test_a_score_changes_only_if_its_role_is_not_protected(tokenizer, prompt, reply, options, exposed):
    protect = set(ROLES) - exposed
    processor, row = started(tokenizer, prompt, **options, protect=protect, loop_guard=False)
    scores = torch.randn(1, len(tokenizer))
    for token in encode(tokenizer, reply * 2):
        row.append(token)
        changed = (step(processor, row, scores) != scores).nonzero()[:, 1].tolist()
        sequence = processor.groups[0]._live[0].sequence
        assert {sequence.role(token) for token in changed} <= {CONTENT, *exposed}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@settings(max_examples=settings().max_examples // 4)
@given(reply=loopy_replies, options=policies, data=st.data())
def test_no_nan_and_no_empty_row(tokenizer, dtype, device, reply, options, data):
    processor, row = started(tokenizer, "Go on.", **options)
    tokens = encode(tokenizer, reply + " boat")
    for end in range(1, len(tokens) + 1, 3):
        scores = torch.full((1, len(tokenizer) + 3), -math.inf, dtype=dtype, device=device)
        scores[0, data.draw(st.lists(st.sampled_from(tokens), min_size=1, max_size=3))] = data.draw(
            st.floats(-6e4, 6e4)
        )
        kept = scores.clone()
        adjusted = step(processor, row + tokens[:end], scores)
        assert torch.equal(scores, kept)
        assert (adjusted.dtype, adjusted.device) == (scores.dtype, scores.device)
        assert adjusted.max().isfinite()
        assert adjusted[scores.isinf()].isneginf().all()


@FEWER
@given(replies, st.lists(loopy_replies, min_size=2, max_size=2), policies, st.data())
def test_forked_and_rewound_state_equals_a_replay(tokenizer, prompt, texts, options, data):
    trunk, branch = (encode(tokenizer, text.replace("<|im_end|>", "")) for text in texts)
    processor, begun = started(tokenizer, prompt, **options)
    scores = torch.randn(2, len(tokenizer))
    for end in data.draw(st.lists(st.integers(0, len(trunk)), max_size=6)):
        parting = data.draw(st.integers(max(end - len(branch), 0), end))
        rows = data.draw(st.permutations([begun + trunk[:end], begun + trunk[:parting] + branch[: end - parting]]))
        adjusted = processor(torch.tensor(rows, dtype=torch.long), scores)
        for at, row in enumerate(rows):
            assert torch.allclose(
                adjusted[at], step(started(tokenizer, prompt, **options)[0], row, scores[at : at + 1])
            )


@FEWER
@given(loopy_replies, st.lists(st.integers(0, 49_200), max_size=8), loopy_replies, policies)
def test_any_tokens_at_all_are_read(tokenizer, head, noise, tail, options):
    """Among them invalid UTF-8, control tokens and ids past the tokenizer's."""
    half_characters = [Vocabulary.of(tokenizer).ids[bytes([byte])] for byte in (0xE4, 0x80, 0xC3)]
    processor, row = started(tokenizer, head[:40], **options)
    for token in [*encode(tokenizer, head), *noise, *half_characters, *encode(tokenizer, tail)]:
        row.append(token)
        assert not step(processor, row, torch.zeros(1, 49_280)).isnan().any()


def test_scores_need_not_be_contiguous(tokenizer):
    processor, row = started(tokenizer, "Go on.", **STRONG)
    rows, scores = torch.tensor([row + encode(tokenizer, " A garden and a")] * 2), torch.randn(len(tokenizer), 2).T
    adjusted = processor(rows, scores)
    assert torch.equal(adjusted, processor(rows, scores.contiguous()))
    assert not torch.equal(adjusted, scores)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("device", DEVICES)
def test_other_precisions_and_devices_give_the_float32_result(tokenizer, dtype, device):
    processor, row = started(tokenizer, "Go on.", **STRONG, logit_bias={"boat": 1})
    row, scores = row + encode(tokenizer, " A garden and a boat and a"), torch.randn(1, len(tokenizer)).to(dtype)
    expected = step(processor, row, scores.float()).to(dtype)
    torch.testing.assert_close(step(processor, row, scores.to(device)).cpu(), expected, atol=0.02, rtol=0.02)


def test_applying_adjustments_reads_nothing_back_from_the_device(tokenizer):
    """A tensor on the meta device has no data, so any read of it raises."""
    processor, row = started(tokenizer, "Go on.", **STRONG, no_repeat_ngram_size=2, dry_multiplier=1, logit_bias={5: 1})
    ids, scores = (
        torch.tensor([row + encode(tokenizer, ' {"a": "' + " big garden" * 20)]),
        torch.zeros(1, len(tokenizer), device="meta"),
    )
    adjusted = processor(ids, scores)
    assert adjusted.is_meta
    assert adjusted is not scores


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_makes_one_transfer_from_the_gpu(tokenizer):
    processor, row = started(tokenizer, "Go on.", **STRONG, no_repeat_ngram_size=2)
    ids = torch.tensor([row + encode(tokenizer, " very big garden" * 20)] * 4, device="cuda")
    scores = torch.zeros(4, len(tokenizer), device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        processor(ids, scores)
    assert sum("DtoH" in event.name for event in profile.events()) == 1
