"""Files of rows, for `batch`, `compare` and `audit`: JSON Lines, or a JSON array."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safedecode._base import SafeDecodeError
from safedecode._base.text_files import encoding_fault, lines_of, name_of, open_text
from safedecode._chat import MAX_PROMPT_LENGTH
from safedecode._policy.checks import quote, refuse
from safedecode._policy.file_formats import JSON
from safedecode._policy.parse_errors import faults_in

MAX_ROW_DEPTH = 200  # past any real schema, and short of what Python can recurse into
_SAMPLE_LINES = 100  # that show a file's format
_OPENS_OBJECT = re.compile(r'\{\s*["}]')
_INSTEAD_OF_CONTENT = {"tool_calls", "function_call", "refusal", "reasoning_content"}
_HOLDS_ROW = re.compile(r'\{.*"(?:prompt|messages|request|response|conversations)"\s*:')
_OPENS_ARRAY = re.compile(r'\[\s*(?:[{"\]]|$)')


class Line(NamedTuple):
    number: int  # in a JSON array, the item's
    text: str


def read_lines(path: Path | None, example: str) -> Iterator[Line]:
    """Each line that is not blank, as it is read, or each item of an array. `example` is a row, for an error."""
    with open_text(path) as file:
        lines: Iterator[Line] = (
            Line(number, text) for number, raw in enumerate(lines_of(file), 1) if (text := raw.strip())
        )
        head = list(itertools.islice(lines, _SAMPLE_LINES))
        if _is_array(head):
            lines = _items(name_of(path), [*head, *lines])
            head = list(itertools.islice(lines, _SAMPLE_LINES))
        if head and not (_OPENS_OBJECT.match(head[0].text) or any(_HOLDS_ROW.match(line.text) for line in head)):
            found = "is indented JSON" if head[0].text == "{" else f"begins with {quote(head[0].text)}"
            raise SafeDecodeError(
                f"{name_of(path)} {found}, but it must be JSON Lines, with an object such as {example} on each "
                "line, or a JSON array of such objects; plain text is not read, and CSV only by batch, as a .csv file"
            )
        yield from itertools.chain(head, lines)


def _is_array(head: list[Line]) -> bool:
    """Not if the array ends on its first line and more follows: that is one bad row."""
    return bool(head and _OPENS_ARRAY.match(head[0].text)) and not (len(head) > 1 and head[0].text.endswith("]"))


def _items(name: str, lines: list[Line]) -> Iterator[Line]:
    numbers = [1, *(line.number for line in lines)]  # the blank lines return, so that an error names the right one
    text = "".join("\n" * (line.number - last) + line.text for last, line in zip(numbers, lines, strict=False))
    with faults_in(name):
        if fault := encoding_fault(text):
            raise SafeDecodeError(fault)
        items = JSON.parse(text)
    return (Line(number, json.dumps(item)) for number, item in enumerate(items, 1))


def read_row(line: Line) -> dict[str, Any]:
    """The line's object. Its `id`, if it has one, can be written as JSON."""
    if len(line.text) > MAX_PROMPT_LENGTH:
        raise SafeDecodeError(f"a row may have at most {MAX_PROMPT_LENGTH:,} characters, got {len(line.text):,}")
    if fault := encoding_fault(line.text):
        raise SafeDecodeError(fault)
    row = JSON.parse(line.text)
    if not isinstance(row, dict):
        refuse("a row", 'an object, such as {"prompt": "..."}', row)
    check_depth("id", row.get("id"))
    try:
        json.dumps(row.get("id"), allow_nan=False)
    except ValueError:
        refuse("id", "a value that JSON can hold", row["id"])
    return row


def check_depth(name: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_ROW_DEPTH):
        containers = (each for each in level if isinstance(each, dict | list))
        children = (each.values() if isinstance(each, dict) else each for each in containers)
        if not (level := list(itertools.chain.from_iterable(children))):
            return
    raise SafeDecodeError(f"{name} is nested too deeply: the limit is {MAX_ROW_DEPTH} levels")


def read_conversation(row: Mapping[str, Any]) -> Any:
    """The row's `prompt` or `messages`."""
    prompt = row.get("prompt")
    messages = row.get("messages")
    if (prompt is None) == (messages is None):
        raise SafeDecodeError("a row needs either 'prompt' or 'messages'" + ("" if prompt is None else ", not both"))
    if prompt is not None:
        if not isinstance(prompt, str) or not prompt.strip():
            refuse("prompt", "some text", prompt)
        return prompt
    check_depth("messages", messages)
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        refuse("messages", 'a list such as [{"role": "user", "content": "..."}]', messages)
    for message in messages:
        # Chat templates differ in the roles that they know, but most would copy a "User " into the prompt.
        if not re.fullmatch("[a-z_]+", message["role"]):
            refuse("a role", "a word in lower case, such as user or assistant", message["role"])
    return messages


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.keys() & _INSTEAD_OF_CONTENT)


def plain_text(conversation: Any) -> str:
    """What a prompt, or its messages, say."""
    if isinstance(conversation, str):
        return conversation
    return "\n\n".join(filter(None, (content_text(message.get("content")) for message in conversation)))


def content_text(content: Any) -> str:
    """A message's content may be a list of parts, of which some are text."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))
