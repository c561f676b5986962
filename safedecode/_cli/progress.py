"""Progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress

from safedecode._cli.messages import say
from safedecode._report.text import console

_LOG_SECONDS = 30


@contextlib.contextmanager
def progress_of(total: int | None, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each further count that is done."""
    terminal, logged = console(stderr=True), time.monotonic()
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), unit, progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=terminal)
    task = bar.add_task("", total=total, completed=done)

    def advance(count: int) -> None:
        nonlocal done, logged
        done += count
        bar.advance(task, count)
        if not terminal.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
            say(f"{done:,} {unit}" if total is None else f"{done:,} of {total:,} {unit}")
            logged = time.monotonic()

    with bar if terminal.is_terminal else contextlib.nullcontext():
        yield advance
