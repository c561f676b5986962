"""The errors and warnings that callers can catch."""

from collections.abc import Iterable

from .changes import Change

Changes = Iterable[Change]
_LONGEST_CAUSE = 300  # characters of another library's error


class SafeDecodeError(Exception):
    """The base of every error that safedecode raises."""


class PolicyError(SafeDecodeError, ValueError):
    """An option is unknown, out of range, or can match no token."""


class SchemaError(SafeDecodeError, ValueError):
    """A schema is malformed or unsatisfiable, or its document does not fit the budget."""


class EngineError(SafeDecodeError):
    """The engine or the machine failed, not the request: the same one may be answered another time."""


class PromptTooLongError(SafeDecodeError):
    """A prompt leaves no room for a reply in the model's context."""

    def __init__(self, length: int, context_length: int) -> None:
        super().__init__(length, context_length)
        self.length = length
        self.context_length = context_length

    def __str__(self) -> str:
        return f"the prompt has {self.length:,} tokens, but the model's context holds {self.context_length:,}"


class _RowWarning(UserWarning):
    """`pointers` name the values of the `row` that are not the model's own, and `changes` say why."""

    def __init__(self, message: str = "", pointers: Iterable[str] = (), row: int = 0, changes: Changes = ()) -> None:
        super().__init__(message)
        self.pointers, self.row, self.changes = list(pointers), row, tuple(changes)


class SchemaWarning(_RowWarning):
    """The schema overruled values, part of it cannot be enforced while decoding, or a reply failed the final check."""


class BudgetWarning(_RowWarning):
    """A document was closed, or reasoning ended, to fit the budget."""


class LoopWarning(_RowWarning):
    """The loop guard acted on a row. `discarded` is the text that it rewound."""

    def __init__(
        self, message: str, pointers: Iterable[str] = (), row: int = 0, discarded: str = "", changes: Changes = ()
    ) -> None:
        super().__init__(message, pointers, row, changes)
        self.discarded = discarded


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
