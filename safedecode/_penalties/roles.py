"""A token's role: its traits, read at the place where it would stand. To add a role, add it to `_role_bits`."""

import functools
from typing import Any, NamedTuple

import numpy as np

from safedecode._base import Forkable
from safedecode._policy.checks import ROLES
from safedecode._reading import Reader, Zone
from safedecode._reading.words import Words
from . import traits as t
from .copies import INITIAL, NO_STEMS, CopyTracker, PhraseSet, PromptIndex, Stems
from .counts import Counts
from .languages import LanguageTracker
from .traits import Traits, stems_of
from .working import WorkingTracker

CONTENT = "content"
_TEXT = Zone.TEXT  # quicker to read than an attribute of the enum


class Place(NamedTuple):
    zone: Zone
    schema_fixes: bool
    languages: int = 0
    is_tracking: bool = False
    in_character: bool = False
    in_word: bool = False
    is_working: bool = False
    clause_opening: int = 0  # how the last clause ended, if this one has no word yet
    starts_line: bool = False
    expects_key: bool = False
    starts_value: bool = False
    in_data: bool = False  # JSON or a table
    starts_cell: bool = False  # a value only if no space comes first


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
    if place.in_character:
        bits["word_piece"] = t.WORD
    elif place.in_word:
        bits["word_piece"] = t.CHARACTER_TAIL | t.BARE_WORD
    else:
        bits["word_piece"] = t.CHARACTER_TAIL
    bits["code"] = t.VARIABLE
    bits["name"] = t.NAME
    bits["working"] = t.WORD if place.is_working else 0
    bits["copy"] = t.WORD if place.is_tracking else t.IDENTIFIER
    if place.clause_opening:
        is_quotation = place.clause_opening & t.ENDS_IN_QUOTE
        bits["copy"] |= t.REFRAIN_OPENER | (t.PROMPT_WORD if is_quotation else t.PROMPT_OPENER)
    if place.starts_line:
        bits["key"] = t.WORD if place.expects_key else t.KEY
        bits["code"] |= t.KEYWORD
        bits["label"] = t.LINE_LABEL
    if place.starts_value:
        bits["copy"] |= t.PROMPT_WORD | (t.IN_PROSE if place.in_data else 0)
        bits["label"] = t.LABEL
    elif place.starts_cell:
        bits["copy"] |= t.BARE_PROMPT_WORD
        bits["label"] |= t.BARE_LABEL
    return bits


def _role_lists(place: Place) -> dict[str, int]:
    """For each role, the word lists that give a token that role here."""
    if place.zone is not Zone.TEXT:
        return {}
    return {"stopword": place.languages | t.LISTED_STOPWORD, "number": place.languages << t.NUMBER_WORD_SHIFT}


class Protection:
    """The traits and the word lists that protect a token at one place."""

    __slots__ = ("bits", "is_everything", "lists", "mask", "place", "zone")

    def __init__(self, protect: frozenset[str], schema_fixes: bool, zone: Zone | None, fields: Any = ()) -> None:
        """Joins the traits and lists of the roles in `protect`. For text `zone` is None: an enum is slow to hash."""
        self.zone = zone or Zone.TEXT
        self.place = Place(self.zone, schema_fixes, *fields)
        self.bits, self.lists = (
            functools.reduce(int.__or__, (by_role.get(role, 0) for role in protect), 0)
            for by_role in (_role_bits(self.place), _role_lists(self.place))
        )
        self.mask = np.array(self.bits | t.UNCOUNTED, np.int32)  # numpy would otherwise make the array at every step
        self.is_everything = self.bits & t.EVERY_SHAPE == t.EVERY_SHAPE


_protection = functools.lru_cache(maxsize=4096)(Protection)


