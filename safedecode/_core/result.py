"""`Result`: a finished reply, read again from its tokens by the code that decoded it."""

import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from safedecode._base.errors import BudgetWarning, LoopWarning, SchemaError, SchemaWarning
from safedecode._chat import ChatFormat
from safedecode._core.reply import Reply, ReplyDecoder
from safedecode._core.sequence import Sequence
from safedecode._reading import ReplyParts, Span, split_reply
from safedecode._schema import GuideOutcome
from safedecode._tools import CallGuide, ToolCall

Data = TypeVar("Data", default=Any, covariant=True)
FinishReason = Literal["stop", "length", "closed"]


@dataclass(frozen=True)
class Result(Generic[Data]):
    """One reply. Offsets are in characters of `text`."""

    text: str
    spans: list[Span]
    finish_reason: FinishReason
    """`length`: tokens or time ran out. `closed`: the budget or the loop guard decided the values at `forced`."""
    valid: bool | None = None
    """Whether the reply passed the final check of its schema or tools; None without either."""
    data: Data | None = None
    """The validated value, as an instance where the schema was a class; otherwise None."""
    forced: list[str] = field(default_factory=list)
    """JSON pointers to the values that were cut short, altered or filled in."""
    loops: list[Span] = field(default_factory=list)
    """Where the loop guard acted. A loop that was taken back leaves an empty span."""
    error: str | None = None
    """Why `valid` is false."""
    discarded: str = ""
    """The text that was taken back from a loop."""
    token_ids: list[int] = field(default_factory=list)
    """The reply's tokens, less end-of-sequence."""
    prompt_tokens: int = 0
    logprobs: list[float] | None = None
    """With `logprobs=True`, one for each of `token_ids`: the model's own, before penalties, masks and temperature."""
    reasoning: str = ""
    """The text of the reasoning, less its markers."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """With `tools=`, the calls that are complete and valid."""
    message: dict[str, Any] = field(default_factory=dict)
    """The assistant's turn, ready to append to the messages."""


def read_result(reply: Reply) -> Result:
    decoder = ReplyDecoder(reply.start)
    pieces = [decoder.decode(token) for token in reply.tokens]
    text = "".join(pieces) + decoder.finish()
    offsets = [0, *itertools.accumulate(map(len, pieces))]
    stop = min((text.index(stop) for stop in reply.stop if stop in text), default=None)
    if stop is not None:
        text, count = text[:stop], sum(offset < stop for offset in offsets[:-1])
        eos = min(reply.start.task.eos_ids, default=None)
        reply = reply._replace(tokens=reply.tokens[:count], eos=eos).with_logprobs(reply.logprobs)
    offsets = [*(min(offset, len(text)) for offset in offsets[: len(reply.tokens)]), len(text)]
    texts = (text[start:end] for start, end in itertools.pairwise(offsets))
    split = split_reply(reply.start.reader, zip(reply.tokens, texts, strict=True))
    sequence, loops = _replay(reply, offsets)
    is_open = sequence.is_in_structure
    if reply.eos is not None:
        sequence.accept(reply.eos)
    outcome = _outcome(sequence)
    forced = list(dict.fromkeys([*outcome.forced, *sequence.guard_forced]))
    has_stopped = reply.eos is not None or stop is not None
    is_out = reply.timed_out or len(reply.tokens) >= (reply.start.task.budget or 0)
    is_cut = not has_stopped and (is_open or (is_out and not (outcome.valid or forced)))
    return Result(
        text=text,
        spans=split.spans,
        finish_reason="closed" if outcome.closed or (forced and not is_cut) else "length" if is_cut else "stop",
        valid=outcome.valid,
        data=outcome.data,
        forced=forced,
        loops=loops,
        error=outcome.error,
        discarded=reply.start.discarded.decode(errors="replace"),
        token_ids=reply.tokens,
        prompt_tokens=reply.prompt_tokens,
        logprobs=reply.logprobs,
        reasoning=split.reasoning,
        tool_calls=list(sequence.tool_calls),
        message=_message(sequence, split),
    )


def _message(sequence: Sequence, parts: ReplyParts) -> dict[str, Any]:
    if isinstance(sequence.guide, CallGuide):
        message = sequence.guide.message(parts.content)
    else:  # with no tools to check a call against, it stays text
        message = {"role": "assistant", "content": "\n".join(filter(None, [parts.content, *parts.calls]))}
    key = ChatFormat.of(sequence.rules.vocabulary).probes().shape.reasoning_key or "thinking"
    return {**message, key: parts.reasoning} if parts.reasoning else message


def _replay(reply: Reply, offsets: list[int]) -> tuple[Sequence, list[Span]]:
    """The sequence after the reply's tokens, and one span for each loop, from its first push to its last."""
    loops: dict[int, Span] = {}
    for at, (sequence, token) in enumerate(reply.replay()):
        is_pushed = sequence.is_pushed and (token is not None or reply.eos is not None)
        if is_pushed or sequence.is_at_rewind:
            end = offsets[at + (is_pushed and token is not None)]
            first = loops.get(sequence.loop_number, Span(sequence.reader.mode, offsets[at], end))
            loops[sequence.loop_number] = Span(first.mode, first.start, end)
    return sequence, list(loops.values())


def warn_of_reply(reply: Reply, row: int) -> None:
    """Where only ids are returned, warnings are the one way to say what a `Result` would."""
    sequence, loops = _replay(reply, [0] * (len(reply.tokens) + 1))
    if reply.eos is not None:
        sequence.accept(reply.eos)
    if loops:
        outcome = _outcome(sequence)
        warn_of_loop(
            row,
            (*sequence.guard_forced, *(() if outcome.closed else outcome.forced)),
            reply.start.discarded.decode(errors="replace"),
        )
    warn_of_document(sequence, row)


def warn_of_loop(row: int, pointers: tuple[str, ...] = (), discarded: str = "") -> None:
    message = f"row {row} looped, and the loop guard "
    message += f"took back {len(discarded)} characters" if discarded else "acted on it"
    message += f"; these values are not the model's own: {list(pointers)}" if pointers else ""
    warnings.warn(LoopWarning(message, pointers, row, discarded), stacklevel=4)


def warn_of_document(sequence: Sequence, row: int) -> None:
    outcome = _outcome(sequence)
    if outcome.closed:
        message = f"row {row} was closed to fit its budget; these values are not the model's own: {outcome.forced}"
        warnings.warn(BudgetWarning(message, outcome.forced, row), stacklevel=4)
    if outcome.valid is False:
        warnings.warn(SchemaWarning(f"row {row} does not match its schema: {outcome.error}"), stacklevel=4)


def _outcome(sequence: Sequence) -> GuideOutcome:
    outcome = sequence.guide.outcome() if sequence.guide else GuideOutcome(valid=None)
    if outcome.closed and sequence.task.on_budget == "raise":
        raise SchemaError(
            f"the document did not fit in {sequence.task.budget} tokens: {outcome.forced} would be cut short or "
            "filled in; raise max_new_tokens, or pass on_budget='close'"
        )
    return outcome
