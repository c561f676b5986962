"""A token's text, with all that can be known of it before its place is."""

from safedecode._reading.atoms import is_unspaced, is_word, split_atoms

# An atom; its lower case if it is a word; and whether it is a word by itself, as a Han character is.
Atom = tuple[str, str, bool]

WORD_LENGTH = 64  # a longer word is cut to this

# A set of signs is an integer with a bit for each, so that one `&` tells whether a scanner must see a token.
_ANY, _WORD, _NEWLINE, _OTHER = 1, 2, 4, 8
EVERYTHING = -1
ALL_BUT_SPACES = ~_ANY
_KNOWN_SIGNS = "\"\\`<>[]{}$'#/*-%;=:|"
_BITS = {sign: _OTHER << at for at, sign in enumerate(_KNOWN_SIGNS, 1)}
_BITS |= dict.fromkeys(map(chr, range(ord(" "))), _NEWLINE) | {" ": 0, "a": _WORD}


def signs_of(text: str) -> int:
    """The letter a stands for a word. A control character counts as a newline, and all unknown signs count as one."""
    return sum({_BITS.get(sign, _OTHER) for sign in text})


class TokenText:
    __slots__ = ("atoms", "ending", "is_spaced", "signs", "stretches", "text", "word")

    def __init__(self, text: str) -> None:
        self.text = text
        self.atoms = tuple(map(describe, split_atoms(text)))
        shape = "".join(["a" if word else atom for atom, word, _ in self.atoms])
        self.signs = _ANY | signs_of(shape)
        self.ending = shape[max(shape.rfind("a"), 0) :]  # from the last word on, which is written "a"
        # The commonest token of all is one word, with or without a space before it.
        self.is_spaced = shape == " a"
        self.word = self.atoms[-1][1] if shape in ("a", " a") and not self.atoms[-1][2] else ""
        self.stretches: tuple[TokenText, ...] = ()  # where it has to be read in several


def describe(atom: str) -> Atom:
    if atom.isascii():
        return atom, atom.lower()[:WORD_LENGTH] if atom.isalnum() else "", False
    return atom, atom.lower()[:WORD_LENGTH] if is_word(atom) else "", is_unspaced(atom)
