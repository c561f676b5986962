"""A GGUF as a `Host`."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import llama_cpp as llama

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._core import DecodeOptions, Job, Keywords, Reply, TransformersKeywords
from safedecode._core.request import KEYWORDS, Request, request_of
from safedecode._hosts.decoding.scheduler import Experience, Scheduler
from safedecode._hosts.decoding.settings import LOOP_KEYWORDS, ModelDefaults, eos_ids_of, read_settings
from safedecode._hosts.load_keywords import GgufKeywords
from safedecode._hosts.machine import usable_processors
from safedecode._hosts.turn_ends import turn_ends
from safedecode._policy import checks
from . import metadata
from .context import Context
from .memory import USUAL_CONTEXT, CacheFormat, default_context, experts_on_cpu
from .tokenizer import GgufTokenizer, Weights

_DEFAULT_SLOTS = 4
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}


class GgufModel:
    """A model on llama.cpp, for `generate` and `stream`. It may be used from several threads at once."""

    def __init__(self, path: Path, options: GgufKeywords, template: str | None = None) -> None:
        slots = options.get("slots") or _DEFAULT_SLOTS
        weights = _load_weights(path, options)
        with ThreadPoolExecutor(1) as pool:  # clearing the cache takes as long as reading the vocabulary
            making = pool.submit(_make_context, weights, slots, options)
            self.tokenizer = GgufTokenizer(weights, template)
            eos_ids = self.tokenizer.eos_ids | turn_ends(self.tokenizer.safedecode_vocabulary)
            context = making.result()
        # A larger cache lets more replies run at once, but past its training a model writes nonsense.
        self.context_length: int = min(context.capacity, _trained_context(weights) or context.capacity)
        self.own_sampling = metadata.sampling_keywords(weights)
        own = {
            **self.own_sampling,
            "eos_token_id": eos_ids,
            "suppress_tokens": metadata.suppressed_tokens(weights, path),
        }
        self._defaults = ModelDefaults(self.context_length, own, metadata.penalty(weights))
        self.scheduler = Scheduler(context, Experience())

    def safedecode_host(self, tokenizer: Any) -> Self:
        if tokenizer is not self.tokenizer:
            raise SafeDecodeError("a GGUF runs with its own tokenizer: pass the one that load() returned with it")
        return self

    def eos_ids(self, options: DecodeOptions) -> frozenset[int]:
        return eos_ids_of(options.engine_keywords, self._defaults)

    def request(self, options: DecodeOptions) -> Request:
        return request_of({})

    def shares_passes(self, jobs: list[Job], options: DecodeOptions) -> bool:
        return True

    def decode(self, jobs: list[Job], options: DecodeOptions, after_token: Callable[[], None] | None) -> list[Reply]:
        _refuse_others(options.engine_keywords)
        settled = options.settled(model_samples=False).keywords
        settings = read_settings(settled, self._defaults)
        return self.scheduler.decode(jobs, self.tokenizer.safedecode_vocabulary, settings, after_token)


def _load_weights(path: Path, options: GgufKeywords) -> Weights:
    tensor_places = None
    if options.get("cpu_moe"):
        tensor_places = experts_on_cpu(None)
    elif layers := options.get("n_cpu_moe"):
        tensor_places = experts_on_cpu(layers)
    weights = Weights(path, options.get("gpu_layers"), tensor_places)
    metadata.require_text_generator(weights, path)
    if tensor_places is not None and not metadata.has_experts(weights):
        raise PolicyError(f"cpu_moe and n_cpu_moe would have no effect: {path} has no experts")
    return weights


def _make_context(weights: Weights, slots: int, options: GgufKeywords) -> Context:
    threads = options.get("threads") or _default_threads()
    cache_format = CacheFormat(
        options.get("cache_type_k") or "f16", options.get("cache_type_v") or "f16", options.get("flash_attn") or "auto"
    )
    if size := options.get("context"):
        if slots > size:
            raise PolicyError(f"a context of {size} tokens cannot be shared by {slots} slots")
        return Context(weights, size, slots, threads, cache_format)
    bytes_per_token = cache_format.bytes_for(*metadata.cached_per_token(weights))
    trained = _trained_context(weights) or USUAL_CONTEXT
    size = default_context(trained, slots, bytes_per_token, llama.llama_model_size(weights.model))
    # A GPU may have less memory than the machine, which shows only when it is asked for it.
    while size > USUAL_CONTEXT:
        with contextlib.suppress(SafeDecodeError):
            return Context(weights, size, slots, threads, cache_format)
        size = max(size // 2, USUAL_CONTEXT)
    return Context(weights, size, slots, threads, cache_format)


def _trained_context(weights: Weights) -> int:
    """Returns 0 if the file does not say."""
    return int(llama.llama_model_n_ctx_train(weights.model))


def _default_threads() -> int:
    """Half of most machines' processors are hyperthreads, which only slow llama.cpp."""
    processors = usable_processors()
    return max(processors // 2, min(processors, 4))


def _refuse_others(keywords: Keywords) -> None:
    for name, value in keywords.items():
        if value is None or name in LOOP_KEYWORDS or value == _NEUTRAL.get(name):
            continue
        if name in TransformersKeywords.__annotations__ or name in _NEUTRAL:
            raise PolicyError(f"{name} is for transformers models, and cannot be honoured on a GGUF")
        raise checks.unknown_name("option", name, [*KEYWORDS, *LOOP_KEYWORDS])
