"""`Result`: a finished reply, read again from its tokens by the code that decoded it."""

import codecs
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

from safedecode._errors import BudgetWarning, SchemaError, SchemaWarning
from safedecode._reading import Span
from safedecode._reading.formats import is_in_reply
from safedecode._reading.reader import read_spans
from safedecode._schema import Outcome
from safedecode._sequence import Sequence
from safedecode._vocabulary import Vocabulary


@dataclass(frozen=True)
class Result:
    """One reply. Offsets are in characters of `text`."""

    text: str
    spans: list[Span]
    finish_reason: Literal["stop", "length", "closed"]
    """`closed`: the document was closed to fit the budget, and `forced` says where."""
    valid: bool | None = None
    """Whether the reply passed its schema's final check; None without a schema."""
    data: Any = None
    """The validated value, as an instance where the schema was a class; otherwise None."""
    forced: list[str] = field(default_factory=list)
    """JSON pointers to the values that were cut short or filled in."""
    loops: list[Span] = field(default_factory=list)
    """Where the loop guard acted."""
    error: str | None = None
    """Why `valid` is false."""


def own_tokens(start: Sequence, tokens: list[int]) -> tuple[list[int], bool]:
    """A returned row less its end-of-sequence token and the pads after it, and whether it had one."""
    task = start.task
    end = next((at for at, token in enumerate(tokens) if token in task.eos_ids), None)
    if end is not None:
        return tokens[:end], True
    end = len(tokens)
    while end and tokens[end - 1] == task.pad_id:
        end -= 1
    return tokens[:end], False


def read_result(start: Sequence, tokens: list[int]) -> Result:
    """The result of the reply `tokens`, given its sequence before the first of them."""
    sequence, decoder = start.fork(), ReplyDecoder(start)
    written, has_ended = own_tokens(start, tokens)
    parts: list[str] = []
    loops: list[Span] = []
    length, last_loop = 0, None
    for token in written:
        guard, mode = sequence.guard, sequence.reader.mode
        parts.append(decoder.decode(token))
        if guard and guard.pushing:
            begun = loops.pop().start if guard.loops == last_loop else length
            loops.append(Span(mode, begun, length + len(parts[-1])))
            last_loop = guard.loops
        length += len(parts[-1])
        sequence.accept(token)
    if sequence.guard and sequence.guard.pushing and has_ended and sequence.guard.loops != last_loop:
        loops.append(Span(sequence.reader.mode, length, length))
    if has_ended:
        sequence.accept(tokens[len(written)])
    text = "".join(parts) + decoder.finish()
    spans = read_spans(start.reader.layout.fork(), [text])
    outcome = _outcome(sequence)
    is_whole = has_ended or outcome.valid or len(written) < (start.task.budget or 0)
    reason: Literal["stop", "length", "closed"] = "closed" if outcome.closed else "stop" if is_whole else "length"
    return Result(text, spans, reason, outcome.valid, outcome.data, outcome.forced, loops, outcome.error)


def warn_of(sequence: Sequence, row: int) -> None:
    """Where only ids are returned, warnings are the one way to say what a `Result` would of a finished reply."""
    outcome = _outcome(sequence)
    if outcome.closed:
        message = f"row {row} was closed to fit its budget; these values are not the model's own: {outcome.forced}"
        warnings.warn(BudgetWarning(message, outcome.forced, row), stacklevel=3)
    if outcome.valid is False:
        warnings.warn(SchemaWarning(f"row {row} does not match its schema: {outcome.error}"), stacklevel=3)


def replayed(start: Sequence, tokens: list[int]) -> Sequence:
    """The sequence at the end of the reply `tokens`."""
    sequence = start.fork()
    written, has_ended = own_tokens(start, tokens)
    for token in tokens[: len(written) + has_ended]:
        sequence.accept(token)
    return sequence


def _outcome(sequence: Sequence) -> Outcome:
    outcome = sequence.guide.outcome() if sequence.guide else Outcome(valid=None)
    if outcome.closed and sequence.task.on_budget == "raise":
        raise SchemaError(
            f"the document did not fit in {sequence.task.budget} tokens: {outcome.forced} would be cut short or "
            "filled in; raise max_new_tokens, or pass on_budget='close'"
        )
    return outcome


def _silent_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    return frozenset(
        token for token in vocabulary.special if not is_in_reply(vocabulary.piece(token).decode(errors="replace"))
    )


class ReplyDecoder:
    """A reply's text, token by token. Markers that switch modes, such as `<think>`, stay; other controls go."""

    def __init__(self, start: Sequence) -> None:
        self._vocabulary = start.rules.vocabulary
        self._silent = start.task.eos_ids | self._vocabulary.table(_silent_tokens)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # SentencePiece puts a space before the first word of a text, which is no part of it.
        self._drops_space = start.begins_text and self._vocabulary.prefixes_space

    def decode(self, token: int) -> str:
        text = "" if token in self._silent else self._decoder.decode(self._vocabulary.piece(token))
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        return text

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
