"""Reads a step's layout and every request's new tokens from the device, in a single transfer.

A device works through its queue in order. A transfer that `read` begins stands behind the forward pass, so Python
waits for the pass, and then the device for Python. One that `read_ahead` has begun stands before it, and neither waits.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from safedecode._adjustment import Ids
from safedecode._hosts.scores import upload

_NONE = -1

# One request at one step: its slot, its first row, the committed tokens that are new to us, and its drafts.
# It has a row for its committed tokens, and one more after each draft.
Progress = tuple[int, int, list[int], Sequence[int]]


class _Transfer(NamedTuple):
    row_count: int
    sizes: Ids  # for each request of the batch, how many of its tokens come; _NONE if it is not to be adjusted
    wait: Callable[[], Ids]  # for each row its offset in its request, its position, and its input; then those tokens


def download(values: torch.Tensor) -> Callable[[], Ids]:
    """Queues a copy. The function returned waits for that copy alone, and not for what has been queued since."""
    if not values.is_cuda:
        return values.cpu().numpy
    copy = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
    arrival = torch.cuda.current_stream(values.device).record_event()

    def wait() -> Ids:
        arrival.synchronize()
        return copy.numpy()

    return wait


class Histories:
    def __init__(self, states: Any) -> None:
        self._states = states
        slot_count = len(states.all_token_ids.gpu)
        self.lengths = np.full(slot_count, _NONE)  # by slot, how many tokens have been read; _NONE if not followed
        self._ahead: _Transfer | None = None
        self._places = np.full(slot_count, _NONE)  # by slot, its place in `_ahead`, until it has been read

    def follow(self, slot: int) -> None:
        self.lengths[slot], self._places[slot] = 0, _NONE

    def forget(self, slot: int) -> None:
        self.lengths[slot] = self._places[slot] = _NONE

    def read_ahead(self, batch: Any) -> None:
        """`batch` is the model runner's `InputBatch`, whose forward pass is not queued yet."""
        self._ahead = None
        slots, rows = batch.idx_mapping_np, batch.logits_indices
        sizes = self._sizes(slots, batch.seq_lens_cpu_upper_bound.numpy())
        if (sizes != _NONE).any():
            self._places.fill(_NONE)
            self._places[slots] = np.arange(len(slots))
            layout = batch.expanded_local_pos, batch.positions[rows], batch.input_ids[rows]
            self._ahead = self._begin(slots, sizes, layout)

    def read(self, context: Any) -> list[Progress]:
        """The requests of one call of `apply`, which may have only a part of the step's batch."""
        slots, row_count = context.idx_mapping_np, len(context.pos)
        places, self._places[slots] = self._places[slots], _NONE
        if self._ahead and _NONE not in places and (step := self._unpack(self._ahead, slots, places, row_count)):
            return step
        sizes = self._sizes(slots, context.seq_lens_upper_bound_np)
        if (sizes == _NONE).all():
            return []
        transfer = self._begin(slots, sizes, (context.expanded_local_pos, context.pos, context.input_ids))
        return self._unpack(transfer, slots, np.arange(len(slots)), row_count) or []

    def _sizes(self, slots: Ids, bounds: Ids) -> Ids:
        """Exact lengths are on the device, so we fetch up to the bounds that the host knows, and trim afterwards."""
        lengths, bounds = self.lengths[slots], np.minimum(bounds[: len(slots)], self._states.all_token_ids.gpu.shape[1])
        # The row of a prompt that is still being read, a chunk at a time, is never sampled from.
        is_wanted = (lengths != _NONE) & (bounds >= self._states.prefill_len.np[slots])
        return np.where(is_wanted, np.maximum(bounds - lengths, 0), _NONE)

    def _begin(self, slots: Ids, sizes: Ids, layout: tuple[torch.Tensor, ...]) -> _Transfer:
        table, counts = self._states.all_token_ids.gpu, np.maximum(sizes, 0)
        origins = slots.astype(np.int64) * table.shape[1] + self.lengths[slots] - (counts.cumsum() - counts)
        index = upload(origins.repeat(counts) + np.arange(counts.sum()), table.device)
        return _Transfer(len(layout[0]), sizes, download(torch.cat([*layout, table.view(-1)[index]])))

    def _unpack(self, transfer: _Transfer, slots: Ids, places: Ids, row_count: int) -> list[Progress] | None:
        """`places` are those of `slots` in the transfer. None if it has other rows for them than the scores have."""
        offsets, positions, inputs, fetched = np.split(transfer.wait(), transfer.row_count * np.arange(1, 4))
        firsts = np.flatnonzero(offsets == 0)
        firsts, heights = firsts[places], np.diff(firsts, append=transfer.row_count)[places]
        if heights.sum() != row_count:
            return None
        counts = np.maximum(transfer.sizes, 0)
        columns = slots, heights.cumsum() - heights, firsts, heights, (counts.cumsum() - counts)[places], counts[places]
        slots, rows, firsts, heights, begins, counts = np.stack(columns)[:, transfer.sizes[places] != _NONE]
        lengths = positions[firsts] + 1
        counts = (lengths - self.lengths[slots]).clip(0, counts)
        self.lengths[slots] += counts
        tokens = fetched.tolist()
        committed = [tokens[begin:end] for begin, end in zip(begins.tolist(), (begins + counts).tolist(), strict=True)]
        # Drafts follow only a token that has been sampled. Before that, their rows are placeholders.
        heights[lengths <= self._states.prefill_len.np[slots]] = 1
        drafts = _drafts(inputs.tolist(), firsts, heights)
        return list(zip(slots.tolist(), rows.tolist(), committed, drafts, strict=True))


def _drafts(inputs: list[int], firsts: Ids, heights: Ids) -> list[Sequence[int]]:
    """A negative id stands in for a draft that was not made."""
    if (heights == 1).all():
        return [()] * len(firsts)
    spans = zip((firsts + 1).tolist(), (firsts + heights).tolist(), strict=True)
    return [list(itertools.takewhile(lambda token: token >= 0, inputs[begin:end])) for begin, end in spans]
