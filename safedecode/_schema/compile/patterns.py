"""Regular expressions, read once so that the grammar, the closing search and the final check agree.

Python's own parser reads a pattern, because its meaning has the last word in the final check. The tree that it
yields is printed for llguidance, and walked by `automaton`.
"""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safedecode._schema.compile.characters import Ranges, class_ranges, complement, listed, property_ranges, rust_class
from safedecode._schema.compile.search import parse, search
from safedecode._schema.compile.work import spend

MAX_REPEAT = 10_000
_RANGE_WORK = 20
_LAST_CASED = 0x24FF  # the alphabets in common use lie below it

_parser: Any = importlib.import_module("re._parser")
_EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
_ESCAPE = re.compile(r"\\([pP])\{([\w=]+)\}|\\u\{([0-9a-fA-F]+)\}|\\.|\(\?<(?=\w)|\[\^\]|[\[\]]", re.DOTALL)
_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}


@dataclass(frozen=True, eq=False)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Series:
    items: tuple[Tree, ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    items: tuple[Tree, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: Tree
    least: int
    most: int | None


Tree = Chars | Series | Alternation | Repeat
ANYTHING = Repeat(Chars(_EVERYTHING), 0, None)
_NOTHING = Series(())


@dataclass(frozen=True, eq=False)
class Pattern:
    """`tree` matches whole strings. It is `exact` unless an assertion or back-reference was left out."""

    tree: Tree
    exact: bool
    source: str

    def matches(self, text: str, *, whole: bool = False) -> bool:
        return search(self.source, text, whole=whole)


@functools.lru_cache(maxsize=1024)
def read_pattern(source: str, *, whole: bool = False, unicode: bool = False) -> Pattern:
    """Raises `re.error`. Unless `unicode`, it keeps to what both Python and JavaScript would match."""
    parsed = parse(source)
    reader = _PatternReader(unicode)
    tree = reader.series(list(parsed), parsed.state.flags, _NOTHING if whole else ANYTHING)
    if not reader.exact:
        search(source, "")  # which raises of a look-behind that `re` would refuse
    return Pattern(tree, reader.exact, source)


def to_python(source: str) -> str:
    """Respell what JavaScript and Rust have and `re` lacks: \\p{L}, \\u{e9}, (?<name>...) and [^]."""
    in_class = False

    def respell(found: re.Match[str]) -> str:
        nonlocal in_class
        if found[1]:
            ranges = property_ranges(found[2])
            spend(len(ranges) * _RANGE_WORK)
            members = listed(ranges if found[1] == "p" else complement(ranges), "\\U{:08x}")
            return members if in_class else f"[{members}]"
        if found[3]:
            return f"\\U{int(found[3], 16):08x}"
        if found[0] in "[]":
            in_class = found[0] == "["
        return found[0] if in_class else {"(?<": "(?P<", "[^]": r"[\s\S]"}.get(found[0], found[0])

    return _ESCAPE.sub(respell, source)


def longest_way_out(tree: Tree) -> int:
    """A bound on the characters that any partial match still needs."""
    if isinstance(tree, Chars):
        return 1
    if isinstance(tree, Repeat):
        return longest_way_out(tree.item) * max(tree.least, 1)
    lengths = [longest_way_out(item) for item in tree.items]
    return sum(lengths) if isinstance(tree, Series) else max(lengths)


class _PatternReader:
    def __init__(self, unicode: bool) -> None:
        self.unicode = unicode
        self.exact = True

    def series(self, items: list[Any], flags: int, margin: Tree) -> Tree:
        return self._between(items, flags, margin, margin)

    def _between(self, items: list[Any], flags: int, before: Tree | None, after: Tree | None) -> Tree:
        """`before` and `after` may surround the match unless an anchor forbids it; None in mid-pattern."""
        while before and items and _is_anchor(items[0], "AT_BEGINNING"):
            items, before = items[1:], _NOTHING
        while after and items and _is_anchor(items[-1], "AT_END"):
            lenient = self.unicode and after is ANYTHING and items[-1][1].name == "AT_END"
            items, after = items[:-1], Repeat(Chars(((10, 10),)), 0, 1) if lenient else _NOTHING
        if not items:
            return Series((before or _NOTHING, after or _NOTHING))
        last = len(items) - 1
        return Series(
            tuple(
                self._item(kind, value, flags, before if n == 0 else None, after if n == last else None)
                for n, (kind, value) in enumerate(items)
            )
        )

    def _item(self, kind: Any, value: Any, flags: int, before: Tree | None, after: Tree | None) -> Tree:
        if kind.name == "SUBPATTERN":
            return self._between(list(value[3]), (flags | value[1]) & ~value[2], before, after)
        if kind.name == "BRANCH":
            return Alternation(tuple(self._between(list(way), flags, before, after) for way in value[1]))
        tree = self._atom(kind, value, flags)
        return Series((before or _NOTHING, tree, after or _NOTHING)) if before or after else tree

    def _atom(self, kind: Any, value: Any, flags: int) -> Tree:
        if kind.name in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, item = value
            if least > MAX_REPEAT:
                raise re.error(f"it may demand at most {MAX_REPEAT:,} repeats")
            tree = self._between(list(item), flags, None, None)
            return Repeat(tree, int(least), None if most == _parser.MAXREPEAT else int(most))
        if kind.name == "ANY":
            breaks = "" if flags & re.DOTALL else "\n" if self.unicode else "\n\r\u2028\u2029"
            return Chars(complement((ord(c), ord(c)) for c in breaks))
        if kind.name in ("LITERAL", "NOT_LITERAL"):
            return Chars(self._members([(_parser.LITERAL, value)], flags, kind.name == "NOT_LITERAL"))
        if kind.name == "IN":
            negated = value[0][0].name == "NEGATE"
            return Chars(self._members(value[negated:], flags, negated))
        self.exact = False
        return _NOTHING if kind.name in ("AT", "ASSERT", "ASSERT_NOT") else ANYTHING

    def _members(self, members: list[Any], flags: int, negated: bool) -> Ranges:
        classes = {value.name.removeprefix("CATEGORY_") for kind, value in members if kind.name == "CATEGORY"}
        ranges = [(value, value) for kind, value in members if kind.name == "LITERAL"]
        ranges += [value for kind, value in members if kind.name == "RANGE"]
        if flags & re.IGNORECASE:
            spend(sum(min(high, _LAST_CASED) - min(low, _LAST_CASED) for low, high in ranges))
            ranges += _other_case(ranges)
        for name in classes:
            inverse = name.startswith("NOT_")
            wide = self.unicode or negated != inverse or f"NOT_{name}" in classes
            found = class_ranges(_CLASSES[name.removeprefix("NOT_")], wide and not flags & re.ASCII)
            ranges += complement(found) if inverse else found
        spend(len(ranges) + _RANGE_WORK)
        return complement(ranges) if negated else complement(complement(ranges))


def _is_anchor(item: Any, name: str) -> bool:
    return bool(item[0].name == "AT" and item[1].name.startswith(name))


def _other_case(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    swapped = (chr(code).swapcase() for low, high in ranges for code in range(low, min(high, _LAST_CASED) + 1))
    return [(ord(char), ord(char)) for char in swapped if len(char) == 1]


def to_rust(tree: Tree, write: Callable[[Ranges], str] = rust_class) -> str:
    """`write` gives the expression for one character of a set."""
    if isinstance(tree, Chars):
        return write(tree.ranges)
    if isinstance(tree, Repeat):
        return f"(?:{to_rust(tree.item, write)}){{{tree.least},{'' if tree.most is None else tree.most}}}"
    parts = [to_rust(item, write) for item in tree.items]
    return "".join(parts) if isinstance(tree, Series) else f"(?:{'|'.join(parts)})"
