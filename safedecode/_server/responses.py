"""Answers in OpenAI's shapes, whole or in deltas. No client may take a value of ours for the model's own."""

import itertools
import json
from dataclasses import asdict
from typing import Any

from safedecode._api.answering import Answer
from safedecode._api.events import EventStream
from safedecode._api.result import reply_parts
from safedecode._core import Sequence
from safedecode._reading.reader import ReplySplitter
from safedecode._tools import CallGuide, ToolCall

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Deltas(EventStream):
    """A reply as the pieces of a choice, in `pieces`. Text is sent once it is sure to be reasoning, or content."""

    def __init__(self, *, is_chat: bool) -> None:
        super().__init__()
        self.pieces: list[Json] = []
        self._is_chat = is_chat
        self._texts = {"reasoning_content": "", "content": ""}  # as far as they have been sent
        self._calls_seen = self._calls_passed = 0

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
        self._send_calls(self.sequence.tool_calls)

    def finish(self, answer: Answer) -> None:
        result = answer.result
        if self._is_chat:
            self._send("reasoning_content", result.reasoning)
            self._send("content", _content(answer))
            self._send_calls(tuple(result.tool_calls))
        else:
            self._send("content", result.text)

    def _send(self, key: str, text: str) -> None:
        sent = self._texts[key]
        if len(text) > len(sent) and text.startswith(sent):
            self._texts[key], new = text, text[len(sent) :]
            self.pieces.append({"delta": {key: new}} if self._is_chat else {"text": new})

    def _send_calls(self, calls: tuple[ToolCall, ...]) -> None:
        for call in filter(_is_whole, calls[self._calls_seen :]):
            self.pieces.append({"delta": {"tool_calls": [{"index": self._calls_passed, **_call(call)}]}})
            self._calls_passed += 1
        self._calls_seen = len(calls)


def whole_choice(answer: Answer, *, is_chat: bool) -> Json:
    if not is_chat:
        return {"text": answer.result.text}
    calls, content = list(map(_call, filter(_is_whole, answer.result.tool_calls))), _content(answer)
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    message |= {"reasoning_content": answer.result.reasoning} if answer.result.reasoning else {}
    return {"message": message | {"tool_calls": calls} if calls else message}


def end_of_choice(answer: Answer, warnings: list[str], *, is_chat: bool) -> Json:
    """What a whole choice and the last piece of a streamed one both have."""
    result = answer.result
    withheld = [_call(call) for call in result.tool_calls if not _is_whole(call)]
    reason = "length" if result.finish_reason != "stop" or withheld else "tool_calls" if result.tool_calls else "stop"
    own: Json = {"changes": [asdict(change) for change in result.changes], "discarded": result.discarded}
    own |= {"valid": result.valid, "error": result.error, "attempts": result.attempts, "confidence": result.confidence}
    own |= {"loops": len(result.loops), "withheld_tool_calls": withheld, "warnings": warnings}
    return {"finish_reason": reason, "logprobs": _logprobs(answer, is_chat), "safedecode": own}


def usage(answers: list[Answer], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = sum(answer.reply.prompt_tokens for answer in answers[::n])
    cached = sum(answer.reply.cached_tokens for answer in answers[::n])
    completion = sum(len(answer.reply.ids) for answer in answers)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


def _is_whole(call: ToolCall) -> bool:
    """Clients run whatever is in `tool_calls`."""
    return all(change.cause == "schema" for change in call.changes)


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
