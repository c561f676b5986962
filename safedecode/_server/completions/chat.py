"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from safedecode._api.answering import Answer
from safedecode._api.turn_events import CallMade, ReasoningDelta, TextDelta, TurnEnd, TurnEvent
from safedecode._base import PolicyError
from safedecode._chat import ChatFormat
from safedecode._policy.checks import wanted
from ..fields import image_part, read_fields, read_order, tool_keywords
from ..json_objects import Json, JsonObject
from ..logprobs import token_entries
from ..reasoning import ConversationFields, read_reasoning, read_verbosity, template_keywords
from ..reports import function_call
from ..served import Served
from ..translator import Submission
from .choices import ChoiceFields, ChoicesTranslator, choice_keywords

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class ChatFields(ConversationFields, ChoiceFields, total=False):
    tools: Annotated[list[dict[str, Any]], wanted("a list of objects")]
    tool_choice: Annotated[str | dict[str, Any], wanted("a word or an object")]
    parallel_tool_calls: bool
    reasoning_format: Literal["auto", "deepseek", "parsed", "none", "raw", "hidden"]
    verbosity: str
    add_generation_prompt: bool
    continue_final_message: bool


class ChatTranslator(ChoicesTranslator):
    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: Json, served: Served) -> None:
        super().__init__(body, served)
        root = JsonObject(body, "")
        fields = read_fields(body, ChatFields, "messages")
        messages = _read_messages(root)
        wishes = read_reasoning(fields)
        keywords = {
            **choice_keywords(fields, messages),
            **tool_keywords(fields.get("tools", []), fields.get("tool_choice"), fields.get("parallel_tool_calls")),
            **template_keywords(fields, wishes, read_verbosity(root), served.vocabulary),
        }
        keywords["chat_template_kwargs"] |= _turn_switches(fields, messages)
        self.submission = Submission(
            prompts=[messages],
            order=read_order(served, fields, keywords),
            streams=fields.get("stream", False),
            n=fields.get("n", 1),
        )
        self._hides_reasoning = wishes.is_hidden or fields.get("reasoning_format") == "hidden"
        self._inlines_reasoning = fields.get("reasoning_format") in ("none", "raw")
        self._messages: list[Json] = [{"role": "assistant", "content": ""} for _ in range(self._count)]
        self._reasoning_choices = set[int]()  # those whose content ends in open reasoning

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for choice, message in enumerate(self._messages):
            yield self._piece_frame(choice, {"delta": message})

    def _pieces(self, choice: int, event: TurnEvent) -> Iterator[Json]:
        if isinstance(event, ReasoningDelta) and self._hides_reasoning:
            return
        if self._inlines_reasoning and (marker := self._marker_before(choice, event)):
            yield self._add_text(choice, "content", marker)
        match event:
            case ReasoningDelta(text):
                yield self._add_text(choice, "content" if self._inlines_reasoning else "reasoning_content", text)
            case TextDelta(text):
                yield self._add_text(choice, "content", text)
            case CallMade(call):
                calls = self._messages[choice].setdefault("tool_calls", [])
                calls.append(function_call(call))
                yield {"delta": {"tool_calls": [{"index": len(calls) - 1, **calls[-1]}]}}
            case TurnEnd(refusal=refusal) if refusal:
                yield self._add_text(choice, "refusal", refusal)

    def _marker_before(self, choice: int, event: TurnEvent) -> str:
        """Returns the marker that opens or closes reasoning in the content, if the event does either."""
        is_reasoning = isinstance(event, ReasoningDelta)
        is_cut = isinstance(event, TurnEnd) and event.reason == "cut"
        if is_reasoning == (choice in self._reasoning_choices) or is_cut:
            return ""
        self._reasoning_choices ^= {choice}
        opener, closer = ChatFormat.of(self._served.vocabulary).reasoning_markers
        return opener if is_reasoning else closer

    def _add_text(self, choice: int, key: str, text: str) -> Json:
        message = self._messages[choice]
        message[key] = message.get(key, "") + text
        return {"delta": {key: text}}

    def _content(self, choice: int) -> tuple[Json, Json]:
        message = self._messages[choice]
        if not message["content"] and ("tool_calls" in message or "refusal" in message):
            message["content"] = None
        return {"message": message}, {"delta": {}}

    def _logprobs(self, choice: int, answer: Answer) -> Json:
        return {"content": token_entries(answer.reply)}


def _read_messages(root: JsonObject) -> list[Json]:
    """Checks the messages as far as the library does not: it would open whatever a part names."""
    messages = root.children("messages")
    if not messages:
        root.refuse("messages", "a list of objects")
    return [message.members | _read_content(message) for message in messages]


def _read_content(message: JsonObject) -> Json:
    content = message.members.get("content")
    if isinstance(content, str | None):
        return {}
    if not isinstance(content, list):
        message.refuse("content", "a text or a list of parts")
    return {"content": [_read_part(part, f"{message.path}.content[{at}]") for at, part in enumerate(content)]}


def _read_part(given: object, path: str) -> object:
    if isinstance(given, str):
        return given
    part = JsonObject(given, path)
    kind = part.members.get("type")
    if kind in _TEXT_PARTS:
        return given
    if kind != "image_url":
        part.refuse("type", "text or image_url")
    if isinstance(part.members.get("image_url"), dict):
        return image_part(part.child("image_url"), "url")
    return image_part(part, "image_url")


def _turn_switches(fields: Json, messages: list[Json]) -> Json:
    """Returns the template's switches, where a client says whether the last message goes on or a new turn opens."""
    continues = fields.get("continue_final_message")
    opens = fields.get("add_generation_prompt")
    if continues and opens:
        raise PolicyError("continue_final_message and add_generation_prompt cannot both be true")
    is_prefill = messages[-1].get("role") == "assistant"
    if continues is None:
        continues = is_prefill and not opens
    if opens is None:
        opens = not continues
    if continues and is_prefill:  # as with neither field
        return {}
    return {"continue_final_message": continues, "add_generation_prompt": opens}
