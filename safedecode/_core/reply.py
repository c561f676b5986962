"""A finished reply as a host hands it over, and the one replay from which everything about it is read."""

import codecs
import sys
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

from safedecode._base import BudgetWarning, Change, LoopWarning, Override, SchemaError, SchemaWarning, pointers_of
from safedecode._chat import ChatFormat
from safedecode._reading import Span
from safedecode._schema import GuideOutcome
from .sequence import Sequence

# Who ended a reply: the model, a stop text or a criterion of the caller's, or the limit on tokens or time.
Ending = Literal["eos", "caller", "limit"]


class Logprob(NamedTuple):
    """The model's own, for a token and for the likeliest ones in its place."""

    value: float
    top: tuple[tuple[int, float], ...] = ()


class Outcome(NamedTuple):
    sequence: Sequence  # after the last token
    guide: GuideOutcome
    changes: tuple[Change, ...]
    loops: list[Span]  # in tokens
    is_cut: bool  # it stopped short, and nothing closed it


class Reply(NamedTuple):
    start: Sequence  # before the first token
    tokens: list[int]  # less end-of-sequence and pads
    ending: Ending
    overrides: dict[int, Override]  # by position
    eos: int | None = None
    logprobs: list[Logprob] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, those that were not evaluated again
    last_size: int | None = None  # in bytes, of a last token in which a stop text begins

    @property
    def ids(self) -> list[int]:
        return self.tokens if self.eos is None else [*self.tokens, self.eos]

    def replay(self) -> Iterator[Sequence]:
        """Yields one and the same sequence, before the first token and then after each."""
        yield (sequence := self.start.fork())
        for at, token in enumerate(self.tokens):
            is_cut = self.last_size and at == len(self.tokens) - 1
            for part in self._head_of(token) if is_cut else [token]:
                sequence.accept(part, self.overrides.get(sequence.length))
            yield sequence

    def _head_of(self, last: int) -> list[int]:
        """Tokens for the part of the last token that comes before the stop text."""
        vocabulary = self.start.rules.vocabulary
        return vocabulary.spell(vocabulary.piece(last)[: self.last_size].decode(errors="ignore")) or []

    def replayed(self, length: int) -> Sequence:
        """The sequence as it was after `length` tokens."""
        return next(sequence for sequence in self.replay() if sequence.length == length)

    def first(self, count: int, ending: Ending) -> Self:
        """The reply cut to its first `count` tokens, with this ending."""
        logprobs = None if self.logprobs is None else self.logprobs[:count]
        overrides = {at: override for at, override in self.overrides.items() if at < count}
        tokens = self.tokens[:count]
        return self._replace(tokens=tokens, ending=ending, overrides=overrides, eos=None, logprobs=logprobs)

    def rewound(self, kept: int, length: int) -> Self:
        """The first `kept` tokens, as a reply that has lost those from there to `length` to the loop guard."""
        discarded = self.start.rules.vocabulary.join(self.tokens[kept:length])
        return self.first(kept, "limit")._replace(start=self.start.rewound(kept, discarded))

    def continued(self, length: int, rest: "Reply") -> Self:
        """This reply's first `length` tokens, and then another that began there."""
        return self._replace(
            tokens=self.tokens[:length] + rest.tokens,
            ending=rest.ending,
            overrides={**rest.overrides, **self.overrides},
            eos=rest.eos,
            logprobs=None if rest.logprobs is None else (self.logprobs or [])[:length] + rest.logprobs,
        )

    def before_stop(self) -> Self:
        """The reply cut where its stop text begins, or the whole reply if it has none."""
        for sequence in self.replay() if self.start.stop else ():
            if (stop := sequence.stop) and stop.found is not None:
                count = sequence.length - len(stop.pending)
                # Part of a control token is no text.
                size = 0 if stop.found and self.tokens[count] in self.start.rules.vocabulary.special else stop.found
                if size:  # the token in which the stop text begins has text before it
                    count += 1
                return self.first(count, "caller")._replace(last_size=size or None)
        return self

    def texts(self) -> list[str]:
        """What each token adds to the reply's text."""
        decoder = ReplyDecoder(self.start)
        texts = [decoder.decode(token) for token in self.tokens[:-1]]
        return texts + [decoder.decode(token, self.last_size) + decoder.finish() for token in self.tokens[-1:]]

    def outcome(self) -> Outcome:
        """Replays the reply, and gathers its loops, its changes and whether it was cut short."""
        loops: dict[int, Span] = {}  # each from its first push to its last
        for at, sequence in enumerate(self.replay()):
            is_last = at == len(self.tokens)
            is_pushed = sequence.is_pushed and (not is_last or self.ending == "eos")
            if is_pushed or sequence.is_at_rewind or (is_last and sequence.discarded and not loops):
                end = at + 1 if is_pushed and not is_last else at
                first = loops.get(sequence.loop_number, Span(sequence.reader.mode, at, at))
                loops[sequence.loop_number] = Span(first.mode, first.start, end)
        is_open = sequence.is_in_structure
        if self.ending != "limit" or self.eos is not None:  # so that a number at the end counts as whole
            for eos in [self.eos] if self.eos is not None else sorted(sequence.task.eos_ids)[:1]:
                sequence.accept(eos, self.overrides.get(sequence.length))
        guide, changes = changes_of(sequence)
        is_whole = guide.valid or sequence.guard_forced or any(change.cause == "loop" for change in guide.changes)
        is_cut = self.ending != "eos" and (is_open or (self.ending == "limit" and not is_whole))
        return Outcome(sequence, guide, changes, list(loops.values()), is_cut)


