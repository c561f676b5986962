"""Messages as OpenAI-style clients hold them, turned into those that a chat template takes."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from safedecode._base import SafeDecodeError
from safedecode._vocabulary import Vocabulary
from .chat_format import ChatFormat
from .history import Conversation, all_shown
from .probes import REASONING_KEYS, tool_call
from .template import Message, MessageShape

_UNREAD_ARGUMENTS = "invalid_json"
_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT_TYPES = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their keys
MEDIA = ("image", "audio", "video")


def is_message(value: object) -> bool:
    """Whether it is one message, as a dict or as a client library's object, rather than a prompt."""
    return isinstance(value, Mapping) or (hasattr(value, "model_dump") and hasattr(value, "role"))


def normalize_messages(
    messages: object, vocabulary: Vocabulary | None, edit: Callable[[Conversation], Conversation] = list
) -> Conversation:
    """The messages as the vocabulary's template takes them; with no vocabulary, in transformers' usual shape.

    `edit` is applied while they are in the usual shape, and each still has the role that it was given.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise SafeDecodeError(f"a prompt must be a string or a list of messages, got {messages!r:.80}")
    chat = ChatFormat.of(vocabulary) if vocabulary and vocabulary.templates else None
    shape = chat.probes().shape if chat else MessageShape()
    usual = edit(_with_ids([read_message(message, shape.part_separator) for message in messages], shape))
    last = usual[-1]
    if last["role"] == "assistant" and ("tool_calls" in last or "content" not in _fields(messages[-1])):
        raise SafeDecodeError(
            "the last message is the assistant's, and has a tool call or no text, so it cannot be continued: "
            "add the tool's result, or the user's next turn"
        )
    if chat is None:
        return usual
    probes = chat.probes(with_tools=any("tool_calls" in message for message in usual))
    return [probes.shape.adapt(chat.with_calls_as_text(message)) for message in all_shown(usual, probes)]


def read_message(message: object, part_separator: str = "\n") -> dict[str, Any]:
    """One message in the usual shape: text as a string, `reasoning_content`, and each call's arguments as a dict."""
    fields = _fields(message)
    if legacy := fields.pop("function_call", None):
        fields["tool_calls"] = [legacy]
    is_empty = fields.get("role") != "assistant" and "content" not in fields
    if not isinstance(fields.get("role"), str) or is_empty:
        raise SafeDecodeError(f"each message needs a 'role' and a 'content', got {message!r:.80}")
    thoughts = [fields.pop(key) for key in REASONING_KEYS if isinstance(fields.get(key), str)][:1]
    content = fields.get("content", fields.pop("refusal", ""))
    if isinstance(content, list | tuple):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else _read_part(part) for part in content]
        if fields["role"] == "assistant":
            thoughts += [part["thinking"] for part in parts if _is_thinking(part)]
            parts = [part for part in parts if not _is_thinking(part)]
        texts = [text for text in map(_text_of, parts) if text is not None]
        content = part_separator.join(texts) if len(texts) == len(parts) else parts
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise SafeDecodeError(f"'tool_calls' must be a list, got {calls!r:.80}")
    fields |= {"role": "tool" if fields["role"] == "function" else fields["role"], "content": content}
    fields |= {"reasoning_content": "\n".join(thoughts)} if any(thoughts) else {}
    if calls:
        fields["tool_calls"] = [_read_call(call) for call in calls]
    return with_texts(fields, lambda text, _: _without_surrogates(text))


def with_texts(message: Message, edit: Callable[[str, object], str]) -> dict[str, Any]:
    """A copy of a message in the usual shape, with `edit(text, key)` for each string but the sources of its media."""

    def edited(value: Any, key: object) -> Any:
        if isinstance(value, str):
            return edit(value, key)
        if isinstance(value, Mapping):
            return {edited(name, None): edited(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [edited(item, None) for item in value]
        return value

    content = message["content"]
    if not isinstance(content, list):
        return dict(edited(message, None))
    parts = [part if _is_media(part) else edited(part, None) for part in content]
    return dict(edited({**message, "content": None}, None), content=parts)


def _is_media(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in MEDIA


def _without_surrogates(text: str) -> str:
    """Puts U+FFFD for half a surrogate pair, which JavaScript leaves where it cuts a text in an emoji."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _fields(value: Any) -> dict[str, Any]:
    """The fields of a mapping or a pydantic model, less those that are None.

    Clients set what a message lacks to None, and templates only ask whether it is there.
    """
    data = value.model_dump() if hasattr(value, "model_dump") else value
    return {key: item for key, item in data.items() if item is not None} if isinstance(data, Mapping) else {}


def _read_part(part: Any) -> Any:
    """A picture or a sound as `{"type": "image", "image": its source}`, in whichever way the client wrote it."""
    fields = _fields(part)
    named = str(fields.get("type"))
    if (kind := named.removeprefix("input_").removesuffix("_url")) not in MEDIA:
        return fields or part
    source = next((fields[key] for key in (named, kind, f"{kind}_url", "url", "path", "base64") if key in fields), None)
    if isinstance(source, Mapping):
        source = source.get("url", source.get("data"))
    if source is None:
        raise SafeDecodeError(f"a part of the type {named!r} needs its {kind}, a path or a URL, got {part!r:.80}")
    return {"type": kind, kind: os.fspath(source) if isinstance(source, os.PathLike) else source}


def parts_of(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The typed parts of messages in the usual shape."""
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for content in contents for part in content if isinstance(part, dict) and "type" in part]


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def _text_of(part: Any) -> str | None:
    """The text of a part, or None for a picture, a sound or a tool's own data."""
    key = _TEXT_TYPES.get(str(part.get("type"))) if isinstance(part, dict) else None
    if key and not isinstance(part.get(key), str):
        raise SafeDecodeError(f"a part of the type {part['type']!r} needs a string under {key!r}, got {part!r:.80}")
    return part[key] if key else None


def _read_call(call: object) -> dict[str, Any]:
    fields = _fields(call)
    function = _fields(fields.get("function", fields))
    name = function.get("name")
    if not isinstance(name, str):
        raise SafeDecodeError(f"a tool call needs a 'function' with a 'name', got {call!r:.80}")
    return tool_call(str(fields.get("id", "")), name, _read_arguments(function.get("arguments")))


def _read_arguments(given: object) -> dict[str, Any]:
    """A call's arguments as a dict, which templates need. Any that are no JSON object become the value of one key.

    A broken call stays in the history, so to refuse it would be to refuse every later turn.
    """
    arguments = given
    if isinstance(given, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(given.strip() or "{}")
    if arguments is None:
        return {}
    return dict(arguments) if isinstance(arguments, Mapping) else {_UNREAD_ARGUMENTS: given}


def _with_ids(messages: list[dict[str, Any]], shape: MessageShape) -> list[dict[str, Any]]:
    """Gives each call an id that the template takes, and each result its call's id and name."""
    unanswered: list[tuple[str, dict[str, Any]]] = []  # with the ids as given
    counter = itertools.count()
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [(call["id"], call) for call in calls]
            for call in calls:
                call["id"] = shape.call_id(call["id"], call["function"]["name"], next(counter))
        elif message["role"] == "tool":
            answered = next((pair for pair in unanswered if message.get("tool_call_id", pair[0]) == pair[0]), None)
            if answered:
                unanswered.remove(answered)
                message["tool_call_id"] = answered[1]["id"]
                message.setdefault("name", answered[1]["function"]["name"])
    return messages
