"""llama.cpp's own chain of samplers, in its own order, applied to our scores."""

import ctypes
import weakref

import llama_cpp as llama
import numpy as np

from safedecode._core.request import derived_seed
from safedecode._hosts.decoding.settings import Sampling
from safedecode._hosts.scores import Scores

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class LlamaSampler:
    def __init__(self, sampling: Sampling, seed: int | None, width: int) -> None:
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, self._chain)
        any_seed = llama.LLAMA_DEFAULT_SEED
        own_seed = any_seed
        xtc_seed = any_seed
        if seed is not None:
            own_seed = seed % any_seed
            xtc_seed = derived_seed(seed, 0) % any_seed  # or both would draw the same numbers
        for link in (
            llama.llama_sampler_init_top_k(sampling.top_k),
            llama.llama_sampler_init_typical(sampling.typical_p, 1),
            llama.llama_sampler_init_top_p(sampling.top_p, 1),
            llama.llama_sampler_init_min_p(sampling.min_p, 1),
            llama.llama_sampler_init_xtc(sampling.xtc_probability, sampling.xtc_threshold, 1, xtc_seed),
            llama.llama_sampler_init_temp(sampling.temperature),
            llama.llama_sampler_init_dist(own_seed),
        ):
            llama.llama_sampler_chain_add(self._chain, link)
        self._candidates = np.zeros(width, _CANDIDATE)

    def __call__(self, scores: Scores) -> int:
        allowed = np.flatnonzero(scores > -np.inf)
        candidates = self._candidates[: len(allowed)]  # the chain sorts them in place
        candidates["id"] = allowed
        candidates["logit"] = scores[allowed]
        pointer = candidates.ctypes.data_as(llama.llama_token_data_p)
        array = llama.llama_token_data_array(pointer, len(allowed), -1, False)
        llama.llama_sampler_apply(self._chain, ctypes.byref(array))
        return int(array.data[array.selected].id)
