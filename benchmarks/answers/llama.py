"""A GGUF, and llama.cpp's own samplers, in the shapes that the quality benchmark's decoder takes."""

import ctypes
import weakref
from typing import Any

import llama_cpp as llama
import numpy as np
import torch
from torch import Tensor

from benchmarks.quality.model import Tokens
from safedecode._hosts.decoding.cache import Query, SlotCache
from safedecode._hosts.llama_cpp.context import Context
from safedecode._hosts.llama_cpp.tokenizer import Weights

PENALTY_WINDOW = 64  # llama-server's default
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class LlamaModel:
    """Keeps the cache of the last call's sequences, for the next call to go on from."""

    def __init__(self, weights: Weights, slots: int, size: int) -> None:
        self._cache = SlotCache(Context(weights, size, slots, threads=1))
        self._slots: dict[Tokens, int] = {}

    def logits(self, sequences: list[Tokens]) -> Tensor:
        """Returns the logits that follow each of these distinct sequences."""
        self._slots = self._assign(sequences)
        queries = {slot: Query(list(tokens)) for tokens, slot in self._slots.items()}
        rows = {}
        while queries:  # a long prompt takes several passes
            for slot, (scores,) in self._cache.evaluate(self._cache.plan(queries), queries).items():
                rows[slot] = scores.copy()
                del queries[slot]
        return torch.from_numpy(np.stack([rows[self._slots[tokens]] for tokens in sequences]))

    def _assign(self, sequences: list[Tokens]) -> dict[Tokens, int]:
        """Gives each sequence the slot that it goes on from, or else another, with a copy of what they share."""
        slots = {}
        for tokens in sequences:
            if tokens[:-1] in self._slots:
                slots[tokens] = self._slots.pop(tokens[:-1])
        for tokens in sequences:
            if tokens not in slots:
                slots[tokens] = self._cache.claim(list(tokens[:-1]), busy=slots.values())
        for slot in self._slots.values():
            if slot not in slots.values():
                self._cache.keep(slot, [])  # its cells would slow the others' attention
        return slots


class LlamaProcessor:
    """One of llama.cpp's samplers as a logits processor. As in llama-server, the prompt counts."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._accepted = 0
        weakref.finalize(self, llama.llama_sampler_free, sampler).atexit = False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        for token in ids[0, self._accepted :].tolist():
            llama.llama_sampler_accept(self._sampler, token)
        self._accepted = ids.shape[1]

        width = scores.shape[1]
        candidates = np.zeros(width, _CANDIDATE)
        candidates["id"] = np.arange(width)
        candidates["logit"] = scores[0].numpy()
        array = llama.llama_token_data_array(candidates.ctypes.data_as(llama.llama_token_data_p), width, -1, False)
        llama.llama_sampler_apply(self._sampler, ctypes.byref(array))
        return torch.from_numpy(candidates["logit"].copy())[None]


def penalties(weights: Weights, repetition_penalty: float = 1.0, presence_penalty: float = 0.0) -> LlamaProcessor:
    width = llama.llama_vocab_n_tokens(weights.vocab)
    sampler = llama.llama_sampler_init_penalties(width, PENALTY_WINDOW, repetition_penalty, 0.0, presence_penalty)
    return LlamaProcessor(sampler)
