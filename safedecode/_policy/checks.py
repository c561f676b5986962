"""Checks a value against an annotation, by Pydantic. A `PolicyError` gives its path, its range and what it was."""

import difflib
import functools
import numbers
import re
import reprlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, NoReturn, TypeVar, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, core_schema

from safedecode._base.errors import PolicyError

K = TypeVar("K")
V = TypeVar("V")

_LONGEST_QUOTE = 80  # characters of a user's value in a message
_FORM_TAGS = ("[list]", "[dict]")  # in an error's place, Pydantic notes which form of a collection it tried
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _LONGEST_QUOTE
_short.maxlevel = 3


class FrozenMap(Mapping[K, V]):
    """A read-only dict that can be hashed, so that a policy can. Later entries win, so their order counts."""

    def __init__(self, items: Mapping[K, V]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, FrozenMap):
            return list(self._items.items()) == list(other._items.items())
        return self._items == other

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def check(annotation: Any, path: str, value: Any) -> Any:
    """The value in its checked form. `path` is what an error calls it."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise _explained(path, error.errors(include_url=False)[0]) from None


def _explained(path: str, fault: ErrorDetails) -> PolicyError:
    keys = [key for key in fault["loc"] if key not in _FORM_TAGS]
    path = f"each key of {path_to(path, *keys[:-2])}" if keys[-1:] == ["[key]"] else path_to(path, *keys)
    if fault["type"] == "value_error":
        return PolicyError(f"{path}: {fault['ctx']['error']}")
    words = "True or False" if fault["type"] == "bool_type" else fault["msg"].removeprefix("Input should be ")
    return _mismatch(path, words, fault["input"])


def check_keywords(annotated: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `keywords` that a class, such as a `TypedDict`, annotates and that are not None, each checked."""
    known = annotations_of(annotated)
    return {name: check(known[name], name, keywords[name]) for name in known if keywords.get(name) is not None}


@functools.cache
def annotations_of(annotated: type) -> dict[str, Any]:
    return get_type_hints(annotated, include_extras=True)


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    is_class = isinstance(annotation, type) and hasattr(annotation, "__pydantic_config__")
    return TypeAdapter(annotation, config=None if is_class else ConfigDict(strict=True))


def wanted(words: str, checked_as: Any = None) -> GetPydanticSchema:
    """For `Annotated`: an error says that the value must be `words`. A union needs this, to give one error."""
    return GetPydanticSchema(
        lambda source, handler: core_schema.custom_error_schema(
            handler.generate_schema(checked_as) if checked_as else handler(source), "wanted", custom_error_message=words
        )
    )


def number(low: float, high: float, words: str | None = None) -> GetPydanticSchema:
    """For `Annotated[float, ...]`."""
    return wanted(words or f"a number from {low:g} to {high:g}", Annotated[float, Field(ge=low, le=high)])


def whole_number(low: int, high: int = sys.maxsize) -> GetPydanticSchema:
    """For `Annotated[int, ...]`."""
    words = f"a whole number from {low} " + ("up" if high == sys.maxsize else f"to {high}")
    return wanted(words, Annotated[int, Field(ge=low, le=high), BeforeValidator(_plain_integer)])


def _plain_integer(value: Any) -> Any:
    """numpy's integers are no `int`."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def path_to(path: str, *keys: object) -> str:
    """Such as `modes.json.exempt[2].share`."""
    for key in keys:
        is_name = isinstance(key, str) and re.fullmatch(rf"[^\W\d]\w{{,{_LONGEST_QUOTE}}}", key)
        path += f".{key}" if is_name else f"[{quote(key)}]"
    return path.removeprefix(".")


def quote(value: object) -> str:
    try:
        return _short.repr(value)
    except ValueError:  # Python refuses to spell thousands of digits
        return "a huge number"


def refuse(path: str, words: str, value: object) -> NoReturn:
    raise _mismatch(path, words, value)


def _mismatch(path: str, words: str, value: object) -> PolicyError:
    return PolicyError(f"{path} must be {words}, got {quote(value)}")


def unknown_name(kind: str, name: object, known: Iterable[str]) -> PolicyError:
    known = list(known)
    nearest = difflib.get_close_matches(name[:_LONGEST_QUOTE], known, n=1) if isinstance(name, str) else []
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return PolicyError(f"unknown {kind} {quote(name)}; {hint}")


def require_known(kind: str, names: Iterable[object], known: Collection[str], path: str = "") -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            error = unknown_name(kind, name, known)
            raise PolicyError(f"{path}: {error}") if path else error
