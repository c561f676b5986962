"""The errors and warnings that callers can catch."""

from collections.abc import Iterable

from .changes import Change, pointers_of

Changes = Iterable[Change]
_LONGEST_CAUSE = 300  # characters of another library's error


class SafeDecodeError(Exception):
    """The base class of safedecode's errors.

    It is also raised itself, for example when a model cannot be loaded or a message is malformed.
    """


class PolicyError(SafeDecodeError, ValueError):
    """Raised for an option that is unknown, is out of range, or names text that can match no token.

    The message names the option. For a fault in a policy file, it also names the file.
    """


class SchemaError(SafeDecodeError, ValueError):
    """Raised for a schema or tool that is malformed or unsatisfiable, or whose document does not fit the budget.

    A finished reply that fails its final check raises nothing: `Result.valid` is false, and `Result.error` says why.
    """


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
    """A warning about one `row` of a batch. `changes` lists its changed values, and `pointers` their JSON pointers."""

    def __init__(self, message: str, *, row: int = 0, changes: Changes = ()) -> None:
        super().__init__(message)
        self.row = row
        self.changes = tuple(changes)
        self.pointers = pointers_of(self.changes)


class SchemaWarning(_RowWarning):
    """Warns that a schema overruled values, that a reply failed its final check, or that a keyword is not enforced.

    `wrap` and `SafeLogitsProcessor` return no `Result`, so they report changes in this way. `row` is the reply's place
    in the batch, `changes` lists its changed values, and `pointers` has their JSON pointers.
    """


class BudgetWarning(_RowWarning):
    """Warns that a document was closed, or reasoning was ended, to fit the token budget.

    It comes from `wrap` and `SafeLogitsProcessor`, and has `row`, `changes` and `pointers` as `SchemaWarning` does.
    """


class LoopWarning(_RowWarning):
    """Warns that the loop guard acted on a reply. `discarded` is the text that it rewound, if any.

    It comes from `wrap` and `SafeLogitsProcessor`, and has `row`, `changes` and `pointers` as `SchemaWarning` does.
    """

    def __init__(self, message: str, *, row: int = 0, changes: Changes = (), discarded: str = "") -> None:
        super().__init__(message, row=row, changes=changes)
        self.discarded = discarded


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
