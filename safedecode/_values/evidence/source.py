"""A source, folded once, with the way back to its own offsets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import regex  # type: ignore[import-untyped]
from numpy.typing import NDArray

from safedecode._languages import LANGUAGES, load_language
from ..cldr import locale_data
from ..conventions import Conventions
from ..folding import EDGE, fold, fold_character

Extent = tuple[int, int]  # a start and an end

_SAMPLE = 20_000  # characters, by which the language is told
_UNSPACED_SCRIPTS = {"han": r"\p{Han}", "thai": r"\p{Thai}", "hangul": r"\p{Hangul}"}
_edge = regex.compile(EDGE, regex.VERSION1).match


class Source:
    """Every place that it takes or gives is in the folded `text`, but for those of `original`."""

    def __init__(self, text: str, conventions: Conventions) -> None:
        self._given = text
        self.text = fold(text)
        self.conventions = conventions
        self._found: dict[str, list[Extent]] = {}

    def original(self, extent: Extent) -> Extent:
        """Returns the place in the text as it was given. An accent that follows its letter belongs to it."""
        if self._given.isascii():
            return extent
        start, end = extent
        last = int(self._origins[end - 1]) + 1
        while regex.match(r"\p{M}", self._given[last : last + 1]):
            last += 1
        return int(self._origins[start]), last

    def as_given(self, extent: Extent) -> str:
        """Returns the text at a place, as it was before folding."""
        start, end = self.original(extent)
        return self._given[start:end]

    def is_edge(self, at: int) -> bool:
        """Whether a place lies inside no word and no number."""
        return _edge(self.text, at) is not None

    def has(self, word: str, at: int) -> bool:
        """Whether a folded word stands whole at a place."""
        return at >= 0 and self.text.startswith(word, at) and self.is_edge(at) and self.is_edge(at + len(word))

    def find(self, word: str) -> list[Extent]:
        """Returns each place where a folded word stands whole. For words that are sought again and again."""
        if word not in self._found:
            self._found[word] = list(self.scan(word))
        return self._found[word]

    def scan(self, word: str) -> Iterator[Extent]:
        """The same, one place at a time."""
        at = self.text.find(word) if word else -1
        while at >= 0:
            if self.has(word, at):
                yield at, at + len(word)
            at = self.text.find(word, at + 1)

    def first(self, words: Iterable[str]) -> Extent | None:
        """Returns the first place of the longest of the words that it holds."""
        longest_first = sorted(words, key=lambda word: (-len(word), word))
        return next((extent for word in longest_first for extent in self.find(word)), None)

    @cached_property
    def locales(self) -> list[str]:
        """Those whose everyday words count in it. They cannot all count: `to` is 2 in Danish."""
        own = [self.conventions.locale] if self.conventions.locale else []
        return list(dict.fromkeys([*own, *(_languages_of(self._given[:_SAMPLE]) or ["en"])]))

    @cached_property
    def languages(self) -> list[str]:
        return list(dict.fromkeys(locale_data(locale).language for locale in self.locales))

    @cached_property
    def _origins(self) -> NDArray[np.intp]:
        """For each folded character, the offset of the one that it came from."""
        sizes = np.fromiter(map(len, map(fold_character, self._given)), np.intp, len(self._given))
        return np.repeat(np.arange(len(sizes)), sizes)


def _languages_of(text: str) -> list[str]:
    """Returns, for each script, the languages that have the most of the text's function words and number words."""
    words = set(re.findall(r"[^\s\d.,;:!?()\"'’-]+", text.lower()))
    counts: dict[str, Counter[str]] = {}
    found = []
    for code in LANGUAGES:
        language = load_language(code)
        if language.script in _UNSPACED_SCRIPTS:
            if regex.search(_UNSPACED_SCRIPTS[language.script], text):
                found.append(code)
        elif count := len(words & language.evidence) + len(words & language.numbers):
            counts.setdefault(language.script, Counter())[code] = count
    for by_language in counts.values():
        most = max(by_language.values())
        best = [code for code, count in by_language.items() if count == most]
        found += ["en"] if "en" in best else best
    return found
