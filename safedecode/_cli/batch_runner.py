"""Answers a file's rows, in as few calls of the model as their options allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safedecode._api.result import Result
from safedecode._cli.batch_input import Job
from safedecode._cli.input_rows import Line, read_row
from safedecode._cli.messages import error_text
from safedecode._cli.model import DeviceError, Model, OutOfMemory

_BATCHES_AHEAD = 8  # how far to look for rows that can share a batch
_SEEDS = 2**63


@dataclass
class Answer:
    """What came of a line: a result, or an error."""

    origin: dict[str, Any] = field(default_factory=dict)  # its `line`, and its `id` if it has one
    job: Job | None = None
    result: Result | None = None
    error: str = ""


@dataclass
class Runner:
    model: Model
    read_job: Callable[[Mapping[str, Any]], Job]
    batch_size: int
    seed: int | None

    def run(self, lines: Sequence[Line], done: int = 0) -> Iterator[list[Answer]]:
        """The answers from number `done` on, in order, a few at a time.

        Batches and their seeds follow from the input alone, so a resumed run samples what an unbroken one would.
        """
        size = self.batch_size * _BATCHES_AHEAD
        for first in range(done - done % size, len(lines), size):
            yield from self._run_window(lines[first : first + size], first, max(done - first, 0))

    def _run_window(self, lines: Sequence[Line], first: int, done: int) -> Iterator[list[Answer]]:
        answers = [self._read(line) for line in lines]
        waiting = {at: answer.job for at, answer in enumerate(answers) if answer.job}
        for batch in self._batches(waiting):
            jobs = [waiting.pop(at) for at in batch]
            if batch[-1] >= done:
                self._answer(jobs, [answers[at] for at in batch], first + batch[0])
            ready = max(min(waiting, default=len(answers)), done)
            yield answers[done:ready]
            done = ready
        yield answers[done:]

    def _read(self, line: Line) -> Answer:
        answer = Answer({"line": line.number})
        try:
            row = read_row(line)
            answer.origin |= {"id": row["id"]} if "id" in row else {}
            job = self.read_job(row)
            self.model.check_prompt(job.prompt)
            answer.job = job
        except Exception as error:  # a chat template is a program, and may raise anything at a row
            answer.error = error_text(error)
        return answer

    def _batches(self, jobs: dict[int, Job]) -> list[list[int]]:
        """A row with a seed of its own runs alone, since a batch draws from one generator."""
        groups: dict[object, list[int]] = {}
        for at, job in jobs.items():
            groups.setdefault(frozenset(job.decoding.items()) if job.seed is None else at, []).append(at)
        size = self.batch_size
        return sorted(group[at : at + size] for group in groups.values() for at in range(0, len(group), size))

    def _answer(self, jobs: list[Job], answers: list[Answer], position: int) -> None:
        """Where a batch fails, its halves are tried, until the row that is at fault stands alone."""
        seed = jobs[0].seed if jobs[0].seed is not None or self.seed is None else (self.seed + position) % _SEEDS
        prompts, own_options = [job.prompt for job in jobs], [job.options for job in jobs]
        try:
            results = self.model.answer(prompts, jobs[0].decoding | {"seed": seed}, own_options)
        except Exception as error:
            # A row that the machine failed must not be written off, or resuming would pass over it.
            if isinstance(error, DeviceError) and (len(jobs) == 1 or not isinstance(error, OutOfMemory)):
                raise
            if len(jobs) == 1:
                answers[0].error = error_text(error)
                return
        else:
            for answer, result in zip(answers, results, strict=True):
                answer.result = result
            return
        half = len(jobs) // 2  # outside the handler, whose traceback holds the failed batch's memory
        self._answer(jobs[:half], answers[:half], position)
        self._answer(jobs[half:], answers[half:], position + half)
