"""`adjust`, on vectors that a reader can check. Float32 on a CPU goes through numpy, and all else as on a GPU."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from safedecode._base.adjustment import Adjustment, LoopPenalty, Penalty
from safedecode._base.changes import Override
from safedecode._hosts import tensors

NEVER = -math.inf
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
KINDS = {
    "float32": {},
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16},
    "cuda": pytest.param({"device": "cuda"}, marks=needs_cuda),
}


def adjust(*arguments, **keywords):
    return tensors.adjust(*arguments, **keywords)[0]


def ids(*tokens):
    return np.array(tokens, np.int64)


def amounts(*values):
    return np.array(values, np.float32)


def mask(*kept):
    return np.array(kept, np.bool_)


def adjustment(**parts):
    made = Adjustment()
    vars(made).update(parts)
    return made


def penalty(tokens, loss=1, repetition=2.0, shares=None, *, logprob=False, **cap):
    return Penalty(ids(*tokens), amounts(*[loss] * len(tokens)), repetition, logprob, shares, **cap)


CASES = {
    "nothing": ({}, [8, -4, 2, NEVER]),
    "penalty": ({"penalty": penalty([0, 1, 3])}, [3, -9, 2, NEVER]),
    "no tokens": ({"penalty": penalty([])}, [8, -4, 2, NEVER]),
    "reward": ({"penalty": penalty([0, 1], -1, 0.5, max_loss=0.5)}, [17, -1, 2, NEVER]),
    "capped": ({"penalty": penalty([0, 1, 2, 3], max_loss=3.0)}, [5, -7, 0, NEVER]),
    "capped, then shared": ({"penalty": penalty([0, 3], shares=amounts(0.5, 0.5), max_loss=3.0)}, [6.5, -4, 2, NEVER]),
    "capped log-probability": ({"penalty": penalty([1, 3], logprob=True, max_loss=3.0)}, [8, -7, 2, NEVER]),
    "past the width": ({"penalty": penalty([0, 4]), "shifts": ((ids(5), amounts(1)),)}, [3, -4, 2, NEVER]),
    "only a penalty past the width": ({"penalty": penalty([4, 0])}, [3, -4, 2, NEVER]),
    "shifts add up": ({"shifts": ((ids(0, 1), amounts(1, 2)), (ids(1), amounts(-5)))}, [9, -7, 2, NEVER]),
    "loop penalty": ({"loop_penalty": LoopPenalty(ids(1, 9), amounts(3, 3))}, [8, -7, 2, NEVER]),
    "loop penalty on the rest": ({"loop_penalty": LoopPenalty(ids(0, 1), amounts(0, 6), 3)}, [8, -10, -1, NEVER]),
    "short mask": ({"schema_mask": mask(0, 1)}, [NEVER, -4, NEVER, NEVER]),
    "long mask": ({"guard_mask": mask(*[1, 0] * 9), "bans": (ids(0, 30),)}, [NEVER, NEVER, 2, NEVER]),
    "the schema wins": ({"schema_mask": mask(0, 0, 0, 1)}, [NEVER, NEVER, NEVER, 0]),
    "bans leave a token": ({"bans": (ids(0), ids(1, 2))}, [8, -4, 2, NEVER]),
    "the guard yields": ({"schema_mask": mask(1, 1, 0), "guard_mask": mask(0, 0, 1)}, [8, -4, NEVER, NEVER]),
}
SCORES = [8, -4, 2, NEVER]
BATCH = [adjustment(**parts) for parts, _ in CASES.values()]
EXPECTED = [expected for _, expected in CASES.values()]


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def kind(request):
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_one_row(kind, case):
    (parts, expected), scores = CASES[case], torch.tensor([SCORES], **kind)
    adjusted = adjust(scores, [adjustment(**parts)])
    assert adjusted.tolist() == [expected]
    assert adjusted.dtype == scores.dtype
    assert scores.tolist() == [SCORES]


@pytest.mark.parametrize("padding", [0, 3], ids=["contiguous", "a slice"])
@pytest.mark.parametrize("in_place", [False, True])
def test_rows_of_a_batch_do_not_affect_each_other(kind, padding, in_place):
    scores = torch.tensor([SCORES + [7] * padding] * (1 + len(BATCH)), **kind)[:, : len(SCORES)]
    adjusted = adjust(scores, [None, *BATCH], in_place=in_place)
    assert adjusted.tolist() == [SCORES, *EXPECTED]
    assert (adjusted is scores) == in_place


OVERRIDES = {
    "the likeliest is allowed": ({"schema_mask": mask(1, 0, 1)}, None),
    "it is masked": ({"schema_mask": mask(0, 1, 1)}, Override(0, 1 / (1 + math.exp(6)))),
    "the penalty had put it second": ({"schema_mask": mask(0, 1, 1), "penalty": penalty([0], 3)}, None),
    "it was banned anyway": ({"schema_mask": mask(0, 1, 1), "bans": (ids(0),)}, None),
    "closing": ({"schema_mask": mask(1, 0, 0), "over_budget": mask(0, 1, 1)}, Override(None, 1, True, None)),
    "over budget": ({"schema_mask": mask(0, 1), "over_budget": mask(1, 0)}, Override(None, 1, True, 0)),
    "both": ({"schema_mask": mask(0, 1), "over_budget": mask(0, 0, 1)}, Override(0, 1 / (1 + math.exp(6)), True, 2)),
}


def test_what_a_mask_kept_from_the_model(kind):
    adjustments = [adjustment(**parts) for parts, _ in OVERRIDES.values()]
    overrides = tensors.adjust(torch.tensor([SCORES] * len(adjustments), **kind), adjustments)[1]()
    for row, (name, (_, expected)) in enumerate(OVERRIDES.items()):
        found = overrides.get(row)
        assert found == (expected and expected._replace(share=pytest.approx(expected.share, rel=0.01))), name


def test_half_precision_does_not_overflow_into_a_ban():
    adjusted = adjust(torch.tensor([[-6e4, 1]], dtype=torch.float16), [adjustment(penalty=penalty([0]))])
    assert adjusted.tolist() == [[torch.finfo(torch.float16).min, 1]]


def test_deterministic_algorithms_suffice(kind):
    torch.use_deterministic_algorithms(True)
    try:
        assert adjust(torch.tensor([SCORES] * len(BATCH), **kind), BATCH).tolist() == EXPECTED
    finally:
        torch.use_deterministic_algorithms(False)


class Calls(TorchDispatchMode):
    """Notes the operations on a device that has no values, where any read would fail."""

    def __init__(self, adjustments, width):
        super().__init__()
        self.names, self.uploaded_bytes, self.waits = [], 0, True
        scores = torch.empty(len(adjustments), width, device="meta")
        adjust(scores, adjustments)  # a table is uploaded once
        with self:
            adjust(scores, adjustments)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.names.append(operation.overloadpacket.__name__)
        if self.names[-1] == "_to_copy" and arguments[0].is_cpu:
            self.uploaded_bytes += arguments[0].nbytes
            self.waits &= not keywords.get("non_blocking")
        return operation(*arguments, **keywords or {})


def test_a_device_other_than_cuda_gets_only_plain_indexing_and_copies_that_wait():
    calls = Calls(BATCH, len(SCORES))
    assert {"take", "put_", "put"}.isdisjoint(calls.names)
    assert calls.uploaded_bytes
    assert calls.waits


def test_more_rows_take_no_more_operations_and_a_mask_travels_as_bits():
    assert Calls(BATCH * 8, len(SCORES)).names == Calls(BATCH * 2, len(SCORES)).names
    width, rows = 8000, 16
    masked = [adjustment(schema_mask=np.ones(width, np.bool_))] * rows
    assert Calls(masked, width).uploaded_bytes == rows * width // 8 + ids(*range(rows)).nbytes


@needs_cuda
def test_cuda_is_never_waited_for():
    scores = torch.tensor([SCORES] * len(BATCH), device="cuda")
    adjust(scores, BATCH)
    torch.cuda.set_sync_debug_mode("error")
    try:
        adjusted = adjust(scores, BATCH)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert adjusted.tolist() == EXPECTED
