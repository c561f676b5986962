"""The loop guard: tells loops from honest repetition, and takes them back or leads the model out."""

from safedecode._loops.exits import build_guard_tables
from safedecode._loops.find import find_loops
from safedecode._loops.guard import Guard
from safedecode._loops.rules import GuardRules

__all__ = ["Guard", "GuardRules", "build_guard_tables", "find_loops"]
