"""Applies adjustments to a batch of scores, on their own device, without reading anything back from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safedecode._adjustment import Adjustment, Amounts, Ids, Mask, Penalty

_NEGATIVE_INFINITY = float("-inf")


def adjust(scores: torch.Tensor, adjustments: Sequence[Adjustment | None], *, in_place: bool = False) -> torch.Tensor:
    """`scores`, one row for each adjustment, adjusted. A row whose adjustment is None is left alone."""
    rows = [(row, adjustment) for row, adjustment in enumerate(adjustments) if adjustment and vars(adjustment)]
    if not rows:
        return scores
    result = scores if in_place else scores.clone(memory_format=torch.contiguous_format)
    _penalise(result, [(row, adjustment.penalty) for row, adjustment in rows if adjustment.penalty])
    shifts = [(row, *shift) for row, adjustment in rows for shift in adjustment.shifts]
    if shifts:
        _shift(result, shifts)
    for row, adjustment in rows:
        if adjustment.is_dense:
            _restrict(result[row], adjustment)
    return result


def _penalise(scores: torch.Tensor, penalties: list[tuple[int, Penalty]]) -> None:
    """One gather and one scatter for all the rows that share a formula, which is nearly always every row."""
    groups: dict[tuple[float, bool, bool], list[tuple[int, Penalty]]] = {}
    for row, penalty in penalties:
        groups.setdefault((penalty.repetition, penalty.logprob, penalty.shares is not None), []).append((row, penalty))
    width = scores.shape[1]
    for (repetition, logprob, has_shares), group in groups.items():
        index, kept = _flat_index([(row, penalty.tokens) for row, penalty in group], scores)
        losses = _joined([penalty.losses for _, penalty in group], kept, scores)
        shares = _joined([p.shares for _, p in group if p.shares is not None], kept, scores) if has_shares else None
        before = _widened(scores.take(index))
        if repetition == 1:
            after = before
        elif logprob:
            # An -inf score has an -inf log-probability, which a factor below 1 would turn into NaN.
            logprobs = (before - _widened(scores).logsumexp(1)[index // width]).nan_to_num(0.0, 0.0, 0.0)
            after = before + (repetition - 1) * logprobs
        else:
            after = torch.where(before < 0, before * repetition, before / repetition)
        after = after - losses
        if shares is not None:
            after = torch.where(before.isfinite(), torch.lerp(before, after, shares.to(before.dtype)), before)
        scores.put_(index, _narrowed(after, scores.dtype))


def _shift(scores: torch.Tensor, shifts: list[tuple[int, Ids, Amounts]]) -> None:
    index, kept = _flat_index([(row, tokens) for row, tokens, _ in shifts], scores)
    amounts = _joined([amounts for _, _, amounts in shifts], kept, scores)
    if scores.dtype in (torch.float32, torch.float64):
        scores.put_(index, amounts.to(scores.dtype), accumulate=True)
        return
    before = scores.take(index)
    scores.put_(index, _narrowed(amounts, scores.dtype), accumulate=True)
    largest = torch.finfo(scores.dtype).max
    scores.put_(index, torch.where(before.isfinite(), scores.take(index).clamp(-largest, largest), before))


def _restrict(row: torch.Tensor, adjustment: Adjustment) -> None:
    """Apply what may touch a whole row, and see that a token is left."""
    if adjustment.pressure is not None:
        pressure = _fitted(adjustment.pressure, row, adjustment.pressure.max())
        row.copy_(_narrowed(_widened(row) - pressure, row.dtype))
    advised = row
    if adjustment.bans or adjustment.legal is not None:
        keep = np.ones(len(row), np.bool_) if adjustment.legal is None else _resized(adjustment.legal, len(row), False)
        keep = keep.copy()
        for tokens in adjustment.bans:
            keep[tokens[tokens < len(row)]] = False
        advised = _masked(row, keep)
    if adjustment.witness:
        adjustment.witness(advised.detach().float().cpu().numpy())
    if adjustment.allowed is not None:
        # Where min_new_tokens or a forced token has ruled out all that the schema allows, the schema wins.
        lawful = _masked(row, adjustment.allowed)
        lawful = _unless_empty(lawful, _masked(torch.zeros_like(row), adjustment.allowed))
        advised, row = (lawful if advised is row else _masked(advised, adjustment.allowed)), row.copy_(lawful)
    row.copy_(_unless_empty(advised, row))


def _masked(row: torch.Tensor, keep: Mask) -> torch.Tensor:
    return torch.where(_fitted(keep, row, False), row, _NEGATIVE_INFINITY)


def _unless_empty(row: torch.Tensor, fallback: torch.Tensor) -> torch.Tensor:
    return torch.where(row.amax() == _NEGATIVE_INFINITY, fallback, row)


def _flat_index(rows: list[tuple[int, Ids]], scores: torch.Tensor) -> tuple[torch.Tensor, Mask | None]:
    """Positions in the flattened scores; and, if the model is too narrow for some tokens, which were kept."""
    width = scores.shape[1]
    if len(rows) == 1:
        row, tokens = rows[0]
        index = tokens + row * width if row else tokens
    else:
        tokens = np.concatenate([tokens for _, tokens in rows])
        index = tokens + np.repeat([row * width for row, _ in rows], [len(tokens) for _, tokens in rows])
    kept = tokens < width if tokens.max() >= width else None
    return _on_device(index if kept is None else index[kept], scores), kept


def _joined(parts: list[Amounts], kept: Mask | None, scores: torch.Tensor) -> torch.Tensor:
    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return _on_device(whole if kept is None else whole[kept], scores)


def _resized(values: NDArray[Any], width: int, filler: Any) -> NDArray[Any]:
    return (
        values[:width]
        if len(values) >= width
        else np.append(values, np.full(width - len(values), filler, values.dtype))
    )


def _fitted(values: NDArray[Any], row: torch.Tensor, filler: Any) -> torch.Tensor:
    return _on_device(_resized(values, len(row), filler), row)


def _on_device(values: NDArray[Any], like: torch.Tensor) -> torch.Tensor:
    tensor = torch.from_numpy(values if values.flags.writeable else values.copy())
    return tensor if like.is_cpu else tensor.to(like.device, non_blocking=True)


def _widened(scores: torch.Tensor) -> torch.Tensor:
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()


def _narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In half precision, a finite score must not overflow into a ban."""
    if values.dtype == dtype:
        return values
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-largest, largest), values).to(dtype)
