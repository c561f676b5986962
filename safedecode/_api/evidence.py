"""`source=`: the text in which a reply's values must be found, and where each of them stands in it."""

import json
from decimal import Decimal
from typing import Any

from safedecode._chat.messages import read_message
from safedecode._core import Outcome
from safedecode._values import Conventions, Evidence, find_evidence


def source_text(source: str | bool | None, prompt: Any) -> str | None:
    """Returns the text that the option names. `True` is the user's and the tools' messages, joined."""
    if isinstance(source, str):
        return source
    if not source:
        return None
    return "\n\n".join(texts_of(prompt, ("user", "tool")))


def texts_of(prompt: Any, roles: tuple[str, ...]) -> list[str]:
    """Returns the texts of the messages that have these roles. A string is all one text."""
    if isinstance(prompt, str):
        return [prompt]
    texts = []
    for message in map(read_message, prompt):
        if message["role"] in roles:
            texts += _texts_in(message["content"])
    return texts


def evidence_of(outcome: Outcome, source: str, conventions: Conventions) -> Evidence:
    """Seeks the values of a reply's document or calls, under the pointers that its changes have."""
    guide = outcome.sequence.guide
    data: object = None
    if guide and guide.calls:
        data = [{"arguments": call["function"]["arguments"]} for call in guide.message("")["tool_calls"]]
    elif outcome.guide.documents:
        data = _data_of(outcome.guide.documents[0].text, is_bare=outcome.guide.documents[0].bare)
    return find_evidence(data, source, conventions)


def _data_of(text: str, *, is_bare: bool) -> object:
    if is_bare:
        return text
    try:
        return json.loads(text, parse_float=Decimal, parse_int=Decimal)
    except (ValueError, RecursionError):  # the reply is invalid, and says so
        return None


def _texts_in(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        return [json.dumps(content, ensure_ascii=False, default=str)]
    return [part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)]
