"""Repetition penalties that spare JSON, code, names and numbers, a loop guard, and schemas that validate in time."""

import importlib
from typing import TYPE_CHECKING, Any

from safedecode._errors import BudgetWarning, PolicyError, SafeDecodeError, SchemaError, SchemaWarning
from safedecode._policy import Policy
from safedecode._reading import Span, classify

if TYPE_CHECKING:
    from safedecode._hosts.transformers.generate import generate
    from safedecode._hosts.transformers.processor import SafeLogitsProcessor
    from safedecode._hosts.transformers.wrap import wrap
    from safedecode._report.record import explain
    from safedecode._result import Result

__all__ = [
    "BudgetWarning",
    "Policy",
    "PolicyError",
    "Result",
    "SafeDecodeError",
    "SafeLogitsProcessor",
    "SchemaError",
    "SchemaWarning",
    "Span",
    "classify",
    "explain",
    "generate",
    "wrap",
]

# Imported on first use, so that `import safedecode` loads no torch.
_LAZY = {
    "Result": "_result",
    "SafeLogitsProcessor": "_hosts.transformers.processor",
    "explain": "_report.record",
    "generate": "_hosts.transformers.generate",
    "wrap": "_hosts.transformers.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'safedecode' has no attribute {name!r}")
    return getattr(importlib.import_module(f"safedecode.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
