"""What the commands share in talking to the user: standard input, standard error, JSON and the exit statuses."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safedecode._base.errors import SafeDecodeError, first_line
from safedecode._base.text_files import read_text
from safedecode._chat import MAX_PROMPT_LENGTH
from safedecode._report.text import visible

if TYPE_CHECKING:
    from safedecode._api.result import Result

FAILED = 1  # the command ran, but a reply or a row did not come out right
MISUSED = 2
INTERRUPTED = 130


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
    except ValueError:
        return json_line(json.loads(json.dumps(value), parse_constant=_spelt))


def _spelt(constant: str) -> str:
    """JSON has no number for what a banned token paid, or for a model's `1e999`."""
    return str(float(constant))


def result_data(result: Result) -> dict[str, Any]:
    """A result as JSON. What only a schema, tools or `--logprobs` give is left out where there was none."""
    checked = {"valid": result.valid, "data": result.data, "invalid_because": result.error}
    return {
        "text": result.text,
        "finish_reason": result.finish_reason,
        **(checked if result.valid is not None else {}),
        "forced": result.forced,
        "changes": [asdict(change) for change in result.changes],
        "attempts": result.attempts,
        "reasoning": result.reasoning,
        "tool_calls": [asdict(call) for call in result.tool_calls],
        "message": result.message,
        "spans": [asdict(span) for span in result.spans],
        "loops": [asdict(loop) for loop in result.loops],
        "discarded": result.discarded,
        "prompt_tokens": result.prompt_tokens,
        "token_ids": result.token_ids,
        **({"logprobs": result.logprobs, "confidence": result.confidence} if result.logprobs is not None else {}),
    }
