"""What can be said of a token wherever it stands, as bits. `roles.py` says what they mean at each place."""

import bisect
import codecs
import functools
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from safedecode._languages import LANGUAGES, load_language
from safedecode._reading.unfenced import CODE_KEYWORDS
from safedecode._reading.words import is_unspaced, is_word
from safedecode._vocabulary import Vocabulary, character_size

(
    # Every token has exactly one of these six shapes.
    SPECIAL,
    SIGN,  # holds punctuation, or nothing but whitespace
    NUMBER,
    CHARACTER_TAIL,  # begins in mid-character
    BARE_WORD,  # letters with no space before them
    NEW_WORD,  # letters after a space, or in a script without spaces
    KEYWORD,  # may open a line of unfenced code
    ENDS_CLAUSE,
    ENDS_IN_QUOTE,
    ENDS_LINE,
    OPERATOR,  # of arithmetic
    # These depend on the prompt.
    NAME,
    IDENTIFIER,
    PROMPT_WORD,
    BARE_PROMPT_WORD,
    PROMPT_OPENER,  # begins one of its clauses
    # These depend on the reply so far.
    LABEL,
    BARE_LABEL,
    LINE_LABEL,  # has ended a line
    KEY,
    VARIABLE,  # a letter that has stood alone
    IN_PROSE,  # has been counted there
    REFRAIN_OPENER,
    UNCOUNTED,
) = (1 << bit for bit in range(24))
WORD = BARE_WORD | NEW_WORD | CHARACTER_TAIL
EVERY_SHAPE = WORD | SPECIAL | SIGN | NUMBER

# A token's `lists` has a bit for each language in which it begins a function word, then one for each in which it is
# a number word, then one for the user's own stopwords.
NUMBER_WORD_SHIFT = len(LANGUAGES)
LISTED_STOPWORD = 1 << 2 * len(LANGUAGES)

QUOTES = '"“”„«»「『'
CLAUSE_END = re.compile(f"[.!?:\n。！？：।؟{QUOTES}]")
_OPERATOR = re.compile(r"[ )]*[=＝≈+＋×÷→][ (]*")  # stars, slashes and dashes are as often Markdown or punctuation
_LONGEST_RUN = 8  # of function words in one token of a script without spaces


@dataclass(frozen=True, slots=True)
class Traits:
    bits: int
    lists: int = 0
    stem: bytes = b""  # in lower case, what a word must begin with for this token to be its first


@functools.lru_cache(maxsize=4096)
def stems_of(word: str) -> frozenset[bytes]:
    """The stem of every token that could begin `word`."""
    data = word.encode(errors="replace")
    return frozenset(data[:size] for size in range(1, len(data) + 1))


def spellings(text: str) -> set[str]:
    """A word or phrase as it may stand in a reply: in its usual cases, with a space before it and without."""
    cases = {text, text.lower(), text[0].upper() + text[1:], text.capitalize(), text.title(), text.upper()}
    return cases | {" " + case for case in cases}


