"""Makes texts comparable: one case, one form of each letter, ASCII digits, and no accents.

Each character is folded by itself, so a place in the folded text leads back to one in the original.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable

_SIGNS = str.maketrans("−‐‑‒–—’‘ʼ٫٬،、ı", "------'''.',,i")
# Accents, and the vowel points that Hebrew and Arabic mostly leave out. Other scripts spell with their marks.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f]")

# The letters of the scripts that part their words with spaces, and join no prepositions or particles to them.
_SPACED = r"[\p{L}--[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SPACED += r"\p{Tibetan}\p{Arabic}\p{Hebrew}]]"
_REST_OF_LETTER = r"[\p{M}\u1160-\u11ff]"  # a mark, or the vowel or last consonant of a Korean syllable
# For the `regex` module's version 1: a place that is inside no word, number or letter.
EDGE = rf"(?!{_REST_OF_LETTER}|(?<=\d)\d|(?<={_SPACED}\p{{M}}*){_SPACED})"


def fold(text: str) -> str:
    """Returns the text in the form in which it is compared."""
    if text.isascii():
        return text.lower()
    return "".join(map(fold_character, text))


@functools.lru_cache(maxsize=2**14)
def fold_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    if category == "Cf":  # invisible, as a mark of direction is
        return ""
    if category == "No":  # 10² is not 102
        return character
    plain = unicodedata.normalize("NFKD", character).casefold()
    return _OPTIONAL_MARKS.sub("", plain).translate(_SIGNS)


def any_of(words: Iterable[str]) -> str:
    """Returns a pattern for the longest of some folded words that stands whole."""
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"
    return f"{EDGE}(?:{choices}){EDGE}"
