"""Applies adjustments to a batch of scores, on their own device, without reading anything back from it.

Each kind of change is one upload and a few operations for the whole batch, of those that every device has. Float32 on a
CPU goes through numpy, which shares the tensor's memory, and whose calls cost a fraction of torch's.
"""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safedecode._base.adjustment import Adjustment, Amounts, Ids, Mask, Penalty, Pressure, Rates, Tally

# For each byte of a packed mask, its eight tokens' ceilings. A minimum is several times quicker than a masked fill.
_CEILINGS = np.where(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1), np.inf, -np.inf).astype(np.float32)


Change = Adjustment | Tally | None


def adjust(scores: torch.Tensor, adjustments: Sequence[Change], *, in_place: bool = False) -> torch.Tensor:
    """`scores`, one row for each adjustment, adjusted. A row whose adjustment is None is left alone."""
    only = adjustments[0] if len(adjustments) == 1 and not in_place else None
    if isinstance(only, Adjustment) and only.is_only_penalty:
        if (penalty := only.penalty) is None:
            return scores
        if penalty.shares is None and not penalty.logprob and _suits_numpy(scores):
            result, tokens = scores.clone(), penalty.tokens
            line = result.numpy()[0]
            try:
                line[tokens] = _penalised(np, line[tokens], penalty.losses, penalty)
                return result
            except IndexError:  # the model is narrower than its tokenizer
                pass
    return _adjust_batch(scores, adjustments, in_place=in_place)


def unmasked(scores: torch.Tensor, adjustment: Adjustment) -> torch.Tensor:
    """One row of scores as the model would choose from it with no schema, in float32 or wider."""
    advice = copy.copy(adjustment)
    advice.schema_mask = None
    return _widened(adjust(scores[None], [advice])[0])


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Only from pinned memory does a copy not wait for the device. Elsewhere it has to: `values` may be gone next."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _adjust_batch(scores: torch.Tensor, adjustments: Sequence[Change], *, in_place: bool) -> torch.Tensor:
    by_formula: dict[tuple[float, bool, float, bool], dict[int, Penalty]] = {}  # nearly always, all rows share one
    by_rates: defaultdict[Rates, dict[int, Tally]] = defaultdict(dict)
    others: dict[int, Adjustment] = {}
    for row, adjustment in enumerate(adjustments):
        if not isinstance(adjustment, Adjustment):
            if adjustment:
                by_rates[adjustment.rates][row] = adjustment
            continue
        if penalty := adjustment.penalty:
            by_formula.setdefault(_formula(penalty), {})[row] = penalty
        if not adjustment.is_only_penalty:
            others[row] = adjustment
    if not (by_formula or by_rates or others):
        return scores
    result = scores.contiguous() if in_place else _copied(scores)
    for penalties in by_formula.values():
        _penalise(result, _joined(penalties, scores.shape[1]))
    settled = [_settled(rates, tallies, scores.shape[1]) for rates, tallies in by_rates.items()]
    for _, alike in itertools.groupby(sorted(settled, key=_formula), _formula):
        _penalise(result, _concatenated(*alike))
    if others:
        _restrict(result, others)
    return scores.copy_(result) if in_place and result is not scores else result


def _formula(penalty: Penalty) -> tuple[float, bool, float, bool]:
    return penalty.repetition, penalty.logprob, penalty.max_loss, penalty.shares is None


def _concatenated(first: Penalty, *others: Penalty) -> Penalty:
    """Requests that differ only in `frequency_penalty` or `presence_penalty` share the device's operations."""
    if not others:
        return first
    tokens, losses, *_ = zip(first, *others, strict=True)
    return first._replace(tokens=np.concatenate(tokens), losses=np.concatenate(losses))


def _joined(penalties: dict[int, Penalty], width: int) -> Penalty:
    """Rows' penalties of one formula, as one penalty on the flattened scores."""
    formula = next(iter(penalties.values()))
    tokens, losses, _, _, shares, _ = zip(*penalties.values(), strict=True)
    columns = [losses] if formula.shares is None else [losses, shares]
    index, (loss, *share) = _flattened(list(penalties), tokens, columns, width)
    return formula._replace(tokens=index, losses=loss, shares=share[0] if share else None)


