"""The input of `safedecode batch`: its lines, and the job that each asks for."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from safedecode._cli.messages import input_path, json_line
from safedecode._cli.settings import DECODING_OPTIONS, SCHEMA_OPTIONS, Settings, decoding_keywords, read_decoding
from safedecode._errors import SafeDecodeError
from safedecode._policy import OPTIONS, checks, from_data, merge, to_data
from safedecode._policy.file_formats import JSON, whole
from safedecode._text_files import encoding_fault, lines_of, open_text

MAX_LINE_LENGTH = 16 << 20
_POLICY_KEYS = ("preset", *OPTIONS)
_KEYS = ("prompt", "messages", "id", *SCHEMA_OPTIONS, *DECODING_OPTIONS, *_POLICY_KEYS)


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Job:
    prompt: Any
    options: dict[str, Any]  # safedecode's, which may differ within a batch
    decoding: dict[str, Any]  # transformers', which may not
    seed: int | None  # the row's own


def read_lines(source: str) -> list[Line]:
    """The lines that are not blank. All are read at once, so a file that changes later cannot mix two inputs."""
    with open_text(input_path(source)) as file:
        lines = [Line(number, line) for number, raw in enumerate(lines_of(file), 1) if (line := raw.strip())]
    if len(lines) > 1 and lines[0].text in ("[", "{") and lines[-1].text in ("]", "}"):
        raise SafeDecodeError(f"{source}, line {lines[0].number}: this is indented JSON; put one object on each line")
    return lines


def fingerprint(lines: Iterable[Line], settings: Settings) -> str:
    """A digest of the input and one of the settings. How the file was saved, and the device, play no part."""
    asked = [settings.model, settings.system, to_data(settings.policy), settings.decoding, settings.schema_options]
    return f"{_digest(line.text for line in lines)}-{_digest([json.dumps(asked, sort_keys=True)])}"


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\n")
    return digest.hexdigest()


def read_row(line: Line) -> dict[str, Any]:
    if len(line.text) > MAX_LINE_LENGTH:
        raise SafeDecodeError(f"a line may have at most {MAX_LINE_LENGTH:,} characters, got {len(line.text):,}")
    if fault := encoding_fault(line.text):
        raise SafeDecodeError(fault)
    row = JSON.parse(line.text)
    if not isinstance(row, dict):
        checks.refuse("a row", 'an object, such as {"prompt": "..."}', row)
    try:
        json_line(row.get("id"))
    except (ValueError, RecursionError):
        checks.refuse("id", "a value that JSON can hold", row["id"])
    return row


def read_job(row: Mapping[str, Any], settings: Settings) -> Job:
    """What a row asks for, on top of the flags. A null counts as left out, but for `schema`, which it lifts."""
    for key in row:
        if key not in _KEYS:
            raise checks.unknown_name("key", key, _KEYS)
    given = {key: whole(value) for key, value in row.items() if value is not None or key == "schema"}
    policy = from_data({key: value for key, value in given.items() if key in _POLICY_KEYS}, folder=None)
    schema_options = settings.schema_options | {key: value for key, value in given.items() if key in SCHEMA_OPTIONS}
    if not isinstance(given.get("schema"), str | None):
        # As text, schemas are equal only if they mean the same: Python ignores key order, and takes 1 for true.
        schema_options["schema"] = json.dumps(given["schema"])
    decoding = read_decoding(given)
    return Job(
        settings.conversation(_read_prompt(given)),
        {"policy": merge(settings.policy, policy), **schema_options},
        decoding_keywords(settings.decoding | decoding),
        decoding.get("seed"),
    )


def _read_prompt(row: Mapping[str, Any]) -> Any:
    if ("prompt" in row) == ("messages" in row):
        raise SafeDecodeError("a row needs either 'prompt' or 'messages'" + (", not both" if "prompt" in row else ""))
    if "prompt" in row:
        if not isinstance(row["prompt"], str) or not row["prompt"].strip():
            checks.refuse("prompt", "some text", row["prompt"])
        return row["prompt"]
    messages = row["messages"]
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        checks.refuse("messages", 'a list such as [{"role": "user", "content": "..."}]', messages)
    for message in messages:
        # Chat templates differ in the roles that they know, but most would copy a "User " into the prompt.
        if not re.fullmatch("[a-z_]+", message["role"]):
            checks.refuse("a role", "a word in lower case, such as user or assistant", message["role"])
    return messages


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message
