"""One reply on llama.cpp, from token to token: adjust the scores, sample, rewind, and draft what comes next."""

import ctypes
import time
import weakref
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import llama_cpp as llama
import numpy as np

from safedecode._chat import Prompt
from safedecode._core import Ending, Job, Logprob, Reply, Rules, RunOptions, Sequence, Task, TokenCount, rewind_point
from safedecode._hosts.scores import Scores, adjust_row, log_softmax
from safedecode._policy.checks import number, whole_number
from safedecode._vocabulary import Vocabulary
from .context import Query

# On a CPU, a drafted token costs about half a pass, and very few of them together save nothing.
_DRAFT_COST = 0.5
_LEAST_DRAFTED, _MOST_DRAFTED = 3, 15
_FIRST_CREDIT = 12.0
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class LlamaKeywords(TypedDict, total=False):
    """Those of transformers' keywords that llama.cpp honours, with the same meaning."""

    max_new_tokens: TokenCount
    min_new_tokens: Annotated[int, whole_number(0)]
    max_time: Annotated[float, number(0, 1e9)]
    do_sample: bool
    temperature: Annotated[float, number(0, 100)]
    top_k: Annotated[int, whole_number(0, 2**31 - 1)]
    typical_p: Annotated[float, number(0, 1)]
    top_p: Annotated[float, number(0, 1)]
    min_p: Annotated[float, number(0, 1)]


class Sampler:
    """llama.cpp's own chain, in its own order. It draws once for each token, so drafts do not change a seeded reply."""

    def __init__(self, settings: Mapping[str, Any], seed: int | None, width: int) -> None:
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, self._chain)
        for link in (
            llama.llama_sampler_init_top_k(settings.get("top_k", 0)),
            llama.llama_sampler_init_typical(settings.get("typical_p", 1.0), 1),
            llama.llama_sampler_init_top_p(settings.get("top_p", 1.0), 1),
            llama.llama_sampler_init_min_p(settings.get("min_p", 0.0), 1),
            llama.llama_sampler_init_temp(settings.get("temperature", 1.0)),
            llama.llama_sampler_init_dist(
                llama.LLAMA_DEFAULT_SEED if seed is None else seed % llama.LLAMA_DEFAULT_SEED
            ),
        ):
            llama.llama_sampler_chain_add(self._chain, link)
        self._candidates = np.zeros(width, _CANDIDATE)

    def __call__(self, scores: Scores) -> int:
        allowed = np.flatnonzero(scores > -np.inf)
        candidates = self._candidates[: len(allowed)]  # the chain sorts them in place
        candidates["id"], candidates["logit"] = allowed, scores[allowed]
        array = llama.llama_token_data_array(
            candidates.ctypes.data_as(llama.llama_token_data_p), len(allowed), -1, False
        )
        llama.llama_sampler_apply(self._chain, ctypes.byref(array))
        return int(array.data[array.selected].id)


class Decoding:
    """`query` says which logits it needs, and `step` takes them. `reply` is whole once it `is_over`."""

    def __init__(
        self, job: Job, vocabulary: Vocabulary, ending: Task, options: RunOptions, settings: Mapping[str, Any]
    ) -> None:
        (task,) = job.request.tasks(ending)
        start = job.start or Sequence(Rules.of(job.request.policy, vocabulary), Prompt(vocabulary, job.tokens), task)
        logprobs: list[Logprob] | None = [] if options.logprobs else None
        self.reply = Reply(start, [], "limit", {}, None, logprobs, len(job.tokens), cached_tokens=len(job.tokens))
        self.slot: int | None = None
        self.error: Exception | None = None
        self.is_over = job.script == []
        self.job, self._sequence, self._top = job, start.fork(), options.top_logprobs
        self._deadline = time.monotonic() + settings.get("max_time", np.inf)
        self._sampler = Sampler(settings, options.seed, len(vocabulary)) if settings.get("do_sample") else None
        self._draft: list[int] = []
        self._credit = _FIRST_CREDIT  # the passes that drafts have saved
        if job.stream:
            job.stream.begin(start)

    def query(self, *, drafts: bool) -> Query:
        self._draft = self._draft if drafts else []
        return Query(self.job.tokens + self.reply.tokens + self._draft, 1 + len(self._draft))

    def step(self, logits: list[Scores]) -> None:
        """Each token is chosen as it would be with no draft. The next logits hold only if that was the draft's."""
        self._credit += _DRAFT_COST * (0.25 - len(self._draft))  # it creeps back while nothing is drafted
        for scores, drafted in zip(logits, [*self._draft, None], strict=True):
            length = self._sequence.length
            self._accept(scores)
            if self.is_over or self.reply.tokens[length:] != [drafted]:
                break
            self._credit += 1
        self._draft = [] if self.is_over else self._drafted()

    def _accept(self, scores: Scores) -> None:
        job, reply, sequence, task = self.job, self.reply, self._sequence, self._sequence.task
        own = scores.copy() if reply.logprobs is not None or job.observer else scores
        if sequence.length < task.min_tokens:
            scores[list(task.eos_ids)] = -np.inf
        if override := adjust_row(scores, sequence.adjustment()):
            reply.overrides[sequence.length] = override
        if job.observer:
            job.observer(sequence, reply.tokens[-1] if reply.tokens else None, own, scores)
        if job.script:
            token = job.script[sequence.length]
        else:
            token = self._sampler(scores) if self._sampler and scores.max() > -np.inf else int(scores.argmax())
        sequence.accept(token, override)
        if job.stream:
            job.stream.add(token, override)
        if token in task.eos_ids:
            self.reply = reply._replace(eos=token)
        else:
            reply.tokens.append(token)
            if reply.logprobs is not None:
                reply.logprobs.append(_logprob(log_softmax(own), token, self._top))
        if not job.script and (kept := rewind_point(sequence, job.stream)) is not None:
            self.reply = reply.rewound(kept, sequence.length)
            self._sequence = self.reply.replayed(kept)
            if job.stream:
                job.stream.rewind(kept, self.reply.start.discarded)
        elif job.stream:
            job.stream.show(sequence.settled_length)
        if ending := self._ending():
            self.reply, self.is_over = self.reply._replace(ending=ending), True

    def _ending(self) -> Ending | None:
        sequence, script = self._sequence, self.job.script
        if sequence.is_over:
            return "eos" if sequence.has_ended else "caller"
        if sequence.length == sequence.task.budget or time.monotonic() >= self._deadline:
            return "limit"
        return "caller" if script and sequence.length == len(script) else None

    def _drafted(self) -> list[int]:
        """What the structure predicts, for as long as its drafts have saved time."""
        sequence, draft = self._sequence, list[int]()
        if self.job.script:
            draft = self.job.script[sequence.length : -1]
        elif sequence.guide and self._credit > 0 and (predicted := sequence.guide.predicted()):
            draft = sequence.rules.vocabulary.spell(predicted.decode(errors="ignore")) or []
        draft = draft[: min(_MOST_DRAFTED, (sequence.task.budget or 0) - sequence.length - 1)]
        return draft if len(draft) >= _LEAST_DRAFTED else []


def _logprob(logprobs: Scores, token: int, count: int) -> Logprob:
    top = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda each: -logprobs[each]) if count else ()
    return Logprob(float(logprobs[token]), tuple((each, float(logprobs[each])) for each in top))
