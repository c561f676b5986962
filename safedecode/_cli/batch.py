"""`safedecode batch`: a file of prompts in, a file of results out, in as few calls of the model as the rows allow.

The output is also the only record of how far a run got. Rows are appended in order, and each carries the run's
fingerprint: see `fingerprints`. However a run ends, the file therefore holds its first rows and
at most one torn line, which the next run drops.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

import typer

from safedecode._api.result import Result
from safedecode._base import EngineError, SafeDecodeError
from safedecode._base.text_files import describe
from safedecode._chat.messages import MEDIA, parts_of, read_message
from safedecode._core import DecodeOptions
from safedecode._core.request import derived_seed
from safedecode._policy import OPTIONS, PENALTIES, Policy, from_data, merge
from safedecode._policy.checks import refuse, require_known
from safedecode._policy.file_formats import whole
from safedecode._tables.reading import is_table
from .fingerprints import difference, fingerprints
from .flags import DEFAULT_BATCH_SIZE, BatchSizeFlag, check_writable, with_model_flags
from .input_rows import Line, check_depth, read_conversation, read_row
from .messages import FAILED, INTERRUPTED, error_text, input_path, json_line, progress_of, result_data, say
from .model import Model
from .settings import DECODING_OPTIONS, DEFAULT_DECODING, GUIDE_OPTIONS, WHOLE_PROMPT, Settings, read_decoding
from .table_output import TableOutput
from .table_rows import read_input

_POLICY_KEYS = ("preset", *OPTIONS)
_KEYS = ("prompt", "messages", "id", "columns", *GUIDE_OPTIONS, *DECODING_OPTIONS, *_POLICY_KEYS)
_LIFTED_BY_NULL = ("schema", "tools")
_BATCHES_AHEAD = 8  # how far to look for rows that can share a batch


@dataclass(frozen=True)
class RowJob:
    prompt: Any
    options: dict[str, Any]  # the policy, the schema and the tools, which may differ within a batch
    decoding: DecodeOptions  # which may not
    seed: int | None  # the row's own


def read_job(row: Mapping[str, Any], settings: Settings) -> RowJob:
    """What a row asks for, on top of the flags. A null counts as left out, but lifts a schema or tools."""
    require_known("key", row, _KEYS)
    check_depth("the row", row)
    if not isinstance(row.get("columns", {}), dict):
        refuse("columns", "an object", row["columns"])
    row = {key: value for key, value in row.items() if key != "columns"}
    given = {key: whole(value) for key, value in row.items() if value is not None or key in _LIFTED_BY_NULL}
    policy = from_data({key: value for key, value in given.items() if key in _POLICY_KEYS}, folder=None)
    guide = dict(settings.guide)
    if "tools" in given and ("tools" in guide or not given["tools"]):  # the flags' choice was among other tools
        guide.pop("tool_choice", None)
    guide |= {key: value for key, value in given.items() if key in GUIDE_OPTIONS}
    if not isinstance(given.get("schema"), str | None):
        # As text, schemas are equal only if they mean the same: Python ignores key order, and takes 1 for true.
        guide["schema"] = json.dumps(given["schema"])
    decoding = read_decoding(given)
    policy = merge(settings.policy, policy)
    if policy.options.keys().isdisjoint(PENALTIES):
        policy = merge(settings.default_penalty, policy)
    conversation = read_conversation(given)
    for part in parts_of([] if isinstance(conversation, str) else [*map(read_message, conversation)]):
        if part["type"] in MEDIA and str(source := part[part["type"]]).startswith(("http://", "https://")):
            refuse(f"a row's {part['type']}", "a local file or a data: URL", source)
    return RowJob(
        settings.conversation(conversation),
        {"policy": policy, **guide},
        DEFAULT_DECODING.updated(settings.decoding).updated(decoding),
        decoding.seed,
    )


@dataclass
class RowAnswer:
    """What came of a line: a result, or an error."""

    origin: dict[str, Any] = field(default_factory=dict)  # its `line`, and any `id` and `columns`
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
            answer.origin |= {key: row[key] for key in ("id", "columns") if key in row}
            job = self.read_job(row)
            self.model.check_prompt(job.prompt, job.options)
            answer.job = job
        except Exception as error:  # a chat template is a program, and may raise anything at a row
            answer.error = error_text(error)
        return answer

    def _batches(self, jobs: dict[int, RowJob]) -> list[list[int]]:
        """A row with a seed of its own runs alone, since a batch draws from one generator."""
        groups: dict[object, list[int]] = {}
        for at, job in jobs.items():
            groups.setdefault(job.decoding if job.seed is None else at, []).append(at)
        size = self.batch_size
        return sorted(group[at : at + size] for group in groups.values() for at in range(0, len(group), size))

    def _answer(self, jobs: list[RowJob], answers: list[RowAnswer], position: int) -> None:
        """Where a batch fails, its halves are tried, until the row that is at fault stands alone."""
        seed = jobs[0].seed
        if seed is None and self.seed is not None:
            seed = derived_seed(self.seed, position)
        prompts = [job.prompt for job in jobs]
        own_options = [job.options for job in jobs]
        try:
            results = self.model.answer(prompts, jobs[0].decoding.keywords | {"seed": seed}, own_options)
        except Exception as error:
            if len(jobs) == 1:
                # A row that the machine failed must not be written off, or resuming would pass over it.
                if isinstance(error, EngineError):
                    line = answers[0].origin["line"]
                    raise EngineError(f"at line {line}: {error}; the same command tries again") from None
                answers[0].error = error_text(error)
                return
        else:
            for answer, result in zip(answers, results, strict=True):
                answer.result = result
            return
        half = len(jobs) // 2  # outside the handler, whose traceback holds the failed batch's memory
        self._answer(jobs[:half], answers[:half], position)
        self._answer(jobs[half:], answers[half:], position + half)


_ROW_START = b'{"line": '
_SYNC_SECONDS = 1.0
_EARLIER_DEFAULT = Policy(frequency_penalty=0.2, presence_penalty=0.2)  # the first release's


class Output:
    """`rows` have been written. `errors`, `invalid`, `guarded` and `forced` count those that the user should see to."""

    def __init__(self, path: Path, fingerprints: Sequence[str], lines: Sequence[Line], *, overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise SafeDecodeError(f"cannot write {path}: the output must be a regular file, so that it can be resumed")
        self.rows = self.errors = self.invalid = self.guarded = self.forced = 0
        self.withheld = 0  # rows with a withheld call
        self.ungrounded = 0  # rows with a value that their source does not hold
        self.first_error = ""
        self.is_of_first_release = False
        self.fingerprint = fingerprints[0]  # or whichever of them the rows in the file have
        self._path = path
        self._fingerprints = fingerprints
        self._is_new = not path.exists()
        self._size = 0  # of the rows that are kept
        self._lacks_newline = self._has_begun = False
        self._synced = time.monotonic()
        self._file = path.open("a+b", buffering=0)
        try:
            self._lock()
            if not overwrite:
                self._resume(lines)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._file:
            if not failure:
                self.write([])
                os.fsync(self._file.fileno())
            elif self._is_new and not self._has_begun:
                self._path.unlink(missing_ok=True)

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Nothing in the file changes before the first call, so a run that cannot start loses nothing."""
        try:
            if not self._has_begun:
                self._has_begun = True
                self._file.truncate(self._size)
                self._append(b"\n" * self._lacks_newline)
            for row in rows:
                self._append(json_line({**row, "run": self.fingerprint}).encode() + b"\n")
                self._count(row)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            cause = f"cannot write {self._path}: {describe(error)}"
            raise SafeDecodeError(f"{cause}; {self.rows:,} rows are safe, and the same command resumes") from None

    def _append(self, data: bytes) -> None:
        while data:  # a disk that is filling up takes a part
            data = data[self._file.write(data) :]

    def _count(self, row: Mapping[str, Any]) -> None:
        self.rows += 1
        self.invalid += row.get("valid") is False
        self.guarded += bool(row.get("loops"))
        self.forced += bool(row.get("changes") or row.get("forced"))
        self.withheld += bool(row.get("withheld_tool_calls"))
        self.ungrounded += bool(row.get("ungrounded"))
        self.is_of_first_release |= "text" in row and "token_ids" not in row
        if "error" in row:
            self.errors += 1
            self.first_error = self.first_error or f"line {row['line']}: {row['error']}"

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SafeDecodeError(f"another run is writing {self._path}") from None
            except OSError:
                return  # some network file systems have no locks

    def _resume(self, lines: Sequence[Line]) -> None:
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if raw.strip():
                    row = _parsed(raw)
                    if row is None and _is_torn(raw):
                        return
                    self._check(row, number, lines)
                self._size += len(raw)
                self._lacks_newline = not raw.endswith(b"\n")

    def _check(self, row: Any, number: int, lines: Sequence[Line]) -> None:
        if not isinstance(row, dict) or not isinstance(row.get("run"), str):
            self._refuse(f"its line {number} is not a row that this command wrote")
        if row["run"] not in self._fingerprints:
            self._refuse(difference(row["run"], self._fingerprints))
        self.fingerprint = row["run"]
        if self.rows == len(lines) or row.get("line") != lines[self.rows].number:
            self._refuse(f"its line {number} is out of step with the input: lines were added or removed in one of them")
        self._count(row)

    def _refuse(self, why: str) -> NoReturn:
        raise SafeDecodeError(f"cannot resume {self._path}: {why}; choose another file, or give --overwrite")


