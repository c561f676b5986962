"""One reply, from token to token: adjust the scores, choose a token, verify a draft, revise a value, rewind a loop."""

import math
import time
from collections import abc

import numpy as np

from safedecode._base import EngineError, Override
from safedecode._core import Ending, Job, Logprob, Reply, Sequence, rewind_point
from safedecode._hosts.scores import Scores, adjust_row, log_softmax, masked
from safedecode._schema import Conversion, Seam, TooMuchWorkError, WorkLimit
from .drafts import Draft, Drafter
from .engine import Sampler
from .revising import Detour, Rewrite, StepScores, plan_rewrite, tokens_covering
from .settings import LoopSettings

_DETOUR_PAST_BUDGET = 64  # tokens; a value that the budget has no room for is still worth reporting whole


class Decoding:
    """It needs the logits after its `row`, and `step` takes them. `reply` is whole once it `is_over`."""

    def __init__(
        self, job: Job, start: Sequence, settings: LoopSettings, sampler: Sampler | None, drafter: Drafter | None
    ) -> None:
        self.job = job
        self.reply = Reply(
            start,
            tokens=[],
            ending="limit",
            overrides={},
            logprobs=[] if settings.run.logprobs else None,
            prompt_tokens=len(job.tokens),
        )
        self.is_over = job.script == []
        self.error: Exception | None = None
        self.slot: int | None = None
        self.evaluated_from = len(job.tokens)  # the first of the prompt's tokens that no cache held
        self.landmarks: set[int] = set()
        self._settings = settings
        self._sampler = sampler
        self._drafter = drafter
        self._vocabulary = start.rules.vocabulary
        self._sequence = start.fork()
        self._deadline = time.monotonic() + settings.max_time
        self._seam = Seam.of(self._vocabulary, job.tokens, start.reader)
        self._before_seam: Scores | None = None
        self._detour: Detour | None = None
        self._rewrite: Rewrite | None = None
        self._loss: Override | None = None  # what to record at the end of a rewrite that is not exact
        self._has_taken_back = False  # so the next token is the first of a rewrite
        self._revisable_from = start  # no value is written twice, so that revisions come to an end
        if job.stream:
            job.stream.begin(start)

    @property
    def row(self) -> list[int]:
        if self._is_before_seam:
            return self.job.tokens[:-1]
        return self.job.tokens + self.reply.tokens + (self._detour.tokens if self._detour else [])

    def draft(self, most: int, least_odds: float) -> Draft:
        """Returns at most so many of the tokens that are likely to follow the row."""
        if self._drafter is None:
            return Draft([], [])
        if (known := self._known_tokens()) is not None:
            return Draft(known[:most], [1.0] * len(known[:most]))
        sequence = self._sequence
        if self._detour:
            most = min(most, self._detour.most - len(self._detour.tokens) - 1)
            return self._drafter.copy_on(sequence, most, least_odds)
        most = min(most, (sequence.task.budget or 0) - sequence.length - 1)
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
        for scores, drafted in zip(logits, [*draft, None], strict=True):
            used += 1
            added = self.advance(scores)
            if added is None or added != drafted:
                break
        return used

    def advance(self, scores: Scores) -> int | None:
        """Takes the logits after the row. Returns the token that the row grew by, or None if it ended or went back."""
        if not scores.max() < math.inf:
            raise EngineError("the model's scores are NaN or infinite: its weights are damaged, or overflow their type")
        with WorkLimit(self.job.step_work):
            if self._is_before_seam:
                self._before_seam = scores.copy()
                return self.job.tokens[-1]
            if self._detour:
                return self._go_on_detour(self._detour, int(scores.argmax()))
            choice = self._adjusted(self._across_seam(scores))
            if self._rewrite:
                if known := self._known_tokens():
                    return self._go_on_rewriting(known[0], choice)
                self._rewrite = None
                self._revisable_from = self._sequence.fork()
                if self._loss:
                    return self._take(self._choose(choice.adjusted), choice._replace(override=self._loss))
            if detour := self._detour_at(choice):
                return self._begin_detour(detour)
            return self._take(self._choose(choice.adjusted), choice)

    def end_if_late(self) -> None:
        """Ends a reply whose time ran out while it waited for a slot."""
        self.is_over |= self._is_late

    @property
    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def _is_before_seam(self) -> bool:
        return self._seam is not None and self._before_seam is None

    def _across_seam(self, scores: Scores) -> Scores:
        if self._seam is None or self._before_seam is None or self.reply.tokens:
            return scores
        return self._seam.scores(self._before_seam, scores)

    def _known_tokens(self) -> list[int] | None:
        """Returns the next tokens, where they are not the model's to choose."""
        if self._is_before_seam:
            return self.job.tokens[-1:]
        if self.job.script:
            return self.job.script[self._sequence.length : -1]
        if self._rewrite:
            return self._rewrite.tokens[self._sequence.length - self._rewrite.kept :]
        return None

    def _adjusted(self, scores: Scores) -> StepScores:
        sequence = self._sequence
        is_watched = self.reply.logprobs is not None or self.job.observer
        own = scores.copy() if is_watched else scores
        banned = self._settings.suppressed
        if sequence.length < sequence.task.min_tokens:
            banned |= sequence.task.eos_ids
        if banned:
            scores[[token for token in banned if token < len(scores)]] = -np.inf
        if self._rewrite and not self._known_tokens():  # the value is whole, and the model chooses how to end it
            scores[:] = masked(scores, self._rewrite.endings)
        override = adjust_row(scores, sequence.adjustment())
        if self.job.observer:
            last = self.reply.tokens[-1] if self.reply.tokens else None
            self.job.observer(sequence, last, own, scores)
        return StepScores(scores, own, override)

    def _choose(self, scores: Scores) -> int:
        if self.job.script:
            return self.job.script[self._sequence.length]
        if self._sampler and scores.max() > -np.inf:
            return self._sampler(scores)
        return int(scores.argmax())

    def _detour_at(self, choice: StepScores) -> Detour | None:
        """Returns a detour if the mask has removed the likeliest token, in a value or just after one."""
        sequence = self._sequence
        if self.job.script or not (sequence.guide and choice.override) or choice.override.masked is None:
            return None
        look_ahead = sequence.guide.look_ahead(self._text_of(choice.override.masked), self.job.request.conventions)
        if look_ahead is None:
            return None
        most = (sequence.task.budget or 0) - sequence.length + _DETOUR_PAST_BUDGET
        if context_length := self._settings.context_length:
            most = min(most, context_length - len(self.job.tokens) - sequence.length)
        # The engine's arrays last only until its next pass.
        return Detour(look_ahead, choice._replace(adjusted=choice.adjusted.copy()), [], most)

    def _begin_detour(self, detour: Detour) -> int | None:
        override = detour.choice.override
        assert override is not None
        assert override.masked is not None
        self._detour = detour
        return self._go_on_detour(detour, override.masked)

    def _go_on_detour(self, detour: Detour, token: int) -> int | None:
        detour.look_ahead.read(self._text_of(token))
        detour.tokens.append(token)
        if self._drafter:
            self._drafter.accept(token)
        if detour.look_ahead.is_over or len(detour.tokens) >= detour.most or self._is_late:
            self._end_detour(detour)
            return None
        return token

    def _end_detour(self, detour: Detour) -> None:
        """Begins to write the value again. Failing that it goes on under the mask, with the value on record."""
        self._detour = None
        verdict = detour.look_ahead.verdict()
        refusal = (detour.choice.override or Override())._replace(wanted=verdict.wanted)
        stream = self.job.stream
        if isinstance(verdict, Conversion) and self.job.request.converts and not self._is_late:
            self._rewrite = plan_rewrite(verdict, self.reply, self._revisable_from, stream.shown if stream else 0)
            self._loss = None if verdict.is_exact else Override(refusal.masked, refusal.share, wanted=verdict.wanted)
        if self._rewrite:
            self.reply = self.reply.first(self._rewrite.kept, "limit")
            self._has_taken_back = True
            self._sequence = self._rewrite.sequence
            if stream:
                stream.take_back(self._rewrite.kept)
        if self._drafter:
            self._drafter.restart(self.reply.tokens)
        if not self._rewrite:
            self._take(self._choose(detour.choice.adjusted), detour.choice._replace(override=refusal))

    def _go_on_rewriting(self, token: int, choice: StepScores) -> int | None:
        """Takes a token of the new spelling. The value is the model's own, so no override counts against it."""
        is_closing = choice.override is not None and choice.override.is_closing
        return self._take(token, choice._replace(override=Override(is_closing=is_closing)))

    def _take(self, token: int, choice: StepScores) -> int | None:
        """Adds a token to the reply. Returns it, unless the reply then ends or is rewound."""
        self._accept(token, choice)
        kept = None if self.job.script else rewind_point(self._sequence, self.job.stream)
        if kept is not None:
            self._rewind(kept)
        elif self.job.stream:
            self.job.stream.show(self._settled_length())
        if ending := self._ending():
            self.reply = self.reply._replace(ending=ending, cached_tokens=self.evaluated_from)
            self.is_over = True
        return token if kept is None and not self.is_over else None

    def _accept(self, token: int, choice: StepScores) -> None:
        reply = self.reply
        if self._has_taken_back:
            self._has_taken_back = False
            choice = choice._replace(override=(choice.override or Override())._replace(is_rewritten=True))
        if choice.override:
            reply.overrides[self._sequence.length] = choice.override
        self._sequence.accept(token, choice.override)
        if self.job.stream:
            self.job.stream.add(token, choice.override)
        if self._drafter:
            self._drafter.accept(token)
        if token in self._sequence.task.eos_ids:
            self.reply = reply._replace(eos=token)
            return
        reply.tokens.append(token)
        if reply.logprobs is not None:
            reply.logprobs.append(_logprob(log_softmax(choice.own), token, self._settings.run.top_logprobs))

    def _rewind(self, kept: int) -> None:
        self.reply = self.reply.rewound(kept, self._sequence.length)
        self._sequence = self.reply.replayed(kept)
        self._rewrite = None
        self._revisable_from = self.reply.start
        if self._drafter:
            self._drafter.restart(self.reply.tokens)
        if self.job.stream:
            self.job.stream.rewind(kept, self.reply.start.discarded)

    def _settled_length(self) -> int:
        """Counts the tokens that a stream may show. It holds back a value that may yet be written again."""
        sequence = self._sequence
        if sequence.guide is None or sequence.is_over or not self.job.request.converts:
            return sequence.settled_length
        revisable = tokens_covering(self._vocabulary, self.reply.tokens, sequence.guide.revisable)
        return min(sequence.settled_length, sequence.length - revisable)

    def _ending(self) -> Ending | None:
        sequence = self._sequence
        if sequence.has_ended:
            return "eos"
        if sequence.is_over:
            return "caller"
        if sequence.length == sequence.task.budget or self._is_late:
            return "limit"
        if self.job.script and sequence.length == len(self.job.script):
            return "caller"
        return None

    def _text_of(self, token: int) -> bytes:
        return b"" if token in self._sequence.task.eos_ids else self._vocabulary.piece(token)


def _logprob(logprobs: Scores, token: int, count: int) -> Logprob:
    if not count:
        return Logprob(float(logprobs[token]))
    likeliest = np.argpartition(-logprobs, count)[:count].tolist()
    likeliest.sort(key=lambda each: -logprobs[each])
    return Logprob(float(logprobs[token]), tuple((each, float(logprobs[each])) for each in likeliest))
