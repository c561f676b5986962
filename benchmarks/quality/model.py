"""A transformers causal model that answers for many token sequences at once, and computes a shared beginning once.

The new tokens of all the sequences go through the model as one flat batch, and each sequence attends to its own
keys and values. Nothing is padded, so long and short replies mix at no cost.
"""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

Tokens = tuple[int, ...]

ATTENTION = "flat_rows"
GROWTH = 64  # positions added to a row's buffer at a time


class _Row:
    """`cache` is indexed by layer, key or value, head, position. It holds `tokens` up to `start`."""

    def __init__(self, tokens: Tokens, start: int, cache: Tensor, *, shared: bool) -> None:
        self.tokens, self.start, self.cache = tokens, start, cache
        if shared or len(tokens) > cache.shape[3]:
            self.cache = cache.new_empty(*cache.shape[:3], len(tokens) + GROWTH, cache.shape[4])
            self.cache[:, :, :, :start] = cache[:, :, :, :start]

    def attend(self, layer: int, query: Tensor, pairs: Tensor, scale: float | None) -> Tensor:
        end = len(self.tokens)
        held = self.cache[layer, :, None, :, :end]
        held[:, 0, :, self.start :] = pairs
        keys, values = held
        if end - self.start == 1:  # the heads that share a key can stand in for positions
            grouped = query.reshape(1, keys.shape[1], -1, keys.shape[3])
            return nn.functional.scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(query.shape)
        visible = torch.ones(end - self.start, end, dtype=torch.bool).tril(self.start)
        return nn.functional.scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=True)


class Model:
    """Keeps the keys and values of the last call's sequences, for the next call to go on from."""

    def __init__(self, model: Any) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = config.hidden_size // config.num_attention_heads
        self._model = model
        self._empty = _Row((), 0, torch.empty(config.num_hidden_layers, 2, heads, 0, size), shared=False)
        self._rows: dict[Tokens, _Row] = {}

    @classmethod
    def load(cls, name: str) -> "Model":
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation=ATTENTION)
        for path in [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)]:
            if torch.backends.mkldnn.is_available():
                model.set_submodule(path, _PackedLinear(model.get_submodule(path)))
        return cls(model.eval())

    @torch.inference_mode()
    def logits(self, sequences: list[Tokens]) -> Tensor:
        """The logits that follow each of these distinct sequences."""
        unclaimed = dict(self._rows)
        rows = [self._row_for(tokens, unclaimed) for tokens in sequences]
        self._rows = {row.tokens: row for row in rows}
        ids = torch.tensor([[token for row in rows for token in row.tokens[row.start :]]])
        positions = torch.tensor([[at for row in rows for at in range(row.start, len(row.tokens))]])
        lasts = torch.tensor(list(itertools.accumulate(len(row.tokens) - row.start for row in rows))) - 1
        return self._model(ids, position_ids=positions, use_cache=False, logits_to_keep=lasts, rows=rows).logits[0]

    def _row_for(self, tokens: Tokens, unclaimed: dict[Tokens, _Row]) -> _Row:
        before = tokens[:-1]
        if parent := unclaimed.pop(before, None):
            return _Row(tokens, len(before), parent.cache, shared=False)
        nearest = max([self._empty, *self._rows.values()], key=lambda row: _common_length(row.tokens, before))
        return _Row(tokens, _common_length(nearest.tokens, before), nearest.cache, shared=True)


def _common_length(one: Tokens, other: Tokens) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, rows: list[_Row], **options: Any
) -> tuple[Tensor, None]:
    sizes = [len(row.tokens) - row.start for row in rows]
    parts = zip(rows, query.split(sizes, 2), torch.cat([key, value]).split(sizes, 2), strict=True)
    outputs = [row.attend(module.layer_idx, queries, pairs, options.get("scaling")) for row, queries, pairs in parts]
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attention)


class _PackedLinear(nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, and not again at every call."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 64)
        self._bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
