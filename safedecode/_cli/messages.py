"""What the commands share in talking to the user: standard input, standard error and the exit statuses."""

import json
import sys
from typing import Any

from safedecode._errors import SafeDecodeError
from safedecode._report.text import visible
from safedecode._text_files import decode

FAILED = 1  # the command ran, but a reply or a row did not come out right
MISUSED = 2
INTERRUPTED = 130


def say(message: str) -> None:
    print(f"safedecode: {visible(message, keep='')}", file=sys.stderr)


def read_standard_input(*, strict: bool = True) -> str:
    if sys.stdin is None:
        raise SafeDecodeError("standard input is closed")
    return decode(sys.stdin.buffer.read(), "standard input", strict=strict)


def read_prompt(prompt: str) -> str:
    text = read_standard_input().removesuffix("\n") if prompt == "-" else prompt
    if not text.strip():
        raise SafeDecodeError("the prompt is empty")
    return text


def json_line(value: Any) -> str:
    """One line of JSON, in which no character can upset a terminal or a reader that splits lines."""
    return visible(json.dumps(value, ensure_ascii=False, allow_nan=False))
