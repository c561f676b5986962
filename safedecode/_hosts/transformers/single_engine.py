"""An engine that runs one row at a time, each on one of transformers' own caches, and leaves the model as it is."""

import copy
import inspect
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from safedecode._hosts.decoding.engine import Chunk
from safedecode._hosts.scores import Scores
from .architectures import is_recurrent
from .engine import TorchEngine, scores_of

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # by the model, and by the version of transformers


class _SavedLayers(NamedTuple):
    length: int
    layers: dict[int, Any]


class SingleEngine(TorchEngine):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model = weakref.proxy(model)  # a kept cache must not keep its model alive
        self._parameters = inspect.signature(type(model).forward).parameters
        self._cache_keyword = next(name for name in _CACHE_KEYWORDS if name in self._parameters)
        self._caches: dict[int, Any] = {}
        self._lengths = [0] * self.slots  # of the layers that cannot be cut
        if is_recurrent(model):
            self.memory = "recurrent"

    @torch.no_grad()
    def evaluate(self, chunks: Sequence[Chunk]) -> list[Sequence[Scores]]:
        return [self._evaluate(chunk) for chunk in chunks]

    def keep(self, slot: int, count: int) -> bool:
        if not count:
            self._caches.pop(slot, None)
            return True
        if self.memory == "recurrent" and count != self._lengths[slot]:
            return False
        for layer in filter(_can_be_cut, self._caches[slot].layers):
            if (surplus := layer.get_seq_length() - count) > 0:
                layer.crop(-surplus)
        return True

    def copy(self, source: int, slot: int, count: int) -> None:
        cache = copy.copy(self._caches[source])
        # A layer that can be cut never changes its tensors in place, so they can be shared.
        cache.layers = [copy.copy(layer) if _can_be_cut(layer) else copy.deepcopy(layer) for layer in cache.layers]
        self._caches[slot] = cache
        self._lengths[slot] = self._lengths[source]

    def save(self, slot: int) -> _SavedLayers:
        layers = {at: layer for at, layer in enumerate(self._caches[slot].layers) if not _can_be_cut(layer)}
        return _SavedLayers(self._lengths[slot], copy.deepcopy(layers))

    def restore(self, slot: int, state: _SavedLayers) -> bool:
        for at, layer in copy.deepcopy(state.layers).items():
            self._caches[slot].layers[at] = layer
        self._lengths[slot] = state.length
        return True

    def _evaluate(self, chunk: Chunk) -> list[Scores]:
        if chunk.slot not in self._caches:
            self._caches[chunk.slot] = self._new_cache()
        end = chunk.start + len(chunk.tokens)
        inputs = {"input_ids": self.row_of(chunk.tokens), self._cache_keyword: self._caches[chunk.slot]}
        if "position_ids" in self._parameters:
            inputs["position_ids"] = self.row_of([*range(chunk.start, end)])
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = max(chunk.outputs, 1)
        logits = self._model(**inputs, use_cache=True, return_dict=True).logits
        self._lengths[chunk.slot] = end
        return scores_of(logits[:, logits.shape[1] - chunk.outputs :])

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self._model.config)
        # A windowed layer forgets, and could then not go back. One that keeps all is still masked to its window.
        cache.layers = [DynamicLayer() if type(each) is DynamicSlidingWindowLayer else each for each in cache.layers]
        return cache


def _can_be_cut(layer: Any) -> bool:
    return type(layer) is DynamicLayer
