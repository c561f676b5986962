"""The errors and warnings that callers can catch."""

from collections.abc import Iterable


class SafeDecodeError(Exception):
    """The base of every error that safedecode raises."""


class PolicyError(SafeDecodeError, ValueError):
    """An option is unknown, out of range, or can match no token."""


class SchemaError(SafeDecodeError, ValueError):
    """A schema is malformed or unsatisfiable, or its document does not fit the budget."""


class SchemaWarning(UserWarning):
    """Part of a schema cannot be enforced while decoding, or a reply failed the final check."""


class BudgetWarning(UserWarning):
    """A document was closed to fit the budget; `pointers` name the values that are not the model's own."""

    def __init__(self, message: str, pointers: Iterable[str] = (), row: int = 0) -> None:
        super().__init__(message)
        self.pointers = list(pointers)
        self.row = row


class LoopWarning(UserWarning):
    """The loop guard acted on a row. `pointers` name the JSON values that it ended or altered."""

    def __init__(self, message: str, pointers: Iterable[str] = (), row: int = 0, discarded: str = "") -> None:
        super().__init__(message)
        self.pointers = list(pointers)
        self.row = row
        self.discarded = discarded  # the text that was taken back
