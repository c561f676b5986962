"""Regular expressions, read once so that the grammar, the closing search and the final check agree.

Python's own parser reads a pattern, because its meaning has the last word in the final check. The tree that it
yields is printed for llguidance, and walked by `automaton`.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped]

from .search import parse, parser, search
from .work import spend

Ranges = tuple[tuple[int, int], ...]

_SCAN_WORK = 10_000

MAX_REPEAT = 10_000
_RANGE_WORK = 20
_LAST_CASED = 0x24FF  # the alphabets in common use lie below it


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Every character outside `ranges`, surrogates aside."""
    gaps = []
    start = 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (sys.maxunicode + 1,) * 2]):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


@functools.cache
def _class_ranges(escape: str, wide: bool) -> Ranges:
    """What `re` means by \\d, \\s or \\w: in all of Unicode if `wide`, else in ASCII."""
    return _ranges(re.finditer(escape + "+", _all_characters(), 0 if wide else re.ASCII))


@functools.lru_cache(maxsize=256)
def _property_ranges(name: str) -> Ranges:
    """A Unicode property by any of its names: L, Letter, Script=Greek, Emoji. Raises `re.error`."""
    spend(_SCAN_WORK)
    try:
        return complement(complement(_ranges(regex.finditer(rf"\p{{{name}}}+", _all_characters()))))
    except regex.error:
        raise re.error(f"Unicode has no property {name!r}") from None


def _listed(ranges: Ranges, form: str) -> str:
    """The inside of a character class, with each code point written by `form`."""
    return "".join("-".join(map(form.format, sorted({low, high}))) for low, high in ranges)


def rust_class(ranges: Ranges) -> str:
    spend(len(ranges))
    return "[" + (_listed(ranges, "\\x{{{:x}}}") or r"^\x{0}-\x{10ffff}") + "]"


def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _ranges(runs: Iterable[Any]) -> Ranges:
    return tuple((run.start(), run.end() - 1) for run in runs)


_EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
_FOREIGN = re.compile(
    r"(?P<before>-?)(?P<set>\\[dswDSW]|\\(?P<sign>[pP])\{(?P<property>[\w=]+)\})(?P<after>-?)"
    r"|\\u\{(?P<code>[0-9a-fA-F]+)\}|\\c(?P<control>[a-zA-Z])|\\k<(?P<group>\w+)>|\\.|\(\?<(?=\w)|\[\^\]|[\[\]]",
    re.DOTALL,
)
_RESPELT = {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}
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
    """Parses a regular expression into a tree, or raises `re.error`.

    Unless `unicode`, it keeps to what both Python and JavaScript would match.
    """
    parsed = parse(source)
    reader = _PatternReader(unicode)
    margin = _NOTHING if whole else ANYTHING
    tree = reader.series(list(parsed), parsed.state.flags, margin, margin)
    if not reader.exact:
        search(source, "")  # which raises of a look-behind that `re` would refuse
    return Pattern(tree, reader.exact, source)


def to_python(source: str) -> str:
    r"""Respell what JavaScript and Rust have and `re` lacks: \p{L}, \u{e9}, \cJ, (?<name>...), [^] and [\w-.]."""
    in_class = False

    def respell(found: re.Match[str]) -> str:
        nonlocal in_class
        if members := found["set"]:
            if found["property"]:
                ranges = _property_ranges(found["property"])
                spend(len(ranges) * _RANGE_WORK)
                members = _listed(ranges if found["sign"] == "p" else complement(ranges), "\\U{:08x}")
                members = members if in_class else f"[{members}]"
            hyphen = r"\-" if in_class else "-"  # beside a set of characters it makes no range
            return (found["before"] and hyphen) + members + (found["after"] and hyphen)
        if found["code"] or found["control"]:
            return f"\\U{int(found['code'], 16) if found['code'] else ord(found['control']) % 32:08x}"
        if found["group"]:
            return f"(?P={found['group']})"
        if found[0] in "[]":
            in_class = found[0] == "["
        return found[0] if in_class else _RESPELT.get(found[0], found[0])

    return _FOREIGN.sub(respell, source)


def longest_rest(tree: Tree, repeated: int = 0) -> int:
    """A bound on the characters that any partial match still needs, once a repeat has been `repeated` so often."""
    if isinstance(tree, Chars):
        return 1
    if isinstance(tree, Repeat):
        return longest_rest(tree.item) * max(tree.least - repeated, 1)
    lengths = [longest_rest(item) for item in tree.items]
    return sum(lengths) if isinstance(tree, Series) else max(lengths)