def _settled(rates: Rates, tallies: dict[int, Tally], width: int) -> Penalty:
    """The same for rows' tallies."""
    each = tallies.values()
    traits = [tally.traits for tally in each]
    sizes, spared = np.fromiter(map(len, traits), np.int64), np.array([tally.spared for tally in each], np.int32)
    paying = np.logical_not(np.concatenate(traits) & spared.repeat(sizes)).nonzero()[0]
    ids = np.concatenate([tally.tokens for tally in each])[paying]
    if ids.max(initial=0) >= width:
        paying, ids = paying[ids < width], ids[ids < width]
    ids += (np.fromiter(tallies, np.int64) * width).repeat(np.diff(paying.searchsorted(sizes.cumsum()), prepend=0))
    losses = np.concatenate([tally.counts for tally in each])[paying] * rates.frequency + rates.presence
    return Penalty(ids, losses, rates.repetition, rates.logprob, None, rates.max_loss)


def _penalise(scores: torch.Tensor, penalty: Penalty) -> None:
    """Its tokens are positions in the flattened scores."""
    if penalty.shares is None and not penalty.logprob and _suits_numpy(scores):
        values = scores.numpy().ravel()
        values[penalty.tokens] = _penalised(np, values[penalty.tokens], penalty.losses, penalty)
        return
    flat, places = scores.view(-1), upload(penalty.tokens, scores.device)
    before, logprobs = _widened(flat[places]), None
    if penalty.logprob:
        # An -inf score has an -inf log-probability, which a factor below 1 would turn into NaN.
        logprobs = (before - _widened(scores).logsumexp(1)[places // scores.shape[1]]).nan_to_num(0.0, 0.0, 0.0)
    after = _penalised(torch, before, upload(penalty.losses, scores.device), penalty, logprobs)
    if penalty.shares is not None:
        shares = upload(penalty.shares, scores.device).to(before.dtype)
        after = before.lerp(after, shares).where(before.isfinite(), before)
    flat[places] = _narrowed(after, scores.dtype)


def _penalised(library: Any, scores: Any, losses: Any, formula: Penalty, logprobs: Any = None) -> Any:
    repetition, scaled = formula.repetition, scores
    if logprobs is not None:
        scaled = scores + (repetition - 1) * logprobs
    elif repetition != 1:
        # `z / r if z > 0 else z * r` is the lower of the two for r > 1, and the higher for r < 1.
        scaled = (library.minimum if repetition > 1 else library.maximum)(scores * repetition, scores / repetition)
    if formula.max_loss == math.inf:
        return scaled - losses
    return library.maximum(scaled - losses, scores - formula.max_loss)


def _restrict(scores: torch.Tensor, adjustments: dict[int, Adjustment]) -> None:
    """All that follows the penalty."""
    width, rows = scores.shape[1], adjustments.items()
    if shifts := [(row, *shift) for row, each in rows for shift in each.shifts]:
        _shift(scores, shifts)
    if pressures := {row: each.pressure for row, each in rows if each.pressure is not None}:
        _press(scores, pressures)
    if masks := {row: each.schema_mask for row, each in rows if each.schema_mask is not None}:
        _mask(scores, masks, binds=True)
    if masks := {row: _advised(each, width) for row, each in rows if each.bans or each.guard_mask is not None}:
        _mask(scores, masks, binds=False)


def _shift(scores: torch.Tensor, shifts: list[tuple[int, Ids, Amounts]]) -> None:
    rows, tokens, amounts = zip(*shifts, strict=True)
    index, (amount,) = _flattened(rows, tokens, [amounts], scores.shape[1])
    index, slots = np.unique(index, return_inverse=True)  # a bias, DRY and the guard may all name one token
    flat, places = scores.view(-1), upload(index, scores.device)
    totals = upload(np.bincount(slots, amount).astype(np.float32), scores.device)
    flat[places] = _narrowed(_widened(flat[places]) + totals, scores.dtype)


def _press(scores: torch.Tensor, pressures: dict[int, Pressure]) -> None:
    tokens, amounts, _ = zip(*pressures.values(), strict=True)
    index, (amount,) = _flattened(list(pressures), tokens, [amounts], scores.shape[1])
    flat, places = scores.view(-1), upload(index, scores.device)
    named = _narrowed(_widened(flat[places]) - upload(amount, scores.device), scores.dtype)
    rests = {row: pressure.rest for row, pressure in pressures.items() if pressure.rest}
    if _suits_numpy(scores):
        for row, rest in rests.items():
            scores.numpy()[row] -= rest
    elif rests:
        rows, losses = np.array(list(rests)), np.array(list(rests.values()), np.float32)[:, None]
        whole = upload(rows, scores.device)
        scores[whole] = _narrowed(_widened(scores[whole]) - upload(losses, scores.device), scores.dtype)
    flat[places] = named


def _advised(adjustment: Adjustment, width: int) -> Mask:
    keep = np.ones(width, np.bool_) if adjustment.guard_mask is None else adjustment.guard_mask.copy()
    for tokens in adjustment.bans:
        keep[tokens[tokens < len(keep)]] = False
    return keep


def _mask(scores: torch.Tensor, masks: dict[int, Mask], *, binds: bool) -> None:
    """Where a mask would leave no token it is dropped, unless it `binds`: then its tokens come back, all alike.

    So a schema wins over `min_new_tokens` or a forced token.
    """
    width = scores.shape[1]
    packed = np.zeros((len(masks), -(-width // 8)), np.uint8)
    for line, mask in zip(packed, masks.values(), strict=True):
        bits = np.packbits(mask[:width])
        line[: len(bits)] = bits
    if _suits_numpy(scores):
        values = scores.numpy()
        for row, bits in zip(masks, packed, strict=True):  # one row stays in the cache, and a batch does not
            line, ceiling = values[row], _CEILINGS.take(bits, 0).ravel()[:width]
            if binds:
                if np.minimum(line, ceiling, out=line).max() == -np.inf:
                    np.minimum(ceiling, 0, out=line)
            elif np.minimum(line, ceiling, out=ceiling).max() != -np.inf:
                line[:] = ceiling
        return
    rows, table = upload(np.array(list(masks)), scores.device), _ceilings_on(scores.device, scores.dtype)
    before, ceilings = scores[rows], table[upload(packed, scores.device).int()].flatten(1)[:, :width]
    after = before.minimum(ceilings)
    is_empty = after.amax(1, keepdim=True).isneginf()
    scores[rows] = torch.where(is_empty, ceilings.clamp(max=0) if binds else before, after)


@functools.cache
def _ceilings_on(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return upload(_CEILINGS, device).to(dtype)


def _flattened(
    rows: Sequence[int], tokens: Sequence[Ids], columns: Sequence[Sequence[Amounts]], width: int
) -> tuple[Ids, list[Amounts]]:
    """Positions in the flattened scores, and their amounts, less any token that the model is too narrow for."""
    ids, amounts = np.concatenate(tokens), [np.concatenate(column) for column in columns]
    index = ids + (np.array(rows) * width).repeat(list(map(len, tokens)))
    if ids.max(initial=0) < width:
        return index, amounts
    return index[ids < width], [column[ids < width] for column in amounts]


def _suits_numpy(scores: torch.Tensor) -> bool:
    return scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad


def _copied(scores: torch.Tensor) -> torch.Tensor:
    if _suits_numpy(scores):
        return torch.from_numpy(scores.numpy().copy())
    return scores.clone(memory_format=torch.contiguous_format)


def _widened(scores: torch.Tensor) -> torch.Tensor:
    return scores if scores.dtype in (torch.float32, torch.float64) else scores.float()


def _narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In half precision, a finite score must not overflow into a ban."""
    if values.dtype == dtype:
        return values
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-largest, largest), values).to(dtype)
