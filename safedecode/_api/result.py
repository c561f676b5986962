"""`Result`: a finished reply, read again from its tokens by the code that decoded it."""

import bisect
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from safedecode._base import Change, pointers_of
from safedecode._chat import ChatFormat
from safedecode._core import Outcome, Reply, Sequence
from safedecode._reading import Span
from safedecode._reading.reader import ReplyParts, split_reply
from safedecode._schema.changes import Written
from safedecode._tools import ToolCall

Data = TypeVar("Data", default=Any, covariant=True)
FinishReason = Literal["stop", "length", "closed"]


@dataclass(frozen=True)
class Result(Generic[Data]):
    """One finished reply, as `generate` returns it.

    `text` is the reply, and `finish_reason` says why it ended. With a schema, `data` is the validated value, or else
    `error` says why there is none. With tools, `tool_calls` are the calls to run, and `message` is the turn to append
    to the conversation.

    Read `changes` before you act on a reply. It lists the values that the schema, the token budget or the loop guard
    decided in place of the model. With `source=`, `ungrounded` lists the values that the source does not hold.
    """

    text: str
    """The reply. It keeps markers such as `<think>` and `<tool_call>`, and leaves out other control tokens."""
    spans: list[Span]
    """The stretches of `text` that are prose, code and JSON."""
    finish_reason: FinishReason
    """Why the reply ended: "stop" if it ended by itself or at a `stop` text, "length" if it was cut short, and
    "closed" if the budget or the loop guard decided values, which `changes` lists.
    """
    valid: bool | None = None
    """Whether the reply passed the final check of its schema or tools; None without either."""
    data: Data | None = None
    """The validated value, which is an instance if the schema was a class. It is None without a valid document."""
    forced: list[str] = field(init=False)
    """The JSON pointers of the values in `changes`."""
    loops: list[Span] = field(default_factory=list)
    """Where in `text` the loop guard acted. A loop that was rewound leaves an empty span."""
    error: str | None = None
    """Why `valid` is false."""
    discarded: str = ""
    """The text of a loop that was rewound."""
    token_ids: list[int] = field(default_factory=list)
    """The reply's tokens, without the end-of-sequence token."""
    prompt_tokens: int = 0
    """The number of tokens in the prompt."""
    logprobs: list[float] | None = None
    """With `logprobs=True`, the log-probability of each of `token_ids`, before penalties, masks and temperature."""
    reasoning: str = ""
    """The text of the reasoning, without its markers."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """With `tools=`, the calls that are complete, valid and wholly the model's own."""
    message: dict[str, Any] = field(default_factory=dict)
    """The assistant's turn, ready to append to the messages. Its calls are those of `tool_calls`."""
    changes: tuple[Change, ...] = ()
    """Each value that the schema, the budget or the loop guard decided, with what the model wanted."""
    confidence: dict[str, float] | None = None
    """With `logprobs=True`, the model's own probability of each string, number and literal, by JSON pointer."""
    attempts: int = 1
    """2 if a value was converted to the schema's spelling, and otherwise 1. Such a value is not a change."""
    withheld_tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that have a changed value. With `keep_changed_calls=True` they stay in `tool_calls` instead."""
    evidence: dict[str, tuple[int, int]] | None = None
    """With `source=`, the start and end of each value in the source, in characters, by JSON pointer."""
    ungrounded: list[str] = field(default_factory=list)
    """With `source=`, the pointers of the values that the source does not hold. Nulls and booleans are not judged."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "forced", pointers_of(self.changes))