class RoleTracker(Forkable):
    """After `update`, a token is protected if it has a trait of `protection`, or one of `protected_stems`."""

    __slots__ = (
        "_is_outside_text", "_keys", "_labels", "_line_labels", "_mode", "_openers", "_stems", "_variables", "copies",
        "languages", "protected_stems", "protection", "working",
    )  # fmt: skip
    _owned = ("languages", "copies", "working")

    def __init__(self, languages: LanguageTracker, prompt: PromptIndex, working: WorkingTracker) -> None:
        self.languages = languages
        self.working = working
        self.copies = CopyTracker(prompt)
        self.protection = _protection(frozenset(), False, None)
        self._mode = ""  # at the last update
        self.protected_stems = NO_STEMS
        self._is_outside_text = False  # and not at a place that the schema fixes
        self._labels = self._line_labels = self._keys = self._variables = PhraseSet()
        self._openers = b""  # the first words of those and of refrains, so that one search rules most tokens out
        self._stems: dict[str, Stems] = {}  # by role, of the words that would go on with a known phrase

    def ignores(self, bits: int, reader: Reader) -> bool:
        """Whether a token can be passed over without `read` and `update`.

        The words of code and keys say nothing of the reply's language or copies. A lone letter must still be read,
        since it is a variable.
        """
        if not (self._is_outside_text and bits & (t.WORD | t.NUMBER | t.SIGN)):
            return False
        is_same_place = reader.zone is self.protection.zone and reader.mode == self._mode
        return is_same_place and min(map(len, reader.words.ended_words), default=2) > 1

    def read(self, bits: int, reader: Reader, counts: Counts) -> None:
        """Take in what a token with these traits has ended."""
        words = reader.words
        copies = self.copies
        for word in words.ended_words:
            copies.read(word)
            if self.languages.read(word):
                continue
            self.working.read_word(word)
            if len(word) == 1 and word.isascii() and word.isalpha():
                self._variables = self._learn(self._variables, word, counts, t.VARIABLE)
        if bits & t.WORD:
            return
        for label in words.ended_labels:
            self._labels = self._learn(self._labels, " ".join(label), counts, t.LABEL, t.BARE_LABEL)
            if bits & t.ENDS_LINE:
                self._line_labels = self._learn(self._line_labels, " ".join(label), counts, t.LINE_LABEL)
        for key in words.ended_keys:
            self._keys = self._learn(self._keys, " ".join(key), counts, t.KEY)
        if bits & t.ENDS_CLAUSE:
            for refrain in copies.end_clause(bits, reader):
                copies.refrains = self._learn(copies.refrains, refrain, counts, t.REFRAIN_OPENER)

    def _learn(self, known: PhraseSet, phrase: str, counts: Counts, bit: int, bare_bit: int = 0) -> PhraseSet:
        """The set with one more phrase. The counted tokens that can begin it get its trait."""
        more = known.plus(phrase)
        if more is not known:
            word = phrase.partition(" ")[0]
            counts.mark(stems_of(word), bit, bare_bit)
            opener = f" {word} ".encode(errors="replace")
            self._openers += b"" if opener in self._openers else opener
        return more

    def update(self, reader: Reader, protect: frozenset[str], schema_fixes: bool) -> None:
        """Take in the place where the next token will stand."""
        words = reader.words
        copies = self.copies
        zone = reader.zone
        if self._stems:
            self._stems = {}
            self.protected_stems = NO_STEMS
        self._is_outside_text = zone is not _TEXT and not schema_fixes
        self._mode = reader.mode
        if zone is not _TEXT:
            self.protection = _protection(protect, schema_fixes, zone)
            return
        copies.update(reader)
        if words.field_size and (words.in_value or words.in_line_head):
            self._stems = self._known_fields(words)
        if copies.stems:
            self._stems = self._stems | {"copy": copies.stems}
        if self._stems:
            self.protected_stems = NO_STEMS.union(*[self._stems[role] for role in protect.intersection(self._stems)])
        is_working = self.working.is_open or reader.part == "reasoning"
        common = (self.languages.current, copies.is_tracking, bool(reader.partial), words.joined, is_working)
        if words.field_size and not copies.opens and not words.after_comma:
            self.protection = _protection(protect, schema_fixes, None, common)
            return
        starts_line = not words.field_size and words.in_line_head and reader.mode == "prose"
        starts_value = not words.field_size and words.in_value
        in_data = reader.mode == "json" or words.in_table
        opening = (copies.opens, starts_line, words.expects_key, starts_value, in_data, words.after_comma)
        self.protection = _protection(protect, schema_fixes, None, common + opening)

    def _known_fields(self, words: Words) -> dict[str, Stems]:
        """By role, the stems that would go on with the field being written, as a known label, key or variable."""
        if not (field := words.field):
            return {}
        stems = {}
        if len(field) == len(field[0]) == 1 and field[0].isascii() and field[0].isalpha():
            stems["code"] = stems_of(field[0])  # a letter may be standing alone, though it has not ended yet
        if f" {field[0]} ".encode(errors="replace") in self._openers:
            stems["label"] = (self._labels if words.in_value else self._line_labels).following(" ".join(field))
            stems["key"] = self._keys.following(" ".join(field)) if words.in_line_head else NO_STEMS
        return stems

    def bits(self, token: int, traits: Traits) -> int:
        """All the traits of a token that has no count; those of the others are kept up to date in `Counts`."""
        stem = traits.stem
        bits = traits.bits
        prompt = self.copies.prompt
        if stem[:INITIAL] in prompt.initials:
            bits |= prompt.bits(token, traits)
        if not stem or b" " + stem not in self._openers:
            return bits
        if self._labels.has_opener(stem):
            bits |= t.LABEL | (t.BARE_LABEL if bits & t.BARE_WORD else 0)
        if self._line_labels.has_opener(stem):
            bits |= t.LINE_LABEL
        if self._keys.has_opener(stem):
            bits |= t.KEY
        if len(stem) == 1 and self._variables.has_opener(stem):
            bits |= t.VARIABLE
        return bits | t.REFRAIN_OPENER if self.copies.refrains.has_opener(stem) else bits

    def roles(self, traits: Traits, bits: int) -> list[str]:
        """The roles that a token with these traits would have if it came next."""
        place = self.protection.place
        found = [role for role, role_bits in _role_bits(place).items() if bits & role_bits]
        found += [role for role, lists in _role_lists(place).items() if traits.lists & lists]
        return found + [role for role, stems in self._stems.items() if traits.stem in stems]
