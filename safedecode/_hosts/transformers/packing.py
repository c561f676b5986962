"""Faster linear layers for a CPU: the weights are kept in float16, and the arithmetic stays in float32.

A pass over a few tokens is bound by reading the weights, so half the bytes take about half the time. And torch's usual
kernel is slow for between 2 and 16 tokens, which is the size of a draft. The operator is FBGEMM's. Of those that
torch has not deprecated, the best is oneDNN's, which gains nothing at one token.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, Self

import torch

from safedecode._base import SafeDecodeError
from .architectures import can_loop

_SMALLEST_HALF = 2.0**-24  # a bfloat16 weight fits in float16, but for less than this
_ONLY_RUNS = "a packed model can only be run, on the CPU and in float32: load it without packed=True"


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        bias = None if linear.bias is None else linear.bias.detach()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self._multiply(inputs, self._packed)
        return outputs

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Refuses, since the model would be saved without these weights."""
        raise SafeDecodeError(_ONLY_RUNS)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.zeros(1, dtype=torch.float32))
        if moved.dtype != torch.float32 or not moved.is_cpu:
            raise SafeDecodeError(_ONLY_RUNS)
        return self


def pack(model: Any) -> None:
    """Packs the model's linear layers, if torch can do so here and no weight would be rounded."""
    if not (can_loop(model) and _has_operator()):
        return
    # A picture's encoder sees many tokens at once, and would gain nothing.
    wanted = {*model.get_decoder().modules(), model.get_output_embeddings()}
    places = [
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) is torch.nn.Linear and child in wanted
    ]
    if not all(_fits_half(getattr(*place).weight) for place in places):
        return

    def replace(place: tuple[torch.nn.Module, str]) -> None:
        setattr(*place, PackedLinear(getattr(*place)))

    # Packing takes seconds, and uses one thread for each layer. The largest go first, so that all end together.
    places.sort(key=lambda place: -getattr(*place).weight.numel())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(replace, places))


def _has_operator() -> bool:
    is_chosen = torch.backends.quantized.engine in ("x86", "fbgemm")
    is_built = "fbgemm" in torch.backends.quantized.supported_engines
    return is_chosen and is_built and hasattr(torch.ops.quantized, "linear_prepack_fp16")


@torch.no_grad()
def _fits_half(weight: torch.Tensor) -> bool:
    if weight.dtype != torch.float32 or not weight.is_cpu:
        return False
    blocks = weight.flatten().split(1 << 18)  # which stay in the processor's cache
    return all((block.half().float() - block).abs_().max() <= _SMALLEST_HALF for block in blocks)
