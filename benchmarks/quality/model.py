"""A transformers causal model, run on rows that can fork and drop out.

A row's logits hardly depend on the rows beside it: no row is padded on the left, and the cache's width is a
multiple of `BLOCK`. So rounding seldom makes two methods' replies differ, even in bfloat16.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

BLOCK = 32
ATTENTION = "forking_rows"


class Rows:
    """The keys and values of up to `capacity` rows, kept in the first slots of one buffer a layer."""

    def __init__(self, model: PreTrainedModel, capacity: int) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = (2, capacity, heads, 0, config.hidden_size // config.num_attention_heads)
        self._model = model
        self._layers = [torch.empty(shape, dtype=model.dtype) for _ in range(config.num_hidden_layers)]
        self._lengths: list[int] = []

    def add(self, prompt: list[int]) -> Tensor:
        """Start a row, and return the logits that follow its prompt."""
        self._widen(len(prompt))
        for layer in self._layers:
            layer[:, len(self._lengths)] = 0
        logits = self._forward(torch.tensor([prompt]), torch.arange(len(prompt))[None], self._attend_prompt)
        self._lengths.append(len(prompt))
        return logits[0]

    def copy(self, source: int, target: int) -> None:
        """Overwrite a row with another. The target may be the first unused slot."""
        for layer in self._layers:
            layer[:, target] = layer[:, source]
        self._lengths[target : target + 1] = [self._lengths[source]]

    def step(self, tokens: list[int]) -> Tensor:
        """Give a token to each of the first rows, drop the others, and return the next logits."""
        self._lengths = self._lengths[: len(tokens)]
        self._widen(max(self._lengths) + 1)
        self._positions = torch.tensor(self._lengths)
        unwritten = torch.arange(self._layers[0].shape[3]) > self._positions[:, None, None, None]
        self._mask = torch.where(unwritten, -torch.inf, 0.0)
        self._lengths = [length + 1 for length in self._lengths]
        return self._forward(torch.tensor(tokens)[:, None], self._positions[:, None], self._attend_step)

    def _forward(self, ids: Tensor, positions: Tensor, attend: Any) -> Tensor:
        output = self._model(ids, position_ids=positions, use_cache=False, logits_to_keep=1, attend=attend)
        return output.logits[:, -1].float()

    def _widen(self, needed: int) -> None:
        width, used = self._layers[0].shape[3], len(self._lengths)
        if needed <= width:
            return
        for index, old in enumerate(self._layers):
            new = old.new_empty(*old.shape[:3], -(-needed // BLOCK) * BLOCK, old.shape[4])
            new[:, :used, :, :width] = old[:, :used]
            new[:, :used, :, width:] = 0
            self._layers[index] = new

    def _attend_prompt(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._layers[layer][:, len(self._lengths), :, : key.shape[2]] = torch.cat([key, value])
        return _causal(query, key, value)

    def _attend_step(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, size = query.shape[0], query.shape[3]
        keys, values = self._layers[layer][:, :rows]
        keys[torch.arange(rows), :, self._positions] = key[:, :, 0]
        values[torch.arange(rows), :, self._positions] = value[:, :, 0]
        grouped = query.reshape(rows, keys.shape[1], -1, size) * size**-0.5
        weights = (grouped @ keys.mT + self._mask).softmax(-1).to(values.dtype)
        return (weights @ values).view(query.shape)


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, attend: Any = None, **_: Any
) -> tuple[Tensor, None]:
    output = attend(module.layer_idx, query, key, value) if attend else _causal(query, key, value)
    return output.transpose(1, 2).contiguous(), None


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


def precision() -> str:
    """bfloat16 where the CPU computes in it, and float32 elsewhere."""
    fast = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "bfloat16" if fast else "float32"


def load_model(name: str) -> PreTrainedModel:
    # GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5.
    dtype = "float32" if AutoConfig.from_pretrained(name).model_type == "gpt2" else precision()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=ATTENTION)
    if precision() == "bfloat16":
        for path, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear | Conv1D):
                model.set_submodule(path, _PackedLinear(layer))
    return model.eval().requires_grad_(False)
