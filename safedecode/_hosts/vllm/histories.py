"""Reads a step's layout and every request's new tokens from the device, in a single transfer.

A device works through its queue in order. A transfer that `read` begins stands behind the forward pass, so Python
waits for the pass, and then the device for Python. One that `read_ahead` has begun stands before it, and neither waits.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from safedecode._base import Ids
from safedecode._hosts.tensors import upload

# One request at one step: its slot, its first row, the committed tokens that are new to us, and its drafts.
# It has a row for its committed tokens, and one more after each draft.
# Python recycles plain tuples, while a batch of lists would start its garbage collector at every step.
Progress = tuple[int, int, tuple[int, ...], Sequence[int]]


class _Transfer(NamedTuple):
    places: dict[int, int]  # for each slot, its place in the batch, until it has been read
    starts: dict[int, int]  # for each slot that is to be adjusted, where its earlier tokens begin
    row_count: int
    wait: Callable[[], Ids]  # the rows' offsets in their requests, their positions, their inputs; then earlier tokens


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
        self.lengths: dict[int, int] = {}  # for each slot that is followed, how many of its tokens have been read
        self._ahead: _Transfer | None = None

    def follow(self, slot: int) -> None:
        self.lengths[slot] = 0
        self._ahead = None

    def forget(self, slot: int) -> None:
        self.lengths.pop(slot, None)

    def read_ahead(self, batch: Any) -> None:
        """`batch` is the model runner's `InputBatch`, whose forward pass is not queued yet."""
        self._ahead = None
        rows = batch.logits_indices
        layout = batch.expanded_local_pos, batch.positions[rows], batch.input_ids[rows]
        self._ahead = self._begin(batch.idx_mapping_np.tolist(), batch.seq_lens_cpu_upper_bound.numpy(), layout)

    def read(self, context: Any) -> list[Progress]:
        """The requests of one call of `apply`, which may have only a part of the step's batch."""
        slots = context.idx_mapping_np.tolist()
        row_count = len(context.pos)
        if (step := self._unpack(self._ahead, slots, row_count)) is not None:
            return step
        layout = context.expanded_local_pos, context.pos, context.input_ids
        return self._unpack(self._begin(slots, context.seq_lens_upper_bound_np, layout), slots, row_count) or []

    def _begin(self, slots: list[int], bounds: Ids, layout: tuple[torch.Tensor, ...]) -> _Transfer | None:
        """Exact lengths are on the device, so this fetches up to the bounds that the host knows."""
        table = self._states.all_token_ids.gpu
        prefills = self._states.prefill_len.np.tolist()
        width = table.shape[1]
        starts = {}
        index: list[int] = []
        for slot, bound in zip(slots, bounds.tolist(), strict=False):
            # The row of a prompt that is still being read, a chunk at a time, is never sampled from.
            if (length := self.lengths.get(slot)) is not None and bound >= prefills[slot]:
                starts[slot] = len(index)
                if bound > length + 1:  # the last token, which is usually the only new one, is the row's input
                    index += range(slot * width + length, slot * width + min(bound - 1, width))
        if not starts:
            return None
        earlier = [table.view(-1)[upload(np.array(index), table.device)]] if index else []
        places = dict(zip(slots, itertools.count()))
        return _Transfer(places, starts, len(layout[0]), download(torch.cat([*layout, *earlier])))

    def _unpack(self, transfer: _Transfer | None, slots: list[int], row_count: int) -> list[Progress] | None:
        """None unless the transfer holds these requests, unread, with as many rows as the scores have."""
        if transfer is None or not transfer.places.keys() >= set(slots):
            return None
        values = transfer.wait().tolist()
        size = transfer.row_count
        offsets, positions, inputs = (values[at : at + size] for at in (0, size, 2 * size))
        earlier = values[3 * size :]
        firsts = [row for row, offset in enumerate([*offsets, 0]) if not offset]
        places = list(map(transfer.places.pop, slots))
        if sum(firsts[place + 1] - firsts[place] for place in places) != row_count:
            return None
        step: list[Progress] = []
        row = 0
        for slot, place in zip(slots, places, strict=True):
            first = firsts[place]
            end = firsts[place + 1]
            if slot in transfer.starts and slot in self.lengths:
                start = transfer.starts[slot]
                length = positions[first] + 1
                count = length - self.lengths[slot]
                tokens = (*earlier[start : start + count - 1], inputs[first]) if count > 0 else ()
                self.lengths[slot] += len(tokens)
                drafts = self._drafts(slot, length, inputs[first + 1 : end]) if end > first + 1 else ()
                step.append((slot, row, tokens, drafts))
            row += end - first
        return step

    def _drafts(self, slot: int, length: int, inputs: list[int]) -> list[int]:
        """A row is only a placeholder if its input is negative, or if no token has been sampled yet."""
        has_sampled = length > self._states.prefill_len.np[slot]
        return list(itertools.takewhile(lambda token: token >= 0, inputs)) if has_sampled else []
