"""The assistant's turn as a message, in the shape that its chat template takes."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple


class MessageShape(NamedTuple):
    """Where a template wants something other than transformers' usual message."""

    id_holds_name: bool = False  # as in `functions.get_weather:0`, and the name itself is not rendered
    null_content: bool = False
    arguments_as_text: bool = False


def named_id(name: str, index: int) -> str:
    return f"functions.{name}:{index}"


def assistant_message(
    content: str, calls: Sequence[tuple[str, dict[str, Any], str]], shape: MessageShape
) -> dict[str, Any]:
    """Each call is a name, its arguments as JSON data, and an id."""
    entries = [
        {
            "id": named_id(name, index) if shape.id_holds_name else id_,
            "type": "function",
            "function": {
                "name": name,
                "arguments": json.dumps(arguments, ensure_ascii=False) if shape.arguments_as_text else arguments,
            },
        }
        for index, (name, arguments, id_) in enumerate(calls)
    ]
    if not entries:
        return {"role": "assistant", "content": content}
    return {"role": "assistant", "content": content or (None if shape.null_content else ""), "tool_calls": entries}
