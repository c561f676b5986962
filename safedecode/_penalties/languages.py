"""The function words of each language, and which languages a text is in just now."""

import functools
import tomllib
from importlib import resources
from typing import NamedTuple

from safedecode._forking import Forkable
from safedecode._policy import LANGUAGES

_CERTAIN = 3  # the most doubt that a language can gather
_TOLERATED = 1  # a language with no more doubt than this is spoken


class Language(NamedTuple):
    bit: int
    script: str
    words: frozenset[str]
    telling: frozenset[str]  # the words that are content in no other language
    numbers: frozenset[str]


@functools.cache
def load_languages() -> dict[str, Language]:
    lists = tomllib.loads(resources.files(__package__).joinpath("function_words.toml").read_text("utf-8"))
    languages = {}
    for index, code in enumerate(LANGUAGES):
        words = lists[code]["words"].split()
        languages[code] = Language(
            bit=1 << index,
            script=lists[code]["script"],
            words=frozenset(word.rstrip("*") for word in words),
            telling=frozenset(word for word in words if not word.endswith("*")),
            numbers=frozenset(lists[code]["numbers"].split()),
        )
    return languages


def likeliest_language(words: list[str]) -> str:
    languages = load_languages()
    return max(languages, key=lambda code: sum(map(languages[code].telling.__contains__, words)))


@functools.cache
def _votes(codes: tuple[str, ...]) -> dict[str, int]:
    votes: dict[str, int] = {}
    for language in map(load_languages().__getitem__, codes):
        for word in language.telling:
            votes[word] = votes.get(word, 0) | language.bit
    return votes


class LanguageTracker(Forkable):
    """`bits` has a bit for each language that the last few function words are consistent with.

    A function word casts doubt on each language of its script that lacks it, and doubt is measured from the
    least doubted. So "is", which English shares with Dutch, brings Dutch no nearer, a stray "de" in English
    is undone by the next "the", and two German words in a row are enough for German.
    """

    def __init__(self, codes: tuple[str, ...]) -> None:
        self._codes = codes
        self._votes = _votes(codes)
        self._last_word = ""
        # With no evidence, Latin letters are English.
        is_rival = [code != "en" and "en" in codes and load_languages()[code].script == "latin" for code in codes]
        self._doubts, self.bits = _reweigh(codes, tuple(_CERTAIN * rival for rival in is_rival), 0, _CERTAIN - 1)

    def has(self, word: str) -> bool:
        """Whether this is a function word of a language being spoken."""
        return bool(self._votes.get(word, 0) & self.bits)

    def hear(self, word: str) -> None:
        vote = self._votes.get(word)
        if vote and word != self._last_word:
            self._last_word = word
            self._doubts, self.bits = _reweigh(self._codes, self._doubts, vote, _CERTAIN)

    def loosen(self) -> None:
        """At a new turn the language may well change, so let one word be enough."""
        self._doubts, self.bits = _reweigh(self._codes, self._doubts, 0, _CERTAIN - 1)


@functools.lru_cache(maxsize=8192)
def _reweigh(codes: tuple[str, ...], doubts: tuple[int, ...], vote: int, cap: int) -> tuple[tuple[int, ...], int]:
    languages = [load_languages()[code] for code in codes]
    raised = [(language, doubt + (not vote & language.bit)) for language, doubt in zip(languages, doubts, strict=True)]
    doubts = tuple(
        min(doubt - min(other for rival, other in raised if rival.script == language.script), cap)
        for language, doubt in raised
    )
    return doubts, sum(language.bit for language, doubt in zip(languages, doubts, strict=True) if doubt <= _TOLERATED)
