"""Repetition penalties that protect JSON, code, names and numbers, a loop guard, and schemas that validate in time.

    model, tokenizer = safedecode.load("ibm-granite/granite-4.0-350m")
    result = safedecode.generate(model, tokenizer, "Name three fish.", schema=list[str])

Start with `help(safedecode.generate)`, which explains the keywords. `stream` gives a reply as it is written, and `wrap`
adds the same decoding to code that already calls a transformers model. `__version__` is the installed version.
"""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

from safedecode._base.changes import Change
from safedecode._base.errors import BudgetWarning, LoopWarning, PolicyError, SafeDecodeError, SchemaError, SchemaWarning
from safedecode._policy import Policy
from safedecode._reading import Span, classify

__all__ = [
    "BudgetWarning",
    "Change",
    "Event",
    "LoopWarning",
    "Policy",
    "PolicyError",
    "Result",
    "SafeDecodeError",
    "SafeLogitsProcessor",
    "SchemaError",
    "SchemaWarning",
    "Span",
    "ToolCall",
    "agenerate",
    "astream",
    "classify",
    "explain",
    "find_loops",
    "generate",
    "load",
    "stream",
    "wrap",
]

# A type checker that saw `__getattr__` would take any misspelt name for one of ours.
if TYPE_CHECKING:
    from safedecode._api.events import Event
    from safedecode._api.generate import agenerate, astream, generate, stream
    from safedecode._api.load import load
    from safedecode._api.result import Result
    from safedecode._hosts.transformers.processor import SafeLogitsProcessor
    from safedecode._hosts.transformers.wrap import wrap
    from safedecode._loops import find_loops
    from safedecode._report.explain import explain
    from safedecode._tools import ToolCall

    __version__: str
else:
    # Imported on first use, so that `import safedecode` loads no torch.
    _LAZY = {
        "Event": "_api.events",
        "Result": "_api.result",
        "SafeLogitsProcessor": "_hosts.transformers.processor",
        "ToolCall": "_tools",
        "agenerate": "_api.generate",
        "astream": "_api.generate",
        "explain": "_report.explain",
        "find_loops": "_loops",
        "generate": "_api.generate",
        "load": "_api.load",
        "stream": "_api.generate",
        "wrap": "_hosts.transformers.wrap",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _installed_version()
        if name not in _LAZY:
            raise AttributeError(f"module 'safedecode' has no attribute {name!r}")
        return getattr(importlib.import_module(f"safedecode.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        """Lists the names that can be imported, so that `help` works in an install with no torch."""
        names = [*__all__, "__version__"]
        if find_spec("torch") is None:
            return [name for name in names if not _LAZY.get(name, "").startswith("_hosts.")]
        return names

    def _installed_version() -> str:
        """Reads the version from the package's metadata. That searches the path, so it waits until it is asked for."""
        from importlib import metadata

        try:
            return metadata.version("safedecode")
        except metadata.PackageNotFoundError:  # a checkout that was never installed
            return "0+unknown"
