"""`safedecode batch`: a file of prompts in, a file of results out, resumable at any point."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress

from safedecode._cli.batch_input import Line, fingerprint, read_lines
from safedecode._cli.batch_output import Output
from safedecode._cli.flags import check_writable, with_model_flags
from safedecode._cli.messages import FAILED, INTERRUPTED, say
from safedecode._cli.settings import Settings
from safedecode._errors import SafeDecodeError
from safedecode._policy import checks
from safedecode._report.text import console

_LOG_SECONDS = 30  # where there is no terminal for a bar

_Source = Annotated[str, typer.Argument(metavar="IN.jsonl", help="One JSON object a line; - reads standard input.")]
_Target = Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Resumed if it is there.")]
_Size = Annotated[int, typer.Option("--batch-size", metavar="N", help="Rows that the model answers at once.")]
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, replacing the output.")]


@with_model_flags
def batch(source: _Source, target: _Target, batch_size: _Size = 8, overwrite: _Overwrite = False, **flags: Any) -> int:
    """Answer each row of a JSON Lines file. The same command resumes a run that was stopped."""
    settings = Settings.read(flags)
    checks.check(Annotated[int, checks.whole_number(1, 4096)], "--batch-size", batch_size)
    lines = read_lines(source)
    check_writable(target)
    if source != "-" and target.exists() and os.path.samefile(source, target):
        raise SafeDecodeError(f"{target} is the input: the output needs a file of its own")
    try:
        with Output(target, fingerprint(lines, settings), lines, overwrite=overwrite) as output:
            if output.rows < len(lines):
                _run(lines, output, settings, batch_size)
    except KeyboardInterrupt:
        say("interrupted; the same command" + (", without --overwrite," if overwrite else "") + " resumes")
        return INTERRUPTED
    return _report(output, target)


def _run(lines: Sequence[Line], output: Output, settings: Settings, batch_size: int) -> None:
    from safedecode._cli.batch_runner import Runner

    if output.rows:
        say(f"resuming after {output.rows:,} of {len(lines):,} rows")
    runner, terminal = Runner(settings, batch_size), console(stderr=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "rows", progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=terminal, disable=not terminal.is_terminal) as bar:
        task, logged = bar.add_task("", total=len(lines), completed=output.rows), time.monotonic()
        for rows in runner.run(lines, output.rows):
            output.write(rows)
            bar.advance(task, len(rows))
            if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
                say(f"{output.rows:,} of {len(lines):,} rows")
                logged = time.monotonic()


def _report(output: Output, target: Path) -> int:
    say(f"{output.rows:,} rows are in {target}")
    if output.errors:
        say(f"error: {output.errors:,} of them failed; the first is {output.first_error}")
    if output.invalid:
        say(f"error: {output.invalid:,} of them do not match their schema")
    return FAILED if output.errors or output.invalid else 0
