"""`safedecode batch`: a file of prompts in, a file of results out, in as few calls of the model as the rows allow."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from safedecode._api.result import Result
from safedecode._chat.messages import MEDIA, parts_of, read_message
from safedecode._policy import OPTIONS, PENALTIES, from_data, merge
from safedecode._policy.checks import refuse, require_known
from safedecode._policy.file_formats import whole
from .batch_output import EARLIER_DEFAULT, Output, fingerprints
from .flags import DEFAULT_BATCH_SIZE, BatchSizeFlag, check_writable, with_model_flags
from .input_rows import Line, check_depth, read_conversation, read_lines, read_row
from .messages import FAILED, INTERRUPTED, error_text, input_path, progress_of, result_data, say
from .model import DeviceError, Model, OutOfMemory
from .settings import DECODING_OPTIONS, GUIDE_OPTIONS, Settings, decoding_keywords, read_decoding

EXAMPLE_ROW = '{"prompt": "..."}'
_POLICY_KEYS = ("preset", *OPTIONS)
_KEYS = ("prompt", "messages", "id", *GUIDE_OPTIONS, *DECODING_OPTIONS, *_POLICY_KEYS)
_LIFTED_BY_NULL = ("schema", "tools")
_BATCHES_AHEAD = 8  # how far to look for rows that can share a batch
_SEEDS = 2**63


@dataclass(frozen=True)
class RowJob:
    prompt: Any
    options: dict[str, Any]  # the policy, the schema and the tools, which may differ within a batch
    decoding: dict[str, Any]  # which may not
    seed: int | None  # the row's own


def read_job(row: Mapping[str, Any], settings: Settings) -> RowJob:
    """What a row asks for, on top of the flags. A null counts as left out, but lifts a schema or tools."""
    require_known("key", row, _KEYS)
    check_depth("the row", row)
    given = {key: whole(value) for key, value in row.items() if value is not None or key in _LIFTED_BY_NULL}
    policy = from_data({key: value for key, value in given.items() if key in _POLICY_KEYS}, folder=None)
    guide = dict(settings.guide)
    if "tools" in given and ("tools" in guide or not given["tools"]):  # the flags' choice was among other tools
        guide.pop("tool_choice", None)
    guide |= {key: value for key, value in given.items() if key in GUIDE_OPTIONS}
    if not isinstance(given.get("schema"), str | None):
        # As text, schemas are equal only if they mean the same: Python ignores key order, and takes 1 for true.
        guide["schema"] = json.dumps(given["schema"])
    decoding, policy = read_decoding(given), merge(settings.policy, policy)
    if policy.options.keys().isdisjoint(PENALTIES):
        policy = merge(settings.default_penalty, policy)
    conversation = read_conversation(given)
    for part in parts_of([] if isinstance(conversation, str) else [*map(read_message, conversation)]):
        if part["type"] in MEDIA and str(source := part[part["type"]]).startswith(("http://", "https://")):
            refuse(f"a row's {part['type']}", "a local file or a data: URL", source)
    return RowJob(
        settings.conversation(conversation),
        {"policy": policy, **guide},
        decoding_keywords(settings.decoding | decoding),
        decoding.get("seed"),
    )


@dataclass
class RowAnswer:
    """What came of a line: a result, or an error."""

    origin: dict[str, Any] = field(default_factory=dict)  # its `line`, and its `id` if it has one
    job: RowJob | None = None
    result: Result | None = None
    error: str = ""


@dataclass
class Runner:
    model: Model
    read_job: Callable[[Mapping[str, Any]], RowJob]
    batch_size: int
    seed: int | None

    def run(self, lines: Sequence[Line], done: int = 0) -> Iterator[list[RowAnswer]]:
        """The answers from number `done` on, in order, a few at a time.

        Batches and their seeds follow from the input alone, so a resumed run samples what an unbroken one would.
        """
        size = self.batch_size * _BATCHES_AHEAD
        for first in range(done - done % size, len(lines), size):
            yield from self._run_window(lines[first : first + size], first, max(done - first, 0))

    def _run_window(self, lines: Sequence[Line], first: int, done: int) -> Iterator[list[RowAnswer]]:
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

    def _read(self, line: Line) -> RowAnswer:
        answer = RowAnswer({"line": line.number})
        try:
            row = read_row(line)
            answer.origin |= {"id": row["id"]} if "id" in row else {}
            job = self.read_job(row)
            self.model.check_prompt(job.prompt)
            answer.job = job
        except Exception as error:  # a chat template is a program, and may raise anything at a row
            answer.error = error_text(error)
        return answer

    def _batches(self, jobs: dict[int, RowJob]) -> list[list[int]]:
        """A row with a seed of its own runs alone, since a batch draws from one generator."""
        groups: dict[object, list[int]] = {}
        for at, job in jobs.items():
            groups.setdefault(frozenset(job.decoding.items()) if job.seed is None else at, []).append(at)
        size = self.batch_size
        return sorted(group[at : at + size] for group in groups.values() for at in range(0, len(group), size))

    def _answer(self, jobs: list[RowJob], answers: list[RowAnswer], position: int) -> None:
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


@with_model_flags
def batch(
    source: Annotated[str, typer.Argument(metavar="IN.jsonl", help="JSON Lines or a JSON array; - is standard input.")],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Resumed if it is there.")],
    batch_size: BatchSizeFlag = DEFAULT_BATCH_SIZE,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, replacing the output.")] = False,
    **flags: Any,
) -> int:
    """Answer each row of a JSON Lines file. The same command resumes a run that was stopped."""
    settings = Settings.read(flags, gives_json=True)
    check_writable(target, input_path(source))
    # All are read at once, so a file that changes later cannot mix two inputs.
    lines = list(read_lines(input_path(source), EXAMPLE_ROW))
    runs = fingerprints(lines, settings)
    try:
        with Output(target, list(runs), lines, overwrite=overwrite) as output:
            if output.rows < len(lines):
                _run(lines, output, runs[output.fingerprint], batch_size)
    except KeyboardInterrupt:
        say("interrupted; the same command" + (", without --overwrite," if overwrite else "") + " resumes")
        return INTERRUPTED
    return _report(output, target)


def _run(lines: Sequence[Line], output: Output, settings: Settings, batch_size: int) -> None:
    if output.rows:
        say(f"resuming after {output.rows:,} of {len(lines):,} rows")
    if output.is_of_first_release:
        say("the first release began this output, so where no penalty is set, its default goes on")
        settings = replace(settings, default_penalty=EARLIER_DEFAULT)
    runner = Runner(Model(settings), functools.partial(read_job, settings=settings), batch_size, settings.seed)
    with progress_of(len(lines), "rows", output.rows) as advance:
        for answers in runner.run(lines, output.rows):
            output.write(
                answer.origin | (result_data(answer.result) if answer.result else {"error": answer.error})
                for answer in answers
            )
            advance(len(answers))


def _report(output: Output, target: Path) -> int:
    say(f"{output.rows:,} rows are in {target}")
    if output.guarded:
        say(f"the loop guard acted on {output.guarded:,} of them: see their loops and discarded")
    if output.forced:
        say(f"warning: {output.forced:,} of them have changes, which are values that are not the model's own")
    else:
        say("0 of them have changes")
    if output.errors:
        say(f"error: {output.errors:,} of them failed; the first is {output.first_error}")
    if output.invalid:
        say(f"error: {output.invalid:,} of them do not match their schema or tools")
    return FAILED if output.errors or output.invalid else 0
