"""Tool calls that are always valid.

- `definitions` and `toolset` read what the caller gives. `syntax` learns from the chat template how a call is written.
- `grammar` turns both into `parts`, which `threads` read. A `scanner` finds where in the talk those begin.
- `masks` and `talk` say which tokens may come next, `calls` checks what was written, and `guide` holds them together.
- `repeats` needs none of them: it pushes against a call that the last turns have already made.
"""

from safedecode._tools.calls import ToolCall
from safedecode._tools.guide import CallGuide
from safedecode._tools.repeats import RepeatGuard, build_tool_tables
from safedecode._tools.toolset import Toolset

__all__ = ["CallGuide", "RepeatGuard", "ToolCall", "Toolset", "build_tool_tables"]
