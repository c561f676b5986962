"""Text as atoms, and the last few words with the key, value or cell that they stand in.

An atom is the unit that scanners read: a run of letters and digits, or any other single character. A token border may
cut a run in two, so no scanner may act on where a run ends until it sees the next atom. That one rule makes the
reading independent of how a text was tokenised.
"""

import re

from safedecode._base import Forkable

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

# An atom; its lower case if it is a word; and whether it is a word by itself, as a Han character is.
Atom = tuple[str, str, bool]

WORD_LENGTH = 64  # a longer word is cut to this

# A set of signs is an integer with a bit for each, so that one `&` tells whether a scanner must see a token.
_ANY = 1
_WORD = 2
_NEWLINE = 4
_OTHER = 8
EVERYTHING = -1
ALL_BUT_SPACES = ~_ANY
_KNOWN_SIGNS = "\"\\`<>[]{}$'#/*-%;=:|"
_BITS = {sign: _OTHER << at for at, sign in enumerate(_KNOWN_SIGNS, 1)}

_SHORT_WORDS = 4  # in a label or a key
_SHORT_PARTS = 10  # each side of a hyphen is a part, and each character of a script without spaces
_ENDED_KEPT = 32  # more than one token can end
Phrase = tuple[str, ...]

# After these the next letters go on with a URL, path or identifier.
_CONNECTORS = frozenset("/\\_@#-.:=&?%+~")
_SEPARATORS = frozenset("\n\t.):|<>,;-–—→")
_DASHES = frozenset("-–—")
_APOSTROPHES = frozenset("'’")


def is_word(atom: str) -> bool:
    return atom.isalnum() or (not atom.isascii() and WORD.match(atom) is not None)


def is_unspaced(text: str) -> bool:
    """Whether `text` begins with a character that may be a word by itself."""
    return not text.isascii() and UNSPACED.match(text) is not None


_BITS |= dict.fromkeys(map(chr, range(ord(" "))), _NEWLINE) | {" ": 0, "a": _WORD}


def signs_of(text: str) -> int:
    """The bits of the signs in a text.

    The letter a stands for a word. A control character counts as a newline, and all unknown signs count as one.
    """
    return sum({_BITS.get(sign, _OTHER) for sign in text})


class TokenText:
    """A token's text, with all that can be known of it before its place is."""

    __slots__ = ("atoms", "ending", "is_spaced", "signs", "stretches", "text", "word")

    def __init__(self, text: str) -> None:
        self.text = text
        self.atoms = tuple(map(_describe, split_atoms(text)))
        shape = "".join(["a" if word else atom for atom, word, _ in self.atoms])
        self.signs = _ANY | signs_of(shape)
        self.ending = shape[max(shape.rfind("a"), 0) :]  # from the last word on, which is written "a"
        # The commonest token of all is one word, with or without a space before it.
        self.is_spaced = shape == " a"
        self.word = self.atoms[-1][1] if shape in ("a", " a") and not self.atoms[-1][2] else ""
        self.stretches: tuple[TokenText, ...] = ()  # where it has to be read in several


def _describe(atom: str) -> Atom:
    if atom.isascii():
        return atom, atom.lower()[:WORD_LENGTH] if atom.isalnum() else "", False
    return atom, atom.lower()[:WORD_LENGTH] if is_word(atom) else "", is_unspaced(atom)


