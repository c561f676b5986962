"""A response's output items, and the events that open, extend and close each of them."""

import itertools
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from ..json_objects import Json
from ..translator import named_frame

PartKind = Literal["reasoning_text", "output_text", "refusal"]
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# For each kind of call: the member that holds its text, and the name of that text's events.
_CALL_TEXTS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class OutputItems:
    """An item of text has one part, and stays open until something of another kind follows."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.open_part: Json | None = None
        self._numbers = itertools.count()

    def frame(self, kind: str, **members: Any) -> str:
        return named_frame({"type": kind, "sequence_number": next(self._numbers), **members})

    def add_text(self, kind: PartKind, text: str) -> Iterator[str]:
        if self.open_part is None or self.open_part["type"] != kind:
            yield from self.close()
            yield from self._open(kind)
        assert self.open_part is not None
        self.open_part[_text_key(kind)] += text
        yield self._text_frame(self.open_part, "delta", delta=text)

    def add_call(self, call: Json) -> Iterator[str]:
        yield from self.close()
        key, name = _CALL_TEXTS[call["type"]]
        yield self._begin_item(call | {key: ""})
        self.items[-1][key] = call[key]
        yield self.frame(f"response.{name}.delta", **self._place, delta=call[key])
        yield self.frame(f"response.{name}.done", **self._place, name=call["name"], **{key: call[key]})
        yield self._end_item("completed")

    def close(self, status: str = "completed") -> Iterator[str]:
        part = self.open_part
        if part is None:
            return
        self.open_part = None
        key = _text_key(part["type"])
        yield self._text_frame(part, "done", **{key: part[key]})
        yield self._part_frame(part, "done")
        yield self._end_item(status)

    def _open(self, kind: PartKind) -> Iterator[str]:
        if kind == "reasoning_text":
            yield self._begin_item({"type": "reasoning", "summary": [], "content": []})
        else:
            yield self._begin_item({"type": "message", "role": "assistant", "content": []})
        part: Json = {"type": kind, _text_key(kind): ""}
        if kind == "output_text":
            part |= {"annotations": [], "logprobs": []}
        self.items[-1]["content"].append(part)
        self.open_part = part
        yield self._part_frame(part, "added")

    @property
    def _place(self) -> Json:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}

    def _begin_item(self, members: Json) -> str:
        item = {"id": f"{_ID_PREFIXES[members['type']]}_{uuid.uuid4().hex}", **members, "status": "in_progress"}
        self.items.append(item)
        return self.frame("response.output_item.added", output_index=len(self.items) - 1, item=item)

    def _end_item(self, status: str) -> str:
        self.items[-1]["status"] = status
        return self.frame("response.output_item.done", output_index=len(self.items) - 1, item=self.items[-1])

    def _part_frame(self, part: Json, step: str) -> str:
        return self.frame(f"response.content_part.{step}", **self._place, content_index=0, part=part)

    def _text_frame(self, part: Json, step: str, **members: Any) -> str:
        if "logprobs" in part:
            members["logprobs"] = part["logprobs"]
        return self.frame(f"response.{part['type']}.{step}", **self._place, content_index=0, **members)


def _text_key(kind: str) -> str:
    return "refusal" if kind == "refusal" else "text"
