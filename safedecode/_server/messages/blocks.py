"""A conversation of content blocks, as the messages of a chat."""

import base64
import contextlib

from ..fields import image_part
from ..json_objects import Json, JsonObject
from ..reports import warn_client

# Claude Code begins its system prompt with this block. It changes with each request, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE_PREFIX = "safedecode:"


def read_conversation(root: JsonObject) -> list[Json]:
    given = root.children("messages")
    if not given:
        root.refuse("messages", "a list of objects")
    messages = _system_messages(root, "system")
    for message in given:
        role = message.one_of("role", "user", "assistant", "system")
        if role == "system":
            messages += _system_messages(message, "content")
        elif role == "user":
            messages += _user_messages(message)
        else:
            messages.append(_assistant_message(message))
    return messages


def signature_of(hidden_reasoning: str) -> str:
    """Returns a thinking block's signature. Clients send it back, so it carries any reasoning that they do not see."""
    return _SIGNATURE_PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def _reasoning_in(block: JsonObject) -> str:
    shown = block.required("thinking", str)
    signature = block.optional("signature", str) or ""
    if not shown and signature.startswith(_SIGNATURE_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
        block.refuse("signature", "as the server gave it")
    return shown


def _system_messages(owner: JsonObject, key: str) -> list[Json]:
    texts = []
    for block in owner.parts(key, "text"):
        block.one_of("type", "text")
        text = block.required("text", str)
        if text.startswith(_BILLING_HEADER):
            text = text.partition("\n")[2]
        texts.append(text)
    if not any(texts):
        return []
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}]


def _user_messages(message: JsonObject) -> list[Json]:
    """Returns a message for each tool's result, and then one for whatever the user adds."""
    results = []
    parts = []
    for block in message.parts("content", "text"):
        if block.members.get("type") == "tool_result":
            results.append(_tool_message(block))
        else:
            parts.append(_read_part(block))
    if results and not parts:
        return results
    return [*results, {"role": "user", "content": parts}]


def _tool_message(block: JsonObject) -> Json:
    parts = [_read_part(part) for part in block.parts("content", "text")]
    if block.optional("is_error", bool):  # templates have no place for the flag
        parts.insert(0, {"type": "text", "text": "The tool failed: "})
    return {"role": "tool", "tool_call_id": block.required("tool_use_id", str), "content": parts}


def _read_part(block: JsonObject) -> Json:
    kind = block.one_of("type", "text", "image", "document", "tool_reference")
    if kind == "text":
        return {"type": "text", "text": block.required("text", str)}
    if kind == "tool_reference":  # what a search for tools found; the model is shown deferred tools all along
        return {"type": "text", "text": f"The tool {block.required('tool_name', str)} is available."}
    source = block.child("source")
    if kind == "document":
        source.one_of("type", "text")
        texts = [block.optional("title", str), block.optional("context", str), source.required("data", str)]
        return {"type": "text", "text": "\n\n".join(filter(None, texts))}
    if source.one_of("type", "base64", "url") == "url":
        return image_part(source, "url")
    media_type = source.one_of("media_type", "image/png", "image/jpeg", "image/gif", "image/webp")
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{source.required('data', str)}"}}


def _assistant_message(message: JsonObject) -> Json:
    texts = []
    thoughts = []
    calls = []
    for block in message.parts("content", "text"):
        kind = block.one_of("type", "text", "thinking", "redacted_thinking", "tool_use")
        if kind == "text":
            texts.append(block.required("text", str))
        elif kind == "thinking":
            thoughts.append(_reasoning_in(block))
        elif kind == "tool_use":
            function = {"name": block.required("name", str), "arguments": block.required("input", dict)}
            calls.append({"id": block.required("id", str), "function": function})
        else:
            warn_client("a redacted_thinking block was left out, since only Anthropic's models can read it")
    return {"role": "assistant", "content": texts, "reasoning_content": "\n".join(thoughts), "tool_calls": calls}
