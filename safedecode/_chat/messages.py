"""Messages as OpenAI-style clients hold them, turned into those that a chat template takes."""

import itertools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from safedecode._base import SafeDecodeError
from safedecode._vocabulary import Vocabulary
from .chat_format import ChatFormat
from .probes import KEY, REASONING_KEYS, TOOLS, Probes, tool_call
from .template import Message, MessageShape

_INSTRUCTING = ("system", "developer")
_TEXT_TYPES = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their keys
MEDIA = ("image", "audio", "video")


def is_message(value: object) -> bool:
    """Whether it is one message, as a dict or as a client library's object, rather than a prompt."""
    return isinstance(value, Mapping) or (hasattr(value, "model_dump") and hasattr(value, "role"))


def normalize_messages(messages: object, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
    """The messages as the vocabulary's template takes them; with no vocabulary, in transformers' usual shape."""
    if not isinstance(messages, list | tuple) or not messages:
        raise SafeDecodeError(f"a prompt must be a string or a list of messages, got {messages!r:.80}")
    chat = ChatFormat.of(vocabulary) if vocabulary and vocabulary.templates else None
    shape = chat.probes().shape if chat else MessageShape()
    usual = _with_ids([read_message(message, shape.part_separator) for message in messages], shape)
    last = usual[-1]
    if last["role"] == "assistant" and ("tool_calls" in last or "content" not in _fields(messages[-1])):
        raise SafeDecodeError(
            "the last message is the assistant's, and has a tool call or no text, so it cannot be continued: "
            "add the tool's result, or the user's next turn"
        )
    if chat is None:
        return usual
    probes = chat.probes(with_tools=any("tool_calls" in message for message in usual))
    return [probes.shape.adapt(chat.with_calls_as_text(message)) for message in _all_shown(usual, probes)]


def read_message(message: object, part_separator: str = "\n") -> dict[str, Any]:
    """One message in the usual shape: text as a string, `reasoning_content`, and each call's arguments as a dict."""
    fields = _fields(message)
    if legacy := fields.pop("function_call", None):
        fields["tool_calls"] = [legacy]
    is_empty = fields.get("role") != "assistant" and "content" not in fields
    if not isinstance(fields.get("role"), str) or is_empty or len(fields) == 1:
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
    return fields | {"tool_calls": [_read_call(call) for call in calls]} if calls else fields


def _fields(value: Any) -> dict[str, Any]:
    """Clients set what a message lacks to None, and templates only ask whether it is there."""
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
    """None for a picture, a sound or a tool's own data."""
    key = _TEXT_TYPES.get(str(part.get("type"))) if isinstance(part, dict) else None
    if key and not isinstance(part.get(key), str):
        raise SafeDecodeError(f"a part of the type {part['type']!r} needs a string under {key!r}, got {part!r:.80}")
    return part[key] if key else None


def _read_call(call: object) -> dict[str, Any]:
    fields = _fields(call)
    function = _fields(fields.get("function", fields))
    name, arguments = function.get("name"), function.get("arguments") or {}
    if not isinstance(name, str):
        raise SafeDecodeError(f"a tool call needs a 'function' with a 'name', got {call!r:.80}")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise SafeDecodeError(
            f"the arguments of a call of {name!r} are not JSON ({error}): {arguments!r:.80}"
        ) from None
    if not isinstance(arguments, Mapping):
        raise SafeDecodeError(f"the arguments of a call of {name!r} must be a JSON object, got {arguments!r:.80}")
    return tool_call(str(fields.get("id", "")), name, dict(arguments))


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


def _all_shown(messages: list[dict[str, Any]], probes: Probes) -> list[dict[str, Any]]:
    """Templates pass over what they do not know, so look for each message in the rendering."""
    if not probes.knows_developer:
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    dropped = _dropped(messages, probes)
    for has_system in (True, False):
        if dropped is None or any(messages[at]["role"] in _INSTRUCTING for at in dropped):
            moved = _with_one_system_turn(messages, has_system=has_system)
            if (still_dropped := _dropped(moved, probes)) is not None:
                messages, dropped = moved, still_dropped
    shown_roles = {message["role"] for at, message in enumerate(messages) if at not in (dropped or ())}
    for at in dropped or ():
        role, has_calls = messages[at]["role"], "tool_calls" in messages[at]
        what = "a tool call" if has_calls else f"a message with the role {role!r}"
        complaint = f"the model's chat template leaves out {what}: {messages[at]!r:.120}"
        if has_calls or role not in shown_roles or at == len(messages) - 1:
            raise SafeDecodeError(complaint)
        warnings.warn(complaint, stacklevel=2)  # some templates shorten the history on purpose
    return messages


def _dropped(messages: Sequence[Message], probes: Probes) -> list[int] | None:
    """The messages whose text, or one of whose calls, the template leaves out. None if it refuses them."""
    stand_ins, words = [], []
    for at, message in enumerate(messages):
        calls = message.get("tool_calls", ()) if probes.renders_calls else ()
        own = [f"Probe{at}Call{index}Value" for index in range(len(calls))] or [f"Probe{at}Text"]
        probed = [
            tool_call(call["id"], call["function"]["name"], {KEY: word}) for call, word in zip(calls, own, strict=False)
        ]
        is_text = isinstance(message["content"], str | list) and bool(message["content"])
        stand_ins.append({**message, **({"tool_calls": probed} if calls else {"content": own[0]} if is_text else {})})
        words.append(own if calls or is_text else [])
    has_tools = any("tool_calls" in message for message in messages)
    text = probes.render(stand_ins, **({"tools": TOOLS} if has_tools else {}))
    return [at for at, own in enumerate(words) if not all(word in text for word in own)] if text else None


def _with_one_system_turn(messages: list[dict[str, Any]], *, has_system: bool) -> list[dict[str, Any]]:
    """Instructions that come first are joined. Any others are given in the user's turn, as Gemma's template does."""
    joined: list[dict[str, Any]] = []
    was_instruction = False
    for message in messages:
        is_instruction = message["role"] in _INSTRUCTING
        if is_instruction:
            is_first = has_system and all(each["role"] == "system" for each in joined)
            message = {**message, "role": "system" if is_first else "user"}
        if joined and joined[-1]["role"] == message["role"] and (is_instruction or was_instruction):
            joined[-1] = {**joined[-1], "content": _joined(joined[-1]["content"], message["content"])}
        else:
            joined.append(message)
        was_instruction = is_instruction
    return joined


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in (first, second))
    return [*itertools.chain(*lists)]
