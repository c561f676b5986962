"""Answers in OpenAI's shapes, whole or in deltas. No client may take a value of ours for the model's own."""

import itertools
import json
from dataclasses import asdict
from typing import Any

from safedecode._api.answering import Answer
from safedecode._api.events import EventStream
from safedecode._api.result import Result, reply_parts
from safedecode._base import Cause
from safedecode._core import Sequence
from safedecode._reading.reader import ReplySplitter
from safedecode._tools import CallGuide, ToolCall

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_WHY_CHANGED: dict[Cause, str] = {
    "schema": "the tool's schema did not allow what the model wanted",
    "budget": "the token limit cut it short",
    "loop": "it repeated itself, and was ended",
}


class Deltas(EventStream):
    """A reply as the pieces of a choice, in `pieces`. Text is sent once it is sure to be reasoning, or content."""

    def __init__(self, *, is_chat: bool) -> None:
        super().__init__()
        self.pieces: list[Json] = []
        self._is_chat = is_chat
        self._texts = {"reasoning_content": "", "content": ""}  # as far as they have been sent
        self._next_index = 0  # of a call

    def begin(self, start: Sequence) -> None:
        super().begin(start)
        self._splitter = ReplySplitter(start.reader)

    def emit(self, token: int, text: str) -> None:
        if not self._is_chat:
            self._send("content", self._texts["content"] + text)
            return
        self._splitter.read(token, text)
        guide, is_in_call = self.sequence.guide, self.sequence.reader.part == "call"
        # Any text after a call waits for the end, when it is known what belongs to no call.
        if not (isinstance(guide, CallGuide) and (guide.may_hold_calls or is_in_call)):
            reasoning, content = self._splitter.settled()
            self._send("reasoning_content", reasoning)
            self._send("content", content)
        self._send_calls(self.new_calls())

    def finish(self, answer: Answer) -> None:
        result = answer.result
        if self._is_chat:
            self._send("reasoning_content", result.reasoning)
            self._send("content", _content(answer))
            self._send_calls(result.tool_calls[self.calls_sent :])
            if result.withheld_tool_calls:
                self.pieces.append({"delta": {"refusal": _refusal(result.withheld_tool_calls)}})
        else:
            self._send("content", result.text)

    def _send(self, key: str, text: str) -> None:
        sent = self._texts[key]
        if len(text) > len(sent) and text.startswith(sent):
            self._texts[key], new = text, text[len(sent) :]
            self.pieces.append({"delta": {key: new}} if self._is_chat else {"text": new})

    def _send_calls(self, calls: list[ToolCall]) -> None:
        for call in calls:
            self.pieces.append({"delta": {"tool_calls": [{"index": self._next_index, **_call(call)}]}})
            self._next_index += 1


def whole_choice(answer: Answer, *, is_chat: bool) -> Json:
    result = answer.result
    if not is_chat:
        return {"text": result.text}
    message: Json = {"role": "assistant", "content": _content(answer)}
    if result.tool_calls or result.withheld_tool_calls:
        message["content"] = message["content"] or None
    if result.reasoning:
        message["reasoning_content"] = result.reasoning
    if result.tool_calls:
        message["tool_calls"] = [_call(call) for call in result.tool_calls]
    if result.withheld_tool_calls:
        message["refusal"] = _refusal(result.withheld_tool_calls)
    return {"message": message}


def end_of_choice(answer: Answer, warnings: list[str], *, is_chat: bool) -> Json:
    """What a whole choice and the last piece of a streamed one both have."""
    result = answer.result
    withheld = [_call(call) for call in result.withheld_tool_calls]
    own: Json = {"changes": [asdict(change) for change in result.changes], "discarded": result.discarded}
    own |= {"valid": result.valid, "error": result.error, "attempts": result.attempts, "confidence": result.confidence}
    own |= {"evidence": result.evidence, "ungrounded": result.ungrounded}
    own |= {"loops": len(result.loops), "withheld_tool_calls": withheld, "warnings": warnings}
    return {"finish_reason": _finish_reason(result), "logprobs": _logprobs(answer, is_chat), "safedecode": own}


def usage(answers: list[Answer], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = sum(answer.reply.prompt_tokens for answer in answers[::n])
    cached = sum(answer.reply.cached_tokens for answer in answers[::n])
    completion = sum(len(answer.reply.ids) for answer in answers)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


def _finish_reason(result: Result) -> str:
    if result.finish_reason != "stop":
        return "length"
    return "tool_calls" if result.tool_calls else "stop"


def _refusal(withheld: list[ToolCall]) -> str:
    """Says why each call was withheld, in the field that clients show to their user."""
    lines = []
    for call in withheld:
        reasons = "; ".join(f"{each.pointer or 'the call'}: {_WHY_CHANGED[each.cause]}" for each in call.changes)
        lines.append(f"A call of {call.name} was withheld, since it is not wholly the model's own ({reasons}).")
    return "\n".join(lines)


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _content(answer: Answer) -> str:
    parts, guide = reply_parts(answer.reply, answer.outcome), answer.outcome.sequence.guide
    return parts.content.rstrip() if isinstance(guide, CallGuide) and (guide.calls or guide.in_call) else parts.answer


def _logprobs(answer: Answer, is_chat: bool) -> Json | None:
    reply, vocabulary = answer.reply, answer.reply.start.rules.vocabulary
    if reply.logprobs is None:
        return None

    def entry(token: int, logprob: float) -> Json:
        piece = vocabulary.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(piece)}

    entries = [
        entry(token, value) | {"top_logprobs": list(itertools.starmap(entry, top))}
        for token, (value, top) in zip(reply.tokens, reply.logprobs, strict=True)
    ]
    if is_chat:
        return {"content": entries}
    return {
        "tokens": [each["token"] for each in entries],
        "token_logprobs": [each["logprob"] for each in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in entries],
        "text_offset": [0, *itertools.accumulate(map(len, reply.texts()))][:-1],
    }
