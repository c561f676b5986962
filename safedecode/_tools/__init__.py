"""Tool calls that are always valid.

- `toolset` reads what the caller gives. With the template's call syntax, it makes a `grammar`, which `parser` reads.
- `masks` says which tokens may come next, `calls` checks what was written, and `guide` holds them together.
"""

from .calls import RepeatGuard, ToolCall
from .guide import CallGuide
from .toolset import Toolset

__all__ = ["CallGuide", "RepeatGuard", "ToolCall", "Toolset"]
