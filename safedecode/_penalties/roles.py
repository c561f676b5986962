"""A token's role: its traits, read at the place where it would land. To add a role, add it to `_role_bits`."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from safedecode._penalties import traits as t
from safedecode._policy import ROLES
from safedecode._reading import Reader, Zone

CONTENT = "content"
QUOTATION_WORDS = 3  # after this many words of the prompt, the next is being copied


class Place(NamedTuple):
    zone: Zone
    languages: int
    schema_fixes: bool
    in_character: bool
    in_word: bool
    starts_line: bool
    expects_key: bool
    starts_value: bool
    starts_cell: bool  # a value only if no space comes first


def place_of(reader: Reader, languages: int, schema_fixes: bool) -> tuple[object, ...]:
    """The fields of a `Place`. A plain tuple is several times quicker to make, and one is made at every step."""
    words = reader.words
    is_empty = not words.field_size
    starts_line = is_empty and words.in_line_head and reader.mode == "prose"
    return (
        reader.zone,
        languages,
        schema_fixes,
        bool(reader.partial),
        words.joined,
        starts_line,
        starts_line and words.expects_key,
        is_empty and words.in_value,
        words.after_comma,
    )


def _role_bits(place: Place) -> dict[str, int]:
    """For each role, the traits that give a token that role here. Copies and labels in mid-phrase go by stem."""
    bits = dict.fromkeys(ROLES, 0)
    bits["special"] = t.SPECIAL
    bits["number"] = t.NUMBER
    bits["syntax"] = t.SIGN | (t.WORD if place.zone is Zone.SYNTAX else 0)
    bits["schema"] = t.WORD | t.SIGN | t.NUMBER if place.schema_fixes else 0
    bits["key"] = t.WORD if place.zone is Zone.KEY else 0
    bits["code"] = t.WORD | t.SIGN if place.zone is Zone.CODE else 0
    if place.zone is not Zone.TEXT:
        return bits
    bits["word_piece"] = t.WORD if place.in_character else t.CHARACTER_TAIL | (t.BARE_WORD if place.in_word else 0)
    bits["stopword"] = place.languages | t.LISTED_STOPWORD
    bits["number"] |= place.languages << t.NUMBER_WORD_SHIFT
    bits["code"] = t.VARIABLE
    bits["name"] = t.NAME
    bits["copy"] = t.IDENTIFIER
    if place.starts_line:
        bits["key"] = t.WORD if place.expects_key else t.KEY
        bits["code"] |= t.KEYWORD
    if place.starts_value:
        bits["copy"] |= t.PROMPT_WORD
        bits["label"] = t.LABEL
    elif place.starts_cell:
        bits["copy"] |= t.BARE_PROMPT_WORD
        bits["label"] = t.BARE_LABEL
    return bits


@functools.lru_cache(maxsize=4096)
def role_bits(place: tuple[object, ...]) -> dict[str, int]:
    return _role_bits(Place._make(place))


@functools.lru_cache(maxsize=4096)
def spared_bits(place: tuple[object, ...], protect: frozenset[str]) -> int:
    return functools.reduce(int.__or__, (role_bits(place)[role] for role in protect), 0)


def first_role(roles: Collection[str], protect: frozenset[str]) -> str:
    """Of a token's roles, the one to name: a spared one if it has any."""
    return min(roles, key=lambda role: (role not in protect, ROLES.index(role)), default=CONTENT)
