"""What each option may be. A check returns the value in its one frozen form, or raises `PolicyError`."""

import difflib
import math
import numbers
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from safedecode._errors import PolicyError

# In the order in which an explanation prefers them, where a token has several.
ROLES = ("special", "number", "syntax", "schema", "key", "code", "word_piece", "stopword", "name", "copy", "label")
LANGUAGES = ("en", "de", "fr", "es", "pt", "it", "nl", "ru", "zh", "ja")
MAX_ENTRIES = 100_000
MAX_ENTRY_LENGTH = 1000
LARGEST = 1e6  # keeps every product of a strength, a count and a score finite in float32

Entry = int | str | re.Pattern[str]
Check = Callable[[str, Any], Any]
K = TypeVar("K")
V = TypeVar("V")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


class FrozenMap(Mapping[K, V]):
    """A read-only dict that can be hashed, so that a policy can."""

    def __init__(self, items: Iterable[tuple[K, V]]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def refuse(option: str, wanted: str, value: object) -> NoReturn:
    is_unprintable = isinstance(value, int) and value.bit_length() > 4096  # Python refuses to spell it
    raise PolicyError(f"{option} must be {wanted}, got {'a huge number' if is_unprintable else _short.repr(value)}")


def unknown_name(kind: str, name: object, known: Iterable[str]) -> PolicyError:
    known = list(known)
    nearest = difflib.get_close_matches(str(name)[:100], known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return PolicyError(f"unknown {kind} {_short.repr(name)}; {hint}")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Number:
    low: float
    high: float
    wanted: str | None = None

    def __call__(self, option: str, value: Any) -> float:
        if not (_is_number(value) and self.low <= value <= self.high):
            refuse(option, self.wanted or f"a number from {self.low:g} to {self.high:g}", value)
        return float(value)


positive = Number(1 / LARGEST, LARGEST, f"a number greater than 0 (from {1 / LARGEST:g} to {LARGEST:g})")


@dataclass(frozen=True)
class Integer:
    low: int
    high: float = math.inf

    def __call__(self, option: str, value: Any) -> int:
        if not (_is_integer(value) and self.low <= value <= min(self.high, sys.maxsize)):
            upper = "up" if self.high == math.inf else f"to {self.high}"
            refuse(option, f"a whole number from {self.low} {upper}", value)
        return int(value)


class Choice:
    def __init__(self, *choices: str | bool) -> None:
        self.choices = choices

    def __call__(self, option: str, value: Any) -> Any:
        if not (isinstance(value, str | bool) and value in self.choices):
            refuse(option, "one of " + ", ".join(map(repr, self.choices)), value)
        return value


def _items(option: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        refuse(option, f"a list of {wanted}", value)
    # A set has no order of its own, and equal policies must be equal.
    items = tuple(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    if len(items) > MAX_ENTRIES:
        raise PolicyError(f"{option} may hold at most {MAX_ENTRIES:,} entries, got {len(items):,}")
    return items


@dataclass(frozen=True)
class Names:
    kind: str
    known: tuple[str, ...]

    def __call__(self, option: str, value: Any) -> tuple[str, ...]:
        items = _items(option, value, f"{self.kind}s")
        for item in items:
            if not isinstance(item, str) or item not in self.known:
                raise PolicyError(f"{option}: {unknown_name(self.kind, item, self.known)}")
        return items


def _text(option: str, value: Any, wanted: str = "a word") -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ENTRY_LENGTH:
        refuse(f"each entry of {option}", f"{wanted} (text of 1 to {MAX_ENTRY_LENGTH} characters)", value)
    if re.search("[\ud800-\udfff]", value):
        refuse(f"each entry of {option}", "valid Unicode", value)
    return value


def _entry(option: str, value: Any) -> Entry:
    if _is_integer(value):
        return Integer(0)(f"a token id in {option}", value)
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        return value
    return _text(option, value, "a token id, a compiled pattern, or a word or phrase")


def words(option: str, value: Any) -> tuple[str, ...]:
    return tuple(_text(option, item) for item in _items(option, value, "words"))


def entries(option: str, value: Any) -> tuple[Entry, ...]:
    if isinstance(value, Mapping):
        refuse(option, "a list (only exempt takes weights)", value)
    return tuple(_entry(option, item) for item in _items(option, value, "token ids, words, phrases or patterns"))


def _weighted(option: str, value: Mapping[Any, Any], weight: Check) -> FrozenMap[Entry, float]:
    return FrozenMap(
        (_entry(option, key), weight(f"{option}[{_short.repr(key)}]", value[key]))
        for key in _items(option, value, "entries")
    )


def exemptions(option: str, value: Any) -> tuple[Entry, ...] | FrozenMap[Entry, float]:
    return _weighted(option, value, Number(0, 1)) if isinstance(value, Mapping) else entries(option, value)


def pointers(option: str, value: Any) -> tuple[str, ...] | FrozenMap[str, tuple[str, ...]]:
    listed = _items(option, value, "JSON pointers")
    for pointer in listed:
        if not isinstance(pointer, str) or pointer[:1] not in ("", "/"):
            refuse(f"each entry of {option}", "a JSON pointer such as '/*/city'", pointer)
    if isinstance(value, Mapping):
        return FrozenMap((pointer, words(f"{option}[{pointer!r}]", value[pointer])) for pointer in listed)
    return listed


def biases(option: str, value: Any) -> FrozenMap[Entry, float]:
    if not isinstance(value, Mapping):
        refuse(option, "a mapping from token id or text to a bias", value)
    finite = Number(-LARGEST, LARGEST, f"a number from {-LARGEST:g} to {LARGEST:g}, or -inf to ban")
    return _weighted(option, value, lambda name, bias: -math.inf if bias == -math.inf else finite(name, bias))
