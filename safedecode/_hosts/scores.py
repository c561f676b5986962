"""Applies an adjustment to one row of scores in numpy. `tensors` does the same for a batch on any device."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Adjustment, Mask, Override, Penalty

Scores = NDArray[np.float32]

# For each byte of a packed mask, its eight tokens' ceilings. A minimum is several times quicker than a masked fill.
CEILINGS = np.where(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1), np.inf, -np.inf).astype(np.float32)
_MARGIN = 0.25  # logits, which half precision does not round away


def adjust_row(scores: Scores, adjustment: Adjustment) -> Override | None:
    """In place. Returns what the schema's mask kept from the model, if anything."""
    width = len(scores)
    if adjustment.penalty:
        _penalise(scores, adjustment.penalty)
    if adjustment.is_only_penalty:
        return None
    for tokens, amounts in adjustment.shifts:
        np.add.at(scores, tokens[tokens < width], amounts[tokens < width])
    if adjustment.loop_penalty is not None:
        tokens, amounts, rest = adjustment.loop_penalty
        named = scores[tokens[tokens < width]] - amounts[tokens < width]
        scores -= rest
        scores[tokens[tokens < width]] = named
    advice = advised(adjustment, width)
    override = None
    if (mask := adjustment.schema_mask) is not None:
        override = _override(scores if advice is None else masked(scores, advice), mask, adjustment.over_budget)
        ceilings = _ceilings(mask, width)
        if adjustment.call_openers is not None:
            with np.errstate(invalid="ignore", divide="ignore"):
                keep_choice(np, scores, ceilings, adjustment.call_openers[adjustment.call_openers < width])
        if np.minimum(scores, ceilings, out=scores).max() == -np.inf:  # so a schema wins over a forced token
            np.minimum(ceilings, 0, out=scores)
    if advice is not None and (left := masked(scores, advice)).max() != -np.inf:
        scores[:] = left
    return override


def log_softmax(scores: Scores) -> Scores:
    shifted: Scores = scores - scores.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def penalised(library: Any, scores: Any, losses: Any, formula: Penalty, logprobs: Any = None) -> Any:
    """The formula, for numpy or torch."""
    repetition = formula.repetition
    scaled = scores
    if logprobs is not None:
        scaled = scores + (repetition - 1) * logprobs
    elif repetition != 1:
        # `z / r if z > 0 else z * r` is the lower of the two for r > 1, and the higher for r < 1.
        scaled = (library.minimum if repetition > 1 else library.maximum)(scores * repetition, scores / repetition)
    if formula.max_loss == math.inf:
        return scaled - losses
    return library.maximum(scaled - losses, scores - formula.max_loss)


def keep_choice(library: Any, scores: Any, ceilings: Any, openers: Any) -> None:
    """Before one row is masked, in numpy or torch: what the model gave to prose is to count for answering.

    A call keeps its probability. Where that would change whether the likeliest token opens one, that is kept instead.
    """
    calls = scores[openers]
    text = scores + 0
    text[openers] = -math.inf
    answers = library.minimum(text, ceilings)
    lead = calls.max() - text.max()
    least = text.max() - answers.max()
    masses = [library.exp(each - each.max()).sum() for each in (text, answers)]
    more = library.log(masses[0] / masses[1])
    more = library.where(lead > 0, library.minimum(more, lead - _MARGIN), more).clip(0)
    scores[openers] = calls - library.nan_to_num(least + more, nan=0.0, posinf=0.0)


def advised(adjustment: Adjustment, width: int) -> Mask | None:
    """The bans and the guard's mask in one. Unlike the schema's, it is dropped where it would leave no token."""
    if not adjustment.bans:
        return adjustment.guard_mask
    keep = np.ones(width, np.bool_) if adjustment.guard_mask is None else adjustment.guard_mask.copy()
    for tokens in adjustment.bans:
        keep[tokens[tokens < len(keep)]] = False
    return keep


def packed(mask: Mask, width: int) -> NDArray[np.uint8]:
    """A model may be wider or narrower than its tokenizer."""
    bits = np.zeros(-(-width // 8), np.uint8)
    own = np.packbits(mask[:width])
    bits[: len(own)] = own
    return bits


def _penalise(scores: Scores, penalty: Penalty) -> None:
    tokens, losses, _, logprob, shares, _ = penalty
    try:
        before = scores[tokens]
    except IndexError:  # the model is narrower than its tokenizer
        kept = tokens < len(scores)
        tokens = tokens[kept]
        losses = losses[kept]
        shares = None if shares is None else shares[kept]
        before = scores[tokens]
    if shares is None and not logprob:
        scores[tokens] = penalised(np, before, losses, penalty)
        return
    with np.errstate(invalid="ignore"):  # a score of -inf makes NaN here, and then stays as it was
        after = penalised(np, before, losses, penalty, log_softmax(scores)[tokens] if logprob else None)
        after = after if shares is None else np.where(shares == 1, after, before + shares * (after - before))
    scores[tokens] = np.where(np.isfinite(before), after, before)


def _override(scores: Scores, mask: Mask, over_budget: Mask | None) -> Override | None:
    likeliest = int(scores.argmax())
    if over_budget is None and likeliest < len(mask) and mask[likeliest]:
        return None
    valid = np.flatnonzero(mask[: len(scores)])
    refused = None
    top = scores[likeliest]
    if over_budget is not None:
        over = masked(scores, over_budget)
        refused = int(over.argmax()) if over.max() >= scores[valid].max(initial=-np.inf) else None
        valid = np.flatnonzero(np.maximum(masked(scores, mask), over) > -np.inf)
    if scores[valid].max(initial=-np.inf) >= top:
        return Override(is_closing=over_budget is not None, over_budget=refused)
    weights = scores - top
    share = np.exp(weights, out=weights)[valid].sum() / weights.sum()
    return Override(likeliest, float(share), over_budget is not None, refused)


def _ceilings(mask: Mask, width: int) -> Scores:
    return CEILINGS.take(packed(mask, width), 0).ravel()[:width]


def masked(scores: Scores, mask: Mask) -> Scores:
    return np.minimum(scores, _ceilings(mask, len(scores)))