def read_result(reply: Reply, outcome: Outcome) -> Result:
    texts = reply.texts()
    changes = outcome.changes
    calls = list(outcome.sequence.tool_calls)
    withholds = outcome.sequence.task.withholds
    offsets = [0, *itertools.accumulate(map(len, texts))]
    split = split_reply(reply.start.reader, zip(reply.tokens, texts, strict=True))
    parts = reply_parts(reply, outcome) if outcome.sequence.task.tools else split
    logprobs = None if reply.logprobs is None else [each.value for each in reply.logprobs]
    text = "".join(texts)
    confidence = None
    if logprobs is not None:
        confidence = _confidence(outcome, text, split, offsets, logprobs)
    return Result(
        text=text,
        spans=split.spans,
        finish_reason=_finish_reason(outcome),
        valid=outcome.guide.valid,
        data=outcome.guide.data,
        loops=[Span(loop.mode, offsets[loop.start], offsets[loop.end]) for loop in outcome.loops],
        error=outcome.guide.error,
        discarded=reply.start.discarded.decode(errors="replace"),
        token_ids=reply.tokens,
        prompt_tokens=reply.prompt_tokens,
        logprobs=logprobs,
        reasoning=parts.reasoning,
        tool_calls=[call for call in calls if not withholds(call)],
        message=_message(outcome.sequence, parts, calls),
        changes=changes,
        confidence=confidence,
        attempts=2 if any(override.is_rewritten for override in reply.overrides.values()) else 1,
        withheld_tool_calls=[call for call in calls if withholds(call)],
    )


def _finish_reason(outcome: Outcome) -> FinishReason:
    is_guarded = any(change.cause == "loop" for change in outcome.changes)
    if outcome.guide.closed or (is_guarded and not outcome.is_cut):
        return "closed"
    return "length" if outcome.is_cut else "stop"


def reply_parts(reply: Reply, outcome: Outcome) -> ReplyParts:
    """Splits a reply, less the calls of its tools, which only their guide can always tell from text."""
    tokens = zip(reply.tokens, reply.texts(), strict=True)
    guide = outcome.sequence.guide
    return split_reply(reply.start.reader, guide.without_calls(tokens) if guide else tokens)


def _message(sequence: Sequence, parts: ReplyParts, calls: list[ToolCall]) -> dict[str, Any]:
    if sequence.guide and sequence.task.tools:
        message = sequence.guide.message(parts.content.strip() if calls else parts.content)
        entries = zip(message.pop("tool_calls", ()), calls, strict=True)
        if offered := [entry for entry, call in entries if not sequence.task.withholds(call)]:
            message["tool_calls"] = offered
    else:  # with no tools to check a call against, it stays text
        message = {"role": "assistant", "content": "\n".join(filter(None, [parts.content, *parts.calls]))}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    return ChatFormat.of(sequence.rules.vocabulary).adapt(message)


def _confidence(
    outcome: Outcome, text: str, parts: ReplyParts, offsets: list[int], logprobs: list[float]
) -> dict[str, float]:
    """The product over each value's tokens. The token that ends one is punctuation, unless it was forced on it."""
    shares = {value.change.pointer: value.share for value in outcome.guide.overruled}
    confidence = {}
    for pointer, start, end in _places(outcome, text, parts):
        if end > 0:  # else it is the prefill's
            first = bisect.bisect_left(offsets, offsets[bisect.bisect_right(offsets, max(start, 0)) - 1])
            own = logprobs[first : bisect.bisect_left(offsets, end - (text[end - 1] == '"'))]
            confidence[pointer] = min(math.exp(sum(own)), shares.get(pointer, 1.0))
    return confidence


def _document_in(span: Span, text: str, prefill: str) -> Written:
    """Returns the JSON of a span, with any start that the prefill gave it, and less an opening fence."""
    block = text[span.start : span.end]
    if span.start == 0:
        block = prefill + block
    if block[0] in "`~":
        block = block.partition("\n")[2]
    return Written("", block)


def _places(outcome: Outcome, text: str, parts: ReplyParts) -> list[tuple[str, int, int]]:
    """Where in the text each value stands: those of the guide, or else of the last JSON in the reply."""
    documents = list(outcome.guide.documents)
    prefill = outcome.sequence.begun_document
    if outcome.guide.valid is None:
        spans = [span for span in parts.spans if span.mode == "json"]
        documents = [_document_in(span, text, prefill) for span in spans[-1:]]
    found = list[tuple[str, int, int]]()
    end = None
    for document in reversed(documents):
        own = document.text.strip()
        if (end := (prefill + text).rfind(own, 0, end)) < 0:
            break
        shift = end - len(prefill) - document.text.index(own)
        found[:0] = [
            (pointer, shift + start, min(shift + stop, len(text))) for pointer, start, stop in document.values()
        ]
    return found
