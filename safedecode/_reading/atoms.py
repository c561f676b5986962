"""The units that scanners read: a run of letters and digits, or any other single character.

A token border may cut a run in two, so no scanner may act on where a run ends until it sees the next atom.
That one rule makes the reading independent of how a text was tokenised.
"""

import re

# Han, kana, Thai, Lao, Tibetan, Myanmar and Khmer put no spaces between words.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff"
    "\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003134f"
)
# `\w` leaves out combining accents, the vowel signs of Hebrew, Arabic and Indic scripts, and Persian's non-joiner.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u064b-\u065f\u0670\u0900-\u0963\u0966-\u0dff\u200c"

UNSPACED = re.compile(f"[{_UNSPACED}]")
WORD = re.compile(rf"(?:[^\W_{_UNSPACED}]+|[{_MARKS}])++|[{_UNSPACED}]")
split_atoms = re.compile(rf"{WORD.pattern}|.", re.DOTALL).findall


def is_word(atom: str) -> bool:
    return atom.isalnum() or (not atom.isascii() and WORD.match(atom) is not None)


def is_unspaced(text: str) -> bool:
    """Whether `text` begins with a character that may be a word by itself."""
    return not text.isascii() and UNSPACED.match(text) is not None
