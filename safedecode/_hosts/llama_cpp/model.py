"""A GGUF as a `Host`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import llama_cpp as llama

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._core import Job, Keywords, Reply, TransformersKeywords
from safedecode._core.request import KEYWORDS, Request, request_of
from safedecode._hosts.decoding.scheduler import Experience, Scheduler
from safedecode._hosts.decoding.settings import LOOP_KEYWORDS, ModelDefaults, eos_ids_of, read_settings, settle_sampling
from safedecode._hosts.machine import usable_processors
from safedecode._hosts.turn_ends import turn_ends
from safedecode._policy import checks
from . import metadata
from .context import Context
from .tokenizer import GgufTokenizer, Weights

_DEFAULT_CONTEXT = 16_384
_DEFAULT_SLOTS = 4
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}


class GgufModel:
    """A model on llama.cpp, for `generate` and `stream`. It may be used from several threads at once."""

    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        context: int | None = None,
        slots: int | None = None,
        gpu_layers: int | None = None,
    ) -> None:
        slots = slots or _DEFAULT_SLOTS
        if context and slots > context:
            raise PolicyError(f"a context of {context} tokens cannot be shared by {slots} slots")
        weights = Weights(path, gpu_layers)
        metadata.require_text_generator(weights, path)
        trained = llama.llama_model_n_ctx_train(weights.model) or context or _DEFAULT_CONTEXT
        size = context or min(trained * slots, _DEFAULT_CONTEXT)
        # A larger cache lets more replies run at once, but past its training a model writes nonsense.
        self.context_length: int = min(size, trained)
        self.tokenizer = GgufTokenizer(weights)
        self.own_sampling = metadata.sampling_keywords(weights)
        own = {
            **self.own_sampling,
            "eos_token_id": self.tokenizer.eos_ids | turn_ends(self.tokenizer.safedecode_vocabulary),
            "suppress_tokens": metadata.suppressed_tokens(weights, path),
        }
        self._defaults = ModelDefaults(self.context_length, own, metadata.penalty(weights))
        self.scheduler = Scheduler(Context(weights, size, slots, threads or _default_threads()), Experience())

    def safedecode_host(self, tokenizer: Any) -> Self:
        if tokenizer is not self.tokenizer:
            raise SafeDecodeError("a GGUF runs with its own tokenizer: pass the one that load() returned with it")
        return self

    def eos_ids(self, keywords: Keywords) -> frozenset[int]:
        return eos_ids_of(keywords, self._defaults)

    def request(self, keywords: Keywords) -> Request:
        return request_of({})

    def shares_passes(self, jobs: list[Job], keywords: Keywords) -> bool:
        return True

    def decode(self, jobs: list[Job], keywords: Keywords, after_token: Callable[[], None] | None) -> list[Reply]:
        given = {name: value for name, value in keywords.items() if value is not None}
        _refuse_others(given)
        settings = read_settings(settle_sampling(given, model_samples=False), self._defaults)
        return self.scheduler.decode(jobs, self.tokenizer.safedecode_vocabulary, settings, after_token)


def _default_threads() -> int:
    """Half of most machines' processors are hyperthreads, which only slow llama.cpp."""
    processors = usable_processors()
    return max(processors // 2, min(processors, 4))


def _refuse_others(keywords: Keywords) -> None:
    for name, value in keywords.items():
        if name in LOOP_KEYWORDS or value == _NEUTRAL.get(name):
            continue
        if name in TransformersKeywords.__annotations__ or name in _NEUTRAL:
            raise PolicyError(f"{name} is for transformers models, and cannot be honoured on a GGUF")
        raise checks.unknown_name("option", name, [*KEYWORDS, *LOOP_KEYWORDS])
