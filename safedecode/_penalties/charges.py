"""What the counted tokens would pay at one place, for all of them at once."""

import numpy as np
from numpy.typing import NDArray

from safedecode._base.adjustment import Adjustment, Amounts, Penalty
from safedecode._penalties.counts import Counts
from safedecode._penalties.entries import Tokens
from safedecode._penalties.repeats import find_repeats
from safedecode._penalties.roles import RoleTracker
from safedecode._penalties.rules import ModeRules


def charge(adjustment: Adjustment, mode: ModeRules, counts: Counts, roles: RoleTracker, recent: Tokens) -> None:
    spared = roles.spared
    may_repeat = mode.repeat_lengths and counts.context in counts.table.contexts
    is_plain = not (may_repeat or roles.spared_stems or mode.has_entries)
    # Most tokens are spared, and leave the next to pay just what they would have.
    if is_plain and counts.charged_at is spared and counts.charged_in is mode:
        adjustment.penalty = counts.charged
        return
    pays: NDArray[np.bool_] = np.logical_not(counts.bits & spared.mask)
    if counts.lists & spared.lists:  # only once the language has changed
        pays &= np.logical_not(counts.table.lists[: len(pays)] & spared.lists)
    if is_plain:
        adjustment.penalty = counts.charged = _penalty(mode, counts, pays) if mode.taxes_tokens else None
        counts.charged_at, counts.charged_in = spared, mode
        return
    if roles.spared_stems:
        for slot in counts.slots_of(roles.spared_stems):
            pays[slot] = False
    if mode.penalize:
        pays |= (mode.penalize.values(counts, recent) > 0) & (counts.counts > 0)
    shares = 1 - mode.exempt.values(counts, recent) if mode.exempt else None
    if shares is not None:
        pays &= shares > 0
    if may_repeat and mode.ngram_size:
        slots = find_repeats(counts, mode.ngram_size - 1, mode.ngram_size - 1)[0]
        adjustment.ban(counts.table.tokens[slots[pays[slots]]])
    phrase_losses = mode.dry.losses(counts) if may_repeat and mode.dry else None
    if mode.taxes_tokens:
        adjustment.penalty = _penalty(mode, counts, pays, shares, phrase_losses)
    elif phrase_losses is not None:
        adjustment.penalty = _penalty(mode, counts, pays & (phrase_losses > 0), shares, phrase_losses)


def _penalty(
    mode: ModeRules,
    counts: Counts,
    pays: NDArray[np.bool_],
    shares: Amounts | None = None,
    phrase_losses: Amounts | None = None,
) -> Penalty | None:
    slots = pays.nonzero()[0]
    if not len(slots):
        return None
    if shares is not None:
        shares = shares[slots]
    if counts.faded is None:
        losses = counts.counts[slots]
    else:  # a count that has faded below 1 pays that share of what 1 would
        faded = counts.faded[slots].astype(np.float32)
        losses = np.maximum(faded, 1)
        shares = np.minimum(faded, 1) if shares is None else np.minimum(faded, 1) * shares
    losses *= mode.frequency
    losses += mode.presence
    if phrase_losses is not None:
        losses += phrase_losses[slots]
    return Penalty(counts.table.tokens[slots], losses, mode.repetition, mode.logprob, shares, mode.max_loss)
