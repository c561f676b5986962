"""The kinds of value that options take, checked by Pydantic. A `PolicyError` gives a path, a range and the value."""

import difflib
import functools
import math
import numbers
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_type_hints

import pydantic
from pydantic import BeforeValidator, Field, GetPydanticSchema
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from safedecode._base import PolicyError
from safedecode._languages import LANGUAGES

# The names that `protect` takes, in the order in which an explanation prefers them, where a token has several.
ROLES = (
    "special", "number", "syntax", "schema", "key", "code", "word_piece", "stopword", "name", "copy", "label",
    "working",
)  # fmt: skip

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
    except pydantic.ValidationError as error:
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
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    is_class = isinstance(annotation, type) and hasattr(annotation, "__pydantic_config__")
    return pydantic.TypeAdapter(annotation, config=None if is_class else pydantic.ConfigDict(strict=True))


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


TOKEN_ID = re.compile("0|[1-9][0-9]{0,9}")  # text that could as well be one
MAX_ENTRIES = 100_000  # a dictionary's worth
MAX_ENTRY_LENGTH = 1000
LARGEST = 1e6  # keeps every product of a strength, a count and a score finite in float32

Entry = int | str | re.Pattern[str]


def _collection(words: str, *, listed: Any = None, mapped: Any = None) -> GetPydanticSchema:
    """A list of `listed`, kept as a tuple, or a dict of the type `mapped`, kept as a `FrozenMap`."""

    def schema(_: Any, handler: Any) -> core_schema.CoreSchema:
        forms = {"[list]": listed and list[listed], "[dict]": mapped}
        either = core_schema.tagged_union_schema(
            {tag: handler.generate_schema(form) for tag, form in forms.items() if form},
            lambda value: f"[{type(value).__name__}]",
            custom_error_type="wanted",
            custom_error_message=words,
        )
        return core_schema.no_info_wrap_validator_function(_frozen, either)

    return GetPydanticSchema(schema)


def _frozen(value: Any, check_items: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        value = dict(value)
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        # A set has no order of its own, and equal policies must be equal.
        value = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
    if isinstance(value, dict | list) and len(value) > MAX_ENTRIES:
        raise PolicyError(f"it may hold at most {MAX_ENTRIES:,} entries, got {len(value):,}")
    checked = check_items(value)
    return FrozenMap(checked) if isinstance(checked, dict) else tuple(checked)


def _name(kind: str, known: tuple[str, ...]) -> Any:
    def validate(name: Any) -> Any:
        require_known(kind, [name], known)
        return name

    return Annotated[str, pydantic.PlainValidator(validate), pydantic.WithJsonSchema({"enum": list(known)})]


def _of_text(pattern: re.Pattern[Any]) -> re.Pattern[str]:
    if not isinstance(pattern.pattern, str):
        raise PydanticCustomError("wanted", "a pattern of text")
    return pattern


# Each kind below is a plain type to a type checker, and a frozen value once checked.
_TEXT = f"text of 1 to {MAX_ENTRY_LENGTH} characters"
Word = Annotated[str, Field(min_length=1, max_length=MAX_ENTRY_LENGTH), wanted(_TEXT)]
TokenId = Annotated[int, whole_number(0)]
Share = Annotated[float, number(0, 1)]
Signed = Annotated[float, number(-LARGEST, LARGEST)]
Positive = Annotated[float, number(1 / LARGEST, LARGEST, f"a number greater than 0 ({1 / LARGEST:g} to {LARGEST:g})")]
Bias = Annotated[
    Signed | Annotated[float, Field(le=-math.inf)], wanted(f"a number from {-LARGEST:g} to {LARGEST:g}, or -inf to ban")
]
PromptCounting = Annotated[bool | Literal["assistant"], wanted("False, True or 'assistant'")]

_Entry = Annotated[
    Word | TokenId | Annotated[pydantic.InstanceOf[re.Pattern[str]], pydantic.AfterValidator(_of_text)],
    wanted(f"a token id from 0 up, a compiled pattern, or {_TEXT}"),
]
_Pointer = Annotated[str, Field(pattern="^(/|$)"), wanted("a JSON pointer such as '/*/city'")]
_keys = BeforeValidator(lambda value: list(value) if isinstance(value, Mapping) else value)  # of a Counter, say

WordList = Annotated[Collection[str], _collection("a list of words", listed=Word), _keys]
Roles = Annotated[Collection[str], _collection("a list of roles", listed=_name("role", ROLES)), _keys]
Languages = Annotated[Collection[str], _collection("a list of languages", listed=_name("language", LANGUAGES)), _keys]
EntryList = Annotated[Collection[Entry], _collection("a list (only exempt takes weights)", listed=_Entry)]
# The keys are `Any` because a mapping's keys are invariant: a `dict[str, float]` is no `Mapping[Entry, float]`.
Exemptions = Annotated[
    Collection[Entry] | Mapping[Any, float],
    _collection("a list of entries, or a mapping from each to a share", listed=_Entry, mapped=dict[_Entry, Share]),
]
Biases = Annotated[
    Mapping[Any, float], _collection("a mapping from token id or text to a bias", mapped=dict[_Entry, Bias])
]
_PastValue = Annotated[Word | int | float, wanted(f"a number, or {_TEXT}")]
_ValueList = Annotated[Collection[str | float], _collection("a list of values", listed=_PastValue), _keys]
Pointers = Annotated[
    Collection[str] | Mapping[str, Collection[str | float]],
    _collection(
        "a list of JSON pointers, or a mapping from each to the values taken",
        listed=_Pointer,
        mapped=dict[_Pointer, _ValueList],
    ),
]
