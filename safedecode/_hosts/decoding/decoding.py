"""One reply, from token to token: adjust the scores, choose a token, verify a draft, and rewind a loop."""

import math
import time
from collections import abc

import numpy as np

from safedecode._base import EngineError, Override
from safedecode._core import Ending, Job, Logprob, Reply, Sequence, rewind_point
from safedecode._hosts.scores import Scores, adjust_row, log_softmax
from safedecode._schema import TooMuchWorkError, WorkLimit
from .drafts import Draft, Drafter, HitRates
from .engine import Sampler
from .settings import LoopSettings


class Decoding:
    """It needs the logits after its `row`, and `step` takes them. `reply` is whole once it `is_over`."""

    def __init__(
        self, job: Job, start: Sequence, settings: LoopSettings, sampler: Sampler | None, rates: HitRates
    ) -> None:
        self.job = job
        self.reply = Reply(
            start,
            tokens=[],
            ending="limit",
            overrides={},
            logprobs=[] if settings.run.logprobs else None,
            prompt_tokens=len(job.tokens),
            cached_tokens=len(job.tokens),
        )
        self.is_over = job.script == []
        self.error: Exception | None = None
        self.slot: int | None = None
        self.landmarks: set[int] = set()
        self._settings = settings
        self._sampler = sampler
        self._sequence = start.fork()
        self._deadline = time.monotonic() + settings.max_time
        self._drafter = Drafter(start, job.tokens, rates) if settings.drafts else None
        if job.stream:
            job.stream.begin(start)

    @property
    def row(self) -> list[int]:
        return self.job.tokens + self.reply.tokens

    def draft(self, most: int, least_odds: float) -> Draft:
        """Returns at most so many of the tokens that are likely to come next."""
        sequence = self._sequence
        most = min(most, (sequence.task.budget or 0) - sequence.length - 1)
        if self._drafter is None:
            return Draft([], [])
        if self.job.script:
            known = self.job.script[sequence.length : -1][:most]
            return Draft(known, [1.0] * len(known))
        try:
            with WorkLimit(self.job.step_work):
                return self._drafter.draft(sequence, most, least_odds)
        except TooMuchWorkError:  # a guess must not fail a reply that would never have gone that way
            return Draft([], [])

    def step(self, logits: abc.Sequence[Scores], draft: list[int]) -> int:
        """Takes the logits after the row and after each drafted token, and returns how many of them it could use.

        Each token is chosen as it would be with no draft. The next logits hold only if that was the draft's.
        """
        used = 0
        for scores in logits:
            length = len(self.reply.tokens)
            with WorkLimit(self.job.step_work):
                self._advance(scores)
            used += 1
            if self.is_over or self.reply.tokens[length:] != draft[used - 1 : used]:
                break
        return used

    def end_if_late(self) -> None:
        """Ends a reply whose time ran out while it waited for a slot."""
        if time.monotonic() >= self._deadline:
            self.is_over = True

    def _advance(self, scores: Scores) -> None:
        if not math.isfinite(scores.max()):
            raise EngineError("the model's scores are NaN or infinite: its weights are damaged, or overflow their type")
        is_watched = self.reply.logprobs is not None or self.job.observer
        own = scores.copy() if is_watched else scores
        override = self._adjust(scores)
        if self.job.observer:
            last = self.reply.tokens[-1] if self.reply.tokens else None
            self.job.observer(self._sequence, last, own, scores)
        self._accept(self._choose(scores), override, own)
        self._rewind_or_show()
        if ending := self._ending():
            self.reply = self.reply._replace(ending=ending)
            self.is_over = True

    def _adjust(self, scores: Scores) -> Override | None:
        sequence = self._sequence
        banned = self._settings.suppressed
        if sequence.length < sequence.task.min_tokens:
            banned |= sequence.task.eos_ids
        if banned:
            scores[[token for token in banned if token < len(scores)]] = -np.inf
        return adjust_row(scores, sequence.adjustment())

    def _choose(self, scores: Scores) -> int:
        if self.job.script:
            return self.job.script[self._sequence.length]
        if self._sampler and scores.max() > -np.inf:
            return self._sampler(scores)
        return int(scores.argmax())

    def _accept(self, token: int, override: Override | None, own: Scores) -> None:
        reply = self.reply
        if override:
            reply.overrides[self._sequence.length] = override
        self._sequence.accept(token, override)
        if self.job.stream:
            self.job.stream.add(token, override)
        if self._drafter:
            self._drafter.accept(token)
        if token in self._sequence.task.eos_ids:
            self.reply = reply._replace(eos=token)
            return
        reply.tokens.append(token)
        if reply.logprobs is not None:
            reply.logprobs.append(_logprob(log_softmax(own), token, self._settings.run.top_logprobs))

    def _rewind_or_show(self) -> None:
        stream = self.job.stream
        kept = None if self.job.script else rewind_point(self._sequence, stream)
        if kept is None:
            if stream:
                stream.show(self._sequence.settled_length)
            return
        self.reply = self.reply.rewound(kept, self._sequence.length)
        self._sequence = self.reply.replayed(kept)
        if self._drafter:
            self._drafter.restart(self.reply.tokens)
        if stream:
            stream.rewind(kept, self.reply.start.discarded)

    def _ending(self) -> Ending | None:
        sequence = self._sequence
        if sequence.has_ended:
            return "eos"
        if sequence.is_over:
            return "caller"
        if sequence.length == sequence.task.budget or time.monotonic() >= self._deadline:
            return "limit"
        if self.job.script and sequence.length == len(self.job.script):
            return "caller"
        return None


def _logprob(logprobs: Scores, token: int, count: int) -> Logprob:
    if not count:
        return Logprob(float(logprobs[token]))
    likeliest = np.argpartition(-logprobs, count)[:count].tolist()
    likeliest.sort(key=lambda each: -logprobs[each])
    return Logprob(float(logprobs[token]), tuple((each, float(logprobs[each])) for each in likeliest))
