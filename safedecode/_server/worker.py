"""Answers one request, in a thread of its own. It never waits for the client, so a slow reader holds up nobody."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict, replace

from safedecode._api.answering import Answer, Batch
from safedecode._api.scoring import score_prompts
from safedecode._api.turn_events import TurnEvent
from safedecode._core import Job, limits
from safedecode._core.host import check_prompt_length, check_request
from safedecode._schema import WorkLimit
from .refusals import Refusal
from .served import Served
from .translator import Submission

_CONTEXT_IF_UNKNOWN = 8192
ChoiceEvents = list[tuple[int, TurnEvent]]


def batch_of(served: Served, submission: Submission) -> Batch:
    """Renders and tokenises the prompts, with a job for each choice."""
    prompts = [prompt for prompt in submission.prompts for _ in range(submission.n)]
    with WorkLimit(limits.PREPARATION_WORK):
        return Batch(served.host, prompts, submission.order)


class Work:
    """A request that has been accepted: making one raises whatever can be known before the model runs."""

    def __init__(self, served: Served, submission: Submission) -> None:
        self._served = served
        self._submission = submission
        self._batch = batch_of(served, submission)
        self._streams = [submission.stream_kind() for _ in self._batch.jobs]
        self.prompt_tokens = max(len(job.tokens) for job in self._batch.jobs)
        budget = self._budget()
        self._batch.decoding = replace(self._batch.decoding, max_new_tokens=budget)
        self._batch.jobs = [self._job(at, job) for at, job in enumerate(self._batch.jobs)]
        if submission.streams:  # its status goes out before the host has seen the jobs
            with WorkLimit(limits.REPLY_WORK):
                for job in self._batch.jobs[:: submission.n]:
                    check_request(job.request, served.vocabulary, job.tokens, budget)

    def run(self, deliver: Callable[[ChoiceEvents], None], is_abandoned: Callable[[], bool]) -> ChoiceEvents:
        """Calls `deliver` with a stream's events as they come, and returns those that are left at the end."""

        def after_token() -> None:
            if is_abandoned():
                raise Refusal(499, "the client left")
            if events := self._new_events():
                deliver(events)

        answers = self._answers(after_token)
        if self._served.is_strict:
            _refuse_changes(answers)
        for stream, answer in zip(self._streams, answers, strict=True):
            stream.finish(answer)
        return self._new_events()

    def _budget(self) -> int:
        context = self._served.host.context_length
        asked = self._batch.decoding.max_new_tokens
        if not context:
            return asked or _CONTEXT_IF_UNKNOWN
        check_prompt_length(self.prompt_tokens, context)
        return min(asked or context, context - self.prompt_tokens)

    def _job(self, at: int, job: Job) -> Job:
        if not self._submission.wants_reply:
            return replace(job, script=[])
        # What `--strict` may yet refuse must not be sent.
        if self._submission.streams and not self._served.is_strict:
            job = replace(job, stream=self._streams[at])
        return replace(job, step_work=limits.REPLY_WORK)

    def _answers(self, after_token: Callable[[], None]) -> list[Answer]:
        host = self._served.host
        batch = self._batch
        with contextlib.ExitStack() as turn:
            if not host.shares_passes(batch.jobs, batch.decoding):
                turn.enter_context(self._served.turns.taken(after_token))
            answers = batch.answer(after_token)
            if not self._submission.scores_prompts:
                return answers
            n = self._submission.n
            prompts = [job.tokens for job in batch.jobs[::n]]
            scores = score_prompts(host, prompts, batch.decoding.top_logprobs or 0, after_token)
        return [answer._replace(prompt_logprobs=scores[at // n]) for at, answer in enumerate(answers)]

    def _new_events(self) -> ChoiceEvents:
        events: ChoiceEvents = []
        for at, stream in enumerate(self._streams):
            while stream.events:  # another caller's step may add to them meanwhile
                events.append((at, stream.events.popleft()))
        return events


def _refuse_changes(answers: list[Answer]) -> None:
    changes = [change for answer in answers for change in answer.result.changes]
    if changes:
        listed = ", ".join(f"{change.pointer!r} ({change.cause})" for change in changes)
        message = f"these values would not be the model's own: {listed}"
        raise Refusal(422, message, code="changed_values", changes=[asdict(change) for change in changes])
