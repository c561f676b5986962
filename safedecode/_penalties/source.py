"""The prompt as a source: the names, identifiers and passages that a reply may have to repeat."""

import bisect
import re
from collections import Counter, defaultdict
from functools import cached_property

from safedecode._penalties import traits
from safedecode._penalties.traits import Traits, stems_of
from safedecode._reading.atoms import WORD, is_unspaced
from safedecode._reading.words import WORD_LENGTH, Phrase
from safedecode._vocabulary import Vocabulary

_NO_STEMS: frozenset[bytes] = frozenset()
_MAX_SPELLINGS = 24  # words spelt to learn whether a token begins a rare term; past that, it is taken to
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nt](?=[A-Z\\])")
# A word that may be capitalised, and what stands before it if that is the middle of a sentence.
_CAPITALISED = re.compile(r"""(?:(?<=[\w,;:)&=-])(["']?[ \t]+["'(\[“‘«*]*)|([(\[,|/-]"?))?\b([^\W\d_a-z][^\W_]*)""")
# A few words in quotes or backticks, in a sentence: `Replace "river" with "road"`.
_QUOTED_TERM = re.compile(r"""(?<=\w )["'`“‘«„](\w+(?: \w+){0,2})["'`”’»“](?!\w)""")
# The first word of a snake_case name, a path, a file name, a URL, an address or a ticket number.
_COMPOUND = re.compile(r"(?<![\w./@\\-])([^\W_]++)(?:-[^\W\d_]++)*+(?:[_/@\\]\w|\.[a-z]{2}|://|::|-?\d|(?<=\d)-)")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text) if "\\" in text else text


class PromptIndex:
    """Shared by all the rows of one prompt. Each index is built when a step first needs it."""

    def __init__(
        self, vocabulary: Vocabulary, text: str, own_prose: str = "", *, capitalises_nouns: bool = False
    ) -> None:
        self._vocabulary = vocabulary
        self._text = _unescape(text)
        self._own_prose = own_prose
        self._capitalises_nouns = capitalises_nouns
        self._bits: dict[int, int] = {}
        self._following: dict[Phrase, frozenset[bytes]] = {}

    @cached_property
    def _words(self) -> list[str]:
        return WORD.findall(self._text)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, word in enumerate(self._words):
            positions[word.lower()[:WORD_LENGTH]].append(position)
        return dict(positions)

    @cached_property
    def _names(self) -> set[str]:
        terms = {word for quoted in _QUOTED_TERM.findall(self._text) for word in WORD.findall(quoted)}
        if self._capitalises_nouns:
            return terms
        found = [match for match in _CAPITALISED.findall(f"{self._text}\n{self._own_prose}") if match[2][0].isupper()]
        names = terms | {word for spaced, tight, word in found if spaced or tight}
        # So is a word that opens several sentences and is never in lower case.
        openers = Counter(word for word in self._words if word[0].isupper())
        lower_case = set(self._words)
        return names | {word for word, count in openers.items() if count > 1 and word.lower() not in lower_case}

    @cached_property
    def _identifiers(self) -> set[str]:
        return set(_COMPOUND.findall(self._text))

    @cached_property
    def _sorted(self) -> list[tuple[bytes, str]]:
        return sorted((word.lower().encode(errors="replace"), word) for word in {*self._words, *self._names})

    def bits(self, token: int, described: Traits) -> int:
        """What the prompt adds to a token's traits."""
        bits = self._bits.get(token)
        if bits is None:
            bits = self._bits[token] = self._find_bits(token, described) if described.stem else 0
        return bits

    def _find_bits(self, token: int, described: Traits) -> int:
        stem = described.stem
        start = bisect.bisect_left(self._sorted, (stem,))
        end = bisect.bisect_left(self._sorted, (stem + b"\xff",), start)
        bits = 0
        for number, (_, word) in enumerate(self._sorted[start : min(end, start + _MAX_SPELLINGS + 1)]):
            if word.lower()[:WORD_LENGTH] in self._positions:
                bits |= traits.PROMPT_WORD | (traits.BARE_PROMPT_WORD if described.bits & traits.BARE_WORD else 0)
            kind = self._kind(word)
            if kind & ~bits and (number == _MAX_SPELLINGS or self._begins(token, word)):
                bits |= kind
        return bits | (traits.NAME if end - start > _MAX_SPELLINGS else 0)

    def _kind(self, word: str) -> int:
        is_mixed = word.isascii() and not word.isalpha()
        is_camel_case = not word[1:].islower() and not word.isupper() and word != word.lower() and len(word) > 1
        kind = traits.IDENTIFIER if word in self._identifiers or is_mixed or is_camel_case else 0
        is_acronym = len(word) > 1 and word.isupper()
        return kind | (traits.NAME if word in self._names or is_acronym or self._is_rare(word) else 0)

    def _is_rare(self, word: str) -> bool:
        forms = [word] if is_unspaced(word) else [" " + word, " " + word.lower()]
        return all(form.encode(errors="replace") not in self._vocabulary.ids for form in forms)

    def _begins(self, token: int, word: str) -> bool:
        """Whether the word, as the prompt has it or at the start of a sentence, is spelt with this token first."""
        piece = self._vocabulary.pieces[token]
        space = " " if piece.startswith(b" ") else ""
        forms = {word, word[0].upper() + word[1:], *([word.lower()] if self._is_rare(word) else [])}
        for form in (space + form[:WORD_LENGTH] for form in forms):
            data = form.encode(errors="replace")
            if data == piece or (data.startswith(piece) and (self._vocabulary.spell(form) or [])[:1] == [token]):
                return True
        return False

    def following(self, context: Phrase) -> frozenset[bytes]:
        """The stems of the words that come after these words in the prompt."""
        positions = self._positions
        for word in context:
            if word not in positions:
                return _NO_STEMS
        stems = self._following.get(context)
        if stems is None:
            stems = self._following[context] = self._find_following(context)
        return stems

    def _find_following(self, context: Phrase) -> frozenset[bytes]:
        words, size = self._words, len(context)
        rarest = min(range(size), key=lambda index: len(self._positions[context[index]]))
        starts = (position - rarest for position in self._positions[context[rarest]])
        passages = {tuple(words[start : start + size + 1]) for start in starts if 0 <= start < len(words) - size}
        lowered = ([word.lower()[:WORD_LENGTH] for word in passage] for passage in passages)
        return frozenset(stem for *before, word in lowered if tuple(before) == context for stem in stems_of(word))