class _WordLists:
    """The lists that each word is in."""

    def __init__(self, stopwords: tuple[str, ...] | None) -> None:
        self._words: dict[str, int] = {}
        self._unspaced: list[tuple[re.Pattern[str], int]] = []
        languages = [load_language(code) for code in LANGUAGES]
        for language in languages:
            self._add(language.words if stopwords is None else (), language.bit)
        self._add([word.strip().lower() for word in stopwords or () if word.strip()], LISTED_STOPWORD)
        self._spellings = sorted(
            (case.encode(errors="replace"), bits)
            for word, bits in self._words.items()
            for case in {word, word.capitalize()}
        )
        for language in languages:
            self._add(language.numbers, language.bit << NUMBER_WORD_SHIFT)

    def _add(self, words: Iterable[str], bit: int) -> None:
        for word in words:
            self._words[word] = self._words.get(word, 0) | bit
        if unspaced := [re.escape(word) for word in sorted(words) if is_unspaced(word)]:
            self._unspaced.append((re.compile(f"(?:{'|'.join(unspaced)}){{1,{_LONGEST_RUN}}}"), bit))

    def holding(self, text: str) -> int:
        """The bits of the lists that hold every word of the text."""
        if is_unspaced(text):
            return sum(bit for pattern, bit in self._unspaced if pattern.fullmatch(text))
        return functools.reduce(int.__and__, (self._words.get(word, 0) for word in text.split()))

    def begun_by(self, token: int, vocabulary: Vocabulary) -> int:
        """The bits of the lists with a function word that the tokenizer splits, and begins with this token."""
        piece = vocabulary.pieces[token]
        begun = piece.removeprefix(b" ")
        lists = 0
        start, end = (bisect.bisect_left(self._spellings, (edge,)) for edge in (begun, begun + b"\xff"))
        for word, bits in self._spellings[start:end]:
            spelling = piece + word[len(begun) :]
            if bits & ~lists and spelling not in vocabulary.ids:
                lists |= bits if (vocabulary.spell(spelling.decode()) or [])[:1] == [token] else 0
        return lists


_word_lists = functools.lru_cache(maxsize=8)(_WordLists)
_adding = threading.Lock()  # calls in several threads share a lexicon


class Lexicon(dict[int, Traits]):
    """The traits of each token, worked out when it is first seen: only a token that has occurred can be penalised."""

    def __init__(self, vocabulary: Vocabulary, stopwords: tuple[str, ...] | None = None) -> None:
        self._vocabulary = vocabulary
        self._lists = _word_lists(stopwords)
        self.by_stem: dict[bytes, tuple[int, ...]] = {}  # the tokens seen so far

    def __missing__(self, token: int) -> Traits:
        traits = self._describe(token)
        if traits.stem:
            with _adding:
                self.by_stem[traits.stem] = (*self.by_stem.get(traits.stem, ()), token)
        self[token] = traits
        return traits

    def _describe(self, token: int) -> Traits:
        piece = self._vocabulary.piece(token)
        if not piece or token in self._vocabulary.special:
            return Traits(SPECIAL | ENDS_CLAUSE)
        if 0x80 <= piece[0] < 0xC0:
            return Traits(CHARACTER_TAIL)
        text, used = codecs.utf_8_decode(piece, "replace", False)
        word = text.lstrip(" ")
        partial = piece[used:]
        letters = word + _letter_begun_by(partial)
        if letters[:1].isdigit() or (word.isnumeric() and not partial):
            return Traits(NUMBER)
        if not letters or not all(is_word(char) or char == " " for char in letters):
            return Traits(SIGN | _endings(text) | _operator(text))
        bits = NEW_WORD if word != text or is_unspaced(letters) else BARE_WORD
        bits |= KEYWORD if text in CODE_KEYWORDS else 0
        lists = self._lists.begun_by(token, self._vocabulary) | (0 if partial else self._lists.holding(word.lower()))
        stem = word[0].encode() if is_unspaced(word) else word.lower().partition(" ")[0].encode() + partial
        return Traits(bits, lists, stem)


def _endings(text: str) -> int:
    """The traits of a sign that say what it ends: a clause, and perhaps with a quote or a line break."""
    if not CLAUSE_END.search(text) or text[-1].isalnum():
        return 0
    return ENDS_CLAUSE | (ENDS_IN_QUOTE if text[-1] in QUOTES else 0) | (ENDS_LINE if "\n" in text else 0)


def _operator(text: str) -> int:
    return OPERATOR if _OPERATOR.fullmatch(text) else 0


def _letter_begun_by(partial: bytes) -> str:
    """A character that begins with these bytes; "?" where too few have come to tell letters from signs."""
    if not partial:
        return ""
    lead = partial[0]
    size = character_size(lead)
    if lead < 0xC3 or (size > 2 and len(partial) == 1 and not 0xE4 <= lead <= 0xED):
        return "?"
    return partial.ljust(size, b"\xb0").decode(errors="replace")[0]
