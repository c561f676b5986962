"""The assistant's turn as typed events: reasoning, text, calls, and the end. A protocol only has to spell them."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, Self

from safedecode._base import Cause
from safedecode._core import Reply, Sequence
from safedecode._reading.reader import ReplySplitter
from safedecode._tools import ToolCall
from .answering import Answer
from .held_tokens import HeldTokens
from .result import reply_parts

_WHY_CHANGED: dict[Cause, str] = {
    "schema": "the tool's schema did not allow what the model wanted",
    "budget": "the token limit cut it short",
    "loop": "it repeated itself, and was ended",
}


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class CallMade:
    """A call that is whole and valid, and is not withheld."""

    call: ToolCall


@dataclass(frozen=True)
class TurnEnd:
    answer: Answer
    reason: Literal["answered", "called", "withheld", "cut"]
    """`withheld`: none of its calls may be offered. `cut`: a limit or the loop guard ended the reply, or closed it."""
    refusal: str
    """Why each withheld call was withheld, in words for the user; empty if none was."""
    reasoning_tokens: int

    @classmethod
    def of(cls, answer: Answer) -> Self:
        result = answer.result
        refusal = "\n".join(map(_why_withheld, result.withheld_tool_calls))
        reasoning_tokens = _count_reasoning(answer.reply) if result.reasoning else 0
        if result.finish_reason != "stop":
            return cls(answer, "cut", refusal, reasoning_tokens)
        if result.tool_calls:
            return cls(answer, "called", refusal, reasoning_tokens)
        return cls(answer, "withheld" if refusal else "answered", refusal, reasoning_tokens)


TurnEvent = ReasoningDelta | TextDelta | CallMade | TurnEnd


class TurnStream(HeldTokens):
    """Puts a reply into `events`, as soon as a text is sure to be reasoning, or content.

    One that no host has fed gives the whole turn at `finish`, so a whole response is a stream of few events.
    """

    def __init__(self) -> None:
        super().__init__()
        self.events: deque[TurnEvent] = deque()
        self._sent = {ReasoningDelta: "", TextDelta: ""}

    def begin(self, start: Sequence) -> None:
        super().begin(start)
        self._splitter = ReplySplitter(start.reader)

    def finish(self, answer: Answer) -> None:
        self._send_rest(answer)
        self.events.append(TurnEnd.of(answer))

    def _emit(self, token: int, text: str) -> None:
        self._splitter.read(token, text)
        # Any text after a call waits for the end, when it is known what belongs to no call.
        if not self.sequence.may_hold_calls:
            reasoning, content = self._splitter.settled()
            self._send(ReasoningDelta, reasoning)
            self._send(TextDelta, content)
        self.events.extend(map(CallMade, self._new_calls()))

    def _send_rest(self, answer: Answer) -> None:
        self._send(ReasoningDelta, answer.result.reasoning)
        self._send(TextDelta, _content(answer))
        self.events.extend(map(CallMade, answer.result.tool_calls[self._calls_sent :]))

    def _send(self, kind: type[ReasoningDelta | TextDelta], whole: str) -> None:
        """Sends what is new in the whole text of one kind."""
        sent = self._sent[kind]
        if len(whole) > len(sent) and whole.startswith(sent):
            self._sent[kind] = whole
            self.events.append(kind(whole[len(sent) :]))


class ContinuationStream(TurnStream):
    """The continuation of a raw prompt, which is all text, whatever markers it holds."""

    def _emit(self, token: int, text: str) -> None:
        self._send(TextDelta, self._sent[TextDelta] + text)

    def _send_rest(self, answer: Answer) -> None:
        self._send(TextDelta, answer.result.text)


def _content(answer: Answer) -> str:
    parts = reply_parts(answer.reply, answer.outcome)
    guide = answer.outcome.sequence.guide
    if guide and (guide.calls or guide.in_call):
        return parts.content.rstrip()
    return parts.answer


def _why_withheld(call: ToolCall) -> str:
    reasons = "; ".join(f"{each.pointer or 'the call'}: {_WHY_CHANGED[each.cause]}" for each in call.changes)
    return f"A call of {call.name} was withheld, since it is not wholly the model's own ({reasons})."


def _count_reasoning(reply: Reply) -> int:
    """Counts the tokens of the reasoning, with those that open and close it."""
    reader = reply.start.reader.fork()
    vocabulary = reply.start.rules.vocabulary
    count = 0
    for token in reply.tokens:
        was_reasoning = reader.part == "reasoning"
        reader.feed(vocabulary.piece(token), token)
        if was_reasoning or reader.part == "reasoning":
            count += 1
    return count
