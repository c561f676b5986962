"""What the commands share in talking to the user: standard input, standard error and the exit statuses."""

import json
import sys
from pathlib import Path
from typing import Any

from safedecode._errors import SafeDecodeError
from safedecode._report.text import visible
from safedecode._text_files import read_text

FAILED = 1  # the command ran, but a reply or a row did not come out right
MISUSED = 2
INTERRUPTED = 130
MAX_PROMPT_LENGTH = 4_000_000  # characters: about a million tokens


def say(message: str) -> None:
    print(f"safedecode: {visible(message, keep='')}", file=sys.stderr)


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
    return visible(json.dumps(value, ensure_ascii=False, allow_nan=False))
