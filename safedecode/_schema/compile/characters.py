"""Sets of characters, as sorted ranges of code points."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped]

from safedecode._schema.compile.work import spend

Ranges = tuple[tuple[int, int], ...]

_SCAN_WORK = 10_000


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Every character outside `ranges`, surrogates aside."""
    gaps, start = [], 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (sys.maxunicode + 1,) * 2]):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


@functools.cache
def class_ranges(escape: str, wide: bool) -> Ranges:
    """What `re` means by \\d, \\s or \\w: in all of Unicode if `wide`, else in ASCII."""
    return _ranges(re.finditer(escape + "+", _all_characters(), 0 if wide else re.ASCII))


@functools.lru_cache(maxsize=256)
def property_ranges(name: str) -> Ranges:
    """A Unicode property by any of its names: L, Letter, Script=Greek, Emoji. Raises `re.error`."""
    spend(_SCAN_WORK)
    try:
        return complement(complement(_ranges(regex.finditer(rf"\p{{{name}}}+", _all_characters()))))
    except regex.error:
        raise re.error(f"Unicode has no property {name!r}") from None


def listed(ranges: Ranges, form: str) -> str:
    """The inside of a character class, with each code point written by `form`."""
    return "".join("-".join(map(form.format, sorted({low, high}))) for low, high in ranges)


def rust_class(ranges: Ranges) -> str:
    spend(len(ranges))
    return "[" + (listed(ranges, "\\x{{{:x}}}") or r"^\x{0}-\x{10ffff}") + "]"


def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _ranges(runs: Iterable[Any]) -> Ranges:
    return tuple((run.start(), run.end() - 1) for run in runs)
