"""The assistant's turns in a row of a log, in whichever shape a server, a batch or a data set wrote it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from safedecode._base import SafeDecodeError
from safedecode._policy.checks import refuse
from .input_rows import content_text, read_conversation

_REPLY_KEYS = ("reply", "text", "completion", "response", "choices", "message")
_SHAPES = (
    f"a row needs 'prompt', 'messages' or 'request', with a reply under one of {', '.join(map(repr, _REPLY_KEYS))} "
    "or among its messages; or else 'conversations', as in ShareGPT"
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class LoggedTurn(NamedTuple):
    prompt: Any  # a text, or the messages before it
    reply: str  # with its reasoning and its calls
    is_last: bool
    is_truncated: bool


def read_turns(row: Mapping[str, Any]) -> list[LoggedTurn]:
    request = _body(row.get("request", row))
    if isinstance(shared := row.get("conversations"), list):
        roles = (_SHAREGPT_ROLES.get(each["from"], each["from"]) for each in shared)
        messages = [{"role": role, "content": each["value"]} for role, each in zip(roles, shared, strict=True)]
        request = {"messages": messages}
    is_asked = isinstance(request, dict) and request.keys() & {"prompt", "messages"}
    prompt: Any = read_conversation(request) if is_asked else ""
    replies = list(_replies(row))
    history = prompt if isinstance(prompt, list) else []
    earlier = [at for at, message in enumerate(history) if message["role"] == "assistant"]
    if replies and earlier[-1:] == [len(prompt) - 1]:  # a prefill, which the reply continues
        earlier.pop()
    ends = [not replies and at == len(prompt) - 1 for at in earlier]
    turns = [
        LoggedTurn(prompt[:at], _written(prompt[at]), is_last, is_last and _is_truncated(row))
        for at, is_last in zip(earlier, ends, strict=True)
    ]
    if not (turns or replies) or not (is_asked or row.keys() & {"response", "choices"}):
        raise SafeDecodeError(_SHAPES)
    return turns + [LoggedTurn(prompt, reply, True, is_truncated) for reply, is_truncated in replies]


def _body(value: Any) -> Any:
    """A log may keep a request or a response in an envelope, and as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed = json.loads(value)
            value = parsed if isinstance(parsed, dict) and parsed.keys() & {"choices", "messages", "prompt"} else value
    return _body(value["body"]) if isinstance(value, dict) and isinstance(value.get("body"), dict | str) else value


def _replies(row: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    key = next((key for key in _REPLY_KEYS if row.get(key) is not None), None)
    value: Any = key and (_body(row[key]) if key == "response" else row[key])
    if isinstance(value, str):
        yield value, _is_truncated(row)
    elif isinstance(value, dict) and value.keys() & {"content", "tool_calls"}:
        yield _written(value), _is_truncated(row) or _is_truncated(value)
    elif key:
        choices = value if key == "choices" else [value]
        found = [each for choice in choices if isinstance(choice, dict) for each in _replies(choice)]
        yield from found or refuse(key, "text, a message or a response with choices", value)


def _written(message: Mapping[str, Any]) -> str:
    """Much as a model wrote it. Arguments stay as they were logged, since those of a loop are often cut."""
    reasoning = next(filter(None, map(message.get, ("reasoning_content", "reasoning", "thinking"))), None)
    parts = [f"<think>\n{reasoning}\n</think>\n" if reasoning else "", content_text(message.get("content"))]
    for call in message.get("tool_calls") or filter(None, [message.get("function_call")]):
        function = call.get("function", call)
        name, given = json.dumps(function.get("name")), function.get("arguments", {})
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        ending = "}\n</tool_call>" if arguments.rstrip().endswith("}") else ""
        parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {arguments}{ending}')
    return "\n".join(filter(None, parts))


def _is_truncated(row: Mapping[str, Any]) -> bool:
    """As batch and OpenAI, Anthropic or Ollama say it."""
    reasons = (str(row.get(key)).lower() for key in ("finish_reason", "stop_reason", "done_reason"))
    return row.get("truncated") is True or any(reason in ("length", "max_tokens") for reason in reasons)
