"""`/v1/messages`."""

import uuid
from collections.abc import Iterator
from typing import Any

from safedecode._api.turn_events import CallMade, ReasoningDelta, TextDelta, TurnEnd, TurnEvent
from safedecode._tools import ToolCall
from ..fields import AnyObject, StopTextsField, limit_keywords, read_fields, read_order, schema_keywords, stop_keywords
from ..json_objects import Json, JsonObject
from ..reasoning import ConversationFields, read_effort, read_reasoning, template_keywords
from ..refusals import Refusal
from ..reports import Usage, arguments_text, report_of, warn_client
from ..samplers import Count
from ..served import Served
from ..translator import Submission, Translator, named_frame
from .blocks import read_conversation, signature_of
from .tools import read_tools

_STOP_REASONS = {"answered": "end_turn", "called": "tool_use", "withheld": "refusal", "cut": "max_tokens"}


class MessagesFields(ConversationFields, total=False):
    max_tokens: Count
    stop_sequences: StopTextsField
    output_config: AnyObject
    output_format: AnyObject  # an earlier place of `output_config.format`


class MessagesTranslator(Translator):
    def __init__(self, body: Json, served: Served) -> None:
        super().__init__(body, served)
        root = JsonObject(body, "")
        _refuse_thread(body)
        fields = read_fields(body, MessagesFields, "messages", "system", "tools", "tool_choice")
        messages = read_conversation(root)
        wishes = read_reasoning(fields, read_effort(root.child("output_config")))
        keywords = {
            **limit_keywords(fields, "max_tokens"),
            **stop_keywords(fields, "stop_sequences"),
            **_format_keywords(root, messages),
            **read_tools(root),
            **template_keywords(fields, wishes, None, served.vocabulary),
        }
        if body.get("context_management"):
            warn_client("context_management has no effect, since this server never shortens a conversation")
        order = read_order(served, fields, keywords)
        self.submission = Submission(prompts=[messages], order=order, streams=fields.get("stream", False))
        self._hides_reasoning = wishes.is_hidden
        self._hidden = ""  # the reasoning of the open block
        self._open_block: Json | None = None
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": served.name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield _frame("message_start", message=self._message | {"usage": _usage(Usage(prompt_tokens, 0, 0, 0))})

    def frames(self, choice: int, event: TurnEvent) -> Iterator[str]:
        match event:
            case ReasoningDelta(text):
                yield from self._add_reasoning(text)
            case TextDelta(text):
                yield from self._enter({"type": "text", "text": ""})
                yield self._extend("text", text)
            case CallMade(call):
                yield from self._add_call(call)
            case TurnEnd():
                yield from self._end(event)

    def ping(self) -> str:
        return _frame("ping")

    def failure(self, refusal: Refusal) -> Iterator[str]:
        yield named_frame(refusal.for_anthropic())

    def body(self) -> Json:
        return self._message

    def _add_reasoning(self, text: str) -> Iterator[str]:
        yield from self._enter({"type": "thinking", "thinking": "", "signature": ""})
        if self._hides_reasoning:
            self._hidden += text
        else:
            yield self._extend("thinking", text)

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        yield from self._enter({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = call.arguments
        yield self._delta({"type": "input_json_delta", "partial_json": arguments_text(call)})
        yield from self._close()

    def _enter(self, empty: Json) -> Iterator[str]:
        """Opens the block, unless one of its type is open."""
        if self._open_block and self._open_block["type"] == empty["type"]:
            return
        yield from self._close()
        self._open_block = empty
        self._blocks.append(empty)
        yield _frame("content_block_start", index=len(self._blocks) - 1, content_block=empty)

    def _extend(self, key: str, text: str) -> str:
        self._blocks[-1][key] += text
        return self._delta({"type": f"{key}_delta", key: text})

    def _delta(self, delta: Json) -> str:
        return _frame("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _close(self) -> Iterator[str]:
        if self._open_block is None:
            return
        if self._open_block["type"] == "thinking":
            yield self._extend("signature", signature_of(self._hidden))
            self._hidden = ""
        self._open_block = None
        yield _frame("content_block_stop", index=len(self._blocks) - 1)

    def _end(self, end: TurnEnd) -> Iterator[str]:
        yield from self._close()
        reason = self._stop_reason(end)
        stop: Json = {"stop_reason": reason, "stop_sequence": None, "stop_details": None}
        if reason == "stop_sequence":
            stop["stop_sequence"] = end.answer.stop_text
        if end.refusal:
            stop["stop_details"] = {"type": "refusal", "category": None, "explanation": end.refusal}
        closing = {"usage": _usage(Usage.of([end])), "safedecode": report_of(end.answer.result, self._warnings)}
        self._message |= stop | closing
        yield _frame("message_delta", delta=stop, **closing)
        yield _frame("message_stop")

    def _stop_reason(self, end: TurnEnd) -> str:
        reply = end.answer.reply
        if end.reason == "answered" and end.answer.result.valid is False:
            return "schema_enforcement_failed"
        if end.reason == "answered" and end.answer.stop_text:
            return "stop_sequence"
        if end.reason == "cut" and reply.prompt_tokens + len(reply.ids) == self._served.host.context_length:
            return "model_context_window_exceeded"
        return _STOP_REASONS[end.reason]


def _refuse_thread(body: Json) -> None:
    """Refuses to hold a conversation. On this code, Anthropic's tool runner sends all of it with each turn."""
    if body.get("thread"):
        details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        raise Refusal(400, "thread cannot be honoured: send the whole conversation each time", details=details)


def _format_keywords(root: JsonObject, messages: list[Json]) -> Json:
    for form in (root.child("output_config").child("format"), root.child("output_format")):
        if form.members:
            form.one_of("type", "json_schema")
            return schema_keywords(form.path, form.required("schema", dict), messages)
    return {}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


def _frame(kind: str, **members: Any) -> str:
    return named_frame({"type": kind, **members})
