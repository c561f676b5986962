"""Applies adjustments to a batch of scores, on their own device, without reading anything back from it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safedecode._adjustment import Adjustment, Amounts, Ids, Mask, Penalty


def adjust(scores: torch.Tensor, adjustments: Sequence[Adjustment | None], *, in_place: bool = False) -> torch.Tensor:
    """`scores`, one row for each adjustment, adjusted. A row whose adjustment is None is left alone."""
    # Rows that share a formula, which is nearly always every row, share one gather and one scatter.
    penalties: dict[tuple[float, bool, bool], list[tuple[int, Penalty]]] = {}
    shifts: list[tuple[int, Ids, Amounts]] = []
    dense: list[tuple[int, Adjustment]] = []
    for row, adjustment in enumerate(adjustments):
        if adjustment is None:
            continue
        if penalty := adjustment.penalty:
            penalties.setdefault((penalty.repetition, penalty.logprob, penalty.shares is None), []).append(
                (row, penalty)
            )
        for tokens, amounts in adjustment.shifts:
            shifts.append((row, tokens, amounts))
        if adjustment.is_dense:
            dense.append((row, adjustment))
    if not (penalties or shifts or dense):
        return scores
    result = scores if in_place else scores.clone(memory_format=torch.contiguous_format)
    for group in penalties.values():
        _penalise(result, group)
    if shifts:
        _shift(result, shifts)
    for row, adjustment in dense:
        _restrict(result[row], adjustment)
    return result


def unmasked(scores: torch.Tensor, adjustment: Adjustment) -> torch.Tensor:
    """One row of scores as the model would choose from it with no schema, in float32 or wider."""
    advice = copy.copy(adjustment)
    advice.schema_mask = None
    return _widened(adjust(scores[None], [advice])[0])


def _penalise(scores: torch.Tensor, group: list[tuple[int, Penalty]]) -> None:
    width, first = scores.shape[1], group[0][1]
    index, losses = _flattened([(row, penalty.tokens, penalty.losses) for row, penalty in group], width)
    is_plain = first.shares is None and not first.logprob
    if is_plain and scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad:
        # On a few thousand scores numpy's calls cost a fraction of torch's, and its view shares the memory.
        view = scores.numpy()
        view.put(index, _scaled(np, view.take(index), first.repetition) - losses)
        return
    places = _on_device(index, scores)
    before = _widened(scores.take(places))
    if first.logprob:
        # An -inf score has an -inf log-probability, which a factor below 1 would turn into NaN.
        logprobs = (before - _widened(scores).logsumexp(1)[places // width]).nan_to_num(0.0, 0.0, 0.0)
        after = before + (first.repetition - 1) * logprobs
    else:
        after = _scaled(torch, before, first.repetition)
    after = after - _on_device(losses, scores)
    if first.shares is not None:
        _, shares = _flattened([(row, p.tokens, p.shares) for row, p in group if p.shares is not None], width)
        after = torch.where(before.isfinite(), before.lerp(after, _on_device(shares, scores).to(before.dtype)), before)
    scores.put_(places, _narrowed(after, scores.dtype))


def _scaled(library: Any, scores: Any, repetition: float) -> Any:
    """`z / r if z > 0 else z * r`, which is the lower of the two for r > 1 and the higher for r < 1."""
    if repetition == 1:
        return scores
    return (library.minimum if repetition > 1 else library.maximum)(scores * repetition, scores / repetition)


def _shift(scores: torch.Tensor, shifts: list[tuple[int, Ids, Amounts]]) -> None:
    index, amounts = _flattened(shifts, scores.shape[1])
    index, slots = np.unique(index, return_inverse=True)  # a bias, DRY and the guard may all name one token
    places = _on_device(index, scores)
    totals = _on_device(np.bincount(slots, amounts).astype(np.float32), scores)
    scores.put_(places, _narrowed(_widened(scores.take(places)) + totals, scores.dtype))


def _restrict(row: torch.Tensor, adjustment: Adjustment) -> None:
    """Apply what may touch a whole row, and see that a token is left."""
    if adjustment.pressure is not None:
        pressure = _on_device(_resized(adjustment.pressure, len(row), adjustment.pressure.max()), row)
        row.copy_(_narrowed(_widened(row) - pressure, row.dtype))
    advised = None
    if adjustment.bans or adjustment.guard_mask is not None:
        ceiling = _ceiling(adjustment.guard_mask, len(row))
        for tokens in adjustment.bans:
            ceiling[tokens[tokens < len(row)]] = -np.inf
        advised = row.minimum(_on_device(ceiling, row).to(row.dtype))
    if adjustment.schema_mask is not None:
        law = _on_device(_ceiling(adjustment.schema_mask, len(row)), row).to(row.dtype)
        advised = None if advised is None else advised.minimum(law)
        row.clamp_(max=law)
        # Where min_new_tokens or a forced token has ruled out all that the schema allows, the schema wins.
        _refill_if_empty(row, lambda: law.clamp(max=0))
    if advised is not None:
        _refill_if_empty(advised, lambda: row)
        row.copy_(advised)


def _ceiling(keep: Mask | None, width: int) -> Amounts:
    """inf for each kept token and -inf for the rest: a minimum is several times quicker than a masked fill."""
    if keep is None:
        return np.full(width, np.inf, np.float32)
    ceiling: Amounts = np.subtract(_resized(keep, width, False), np.float32(0.5), dtype=np.float32)
    ceiling *= np.inf
    return ceiling


def _refill_if_empty(row: torch.Tensor, fallback: Callable[[], torch.Tensor]) -> None:
    is_empty = row.amax().isneginf()
    if not row.is_cpu or is_empty:  # to ask a GPU would be to wait for it
        row.copy_(torch.where(is_empty, fallback(), row))


def _flattened(rows: list[tuple[int, Ids, Amounts]], width: int) -> tuple[Ids, Amounts]:
    """Positions in the flattened scores, and their amounts, less any token that the model is too narrow for."""
    if len(rows) == 1:
        row, tokens, amounts = rows[0]
        index = tokens + row * width if row else tokens
    else:
        numbers, token_lists, amount_lists = zip(*rows, strict=True)
        tokens, amounts = np.concatenate(token_lists), np.concatenate(amount_lists)
        index = tokens + np.repeat(np.array(numbers) * width, list(map(len, token_lists)))
    if tokens[tokens.argmax()] < width:  # several times quicker than `max`
        return index, amounts
    return index[tokens < width], amounts[tokens < width]


def _resized(values: NDArray[Any], width: int, filler: Any) -> NDArray[Any]:
    return (
        values[:width]
        if len(values) >= width
        else np.append(values, np.full(width - len(values), filler, values.dtype))
    )


def _on_device(values: NDArray[Any], like: torch.Tensor) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor if like.is_cpu else tensor.to(like.device, non_blocking=True)


def _widened(scores: torch.Tensor) -> torch.Tensor:
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()


def _narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In half precision, a finite score must not overflow into a ban."""
    if values.dtype == dtype:
        return values
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-largest, largest), values).to(dtype)
