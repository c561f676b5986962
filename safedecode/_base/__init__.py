"""What every layer uses: errors, cheap copies, text files, and the `Adjustment` that a host applies."""

from .adjustment import Adjustment, Amounts, Ids, LoopPenalty, Mask, Penalty
from .changes import REASONING, Cause, Change, Override, pointers_of
from .errors import (
    BudgetWarning,
    EngineError,
    LoopWarning,
    PolicyError,
    SafeDecodeError,
    SchemaError,
    SchemaWarning,
    first_line,
)
from .forking import Forkable

__all__ = [
    "REASONING", "Adjustment", "Amounts", "BudgetWarning", "Cause", "Change", "EngineError", "Forkable", "Ids",
    "LoopPenalty", "LoopWarning", "Mask", "Override", "Penalty", "PolicyError", "SafeDecodeError", "SchemaError",
    "SchemaWarning", "first_line", "pointers_of",
]  # fmt: skip
