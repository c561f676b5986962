"""Which languages a text is in just now, by its function words."""

import functools
import re
from collections import Counter

from safedecode._base import Forkable
from safedecode._chat import Prompt
from safedecode._languages import LANGUAGES, Cue, load_language
from safedecode._reading.words import WORD, is_unspaced

_SAMPLED_TURNS = 8
_SAMPLE = 300  # characters from the end of each of those turns
_INSTRUCTION = 1000  # characters at each end of a request


class _WordLanguages:
    """For each word, the languages that it is evidence of, and all those of its script."""

    def __init__(self, codes: tuple[str, ...]) -> None:
        languages = [load_language(code) for code in codes]
        self.scripts = Counter[str]()
        for language in languages:
            self.scripts[language.script] += language.bit
        self.words: dict[str, tuple[int, int]] = {}
        for language in languages:
            for word in language.evidence:
                self.words[word] = (self.words.get(word, (0,))[0] | language.bit, self.scripts[language.script])


_word_languages = functools.lru_cache(maxsize=32)(_WordLanguages)


class LanguageTracker(Forkable):
    """`current` is the set of languages that the last few function words are consistent with.

    A function word casts doubt on each language of its script that lacks it. Doubt is measured from the least
    doubted, stops at 3, and up to 1 is tolerated. So "is", which English shares with Dutch, brings Dutch no nearer, a
    stray "de" in English is undone by the next "the", and two German words in a row are enough for German.

    The languages with a doubt of at most 0, 1 and 2 are three sets of bits, so their number costs a step nothing.
    """

    __slots__ = ("_best", "_last_word", "_near", "current", "evidence")

    def __init__(self, codes: tuple[str, ...], prompt: Prompt) -> None:
        evidence = _word_languages(codes)
        self.evidence = evidence.words
        self._last_word = ""
        every = evidence.scripts.total()
        # With no evidence, Latin letters are English.
        rivals = evidence.scripts["latin"] - load_language("en").bit if "en" in codes else 0
        self._best = self.current = every - rivals
        self._near = every
        for _, text in prompt.turns[-_SAMPLED_TURNS:]:
            self._near = every  # at a new turn the language may well change, so one word is enough
            for word in WORD.findall(text[-_SAMPLE:].lower()):
                self.read(word)

    def read(self, word: str) -> bool:
        """Take in a word, and say whether it is a function word of a current language."""
        found = self.evidence.get(word)
        if not found:
            return False
        having, script = found
        best = self._best
        current = self.current
        near = self._near
        if word != self._last_word:
            self._last_word = word
            if having & best:
                kept = having | ~script
                self._best = best & kept
                self.current = current & kept | best
                self._near = near & kept | current
            else:
                self._best = best | current & having
                self.current = current | near & having
                self._near = near | having
        return bool(having & current)


def likeliest_language(text: str) -> str:
    counts = Counter(WORD.findall(text.lower()))
    english_first = sorted(LANGUAGES, key=lambda code: code != "en")
    return max(english_first, key=lambda code: sum(map(counts.__getitem__, load_language(code).evidence & set(counts))))


def instruction_of(request: str) -> str:
    """Returns the two ends of a request, where it says what to do."""
    return f"{request[:_INSTRUCTION]}\n{request[_INSTRUCTION:][-_INSTRUCTION:]}"


def has_cue(cue: Cue, text: str, language: str) -> bool:
    """Whether the text has a word of that list, in this language or in one of another script."""
    return _cue_pattern(cue, language).search(text.lower()) is not None


@functools.cache
def _cue_pattern(cue: Cue, code: str) -> re.Pattern[str]:
    languages = [load_language(other) for other in LANGUAGES if other == code or load_language(other).script != "latin"]
    beginnings = [beginning for language in languages for beginning in language.cues[cue]]
    unspaced = "|".join(re.escape(each) for each in beginnings if is_unspaced(each))
    spaced = "|".join(_beginning_pattern(each) for each in beginnings if not is_unspaced(each))
    return re.compile(rf"\b(?:{spaced})|{unspaced}")


def _beginning_pattern(beginning: str) -> str:
    if beginning.endswith(" "):
        return re.escape(beginning.rstrip()) + r"\b"
    return re.escape(beginning)
