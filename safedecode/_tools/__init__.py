"""Tool calls that are always valid.

- `toolset` reads what the caller gives. With the template's call syntax, it makes a `grammar`, which `parser` reads.
- `masks` says which tokens may come next, `calls` checks what was written, and `guide` holds them together.
- `repeats` needs only the prompt: it counts the calls that the last turns have already made.
"""

from safedecode._tools.calls import ToolCall
from safedecode._tools.guide import CallGuide
from safedecode._tools.repeats import RepeatGuard
from safedecode._tools.toolset import Toolset

__all__ = ["CallGuide", "RepeatGuard", "ToolCall", "Toolset"]
