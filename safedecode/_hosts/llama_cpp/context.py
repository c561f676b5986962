"""llama.cpp's context, as an `Engine`. Its slots share one pool of cache."""

import ctypes
import weakref
from collections.abc import Sequence

import llama_cpp as llama
import numpy as np

from safedecode._base import EngineError, SafeDecodeError
from safedecode._hosts.decoding.engine import Chunk, Memory, Sampler
from safedecode._hosts.decoding.settings import Sampling
from safedecode._hosts.scores import Scores
from .memory import CacheFormat
from .sampler import LlamaSampler
from .tokenizer import Weights, first_error, forget_errors

_PASS_SIZE = 512
_PARTIAL_STATE = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY: the recurrent or windowed layers
_FAILURES = {1: "it found no room in its cache", -1: "it refused the batch", -2: "it ran out of memory"}
_USUAL_FORMAT = CacheFormat()
SavedState = ctypes.Array[ctypes.c_uint8]


class Context:
    def __init__(
        self, weights: Weights, size: int, slots: int, threads: int, cache_format: CacheFormat = _USUAL_FORMAT
    ) -> None:
        self.slots = slots
        self.capacity = self.idle_capacity = size
        self.pass_size = min(_PASS_SIZE, size)
        self.width: int = llama.llama_vocab_n_tokens(weights.vocab)
        self._window: int = llama.llama_model_n_swa(weights.model)
        self.memory: Memory = "full"
        if llama.llama_model_is_recurrent(weights.model) or llama.llama_model_is_hybrid(weights.model):
            self.memory = "recurrent"
        elif self._window:
            self.memory = "windowed"

        parameters = llama.llama_context_default_params()
        parameters.n_ctx = size
        parameters.n_seq_max = slots
        parameters.kv_unified = True
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.n_batch = parameters.n_ubatch = self.pass_size
        cache_format.apply(parameters)
        forget_errors()
        self._context = llama.llama_init_from_model(weights.model, parameters)
        if not self._context:
            cause = first_error() or "give a smaller context"
            raise SafeDecodeError(f"llama.cpp cannot make a context of {size:,} tokens: {cause}")
        self._batch = llama.llama_batch_init(self.pass_size, 0, 1)
        weakref.finalize(self, _free, self._context, self._batch, weights).atexit = False
        self._cells = llama.llama_get_memory(self._context)

    def evaluate(self, chunks: Sequence[Chunk]) -> list[Sequence[Scores]]:
        batch = self._batch
        places = []
        at = 0
        for chunk in chunks:
            end = at + len(chunk.tokens)
            places.append(range(end - chunk.outputs, end))
            for position, token in enumerate(chunk.tokens, chunk.start):
                batch.token[at] = token
                batch.pos[at] = position
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = chunk.slot
                batch.logits[at] = at >= end - chunk.outputs
                at += 1
        batch.n_tokens = at
        if status := llama.llama_decode(self._context, batch):
            raise EngineError(f"llama.cpp failed with status {status}: {_FAILURES.get(status, 'the device failed')}")
        return [[self._logits(at) for at in place] for place in places]

    def keep(self, slot: int, count: int) -> bool:
        if not llama.llama_memory_seq_rm(self._cells, slot, count, -1):
            return False
        if not count or self.memory != "windowed":
            return True
        # Cells that had left the window may have been given to other tokens since.
        first: int = llama.llama_memory_seq_pos_min(self._cells, slot)
        return 0 <= first <= max(count - self._window + 1, 0)

    def copy(self, source: int, slot: int, count: int) -> None:
        llama.llama_memory_seq_cp(self._cells, source, slot, -1, -1)

    def save(self, slot: int) -> SavedState:
        size = llama.llama_state_seq_get_size_ext(self._context, slot, _PARTIAL_STATE)
        state: SavedState = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data_ext(self._context, state, size, slot, _PARTIAL_STATE)
        return state

    def restore(self, slot: int, state: SavedState) -> bool:
        return bool(llama.llama_state_seq_set_data_ext(self._context, state, len(state), slot, _PARTIAL_STATE))

    def sampler(self, sampling: Sampling, seed: int | None) -> Sampler:
        return LlamaSampler(sampling, seed, self.width)

    def _logits(self, at: int) -> Scores:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, at), (self.width,))


def _free(context: object, batch: object, weights: Weights) -> None:
    """Frees a context. It is handed the weights so that they outlive it."""
    llama.llama_batch_free(batch)
    llama.llama_free(context)
