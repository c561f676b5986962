"""`safedecode batch`: a file of prompts in, a file of results out, resumable at any point."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from safedecode._cli.batch_input import EXAMPLE_ROW, read_job
from safedecode._cli.batch_output import Output
from safedecode._cli.fingerprints import fingerprints
from safedecode._cli.flags import DEFAULT_BATCH_SIZE, BatchSizeFlag, check_writable, with_model_flags
from safedecode._cli.input_rows import Line, read_lines
from safedecode._cli.messages import FAILED, INTERRUPTED, input_path, result_data, say
from safedecode._cli.progress import progress_of
from safedecode._cli.settings import Settings

_Source = Annotated[str, typer.Argument(metavar="IN.jsonl", help="JSON Lines or a JSON array; - is standard input.")]
_Target = Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Resumed if it is there.")]
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, replacing the output.")]


@with_model_flags
def batch(
    source: _Source,
    target: _Target,
    batch_size: BatchSizeFlag = DEFAULT_BATCH_SIZE,
    overwrite: _Overwrite = False,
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
    from safedecode._cli.batch_runner import Runner
    from safedecode._cli.model import Model

    if output.rows:
        say(f"resuming after {output.rows:,} of {len(lines):,} rows")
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
        say(f"warning: {output.forced:,} of them hold values that are not the model's own: see their forced")
    if output.errors:
        say(f"error: {output.errors:,} of them failed; the first is {output.first_error}")
    if output.invalid:
        say(f"error: {output.invalid:,} of them do not match their schema or tools")
    return FAILED if output.errors or output.invalid else 0
