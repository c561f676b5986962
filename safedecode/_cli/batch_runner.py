"""Answers the rows of `safedecode batch`, in as few calls of the model as their options allow."""

from collections.abc import Iterator, Sequence
from typing import Any

from safedecode._cli.batch_input import Job, Line, read_job, read_row
from safedecode._cli.model import Model, OutOfMemory, result_data
from safedecode._cli.settings import Settings
from safedecode._errors import SafeDecodeError
from safedecode._hosts.transformers.processor import Step
from safedecode._result import read_result
from safedecode._rows import Rows

Row = dict[str, Any]
_BATCHES_AHEAD = 8  # how far to look for rows that can share a batch


class Runner:
    def __init__(self, settings: Settings, batch_size: int) -> None:
        self._settings = settings
        self._batch_size = batch_size
        self._model = Model(settings)

    def run(self, lines: Sequence[Line], done: int) -> Iterator[list[Row]]:
        """The output rows from number `done` on, in order, a few at a time.

        Batches and their seeds follow from the input alone, so a resumed run samples what an unbroken one would.
        """
        size = self._batch_size * _BATCHES_AHEAD
        for first in range(done - done % size, len(lines), size):
            yield from self._run_window(lines[first : first + size], first, max(done - first, 0))

    def _run_window(self, lines: Sequence[Line], first: int, done: int) -> Iterator[list[Row]]:
        rows: list[Row] = [{"line": line.number} for line in lines]
        waiting = {at: job for at, line in enumerate(lines) if (job := self._read(line, rows[at]))}
        for batch in self._batches(waiting):
            jobs = [waiting.pop(at) for at in batch]
            if batch[-1] >= done:
                for at, answer in zip(batch, self._answer(jobs, first + batch[0]), strict=True):
                    rows[at] |= answer
            ready = max(min(waiting, default=len(rows)), done)
            yield rows[done:ready]
            done = ready
        yield rows[done:]

    def _read(self, line: Line, row: Row) -> Job | None:
        """The line's job. Its id, or why it has no job, goes into `row`."""
        try:
            given = read_row(line)
            row.update({"id": given["id"]} if "id" in given else {})
            job = read_job(given, self._settings)
            self._model.check_prompt(job.prompt)
        except SafeDecodeError as error:
            row["error"] = str(error)
            return None
        return job

    def _batches(self, jobs: dict[int, Job]) -> list[list[int]]:
        """A row with a seed of its own runs alone, since a batch draws from one generator."""
        groups: dict[object, list[int]] = {}
        for at, job in jobs.items():
            groups.setdefault(frozenset(job.decoding.items()) if job.seed is None else at, []).append(at)
        size = self._batch_size
        return sorted(group[at : at + size] for group in groups.values() for at in range(0, len(group), size))

    def _answer(self, jobs: list[Job], position: int) -> list[Row]:
        """Where a batch fails, its halves are tried, until the row that is at fault stands alone."""
        seed = self._settings.decoding.get("seed")
        seed = jobs[0].seed if jobs[0].seed is not None or seed is None else seed + position
        try:
            with self._model.running(seed):
                return self._generate(jobs)
        except SafeDecodeError as error:
            if len(jobs) == 1 and isinstance(error, OutOfMemory):
                raise
            if len(jobs) == 1:
                return [{"error": str(error)}]
        half = len(jobs) // 2
        return self._answer(jobs[:half], position) + self._answer(jobs[half:], position + half)

    def _generate(self, jobs: list[Job]) -> list[Row]:
        call = self._model.prepare([job.prompt for job in jobs], jobs[0].options | jobs[0].decoding)
        if any(job.options != jobs[0].options for job in jobs):
            call.step = Step([self._follower(job) for job in jobs])
        return [result_data(read_result(start, tokens)) for start, tokens in call.replies(call.run())]

    def _follower(self, job: Job) -> Rows:
        """What would follow the row if it ran alone. In a batch, it brings the row's own policy and schema."""
        (rows,) = self._model.prepare([job.prompt], job.options | job.decoding).step.groups
        return rows
