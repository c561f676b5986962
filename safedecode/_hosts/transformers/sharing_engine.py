"""An engine on which rows of any lengths share a pass, with no padding.

All chunks are joined into one row, so each weight is read once for them all. Only attention must keep them apart, and
transformers lets that be replaced: ours attends within each chunk's own slot, whose keys and values it keeps. It is
set on a twin of the model, which shares the weights, so the caller's model is never changed.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

from safedecode._hosts.decoding.engine import Chunk
from safedecode._hosts.scores import Scores
from .engine import TorchEngine, scores_of

_ATTENTION = "safedecode"
_SPARE_TOKENS = 128  # a slot's cache grows by at least so many at a time


class _Store:
    """The keys, or the values, of one layer in one slot, with room for more."""

    def __init__(self, states: torch.Tensor | None = None) -> None:
        self._states = states  # (1, heads, tokens, size)

    def write(self, start: int, new: torch.Tensor) -> torch.Tensor:
        """Puts states after the first `start`, and returns all up to their end."""
        _, heads, count, size = new.shape
        end = start + count
        if self._states is None or self._states.shape[2] < end:
            larger = new.new_empty(1, heads, end + max(end // 4, _SPARE_TOKENS), size)
            if self._states is not None:
                larger[:, :, :start] = self._states[:, :, :start]
            self._states = larger
        self._states[:, :, start:end] = new
        return self._states[:, :, :end]

    def head(self, count: int) -> "_Store":
        twin = _Store()
        if self._states is not None:
            twin.write(0, self._states[:, :, :count])
        return twin


Layers = dict[int, tuple[_Store, _Store]]


class _ChunkAttention:
    """One chunk's attention, in every layer of a pass."""

    def __init__(self, chunk: Chunk, offset: int, layers: Layers) -> None:
        self._start = chunk.start
        self._count = len(chunk.tokens)
        self._place = slice(offset, offset + self._count)
        self._layers = layers
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        if layer not in self._layers:
            self._layers[layer] = (_Store(), _Store())
        key_store, value_store = self._layers[layer]
        keys = key_store.write(self._start, key[:, :, self._place])
        values = value_store.write(self._start, value[:, :, self._place])
        query = query[:, :, self._place]
        if window and keys.shape[2] > window:
            first = max(self._start - window + 1, 0)
            keys = keys[:, :, first:]
            values = values[:, :, first:]
        elif not self._start:
            return scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        # The heads that share a key are laid end to end, so that no key is copied or read twice.
        grouped = query.reshape(1, keys.shape[1], -1, query.shape[3])
        mask = self._mask(grouped, keys.shape[2], window) if self._count > 1 else None
        attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return attended.reshape(1, query.shape[1], self._count, -1)

    def _mask(self, grouped: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
        """Returns what to add to the scores, so that a token sees neither later ones nor those before its window."""
        kind = (grouped.shape[2], grouped.device, window)
        if kind not in self._masks:
            positions = torch.arange(length, device=grouped.device)
            distances = positions[-self._count :, None] - positions
            is_hidden = (distances < 0) | (distances >= (window or length))
            mask = grouped.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
            self._masks[kind] = mask.repeat(grouped.shape[2] // self._count, 1)
        return self._masks[kind]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    safedecode_chunks: list[_ChunkAttention],
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Attention as transformers calls it. Each input has the shape (1, heads, tokens, size)."""
    parts = []
    for attend in safedecode_chunks:
        attended = attend(module.layer_idx, query, key, value, scaling, sliding_window)
        parts.append(attended.transpose(1, 2))
    return torch.cat(parts, 1), None


AttentionInterface.register(_ATTENTION, _attend)


class SharingEngine(TorchEngine):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model = _with_our_attention(model, {})
        self._slots: list[Layers] = [{} for _ in range(self.slots)]

    @torch.inference_mode()
    def evaluate(self, chunks: Sequence[Chunk]) -> list[Sequence[Scores]]:
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        attentions = []
        for chunk in chunks:
            attentions.append(_ChunkAttention(chunk, len(tokens), self._slots[chunk.slot]))
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            outputs += range(len(tokens) - chunk.outputs, len(tokens))
        output = self._model(
            input_ids=self.row_of(tokens),
            position_ids=self.row_of(positions),
            logits_to_keep=self.row_of(outputs or [0])[0],
            use_cache=False,
            return_dict=True,
            safedecode_chunks=attentions,
        )
        rows = iter(scores_of(output.logits))
        return [list(itertools.islice(rows, chunk.outputs)) for chunk in chunks]

    def keep(self, slot: int, count: int) -> bool:
        """Later states need no cutting, since the next chunk overwrites them."""
        if not count:
            self._slots[slot] = {}
        return True

    @torch.inference_mode()
    def copy(self, source: int, slot: int, count: int) -> None:
        layers = self._slots[source].items()
        self._slots[slot] = {layer: (keys.head(count), values.head(count)) for layer, (keys, values) in layers}

    def save(self, slot: int) -> None:
        """There is nothing that `keep` cannot bring back."""

    def restore(self, slot: int, state: None) -> bool:
        return True


def _with_our_attention(module: torch.nn.Module, configs: dict[int, PreTrainedConfig]) -> torch.nn.Module:
    """Returns a twin with the same weights and hooks. `configs` has the copy of each config that was met so far."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    twin._modules = dict(module._modules)
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = _with_our_attention(child, configs)
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        if id(config) not in configs:
            configs[id(config)] = copy.deepcopy(config)
            configs[id(config)]._attn_implementation = _ATTENTION
        vars(twin)["config"] = configs[id(config)]
    return twin
