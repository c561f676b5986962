"""Reads one step's layout and every request's new tokens from the device, in a single transfer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class Progress(NamedTuple):
    """One request at one step. It has a row for its committed tokens, and one more after each draft."""

    slot: int
    row: int
    committed: list[int]  # those that we had not seen
    drafts: list[int]


def read_step(states: Any, context: Any, seen: Mapping[int, int]) -> list[Progress]:
    """`seen` holds, for each slot that we follow, how many of its tokens we have read.

    Exact lengths are on the device, so this fetches up to the bounds that the host knows, and trims afterwards.
    """
    slots = context.idx_mapping_np.tolist()
    bounds = np.minimum(context.seq_lens_upper_bound_np[: len(slots)], states.all_token_ids.gpu.shape[1]).tolist()
    prefills = states.prefill_len.np[context.idx_mapping_np].tolist()
    # The row of a prompt that is still being read, a chunk at a time, is never sampled from.
    wanted = [
        (slot, seen[slot], max(bound - seen[slot], 0))
        for slot, bound, prefill in zip(slots, bounds, prefills, strict=True)
        if slot in seen and bound >= prefill
    ]
    if not wanted:
        return []
    (row_slots, offsets, positions, fed), tokens = _fetch(states.all_token_ids.gpu, context, np.array(wanted))
    first_rows = {slot: row for row, slot in enumerate(row_slots) if not offsets[row]}
    step, at = [], 0
    for slot, start, size in wanted:
        row = end = first_rows[slot]
        # A negative id stands in for a draft that was not made.
        while end + 1 < len(offsets) and offsets[end + 1] and fed[end + 1] >= 0:
            end += 1
        count = min(max(positions[row] + 1 - start, 0), size)
        step.append(Progress(slot, row, tokens[at : at + count], fed[row + 1 : end + 1]))
        at += size
    return step


def _fetch(all_tokens: torch.Tensor, context: Any, wanted: np.ndarray) -> tuple[list[list[int]], list[int]]:
    slots, starts, sizes = wanted.T
    origins = slots * all_tokens.shape[1] + starts - (sizes.cumsum() - sizes)
    index = torch.from_numpy(np.repeat(origins, sizes) + np.arange(sizes.sum()))
    tokens = all_tokens.take(index.to(all_tokens.device, non_blocking=True))
    layout = (context.expanded_idx_mapping, context.expanded_local_pos, context.pos, context.input_ids)
    values, rows = torch.cat([*layout, tokens]).tolist(), len(context.pos)
    return [values[at * rows : (at + 1) * rows] for at in range(len(layout))], values[len(layout) * rows :]