class ReplyDecoder:
    """A reply's text, token by token. Markers that switch modes, such as `<think>`, stay; other controls go."""

    def __init__(self, start: Sequence) -> None:
        self._vocabulary = start.rules.vocabulary
        self._silent = start.task.eos_ids
        if not start.task.shows_controls:
            self._silent |= ChatFormat.of(self._vocabulary).silent
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # SentencePiece puts a space before the first word of a text, which is no part of it.
        self._drops_space = not start.prompt.open_end and self._vocabulary.prefixes_space

    def decode(self, token: int, size: int | None = None) -> str:
        text = "" if token in self._silent else self._decoder.decode(self._vocabulary.piece(token)[:size])
        if text and self._drops_space:
            text = text.removeprefix(" ")
            self._drops_space = False
        return text

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


def changes_of(sequence: Sequence) -> tuple[GuideOutcome, tuple[Change, ...]]:
    """The guide's outcome, and its changes with the loop guard's."""
    outcome = sequence.guide.outcome() if sequence.guide else GuideOutcome(valid=None)
    if outcome.closed and sequence.task.on_budget == "raise":
        closed = pointers_of(change for change in outcome.changes if change.cause == "budget")
        raise SchemaError(
            f"the document did not fit in {sequence.task.budget} tokens: {closed} would be cut short or "
            "filled in; raise max_new_tokens, or pass on_budget='close'"
        )
    return outcome, (*sequence.guard_changes, *outcome.changes)


def warn_of_loop(row: int, changes: tuple[Change, ...] = (), discarded: str = "") -> None:
    """Warns that a row looped. Where only ids are returned, warnings are the one way to say what a `Result` would."""
    message = f"row {row} looped, and the loop guard "
    message += f"rewound {len(discarded)} characters" if discarded else "acted on it"
    _warn(LoopWarning(message + _listed(changes), row=row, changes=changes, discarded=discarded))


def warn_of_document(row: int, outcome: GuideOutcome, *, has_looped: bool = False) -> None:
    """Warns that a row's document was closed to fit its budget, overruled by its schema, or is not valid.

    One warning lists all of a row's changes. Those that only the schema made go with its `LoopWarning`, if any.
    """
    changes = outcome.changes
    invalid = f"does not match its schema: {outcome.error}"
    if any(change.cause == "budget" for change in changes):
        message = f"row {row} " + ("was closed" if outcome.closed else "had its reasoning ended") + " to fit its budget"
        _warn(BudgetWarning(message + _listed(changes), row=row, changes=changes))
    elif changes and not has_looped and outcome.valid is not False:
        message = f"row {row} was overruled by its schema{_listed(changes)}"
        _warn(SchemaWarning(message, row=row, changes=changes))
    if outcome.valid is False:
        _warn(SchemaWarning(f"row {row} {invalid}{_listed(changes)}", row=row, changes=changes))


def _warn(warning: Warning) -> None:
    """Warns at the line that called the host, however often the same has been said there.

    `warnings.warn` drops a repeat, but here each one is about another reply. The caller's filters still apply.
    """
    frame = sys._getframe(2)
    frame = frame.f_back or frame
    module = frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(warning, type(warning), frame.f_code.co_filename, frame.f_lineno, module, registry=None)


def _listed(changes: tuple[Change, ...]) -> str:
    return f"; these values are not the model's own: {pointers_of(changes)}" if pointers_of(changes) else ""
