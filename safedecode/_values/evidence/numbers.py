"""Finds a number in a source: in digits, with a multiplier, as a percentage, or in words."""

import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

import regex  # type: ignore[import-untyped]

from ..cldr import multipliers, number_words
from ..folding import any_of
from ..numbers import numeral_readings
from .source import Extent, Source
from .texts import TextFinder

_NUMERAL = re.compile(r"(?:(?<![\w.])\.)?[0-9]+(?:[.,'][0-9]+)*")
_SPACED_NUMERAL = re.compile(r"(?<![0-9.,])[0-9]{1,3}(?: [0-9]{3})+(?:[.,][0-9]+)?(?![0-9])")
_MINUS_BEFORE = regex.compile(r"(?r)(?<!\d)(?:-|minus |\()(?:\p{Sc}|[a-z]{2,3})? ?")
_JOINED = re.compile(r"[\w/:-]")
_LONGEST = 300  # characters of a numeral
_MOST_IN_WORDS = 10**12
_WORD_PARTS = [*range(1, 20), *range(20, 100, 10), 100, 1000, 10_000, 1_000_000]


class NumberFinder:
    def __init__(self, source: Source, texts: TextFinder) -> None:
        self._source = source
        self._texts = texts

    def find(self, number: Decimal) -> Extent | None:
        """Returns the place of a number. One that stands alone comes before one in a date or a code."""
        if not number.is_finite():
            return None
        places = self._numerals.get(number.copy_abs(), [])
        if number < 0:
            places = [signed for place in places if (signed := self._with_minus(place))]
        alone = next(filter(self._stands_alone, places), None)
        return alone or self._scaled.get(number) or self._in_words(number) or next(iter(places), None)

    @cached_property
    def _numerals(self) -> dict[Decimal, list[Extent]]:
        """The places of each number that the source may mean. A numeral counts whole, so 2012 holds no 12."""
        places: dict[Decimal, list[Extent]] = {}
        for pattern in (_NUMERAL, _SPACED_NUMERAL):
            for found in pattern.finditer(self._source.text):
                for number, extent in self._readings(found.start(), found.end()):
                    places.setdefault(number, []).append(extent)
        return places

    def _readings(self, start: int, end: int) -> Iterator[tuple[Decimal, Extent]]:
        text = self._source.text
        numeral = text[start:end]
        readings = numeral_readings(numeral, self._source.conventions) if len(numeral) <= _LONGEST else set()
        for number in readings:
            yield number, (start, end)
        # It may be several numbers: a list, a row of a table, or a date.
        is_in_row = "," in numeral and text[start - 1 : start] == ","
        if (is_in_row or not readings) and not numeral.isdecimal():
            for part in re.finditer("[^,]+" if "," in numeral else "[0-9]+", numeral):
                yield from self._readings(start + part.start(), start + part.end())

    @cached_property
    def _scaled(self) -> dict[Decimal, Extent]:
        """What `1.2 million`, `3万` and `15%` come to."""
        source = self._source
        scales = {"%": Decimal("0.01")}
        for locale in ["en", *source.locales]:
            scales |= {word: Decimal(scale) for word, scale in multipliers(locale).items()}
        pattern = _scale_pattern(frozenset(scales))
        places: dict[Decimal, Extent] = {}
        for number, extents in self._numerals.items():
            for start, end in extents:
                if found := pattern.match(source.text, end):
                    places.setdefault(number * scales[found[1]], (start, found.end()))
        return places

    def _with_minus(self, extent: Extent) -> Extent | None:
        start, end = extent
        if minus := _MINUS_BEFORE.match(self._source.text, 0, start):
            return minus.start(), end
        if self._source.text.startswith("-", end) and not self._source.text[end + 1 : end + 2].isalnum():
            return start, end + 1
        return None

    def _stands_alone(self, extent: Extent) -> bool:
        start, end = extent
        text = self._source.text
        return not (_JOINED.match(text[start - 1 : start]) or _JOINED.match(text, end))

    def _in_words(self, number: Decimal) -> Extent | None:
        if abs(number) > _MOST_IN_WORDS:
            return None
        text = self._source.text
        for language in self._source.languages:
            before, after = _number_word_patterns(language)
            for spelling in sorted(number_words(number, language), key=lambda word: (-len(word), word)):
                for start, end in self._texts.places(spelling):
                    # `twenty-two` and `two hundred` hold no 2.
                    if not (before.match(text, 0, start) or after.match(text, end)):
                        return start, end
        return None


@functools.lru_cache(maxsize=64)
def _scale_pattern(words: frozenset[str]) -> Any:
    return regex.compile(f" ?({any_of(words)})", regex.VERSION1)


@functools.cache
def _number_word_patterns(language: str) -> tuple[Any, Any]:
    """Returns patterns for a number word that ends at a place, and for one that begins there."""
    spellings = {word for number in _WORD_PARTS for word in number_words(Decimal(number), language, ordinals=False)}
    ones = number_words(Decimal(1), language, ordinals=False)
    scales = {spelling.removeprefix(one).strip() for spelling in spellings for one in ones if _has_one(spelling, one)}
    word = any_of(spellings | scales)
    return regex.compile(rf"(?r){word}[ \-]?", regex.VERSION1), regex.compile(rf"[ \-]?{word}", regex.VERSION1)


def _has_one(spelling: str, one: str) -> bool:
    """Whether a spelling is `one` and then a scale, as `one hundred` and `一百` are."""
    return spelling.startswith(one + " ") or (len(one) == 1 and len(spelling) == 2 and spelling.startswith(one))
