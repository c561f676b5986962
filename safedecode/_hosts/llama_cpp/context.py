"""llama.cpp's context, behind one call: the logits after whole rows of tokens, each row in a slot.

A step, a rewind, a draft, a cached prefix and a batch are then all the same case. Whatever a slot already holds of
its row is kept, and the rest is evaluated. The slots share one pool of cache.
"""

import ctypes
import os
import weakref
from collections.abc import Collection, Mapping
from typing import NamedTuple

import llama_cpp as llama
import numpy as np

from safedecode._base import SafeDecodeError
from safedecode._hosts.scores import Scores
from .tokenizer import Weights

_BATCH = 512  # tokens in one pass. A longer prompt takes several, between which other replies go on.
_RECURRENT_PART = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_HEADER = 8  # tokens at the end of a prompt, which the next turn's rendering of it may lack


class Query(NamedTuple):
    tokens: list[int]
    outputs: int = 1  # for how many of the last tokens logits are wanted


class Context:
    def __init__(self, weights: Weights, size: int, slots: int, threads: int) -> None:
        parameters = llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max, parameters.kv_unified = size, slots, True
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.n_batch = parameters.n_ubatch = self._most = min(_BATCH, size)
        self._context = llama.llama_init_from_model(weights.model, parameters)
        if not self._context:
            raise SafeDecodeError(f"llama.cpp cannot make a context of {size:,} tokens: give a smaller context")
        self._batch = llama.llama_batch_init(self._most, 0, 1)
        weakref.finalize(self, _free, self._context, self._batch, weights).atexit = False
        self._memory, self._width = llama.llama_get_memory(self._context), llama.llama_vocab_n_tokens(weights.vocab)
        self.size = size
        # A recurrent state cannot drop its last tokens. It can only go back to a checkpoint.
        self.is_recurrent = llama.llama_model_is_recurrent(weights.model) or llama.llama_model_is_hybrid(weights.model)
        self.held: dict[int, list[int]] = {slot: [] for slot in range(slots)}  # the one used longest ago first
        self._checkpoints: dict[int, tuple[list[int], ctypes.Array[ctypes.c_uint8]]] = {}

    def claim(self, tokens: list[int], busy: Collection[int | None]) -> tuple[int, int]:
        """A slot for a row, and how many of its tokens that holds. Another conversation's is taken last."""
        shared = {slot: _shared_length(held, tokens[:-1]) for slot, held in self.held.items()}
        free = [slot for slot in self.held if slot not in busy]
        continued = [slot for slot in free if 2 * shared[slot] > len(self.held[slot])]
        slot, source = max(continued, key=shared.__getitem__, default=free[0]), max(shared, key=shared.__getitem__)
        if shared[source] > shared[slot] and not self.is_recurrent:
            self._keep(slot, [])
            llama.llama_memory_seq_cp(self._memory, source, slot, 0, shared[source])
            self.held[slot] = tokens[: shared[source]]
        self._keep(slot, tokens[:-1])
        self.held[slot] = self.held.pop(slot)
        return slot, len(self.held[slot])

    def logits(self, queries: Mapping[int, Query]) -> dict[int, list[Scores]]:
        """One pass. A slot is left out until all of its row has been evaluated. The arrays last until the next call."""
        for slot, (tokens, outputs) in queries.items():
            self._keep(slot, tokens[:-outputs])
        for slot in self.held.keys() - queries.keys():
            lengths = (len(queries[each].tokens if each in queries else held) for each, held in self.held.items())
            if sum(lengths) > self.size:
                self._keep(slot, [])
        batch, places, evaluated = self._batch, dict[int, range](), dict[int, list[int]]()
        batch.n_tokens = 0
        for slot in sorted(queries, key=lambda slot: len(queries[slot].tokens) - len(self.held[slot])):
            (tokens, outputs), start = queries[slot], len(self.held[slot])
            end = self._end_of_pass(slot, queries[slot], self._most - batch.n_tokens)
            for at, position in enumerate(range(start, end), batch.n_tokens):
                batch.token[at], batch.pos[at] = tokens[position], position
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, slot
                batch.logits[at] = position >= len(tokens) - outputs
            batch.n_tokens, evaluated[slot] = batch.n_tokens + end - start, tokens[start:end]
            if end == len(tokens):
                places[slot] = range(batch.n_tokens - outputs, batch.n_tokens)
        for slot, tokens in evaluated.items():  # before the pass, since Ctrl-C during it is raised as it returns
            self.held[slot] += tokens
        if status := llama.llama_decode(self._context, batch):
            llama.llama_memory_clear(self._memory, False)
            self.held = {slot: [] for slot in self.held}
            self._checkpoints.clear()
            raise SafeDecodeError("the context is full" if status == 1 else f"llama.cpp failed with status {status}")
        for slot, tokens in evaluated.items():
            if self.is_recurrent and tokens and len(queries[slot].tokens) - len(self.held[slot]) == _HEADER:
                self._save_checkpoint(slot)
        return {slot: [self._row(at) for at in place] for slot, place in places.items()}

    def _row(self, at: int) -> Scores:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, at), (self._width,))

    def _end_of_pass(self, slot: int, query: Query, most: int) -> int:
        start, end = len(self.held[slot]), len(query.tokens)
        if self.is_recurrent and start < end - _HEADER:
            end -= _HEADER
        return end if end - start <= most else max(min(start + most, end - query.outputs), start)

    def _keep(self, slot: int, tokens: list[int]) -> None:
        """Drops what the slot holds beyond its common start with these tokens, and more if it must."""
        count = _shared_length(self.held[slot], tokens)
        if count < len(self.held[slot]) and not llama.llama_memory_seq_rm(self._memory, slot, count, -1):
            saved, state = self._checkpoints.get(slot, ([], None))
            count = len(saved) if len(saved) <= count else 0
            if state and count:
                llama.llama_state_seq_set_data_ext(self._context, state, len(state), slot, _RECURRENT_PART)
            llama.llama_memory_seq_rm(self._memory, slot, count, -1)
        if slot in self._checkpoints and count < len(self._checkpoints[slot][0]):
            del self._checkpoints[slot]
        del self.held[slot][count:]

    def _save_checkpoint(self, slot: int) -> None:
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size_ext(self._context, slot, _RECURRENT_PART))()
        llama.llama_state_seq_get_data_ext(self._context, state, len(state), slot, _RECURRENT_PART)
        self._checkpoints[slot] = [*self.held[slot]], state


def _shared_length(one: list[int], other: list[int]) -> int:
    return len(one) if one == other else len(os.path.commonprefix([one, other]))


def _free(context: object, batch: object, weights: Weights) -> None:
    """It is handed the weights so that they outlive the context."""
    llama.llama_batch_free(batch)
    llama.llama_free(context)
