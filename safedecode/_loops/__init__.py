"""The loop guard: tells loops from repetition that is meant, and rewinds them or leads the model out."""

from .detector import find_loops
from .exits import build_guard_tables
from .guard import Guard, Spared
from .limits import GuardRules

__all__ = ["Guard", "GuardRules", "Spared", "build_guard_tables", "find_loops"]