def _parsed(raw: bytes) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        return None


def _is_torn(raw: bytes) -> bool:
    """Whether this is the start of a row, and the file's end. After a power cut, zeros may follow it."""
    return not raw.endswith(b"\n") and _ROW_START.startswith(raw.rstrip(b"\0")[: len(_ROW_START)])


_INPUT_HELP = "CSV, TSV, JSON Lines or a JSON array; - is standard input."
_OUTPUT_HELP = "JSON Lines; or a table if it ends in .csv or .tsv, with the full results beside it in OUT.jsonl."
_PROMPT_HELP = "Each row's prompt, in which {name} stands for its cell in that column."


@with_model_flags
def batch(
    file: Annotated[str, typer.Argument(metavar="IN", help=_INPUT_HELP)],
    target: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)],
    prompt: Annotated[str | None, typer.Option("--prompt", metavar="TEMPLATE", help=_PROMPT_HELP)] = None,
    batch_size: BatchSizeFlag = DEFAULT_BATCH_SIZE,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, replacing the output.")] = False,
    **flags: Any,
) -> int:
    """Answer each row of a table or of JSON Lines. The same command resumes a run that was stopped."""
    source = flags["source"]
    if source != WHOLE_PROMPT:  # it names a column, which each row then brings along
        flags["source"] = None
    settings = Settings.read(flags, gives_json=True)
    table = TableOutput(target, overwrite=overwrite) if is_table(target) else None
    results = table.results if table else target
    for path in (target, results):
        check_writable(path, input_path(file))
    lines, delimiter = read_input(input_path(file), prompt, source)
    runs = fingerprints(lines, settings)
    try:
        with Output(results, list(runs), lines, overwrite=overwrite) as output:
            if table:
                table.begin(is_finished=bool(lines) and output.rows == len(lines))
            if output.rows < len(lines):
                _run(lines, output, runs[output.fingerprint], batch_size)
    except KeyboardInterrupt:
        say("interrupted; the same command" + (", without --overwrite," if overwrite else "") + " resumes")
        return INTERRUPTED
    if table:
        summary = table.finish(settings, delimiter)
        if "schema" in settings.guide:
            say("a row with nothing to check may still be wrong, as when the model took another number from its text")
        say(summary)
        return FAILED if output.errors or output.invalid else 0
    return _report(output, target)


def _run(lines: Sequence[Line], output: Output, settings: Settings, batch_size: int) -> None:
    if output.rows:
        say(f"resuming after {output.rows:,} of {len(lines):,} rows")
    if output.is_of_first_release:
        say("the first release began this output, so where no penalty is set, its default goes on")
        settings = replace(settings, default_penalty=_EARLIER_DEFAULT)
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
    if output.ungrounded:
        say(f"warning: {output.ungrounded:,} of them have ungrounded values, which their source does not hold")
    if output.withheld:
        say(f"warning: {output.withheld:,} of them have a changed call, which is in withheld_tool_calls")
    if output.errors:
        say(f"error: {output.errors:,} of them failed; the first is {output.first_error}")
    if output.invalid:
        say(f"error: {output.invalid:,} of them do not match their schema or tools")
    return FAILED if output.errors or output.invalid else 0
