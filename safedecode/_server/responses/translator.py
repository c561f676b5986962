"""`/v1/responses`."""

import time
import uuid
from collections.abc import Iterator
from typing import Literal

from safedecode._api.turn_events import CallMade, ReasoningDelta, TextDelta, TurnEnd, TurnEvent
from ..fields import AnyObject, TopCount, limit_keywords, read_fields, read_order, schema_keywords, tool_keywords
from ..json_objects import Json, JsonObject
from ..logprobs import token_entries
from ..reasoning import ConversationFields, read_reasoning, read_verbosity, template_keywords
from ..refusals import OVERFLOW, Refusal
from ..reports import Usage, report_of, warn_client
from ..samplers import Count
from ..served import Served
from ..store import StoredResponse
from ..translator import Submission, Translator
from .items import ends_with_whole_answer, messages_of, read_items
from .output import OutputItems
from .tools import ResponseTools, read_tool_choice

_READ_APART = ("input", "instructions", "previous_response_id", "tools", "tool_choice")
_WHY_INCOMPLETE = {"cut": "max_output_tokens", "withheld": "content_filter"}
# A response repeats these fields of its request, and has these values for any that was left out.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


class ResponsesFields(ConversationFields, total=False):
    max_output_tokens: Count
    parallel_tool_calls: bool
    text: AnyObject
    include: list[str]
    top_logprobs: TopCount
    truncation: Literal["auto", "disabled"]
    store: bool


class ResponsesTranslator(Translator):
    def __init__(self, body: Json, served: Served) -> None:
        super().__init__(body, served)
        root = JsonObject(body, "")
        fields = read_fields(body, ResponsesFields, *_READ_APART)
        items = read_items(root, served.responses)
        messages = messages_of(root.optional("instructions", str), items)
        wishes = read_reasoning(fields)
        self._tools = ResponseTools(root.children("tools"))
        keywords = {
            **limit_keywords(fields, "max_output_tokens"),
            **_format_keywords(root.child("text").child("format"), messages),
            **_logprob_keywords(fields),
            **tool_keywords(self._tools.functions, read_tool_choice(root), fields.get("parallel_tool_calls")),
            **template_keywords(fields, wishes, read_verbosity(root.child("text")), served.vocabulary),
        }
        if ends_with_whole_answer(items):
            keywords["chat_template_kwargs"] |= {"continue_final_message": False, "add_generation_prompt": True}
        if fields.get("truncation") == "auto" or body.get("context_management"):
            warn_client("this server never shortens a conversation: one that outgrows the context is an error")
        order = read_order(served, fields, keywords)
        self.submission = Submission(prompts=[messages], order=order, streams=fields.get("stream", False))
        self._hides_reasoning = wishes.is_hidden
        self._inputs = [item.members for item in items]
        self._output = OutputItems()
        self._response = _new_response(body, served.name)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield self._output.frame("response.created", response=self._response)
        yield self.ping()

    def frames(self, choice: int, event: TurnEvent) -> Iterator[str]:
        match event:
            case ReasoningDelta(text) if not self._hides_reasoning:
                yield from self._output.add_text("reasoning_text", text)
            case TextDelta(text):
                yield from self._output.add_text("output_text", text)
            case CallMade(call):
                yield from self._output.add_call(self._tools.call_item(call))
            case TurnEnd():
                yield from self._end_output(event)
                yield self._end_response(event)

    def ping(self) -> str:
        """Codex resets its timer only on an event, so a comment would not do."""
        return self._output.frame("response.in_progress", response=self._response)

    def failure(self, refusal: Refusal) -> Iterator[str]:
        error = refusal.for_openai()["error"]
        error["code"] = error["code"] or ("server_error" if refusal.status == 500 else "invalid_prompt")
        # Some clients read an error's members from the event itself, and others from its `error`.
        yield self._output.frame(
            "error", code=error["code"], message=error["message"], param=error["param"], error=error
        )
        yield self._output.frame("response.failed", response=self._response | {"status": "failed", "error": error})

    def streams_refusal(self, refusal: Refusal) -> bool:
        """Codex knows an overflow only in `response.failed`, which is where OpenAI puts it."""
        return refusal.code == OVERFLOW

    def body(self) -> Json:
        return self._response

    def _end_output(self, end: TurnEnd) -> Iterator[str]:
        output = self._output
        if end.reason == "answered" and not any(item["type"] == "message" for item in output.items):
            yield from output.add_text("output_text", "")
        if output.open_part and "logprobs" in output.open_part:
            output.open_part["logprobs"] = token_entries(end.answer.reply)
        yield from output.close("incomplete" if end.reason == "cut" else "completed")
        if end.refusal:
            yield from output.add_text("refusal", end.refusal)
            yield from output.close()

    def _end_response(self, end: TurnEnd) -> str:
        response = self._response
        response["output"] = self._output.items
        response["usage"] = _usage(Usage.of([end]))
        response["safedecode"] = report_of(end.answer.result, self._warnings)
        if end.reason in _WHY_INCOMPLETE:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": _WHY_INCOMPLETE[end.reason]}
        else:
            response["status"] = "completed"
            response["completed_at"] = int(time.time())
        if response["store"]:
            self._served.responses.add(StoredResponse(response, self._inputs))
        return self._output.frame(f"response.{response['status']}", response=response)


def _new_response(body: Json, model: str) -> Json:
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        **_REPEATED,
        **{name: body[name] for name in _REPEATED if body.get(name) is not None},
    }


def _format_keywords(form: JsonObject, messages: list[Json]) -> Json:
    kind = form.one_of("type", "text", "json_object", "json_schema", default=None if form.members else "text")
    if kind == "text":
        return {}
    if kind == "json_object":
        return schema_keywords(form.path, {"type": kind}, messages)
    named: Json = {"schema": form.required("schema", dict)}
    if description := form.optional("description", str):
        named["description"] = description
    return schema_keywords(form.path, {"type": kind, "json_schema": named}, messages)


def _logprob_keywords(fields: Json) -> Json:
    if fields.get("top_logprobs") or "message.output_text.logprobs" in fields.get("include", ()):
        return {"logprobs": True, "top_logprobs": fields.get("top_logprobs", 0)}
    return {}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
