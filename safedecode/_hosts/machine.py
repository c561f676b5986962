"""How much of the machine this process may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a number of bytes, or "max"
_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # as in "150000 100000", or "max 100000" for no limit


def usable_processors() -> int:
    """Counts the processors that are left by `taskset` and by a container's quota."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _QUOTA.read_text(encoding="ascii").split())
        count = min(count, math.ceil(quota / period))
    return count


def available_memory() -> int:
    """Counts the bytes that the machine has free, within a container's limit."""
    available: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        return min(available, int(_MEMORY_LIMIT.read_text(encoding="ascii")))
    return available
