"""How a GGUF is put into memory: the size and type of its cache, and where its experts go."""

import ctypes
from typing import Any, NamedTuple

import llama_cpp as llama

from safedecode._hosts.machine import available_memory

USUAL_CONTEXT = 16_384  # the default is never less, unless the model was trained on so little
_LARGEST_DEFAULT_CONTEXT = 131_072
_CONTEXT_STEP = 1_024
_SHARE_OF_MEMORY = 0.5  # of what the weights leave free
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_EXPERT_TENSORS = r"\.ffn_\w+_(ch)?exps"


class _CacheType(NamedTuple):
    number: int  # ggml's
    bits: float  # for each value


_CACHE_TYPES = {
    "f32": _CacheType(0, 32),
    "f16": _CacheType(1, 16),
    "bf16": _CacheType(30, 16),
    "q8_0": _CacheType(8, 8.5),
    "q5_1": _CacheType(7, 6),
    "q5_0": _CacheType(6, 5.5),
    "q4_1": _CacheType(3, 5),
    "q4_0": _CacheType(2, 4.5),
    "iq4_nl": _CacheType(20, 4.5),
}


class CacheFormat(NamedTuple):
    key_type: str = "f16"
    value_type: str = "f16"
    flash_attention: str = "auto"

    def apply(self, parameters: Any) -> None:
        """Writes itself into llama.cpp's parameters of a context."""
        parameters.type_k = _CACHE_TYPES[self.key_type].number
        parameters.type_v = _CACHE_TYPES[self.value_type].number
        parameters.flash_attn_type = _FLASH_ATTENTION[self.flash_attention]

    def bytes_for(self, keys: int, values: int) -> float:
        return (keys * _CACHE_TYPES[self.key_type].bits + values * _CACHE_TYPES[self.value_type].bits) / 8


def default_context(trained: int, slots: int, bytes_per_token: float, bytes_of_weights: int) -> int:
    """Returns room for the longest conversation that the model knows, as far as the memory allows."""
    affordable = _SHARE_OF_MEMORY * (available_memory() - bytes_of_weights) / max(bytes_per_token, 1)
    wanted = min(trained, _LARGEST_DEFAULT_CONTEXT, int(affordable // _CONTEXT_STEP) * _CONTEXT_STEP)
    return max(wanted, min(trained * slots, USUAL_CONTEXT))


class _TensorPlace(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def experts_on_cpu(layers: int | None) -> ctypes.Array[_TensorPlace]:
    """Returns llama.cpp's `tensor_buft_overrides` for the experts of the first layers, or with None of all."""
    pattern = _EXPERT_TENSORS
    if layers is not None:
        pattern = rf"blk\.({'|'.join(map(str, range(layers)))}){pattern}"
    on_cpu = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ggml_backend_cpu_buffer_type", llama.llama_cpp._lib))()
    # An empty entry ends the list.
    return (_TensorPlace * 2)(_TensorPlace(pattern.encode(), on_cpu))
