"""A GGUF as a `Host`. The replies of all its callers, in whichever threads, are decoded as one batch.

There is no thread of its own: whichever caller finds the model idle takes the next step, for everyone.
"""

import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import llama_cpp as llama

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._core import Reply, Task, TransformersKeywords
from safedecode._core.host import Job, Keywords, check_prompt_length
from safedecode._core.request import KEYWORDS, RUN_OPTIONS, Request, RunOptions, request_of, token_ids
from safedecode._policy import checks
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS
from safedecode._schema import WorkLimit
from .context import Context, Query
from .decoding import Decoding, LlamaKeywords
from .tokenizer import GgufTokenizer, Weights

_DEFAULT_CONTEXT = 16_384
_DEFAULT_SLOTS = 4
_SAMPLING = ("temperature", "top_k", "typical_p", "top_p", "min_p")
_TAKEN = (*LlamaKeywords.__annotations__, *RUN_OPTIONS, "top_logprobs", "eos_token_id")
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}


class GgufModel:
    """A model on llama.cpp, for `generate` and `stream`. It may be used from several threads at once."""

    def __init__(
        self, path: Path, threads: int | None, context: int | None, slots: int | None, gpu_layers: int | None
    ) -> None:
        weights, cores, slots = Weights(path, gpu_layers), os.cpu_count() or 1, slots or _DEFAULT_SLOTS
        if llama.llama_model_has_encoder(weights.model):
            raise SafeDecodeError(f"{path} has an encoder, and only decoder-only models run on llama.cpp")
        trained = llama.llama_model_n_ctx_train(weights.model) or _DEFAULT_CONTEXT
        self.context_length: int = context or min(trained, _DEFAULT_CONTEXT)
        self.tokenizer, self.slots = GgufTokenizer(weights), slots
        # Half of most machines' cores are hyperthreads, which only slow it.
        threads = threads or max(cores // 2, min(cores, 4))
        self._context = Context(weights, context or min(trained * slots, _DEFAULT_CONTEXT), slots, threads)
        self.drafts = not self._context.is_recurrent
        self._running: list[Decoding] = []  # in the order of their arrival
        self._idle = threading.Condition()
        self._is_stepping = False

    def safedecode_host(self, tokenizer: Any) -> Self:
        if tokenizer is not self.tokenizer:
            raise SafeDecodeError("a GGUF runs with its own tokenizer: pass the one that load() returned with it")
        return self

    def eos_ids(self, keywords: Keywords) -> frozenset[int]:
        given = token_ids("eos_token_id", keywords.get("eos_token_id"))
        return frozenset(token for token in given or self.tokenizer.eos_ids if token < len(self.tokenizer))

    def request(self, keywords: Keywords) -> Request:
        return request_of({})

    def decode(self, jobs: list[Job], keywords: Keywords, after_token: Callable[[], None] | None) -> list[Reply]:
        settings, options = _settings(keywords), RunOptions.of(keywords)
        own = []
        for row, job in enumerate(jobs):
            check_prompt_length(len(job.tokens), self.context_length)
            asked = settings.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
            ending = Task(
                eos_ids=self.eos_ids(keywords),
                budget=min(asked, self.context_length - len(job.tokens)),  # the context's end is a budget too
                min_tokens=settings.get("min_new_tokens", 0),
                stop=options.stop,
                rewinds=job.request.policy.loop_rewind is not False and not job.stream,
            )
            seeded = options if options.seed is None else options._replace(seed=options.seed + row)
            with WorkLimit(job.step_work):
                own.append(Decoding(job, self.tokenizer.safedecode_vocabulary, ending, seeded, settings))
        with self._idle:
            self._running += own
        try:
            while not all(decoding.is_over for decoding in own):
                self._step_or_wait()
                if error := next((decoding.error for decoding in own if decoding.error), None):
                    raise error
                if after_token:
                    after_token()
        finally:
            for decoding in own:
                decoding.is_over = True
        return [decoding.reply for decoding in own]

    def _step_or_wait(self) -> None:
        with self._idle:
            if self._is_stepping:
                self._idle.wait()
                return
            self._running = running = [each for each in self._running if not (each.is_over or each.error)]
            running, self._is_stepping = [*running], True
        try:
            self._step(running)
        finally:
            with self._idle:
                self._is_stepping = False
                self._idle.notify_all()

    def _step(self, running: list[Decoding]) -> None:
        """A fault of one reply is raised to its own caller, and to no other."""
        queries = self._schedule(running)
        try:
            logits = self._context.logits(queries) if queries else {}
        except SafeDecodeError as error:
            logits = {}
            for decoding in running:
                decoding.error = error if decoding.slot is not None else None
        for decoding in running:
            if decoding.slot in logits:
                try:
                    with WorkLimit(decoding.job.step_work):
                        decoding.step(logits[decoding.slot])
                except Exception as error:
                    decoding.error = error  # it is not over, or its caller might return without looking
                except BaseException:  # Ctrl-C is for this thread, but leaves the reply halfway through a token
                    decoding.error = SafeDecodeError("another caller was interrupted while it decoded this reply")
                    raise

    def _schedule(self, running: list[Decoding]) -> dict[int, Query]:
        """The earliest replies, as many as have a slot and cache. The others wait, and may lose what was cached."""
        chosen, tokens_left = dict[Decoding, Query](), self._context.size
        for decoding in running:
            # A draft saves time while a pass is bound by memory, which it no longer is for a full batch.
            query = decoding.query(drafts=self.drafts and len(running) <= 2)
            if len(chosen) == self.slots or (tokens_left := tokens_left - len(query.tokens)) < 0:
                decoding.slot = None
            else:
                chosen[decoding] = query
        for decoding, query in chosen.items():
            if decoding.slot is None:
                decoding.slot, cached = self._context.claim(
                    query.tokens[: 1 - query.outputs or None], {each.slot for each in chosen}
                )
                # A reply that had to give up its slot may find its own work there.
                decoding.reply = decoding.reply._replace(cached_tokens=min(cached, decoding.reply.cached_tokens))
        return {decoding.slot: query for decoding, query in chosen.items() if decoding.slot is not None}


def _settings(keywords: Keywords) -> dict[str, Any]:
    for name, value in keywords.items():
        if value is not None and name not in _TAKEN and value != _NEUTRAL.get(name):
            if name in TransformersKeywords.__annotations__ or name in _NEUTRAL:
                raise PolicyError(f"{name} is for transformers models, and cannot be honoured on a GGUF")
            raise checks.unknown_name("option", name, [*KEYWORDS, *_TAKEN])
    settings = checks.check_keywords(LlamaKeywords, keywords)
    if settings.get("temperature") == 0:
        settings["do_sample"] = False
    if "do_sample" not in settings and (idle := [name for name in _SAMPLING if name in settings]):
        warnings.warn(f"{idle[0]} has no effect without do_sample=True", stacklevel=2)
    return settings
