"""The loop guard: tells loops from honest repetition, and rewinds them or leads the model out."""

from safedecode._loops.detector import find_loops
from safedecode._loops.exits import build_guard_tables
from safedecode._loops.guard import Guard
from safedecode._loops.limits import GuardRules

__all__ = ["Guard", "GuardRules", "build_guard_tables", "find_loops"]
