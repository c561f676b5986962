"""What a GGUF file says of itself: whether it can write text at all, and how it is to be sampled."""

import ctypes
import warnings
from pathlib import Path
from typing import Any

import llama_cpp as llama

from safedecode._base import SafeDecodeError
from safedecode._policy import Policy
from .tokenizer import Weights

_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}
_UNSUPPORTED_SAMPLERS = ("mirostat", "xtc_probability")


def require_text_generator(weights: Weights, path: Path) -> None:
    """Refuses a model that llama.cpp can load, but whose logits do not predict the next token."""
    architecture = _value(weights, "general.architecture")
    if llama.llama_model_is_diffusion(weights.model):
        raise SafeDecodeError(f"{path} is a diffusion model, which does not write one token after another")
    is_pooled = _value(weights, f"{architecture}.pooling_type") not in (None, "0", "-1")
    if is_pooled or _value(weights, f"{architecture}.attention.causal") == "false":
        raise SafeDecodeError(f"{path} is an embedding or ranking model, which writes no text")
    if llama.llama_model_has_encoder(weights.model):
        raise SafeDecodeError(f"{path} has an encoder, and only decoder-only models run on llama.cpp")


def sampling_keywords(weights: Weights) -> dict[str, Any]:
    """Returns the file's `general.sampling` values, under our names."""
    keywords: dict[str, Any] = {}
    for key, name in _SAMPLING_KEYS.items():
        if (value := _sampling_value(weights, key)) is not None:
            keywords[name] = max(value, 0.0)
    if (top_k := _sampling_value(weights, "top_k")) is not None:
        keywords["top_k"] = max(int(top_k), 0)
    for key in _UNSUPPORTED_SAMPLERS:
        if _sampling_value(weights, key):
            warnings.warn(f"the file asks for the sampler setting {key}, which is not supported", stacklevel=2)
    return keywords


def penalty(weights: Weights) -> Policy:
    """Returns the file's repetition penalty. A neutral one is no request to switch our default off."""
    strength = _sampling_value(weights, "penalty_repeat")
    window = _sampling_value(weights, "penalty_last_n")
    if strength in (None, 1) or window == 0:
        return Policy()
    if window is None or window < 0:
        return Policy(repetition_penalty=strength)
    return Policy(repetition_penalty=strength, window=int(window))


def suppressed_tokens(weights: Weights, path: Path) -> list[int]:
    """Returns the tokens that the file says must never be written."""
    if not hasattr(llama, "llama_vocab_get_suppress_tokens"):
        return _integers_in_file(path, b"tokenizer.ggml.suppress_tokens")
    count = ctypes.c_int32()
    tokens = llama.llama_vocab_get_suppress_tokens(weights.vocab, ctypes.byref(count))
    return list(tokens[: count.value]) if count.value else []


def has_experts(weights: Weights) -> bool:
    return _count(weights, "expert_count") > 0


def cached_per_token(weights: Weights) -> tuple[int, int]:
    """Estimates the numbers that the cache holds for a token, as keys and as values. It errs towards too many."""
    model = weights.model
    if llama.llama_model_is_recurrent(model):
        return 0, 0
    heads = max(llama.llama_model_n_head(model), 1)
    cached_heads = llama.llama_model_n_layer(model) * (llama.llama_model_n_head_kv(model) or heads)
    usual_length = llama.llama_model_n_embd(model) // heads
    key_length = _count(weights, "attention.key_length") or usual_length
    value_length = _count(weights, "attention.value_length") or usual_length
    return cached_heads * key_length, cached_heads * value_length


def _count(weights: Weights, key: str) -> int:
    """Returns a number of the model's architecture, or 0 if the file does not give it."""
    value = _value(weights, f"{_value(weights, 'general.architecture')}.{key}")
    return int(value) if value and value.isdecimal() else 0


def _sampling_value(weights: Weights, key: str) -> float | None:
    value = _value(weights, f"general.sampling.{key}")
    return None if value is None else float(value)


def _value(weights: Weights, key: str) -> str | None:
    buffer = ctypes.create_string_buffer(256)
    size = llama.llama_model_meta_val_str(weights.model, key.encode(), buffer, len(buffer))
    return None if size < 0 else buffer.value.decode(errors="replace")


class _ReaderOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def _integers_in_file(path: Path, key: bytes) -> list[int]:
    """Reads an array with ggml's own reader, since llama.cpp shows only single values."""

    def function(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((name, llama.llama_cpp._lib))

    handle = ctypes.c_void_p
    index = ctypes.c_int64
    open_file = function("gguf_init_from_file", handle, ctypes.c_char_p, _ReaderOptions)
    file = open_file(bytes(path), _ReaderOptions(no_alloc=True))
    try:
        at = function("gguf_find_key", index, handle, ctypes.c_char_p)(file, key)
        if at < 0:
            return []
        count = function("gguf_get_arr_n", ctypes.c_size_t, handle, index)(file, at)
        data = function("gguf_get_arr_data", ctypes.POINTER(ctypes.c_int32), handle, index)(file, at)
        return list(data[:count])
    finally:
        function("gguf_free", None, handle)(file)