class Words(Forkable):
    """Words are kept in lower case. `ended_*` hold what the last token ended."""

    __slots__ = (
        "_escape", "_field_words", "_line_cells", "_line_has_key", "_line_is_item", "_line_is_lower", "_line_is_table",
        "after_comma", "ended_keys", "ended_labels", "ended_words", "expects_key", "field_size", "in_line_head",
        "in_table", "in_value", "in_word", "joined", "recent",
    )  # fmt: skip

    def __init__(self) -> None:
        self.recent: Phrase = ()
        self.joined = False  # letters with no space before them would continue a word
        self.in_value = False
        self.after_comma = False  # letters with no space before them would begin a CSV cell
        self.in_line_head = True  # no separator yet on this line, so these words may be a key
        self.expects_key = False  # the line above was `key: value`
        self.ended_words: Phrase = ()
        self.ended_labels: tuple[Phrase, ...] = ()
        self.ended_keys: tuple[Phrase, ...] = ()
        self.in_word = False  # the last of `recent` has not ended yet
        self.field_size = 0
        self._field_words = 0
        self._escape = ""
        self._line_is_table = False
        self._line_is_lower = False
        self._line_is_item = False
        self._line_has_key = False
        self._line_cells = 0  # short fields on this line; -1 after a long one
        self.in_table = False

    @property
    def field(self) -> Phrase | None:
        """The words since the last separator, if there are few."""
        size = self.field_size
        if not size:
            return ()
        is_short = size <= _SHORT_PARTS and self._field_words <= _SHORT_WORDS
        return self.recent[len(self.recent) - size :] if is_short else None

    def read(self, token_text: TokenText, in_prose: bool) -> None:
        """Read a token that lies wholly in one place."""
        self.ended_words = self.ended_labels = self.ended_keys = ()
        word = token_text.word
        if not word:
            for atom in token_text.atoms if token_text.signs & ALL_BUT_SPACES else token_text.atoms[:1]:
                self.feed(atom, in_prose)
        elif not token_text.is_spaced:
            self._read_letters(token_text.text, word)
        elif self.in_line_head and not self.field_size:
            self.feed(token_text.atoms[0])
            self.feed(token_text.atoms[1])
        else:  # what those two calls would do, in the midst of a line
            recent = self.recent
            if self.in_word:
                self.ended_words = recent[-1:]
            self.recent = (*recent[1 - _SHORT_PARTS :], word)
            self._field_words = self._field_words + 1 if self.field_size else 1
            self.field_size += 1
            self.in_word = self.joined = True
            self.after_comma = False

    def forget_ended(self) -> None:
        self.ended_words = self.ended_labels = self.ended_keys = ()

    def feed(self, described: Atom, in_prose: bool = False) -> None:
        atom, word, stands_alone = described
        if stands_alone:
            self._end_word()
            self._read_letters(atom, word)
            self._end_word()
            return
        if word:
            self._read_letters(atom, word)
            return
        after_word = self.joined
        self.joined = atom in _CONNECTORS or (self.in_word and atom in _APOSTROPHES)
        self.after_comma = False
        if self.in_word:
            self._end_word()
        if in_prose and atom in _SEPARATORS:
            self._separate(atom, after_word=after_word)

    def _read_letters(self, atom: str, word: str) -> None:
        if self.in_word:
            self.recent = (*self.recent[:-1], (self.recent[-1] + word)[:WORD_LENGTH])
            return
        if self.after_comma:
            self.in_value = True
            self.after_comma = False
            self._line_is_table |= not atom[0].isdigit()
        if self.in_line_head and not self.field_size:
            self._line_is_lower = atom[0].islower()
        self.recent = (*self.recent[1 - _SHORT_PARTS :], word)
        if not self.field_size:
            self._field_words = 1
        elif not self.joined:
            self._field_words += 1
        self.field_size += 1
        self.in_word = self.joined = True

    def feed_escaped(self, described: Atom) -> None:
        """Read an atom of a JSON string as the text that it stands for."""
        escape = self._escape
        atom = described[0]
        if not escape and atom != "\\":
            self.feed(described)
            return
        escape += atom
        size = 6 if escape[1:2] == "u" else 2
        self._escape = escape if len(escape) < size else ""
        if not self._escape:
            for text in filter(None, (_unescape(escape[:size]), escape[size:])):
                self.feed(_describe(text))

    def open_value(self) -> None:
        self._end_field()
        self.in_value = True

    def close_value(self) -> None:
        self._end_field()
        self._escape = ""

    def _separate(self, char: str, *, after_word: bool) -> None:
        """Follow the fields of prose."""
        if char == "\n":
            self._end_line()
        elif self.in_line_head and self._is_line_marker(char):
            self.field_size = 0
            self._line_is_item |= char not in ">\t"
            self._line_has_key = self.expects_key and char == "-"
        elif self._line_is_item and self.field_size and (char == "→" or (char in _DASHES and not after_word)):
            self.open_value()
        elif char == ":" and self.in_line_head and (key := self.field):
            self.ended_keys = (*self.ended_keys[-_ENDED_KEPT:], key)
            self._line_has_key = self._line_is_lower
            self.open_value()
        elif char in "|\t>":
            self._end_cell()
            self.in_value = True
            self._line_is_table |= char == "|"
        elif char in ",;":
            self._end_cell()
            self.in_value = self.in_table
            self.after_comma = True
        elif char == "<":
            self._end_field()

    def _is_line_marker(self, char: str) -> bool:
        if self.field_size == 0:
            return char in "->\t"
        return self.field_size == 1 and char in ".)" and self.recent[-1].isdigit()

    def _end_word(self) -> None:
        if self.in_word:
            self.in_word = False
            self.ended_words = self.ended_words[-_ENDED_KEPT:] + self.recent[-1:]

    def _end_field(self) -> None:
        if self.in_value and (label := self.field):
            self.ended_labels = (*self.ended_labels[-_ENDED_KEPT:], label)
        self.field_size = 0
        self.in_value = self.in_line_head = self.after_comma = False

    def _end_cell(self) -> None:
        is_short = self.field is not None
        self._line_cells = self._line_cells + 1 if is_short and self._line_cells >= 0 else -1
        self.in_value = True
        self._end_field()

    def _end_line(self) -> None:
        if self._line_cells > 0:
            self._end_cell()
        self.in_value |= self.in_line_head  # a short line may be a label by itself
        self._end_field()
        self.in_table = self.in_value = self._line_cells > 1 or self._line_is_table
        self.expects_key = self._line_has_key
        self.in_line_head = True
        self._line_cells = 0
        self._line_has_key = self._line_is_table = self._line_is_item = False


def _unescape(escape: str) -> str:
    if escape[1] != "u":
        return " " if escape[1].isalnum() else escape[1]
    try:
        return chr(int(escape[2:], 16))
    except ValueError:
        return " "
