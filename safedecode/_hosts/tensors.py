"""Applies adjustments to a batch of scores, on their own device, without waiting for it.

Each kind of change is one upload and a few operations for the whole batch, of those that every device has. Float32 on a
CPU goes row by row through `scores`, since numpy shares the tensor's memory and its calls cost a fraction of torch's.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safedecode._base import Adjustment, Amounts, Ids, LoopPenalty, Mask, Override, Penalty
from .scores import CEILINGS, adjust_row, advised, keep_choice, packed, penalised

# Gives the overrides by row. Called once the device has been waited for anyway, it adds no wait.
ReadOverrides = Callable[[], dict[int, Override]]


def adjust(
    scores: torch.Tensor, adjustments: Sequence[Adjustment | None], *, in_place: bool = False
) -> tuple[torch.Tensor, ReadOverrides | None]:
    """`scores`, one row for each adjustment, adjusted. A row whose adjustment is None is left alone."""
    rows = {row: each for row, each in enumerate(adjustments) if each and (each.penalty or not each.is_only_penalty)}
    if not rows:
        return scores, None
    if scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad:
        values = scores.numpy() if in_place else scores.numpy().copy()
        overrides = {row: override for row, each in rows.items() if (override := adjust_row(values[row], each))}
        return scores if in_place else torch.from_numpy(values), overrides.copy if overrides else None
    result = scores.contiguous() if in_place else scores.clone(memory_format=torch.contiguous_format)
    read_overrides = _adjust_on_device(result, rows)
    return scores.copy_(result) if in_place and result is not scores else result, read_overrides


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Only from pinned memory does a copy not wait for the device. Elsewhere it has to: `values` may be gone next."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _adjust_on_device(scores: torch.Tensor, adjustments: dict[int, Adjustment]) -> ReadOverrides | None:
    width = scores.shape[1]
    rows = adjustments.items()
    by_formula: dict[tuple[float, bool, float, bool], dict[int, Penalty]] = {}  # nearly always, all rows share one
    for row, adjustment in rows:
        if penalty := adjustment.penalty:
            formula = penalty.repetition, penalty.logprob, penalty.max_loss, penalty.shares is None
            by_formula.setdefault(formula, {})[row] = penalty
    for penalties in by_formula.values():
        _penalise(scores, _joined(penalties, width))
    if shifts := [(row, *shift) for row, each in rows for shift in each.shifts]:
        _shift(scores, shifts)
    if loop_penalties := {row: each.loop_penalty for row, each in rows if each.loop_penalty is not None}:
        _penalise_loops(scores, loop_penalties)
    advice = {row: mask for row, each in rows if (mask := advised(each, width)) is not None}
    read_overrides = None
    if masks := {row: each.schema_mask for row, each in rows if each.schema_mask is not None}:
        index = upload(np.array(list(masks)), scores.device)
        before = scores[index]
        ceilings = _ceilings(scores, masks.values())
        read_overrides = _measure(before, ceilings, {row: adjustments[row] for row in masks}, advice)
        for at, openers in enumerate(adjustments[row].call_openers for row in masks):
            if openers is not None:
                keep_choice(torch, before[at], ceilings[at], upload(openers[openers < width], scores.device))
        scores[index] = _masked(before, ceilings, ceilings.clamp(max=0))  # so a schema wins over a forced token
    if advice:
        index = upload(np.array(list(advice)), scores.device)
        scores[index] = _masked(before := scores[index], _ceilings(scores, advice.values()), before)
    return read_overrides


def _joined(penalties: dict[int, Penalty], width: int) -> Penalty:
    """Rows' penalties of one formula, as one penalty on the flattened scores."""
    formula = next(iter(penalties.values()))
    tokens, losses, _, _, shares, _ = zip(*penalties.values(), strict=True)
    columns = [losses] if formula.shares is None else [losses, shares]
    index, (loss, *share) = _flattened(list(penalties), tokens, columns, width)
    return formula._replace(tokens=index, losses=loss, shares=share[0] if share else None)


