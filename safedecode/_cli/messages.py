"""What the commands share in talking to the user: standard input and error, progress, JSON and exit statuses."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from rich import progress

from safedecode._api.result import Result
from safedecode._base import SafeDecodeError, first_line
from safedecode._base.text_files import read_text
from safedecode._chat import MAX_PROMPT_LENGTH
from safedecode._report.text import console, visible

FAILED = 1  # the command ran, but a reply or a row did not come out right
MISUSED = 2
INTERRUPTED = 130
_LOG_SECONDS = 30


def say(message: str) -> None:
    print(f"safedecode: {visible(message, keep='')}", file=sys.stderr)


def error_text(error: Exception) -> str:
    """Our own errors explain themselves. Another library's needs its kind."""
    return str(error) if isinstance(error, SafeDecodeError) else f"{type(error).__name__}: {first_line(error)}"


def input_path(name: str) -> Path | None:
    """None for `-`, which is standard input."""
    return None if name == "-" else Path(name)


def read_prompt(prompt: str) -> str:
    text = read_text(None, limit=MAX_PROMPT_LENGTH).removesuffix("\n") if prompt == "-" else prompt
    if not text.strip():
        raise SafeDecodeError("the prompt is empty")
    return text


def json_line(value: Any) -> str:
    """One line of JSON, in which no character can upset a terminal or a reader that splits lines."""
    try:
        return visible(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except ValueError:  # JSON has no number for what a banned token lost, or for a model's `1e999`
        return json_line(json.loads(json.dumps(value), parse_constant=lambda constant: str(float(constant))))


def result_data(result: Result) -> dict[str, Any]:
    """A result as JSON. What only a schema, tools or `--logprobs` give is left out where there was none."""
    data = to_jsonable_python(result.data, fallback=str)
    checked = {"valid": result.valid, "data": data, "invalid_because": result.error}
    grounds = {"evidence": result.evidence, "ungrounded": result.ungrounded}
    return {
        "text": result.text,
        "finish_reason": result.finish_reason,
        **(checked if result.valid is not None else {}),
        "forced": result.forced,
        "changes": [asdict(change) for change in result.changes],
        **(grounds if result.evidence is not None else {}),
        "attempts": result.attempts,
        "reasoning": result.reasoning,
        "tool_calls": [asdict(call) for call in result.tool_calls],
        "withheld_tool_calls": [asdict(call) for call in result.withheld_tool_calls],
        "message": result.message,
        "spans": [asdict(span) for span in result.spans],
        "loops": [asdict(loop) for loop in result.loops],
        "discarded": result.discarded,
        "prompt_tokens": result.prompt_tokens,
        "token_ids": result.token_ids,
        **({"logprobs": result.logprobs, "confidence": result.confidence} if result.logprobs is not None else {}),
    }


@contextlib.contextmanager
def progress_of(total: int | None, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each further count that is done."""
    terminal = console(stderr=True)
    logged = time.monotonic()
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
