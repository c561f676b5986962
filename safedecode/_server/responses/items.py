"""A request's input items, and the earlier ones that it refers to, as the messages of a chat."""

from ..fields import image_part
from ..json_objects import Json, JsonObject
from ..refusals import Refusal
from ..store import ResponseStore
from .tools import read_call

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_GONE = "is not among the recent responses that this server keeps: send the whole conversation"


def read_items(root: JsonObject, store: ResponseStore) -> list[JsonObject]:
    """Returns the whole conversation: that of `previous_response_id`, and then the input."""
    items = []
    if previous_id := root.optional("previous_response_id", str):
        previous = store.get(previous_id)
        if previous is None:
            message = f"previous_response_id {_GONE}"
            raise Refusal(400, message, code="previous_response_not_found", param="previous_response_id")
        items = [JsonObject(item, "previous_response_id") for item in (*previous.inputs, *previous.response["output"])]
    if isinstance(text := root.members.get("input"), str):
        items.append(JsonObject({"role": "user", "content": text}, "input"))
    else:
        referred = set[str]()
        items += [_resolved(item, store, referred) for item in root.children("input")]
    if not items:
        root.refuse("input", "a text or a list of items")
    return items


def messages_of(instructions: str | None, items: list[JsonObject]) -> list[Json]:
    """Joins the items of each of the assistant's turns into one message."""
    messages: list[Json] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    for item in items:
        kind = item.one_of("type", "message", "reasoning", *_CALLS, *_OUTPUTS, default="message")
        if kind == "message":
            _add_message(messages, item)
        elif kind == "reasoning":
            parts = item.children("content") or item.children("summary")
            thoughts = [{"type": "thinking", "thinking": part.required("text", str)} for part in parts]
            _open_turn(messages)["content"] += thoughts
        elif kind in _CALLS:
            _open_turn(messages).setdefault("tool_calls", []).append(read_call(item))
        else:
            call_id = item.required("call_id", str)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(item, "output")})
    return messages


def ends_with_whole_answer(items: list[JsonObject]) -> bool:
    """Whether a new turn follows the assistant's last message. One that is marked as unfinished is continued."""
    last = items[-1].members
    return last.get("role") == "assistant" and last.get("status") not in ("incomplete", "in_progress")


def _resolved(item: JsonObject, store: ResponseStore, referred: set[str]) -> JsonObject:
    """Returns the item that a reference names. Each may be named once, or a short body could fill the memory."""
    is_bare_id = "id" in item.members and item.members.get("type") is None and "role" not in item.members
    if not (is_bare_id or item.members.get("type") == "item_reference"):
        return item
    item_id = item.required("id", str)
    if item_id in referred:
        item.refuse("id", "that of an item which has not been referred to yet")
    referred.add(item_id)
    found = store.output_item(item_id)
    if found is None:
        raise Refusal(400, f"{item.path} refers to an item that {_GONE}", param=item.path)
    return JsonObject(found, item.path)


def _add_message(messages: list[Json], item: JsonObject) -> None:
    role = item.one_of("role", "user", "assistant", "system", "developer")
    parts = _parts(item, "content")
    if role != "assistant":
        messages.append({"role": role, "content": parts})
    elif all(part["type"] == "text" for part in parts):
        _open_turn(messages)["content"] += parts
    else:
        item.refuse("content", "text, since the message is the assistant's")


def _open_turn(messages: list[Json]) -> Json:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(item: JsonObject, key: str) -> list[Json]:
    return [_read_part(part) for part in item.parts(key, "input_text")]


def _read_part(part: JsonObject) -> Json:
    kind = part.one_of("type", "input_text", "output_text", "text", "refusal", "input_image")
    if kind == "input_image":
        return image_part(part, "image_url")
    return {"type": "text", "text": part.required("refusal" if kind == "refusal" else "text", str)}
