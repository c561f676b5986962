"""The kinds of value that options take. Each is a plain type to a type checker, and a frozen value once checked."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    InstanceOf,
    PlainValidator,
    WithJsonSchema,
)
from pydantic_core import PydanticCustomError, core_schema

from safedecode._base.errors import PolicyError
from safedecode._languages import LANGUAGES
from safedecode._policy.checks import FrozenMap, number, require_known, wanted, whole_number
from safedecode._policy.names import ROLES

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

    return Annotated[str, PlainValidator(validate), WithJsonSchema({"enum": list(known)})]


def _of_text(pattern: re.Pattern[Any]) -> re.Pattern[str]:
    if not isinstance(pattern.pattern, str):
        raise PydanticCustomError("wanted", "a pattern of text")
    return pattern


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
    Word | TokenId | Annotated[InstanceOf[re.Pattern[str]], AfterValidator(_of_text)],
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
_Scalar = Annotated[Word | int | float, wanted(f"a number, or {_TEXT}")]
_Taken = Annotated[Collection[str | float], _collection("a list of values", listed=_Scalar), _keys]
Pointers = Annotated[
    Collection[str] | Mapping[str, Collection[str | float]],
    _collection(
        "a list of JSON pointers, or a mapping from each to the values taken",
        listed=_Pointer,
        mapped=dict[_Pointer, _Taken],
    ),
]
