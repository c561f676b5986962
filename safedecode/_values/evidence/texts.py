"""Finds a string in a source. Case, accents, spaces and punctuation do not count."""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import regex  # type: ignore[import-untyped]
from numpy.typing import NDArray

from ..cldr import locale_data
from ..folding import fold
from .source import Extent, Source

# A point between digits counts: 1.5 is not 15.
_IGNORED = regex.compile(r"(?:(?!(?<=\d)[.,]\d)[^\p{L}\p{M}\p{N}])+")
_STEM = regex.compile(r"[\p{L}\p{M}]{5}\Z")
_ENDING = regex.compile(r"[\p{L}\p{M}]{1,2}(?![\p{L}\p{M}])")
_CAPITALS = regex.compile(r"(?:\p{Lu}\.?)+")
_CURRENCY_CODE = re.compile("[A-Z]{3}")
_LEAST_DIGITS = 6  # of a number that is written in groups because it is long, as a telephone's is


class TextFinder:
    def __init__(self, source: Source) -> None:
        self._source = source

    def find(self, text: str) -> Extent | None:
        """Returns the closest match: as it is, in other punctuation, with an ending, as a sign, or by initials."""
        folded = fold(text).strip()
        exact = next(filter(self._is_no_fraction, self._source.scan(folded)), None)
        spelt_out = exact or next(self.places(folded), None) or self._inflected(folded)
        return spelt_out or self._currency(text) or self._initials(text)

    def find_digits(self, digits: str) -> Extent | None:
        return next(self.places(digits), None) if len(digits) >= _LEAST_DIGITS else None

    def places(self, folded: str) -> Iterator[Extent]:
        """Yields each place where the text's letters and digits stand as whole words."""
        for start, end in self._beginnings(folded):
            if self._source.is_edge(end) and self._is_no_fraction((start, end)):
                yield start, end

    def _beginnings(self, folded: str) -> Iterator[Extent]:
        wanted = _IGNORED.sub("", folded)
        at = self._letters.find(wanted) if wanted else -1
        while at >= 0:
            start = int(self._offsets[at])
            if self._source.is_edge(start):
                yield start, int(self._offsets[at + len(wanted) - 1]) + 1
            at = self._letters.find(wanted, at + 1)

    def _is_no_fraction(self, extent: Extent) -> bool:
        """Whether neither end cuts a number at its point."""
        start, end = extent
        around = (self._source.text[max(start - 2, 0) : start + 1], self._source.text[end - 1 : end + 2])
        return not any(re.fullmatch(r"\d[.,]\d", each) for each in around)

    def _inflected(self, folded: str) -> Extent | None:
        """A long word may have a short ending, such as a plural's or a case's."""
        if not _STEM.search(folded):
            return None
        for start, end in self._beginnings(folded):
            if ending := _ENDING.match(self._source.text, end):
                return start, ending.end()
        return None

    def _currency(self, code: str) -> Extent | None:
        if not _CURRENCY_CODE.fullmatch(code):
            return None
        for locale in [*self._source.locales, "en"]:
            data = locale_data(locale)
            sign = fold(data.currency_symbols.get(code, code))
            name = fold(data.currencies.get(code, code))
            if extent := self._source.first([sign, name, name + "s"]):
                return extent
        return None

    def _initials(self, name: str) -> Extent | None:
        """Finds a name of several words as its capitals. They may take one letter more, as in NYC or SFO."""
        words = name.split()
        if len(words) < 2 or not all(word.istitle() for word in words):
            return None
        for start, end in self._beginnings(fold("".join(word[0] for word in words))):
            extent = (start, end if self._source.is_edge(end) else end + 1)
            if self._source.is_edge(extent[1]) and _CAPITALS.fullmatch(self._source.as_given(extent)):
                return extent if self._has_small_letters else None
        return None

    @cached_property
    def _has_small_letters(self) -> bool:
        """In a text that is all capitals, any short word would pass for initials."""
        return not self._source.as_given((0, len(self._source.text))).isupper()

    @cached_property
    def _letters(self) -> str:
        return str(_IGNORED.sub("", self._source.text))

    @cached_property
    def _offsets(self) -> NDArray[np.intp]:
        """For each of `_letters`, its place in the source."""
        is_kept = np.ones(len(self._source.text), np.bool_)
        for ignored in _IGNORED.finditer(self._source.text):
            is_kept[ignored.start() : ignored.end()] = False
        return np.flatnonzero(is_kept)