class _PatternReader:
    def __init__(self, unicode: bool) -> None:
        self.unicode = unicode
        self.exact = True

    def series(self, items: list[Any], flags: int, before: Tree | None, after: Tree | None) -> Tree:
        """The tree for items that follow each other.

        `before` and `after` may surround the match unless an anchor forbids it. They are None in mid-pattern.
        """
        while before and items and _is_anchor(items[0], "AT_BEGINNING"):
            items = items[1:]
            before = _NOTHING
        while after and items and _is_anchor(items[-1], "AT_END"):
            lenient = self.unicode and after is ANYTHING and items[-1][1].name == "AT_END"
            items = items[:-1]
            after = Repeat(Chars(((10, 10),)), 0, 1) if lenient else _NOTHING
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
            return self.series(list(value[3]), (flags | value[1]) & ~value[2], before, after)
        if kind.name == "BRANCH":
            return Alternation(tuple(self.series(list(way), flags, before, after) for way in value[1]))
        tree = self._atom(kind, value, flags)
        return Series((before or _NOTHING, tree, after or _NOTHING)) if before or after else tree

    def _atom(self, kind: Any, value: Any, flags: int) -> Tree:
        if kind.name in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, item = value
            if least > MAX_REPEAT:
                raise re.error(f"it may demand at most {MAX_REPEAT:,} repeats")
            tree = self.series(list(item), flags, None, None)
            return Repeat(tree, int(least), None if most == parser.MAXREPEAT else int(most))
        if kind.name == "ANY":
            if flags & re.DOTALL:
                breaks = ""
            elif self.unicode:
                breaks = "\n"
            else:
                breaks = "\n\r\u2028\u2029"
            return Chars(complement((ord(c), ord(c)) for c in breaks))
        if kind.name in ("LITERAL", "NOT_LITERAL"):
            return Chars(self._members([(parser.LITERAL, value)], flags, kind.name == "NOT_LITERAL"))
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
            found = _class_ranges(_CLASSES[name.removeprefix("NOT_")], wide and not flags & re.ASCII)
            ranges += complement(found) if inverse else found
        spend(len(ranges) + _RANGE_WORK)
        return complement(ranges) if negated else complement(complement(ranges))


def _is_anchor(item: Any, name: str) -> bool:
    return bool(item[0].name == "AT" and item[1].name.startswith(name))


def _other_case(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    swapped = (chr(code).swapcase() for low, high in ranges for code in range(low, min(high, _LAST_CASED) + 1))
    return [(ord(char), ord(char)) for char in swapped if len(char) == 1]


def to_rust(tree: Tree, write: Callable[[Ranges], str] = rust_class) -> str:
    """Writes a tree as a Rust regular expression. `write` gives the expression for one character of a set."""
    if isinstance(tree, Chars):
        return write(tree.ranges)
    if isinstance(tree, Repeat):
        return f"(?:{to_rust(tree.item, write)}){{{tree.least},{'' if tree.most is None else tree.most}}}"
    parts = [to_rust(item, write) for item in tree.items]
    return "".join(parts) if isinstance(tree, Series) else f"(?:{'|'.join(parts)})"


_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?"
_ZONE = f"(Z|[+-]{_MINUTE})"
_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"

_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = r"[0-9a-fA-F]"
_GROUP = rf"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = rf"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED}|::([fF]{{4}}:)?{_IPV4})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _uri_char(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


_SEGMENTS = rf"(/{_uri_char(':@')}*)*"
_AUTHORITY = rf"//({_uri_char(':')}*@)?({_uri_char('')}*|\[[0-9a-fA-F:.]+\])(:\d*)?{_SEGMENTS}"
_SUFFIX = rf"(\?{_uri_char(':@/?')}*)?(#{_uri_char(':@/?')}*)?"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|/?({_uri_char(':@')}+{_SEGMENTS})?){_SUFFIX}"
_PATH = rf"/({_uri_char(':@')}+{_SEGMENTS})?|{_uri_char('@')}+{_SEGMENTS}"
_REFERENCE = rf"{_URI}|({_AUTHORITY}|{_PATH})?{_SUFFIX}"
_POINTER = r"(/([^/~]|~[01])*)*"

_UNANCHORED = {
    "date": _DATE,
    # RFC 3339 demands a zone, which a model would have to make up for a text that gives none.
    "time": f"{_TIME}{_ZONE}?",
    "time-local": _TIME,
    "time-zoned": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}?",
    "date-time-local": f"{_DATE}T{_TIME}",
    "date-time-zoned": f"{_DATE}T{_TIME}{_ZONE}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN})",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": _REFERENCE,
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    # pydantic's own
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}
# The `format`s that are enforced, each as a pattern for the whole string. Any other is an annotation.
FORMATS = {name: f"^({source})$" for name, source in _UNANCHORED.items()}


def format_name(pattern: Pattern) -> str | None:
    return next((name for name, source in FORMATS.items() if source == pattern.source), None)