def _penalise(scores: torch.Tensor, penalty: Penalty) -> None:
    """Its tokens are positions in the flattened scores."""
    flat = scores.view(-1)
    places = upload(penalty.tokens, scores.device)
    before = _widened(flat[places])
    logprobs = None
    if penalty.logprob:
        # An -inf score has an -inf log-probability, which a factor below 1 would turn into NaN.
        logprobs = (before - _widened(scores).logsumexp(1)[places // scores.shape[1]]).nan_to_num(0.0, 0.0, 0.0)
    after = penalised(torch, before, upload(penalty.losses, scores.device), penalty, logprobs)
    if penalty.shares is not None:
        shares = upload(penalty.shares, scores.device).to(before.dtype)
        after = before.lerp(after, shares).where(before.isfinite(), before)
    flat[places] = _narrowed(after, scores.dtype)


def _shift(scores: torch.Tensor, shifts: list[tuple[int, Ids, Amounts]]) -> None:
    rows, tokens, amounts = zip(*shifts, strict=True)
    index, (amount,) = _flattened(rows, tokens, [amounts], scores.shape[1])
    index, slots = np.unique(index, return_inverse=True)  # a bias, DRY and the guard may all name one token
    flat = scores.view(-1)
    places = upload(index, scores.device)
    totals = upload(np.bincount(slots, amount).astype(np.float32), scores.device)
    flat[places] = _narrowed(_widened(flat[places]) + totals, scores.dtype)


def _penalise_loops(scores: torch.Tensor, loop_penalties: dict[int, LoopPenalty]) -> None:
    tokens, amounts, _ = zip(*loop_penalties.values(), strict=True)
    index, (amount,) = _flattened(list(loop_penalties), tokens, [amounts], scores.shape[1])
    flat = scores.view(-1)
    places = upload(index, scores.device)
    named = _narrowed(_widened(flat[places]) - upload(amount, scores.device), scores.dtype)
    rests = {row: penalty.rest for row, penalty in loop_penalties.items() if penalty.rest}
    if rests:
        rows = np.array(list(rests))
        losses = np.array(list(rests.values()), np.float32)[:, None]
        whole = upload(rows, scores.device)
        scores[whole] = _narrowed(_widened(scores[whole]) - upload(losses, scores.device), scores.dtype)
    flat[places] = named


def _measure(
    scores: torch.Tensor, ceilings: torch.Tensor, adjustments: dict[int, Adjustment], advice: dict[int, Mask]
) -> ReadOverrides:
    """`scores` and the schema's `ceilings` have a row for each of `adjustments`."""
    nothing = np.zeros(0, np.bool_)
    everything = np.ones(scores.shape[1], np.bool_)
    closing = [each.over_budget for each in adjustments.values()]
    if not advice.keys().isdisjoint(adjustments):
        scores = scores.minimum(_ceilings(scores, [advice.get(row, everything) for row in adjustments]))
    scores = _widened(scores)
    valid = over = scores.minimum(ceilings)
    if any(mask is not None for mask in closing):
        over = scores.minimum(_ceilings(scores, [nothing if mask is None else mask for mask in closing]))
    (top, likeliest) = scores.max(1)
    (top_over, likeliest_over) = over.max(1)
    is_refused = top_over >= valid.amax(1)
    valid = valid.maximum(over)
    tokens = torch.stack([likeliest.where(valid.amax(1) < top, -1), likeliest_over.where(is_refused, -1)], 1)
    shares = (valid.logsumexp(1) - scores.logsumexp(1)).exp()

    def read() -> dict[int, Override]:
        overrides = {}
        for row, mask, (masked, refused), share in zip(
            adjustments, closing, tokens.tolist(), shares.tolist(), strict=True
        ):
            if masked >= 0:
                overrides[row] = Override(masked, share)
            if mask is not None:
                so_far = overrides.get(row, Override())
                overrides[row] = so_far._replace(is_closing=True, over_budget=None if refused < 0 else refused)
        return overrides

    return read


def _masked(scores: torch.Tensor, ceilings: torch.Tensor, if_none_left: torch.Tensor) -> torch.Tensor:
    left = scores.minimum(ceilings)
    return torch.where(left.amax(1, keepdim=True).isneginf(), if_none_left, left)


def _ceilings(scores: torch.Tensor, masks: Iterable[Mask]) -> torch.Tensor:
    """Masks travel to the device as bits."""
    bits = upload(np.stack([packed(mask, scores.shape[1]) for mask in masks]), scores.device)
    return _ceilings_on(scores.device, scores.dtype)[bits.int()].flatten(1)[:, : scores.shape[1]]


@functools.cache
def _ceilings_on(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return upload(CEILINGS, device).to(dtype)


def _flattened(
    rows: Sequence[int], tokens: Sequence[Ids], columns: Sequence[Sequence[Amounts]], width: int
) -> tuple[Ids, list[Amounts]]:
    """Positions in the flattened scores, and their amounts, less any token that the model is too narrow for."""
    ids = np.concatenate(tokens)
    amounts = [np.concatenate(column) for column in columns]
    index = ids + (np.array(rows) * width).repeat(list(map(len, tokens)))
    if ids.max(initial=0) < width:
        return index, amounts
    return index[ids < width], [column[ids < width] for column in amounts]


def _widened(scores: torch.Tensor) -> torch.Tensor:
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()


def _narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In half precision, a finite score must not overflow into a ban."""
    if values.dtype == dtype:
        return values
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-largest, largest), values).to(dtype)
