"""What can be said of a token wherever it lands, as bits. `roles.py` says what they mean at each place."""

import codecs
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from safedecode._penalties.languages import load_languages
from safedecode._policy import LANGUAGES
from safedecode._reading.atoms import is_unspaced, is_word
from safedecode._reading.unfenced import KEYWORDS
from safedecode._vocabulary import Vocabulary

# The low bits say in which languages a token begins a function word, and the next in which it is a number word.
NUMBER_WORD_SHIFT = len(LANGUAGES)
(
    LISTED_STOPWORD,  # in the user's own list
    # Every token has exactly one of these six shapes.
    SPECIAL,
    SIGN,  # holds punctuation, or nothing but whitespace
    NUMBER,
    CHARACTER_TAIL,  # begins in mid-character
    BARE_WORD,  # letters with no space before them
    NEW_WORD,  # letters after a space, or in a script without spaces
    KEYWORD,  # may open a line of unfenced code
    # These depend on the prompt.
    NAME,
    IDENTIFIER,
    PROMPT_WORD,
    BARE_PROMPT_WORD,
    # These depend on the reply so far.
    LABEL,
    BARE_LABEL,
    KEY,
    VARIABLE,  # a letter that has stood alone
) = (1 << bit for bit in range(2 * len(LANGUAGES), 2 * len(LANGUAGES) + 16))
WORD = BARE_WORD | NEW_WORD | CHARACTER_TAIL
EVERY_SHAPE = WORD | SPECIAL | SIGN | NUMBER


class Traits(NamedTuple):
    bits: int
    stem: bytes = b""  # in lower case, what a word must begin with for this token to be its first


def stems_of(word: str) -> list[bytes]:
    """The stem of every token that could begin `word`."""
    data = word.encode(errors="replace")
    return [data[:size] for size in range(1, len(data) + 1)]


def spellings(text: str) -> set[str]:
    """A word or phrase as it may stand in a reply: in its usual cases, with a space before it and without."""
    cases = {text, text.lower(), text[0].upper() + text[1:], text.capitalize(), text.title(), text.upper()}
    return cases | {" " + case for case in cases}


class Lexicon(dict[int, Traits]):
    """The traits of each token, worked out when it is first seen: only tokens that have landed can pay."""

    def __init__(self, vocabulary: Vocabulary, stopwords: tuple[str, ...] | None = None) -> None:
        self._vocabulary = vocabulary
        self._words: dict[str, int] = {}
        self._first_tokens: dict[int, int] = {}
        self._unspaced: list[tuple[re.Pattern[str], int]] = []
        for language in load_languages().values():
            self._list(language.numbers, language.bit << NUMBER_WORD_SHIFT, first_tokens=False)
            self._list(language.words if stopwords is None else (), language.bit)
        self._list([word.strip().lower() for word in stopwords or () if word.strip()], LISTED_STOPWORD)

    def _list(self, words: Iterable[str], bit: int, *, first_tokens: bool = True) -> None:
        for word in words:
            self._words[word] = self._words.get(word, 0) | bit
            # A function word that the tokenizer splits is paid for by its first token, like any word.
            for spelling in {word, " " + word, word.capitalize(), " " + word.capitalize()} if first_tokens else ():
                if spelling.encode() not in self._vocabulary.ids and (tokens := self._vocabulary.spell(spelling)):
                    first = next((token for token in tokens if self._vocabulary.pieces[token].strip()), tokens[0])
                    self._first_tokens[first] = self._first_tokens.get(first, 0) | bit
        # With no spaces to stop it, one token may hold several function words.
        if unspaced := [re.escape(word) for word in words if is_unspaced(word)]:
            self._unspaced.append((re.compile(f"(?:{'|'.join(unspaced)}){{1,8}}"), bit))

    def __missing__(self, token: int) -> Traits:
        traits = self[token] = self._describe(token)
        return traits

    def _describe(self, token: int) -> Traits:
        piece = self._vocabulary.piece(token)
        if not piece or token in self._vocabulary.special:
            return Traits(SPECIAL)
        if 0x80 <= piece[0] < 0xC0:
            return Traits(CHARACTER_TAIL)
        text, used = codecs.utf_8_decode(piece, "replace", False)
        word, partial = text.lstrip(" "), piece[used:]
        letters = word + _letter_begun_by(partial)
        if letters[:1].isdigit() or (word.isnumeric() and not partial):
            return Traits(NUMBER)
        if not letters or not all(is_word(char) or char == " " for char in letters):
            return Traits(SIGN)
        bits = NEW_WORD if word != text or is_unspaced(letters) else BARE_WORD
        bits |= self._first_tokens.get(token, 0) | (KEYWORD if text in KEYWORDS else 0)
        if not partial:
            bits |= self._listed_bits(word.lower())
        if is_unspaced(word):
            return Traits(bits, word[0].encode())
        return Traits(bits, word.lower().partition(" ")[0].encode() + partial)

    def _listed_bits(self, text: str) -> int:
        if is_unspaced(text):
            return sum(bit for pattern, bit in self._unspaced if pattern.fullmatch(text))
        return functools.reduce(int.__and__, (self._words.get(word, 0) for word in text.split()))


def _letter_begun_by(partial: bytes) -> str:
    """A character that begins with these bytes; "?" where too few have come to tell letters from signs."""
    if not partial:
        return ""
    size = 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
    if partial[0] < 0xC3 or (size > 2 and len(partial) == 1 and not 0xE4 <= partial[0] <= 0xED):
        return "?"
    return partial.ljust(size, b"\xb0").decode(errors="replace")[0]
