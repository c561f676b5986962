"""What each option may be. A check returns the value in its one frozen form, or raises `PolicyError`."""

import difflib
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    raise PolicyError(f"{option} must be {wanted}, got {_short.repr(value)}")


def unknown_name(kind: str, name: object, known: Iterable[str]) -> PolicyError:
    known = list(known)
    nearest = difflib.get_close_matches(str(name)[:100], known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return PolicyError(f"unknown {kind} {_short.repr(name)}; {hint}")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def number(low: float, high: float, wanted: str | None = None) -> Check:
    def check(option: str, value: Any) -> float:
        if not (_is_number(value) and low <= value <= high):
            refuse(option, wanted or f"a number from {low:g} to {high:g}", value)
        return float(value)

    return check


positive = number(1 / LARGEST, LARGEST, f"a number greater than 0 (from {1 / LARGEST:g} to {LARGEST:g})")


def integer(low: int, high: float = math.inf) -> Check:
    def check(option: str, value: Any) -> int:
        if not (_is_integer(value) and low <= value <= high):
            refuse(option, f"a whole number from {low} " + ("up" if high == math.inf else f"to {high}"), value)
        return int(value)

    return check


def choice(*choices: str | bool) -> Check:
    def check(option: str, value: Any) -> Any:
        if not (isinstance(value, str | bool) and value in choices):
            refuse(option, "one of " + ", ".join(map(repr, choices)), value)
        return value

    return check


def _items(option: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        refuse(option, f"a list of {wanted}", value)
    # A set has no order of its own, and equal policies must be equal.
    items = tuple(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    if len(items) > MAX_ENTRIES:
        raise PolicyError(f"{option} may hold at most {MAX_ENTRIES:,} entries, got {len(items):,}")
    return items


def names(kind: str, known: tuple[str, ...]) -> Check:
    def check(option: str, value: Any) -> tuple[str, ...]:
        items = _items(option, value, f"{kind}s")
        for item in items:
            if not isinstance(item, str) or item not in known:
                raise PolicyError(f"{option}: {unknown_name(kind, item, known)}")
        return items

    return check


def _text(option: str, value: Any, wanted: str = "a word") -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ENTRY_LENGTH:
        refuse(f"each entry of {option}", f"{wanted} (text of 1 to {MAX_ENTRY_LENGTH} characters)", value)
    if re.search("[\ud800-\udfff]", value):
        refuse(f"each entry of {option}", "valid Unicode", value)
    return value


def _entry(option: str, value: Any) -> Entry:
    if _is_integer(value):
        return int(integer(0)(f"a token id in {option}", value))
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
    return _weighted(option, value, number(0, 1)) if isinstance(value, Mapping) else entries(option, value)


def biases(option: str, value: Any) -> FrozenMap[Entry, float]:
    if not isinstance(value, Mapping):
        refuse(option, "a mapping from token id or text to a bias", value)
    finite = number(-LARGEST, LARGEST, f"a number from {-LARGEST:g} to {LARGEST:g}, or -inf to ban")
    return _weighted(option, value, lambda name, bias: -math.inf if bias == -math.inf else finite(name, bias))
