"""The prompt as a source: the names, identifiers and passages that a reply may have to repeat."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from functools import cached_property

from safedecode._chat import Prompt
from safedecode._penalties import traits
from safedecode._penalties.languages import asks_for_sameness, likeliest_language
from safedecode._penalties.phrase_set import NO_STEMS, Stems
from safedecode._penalties.traits import Traits, stems_of
from safedecode._reading import classify
from safedecode._reading.atoms import WORD, is_unspaced
from safedecode._reading.words import WORD_LENGTH, Phrase
from safedecode._vocabulary import Vocabulary

QUOTATION_WORDS = 3  # after this many words of a source, the next is being copied
INITIAL = 4  # bytes
_INSTRUCTION = 1000  # characters at each end of a request, where it says what to do
_MAX_SPELLINGS = 24  # words spelt to learn whether a token begins a rare term; past that, it is taken to
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nt](?=[A-Z\\])")
# A word that may be capitalised, and what stands before it if that is the middle of a sentence.
_CAPITALISED = re.compile(r"""(?:(?<=[\w,;:)&=-])(["']?[ \t]+["'(\[“‘«*]*)|([(\[,|/-]"?))?\b([^\W\d_a-z][^\W_]*)""")
# A few words in quotes or backticks, in a sentence: `Replace "river" with "road"`.
_QUOTED_TERM = re.compile(r"""(?<=\w )["'`“‘«„](\w+(?: \w+){0,2})["'`”’»“](?!\w)""")
# The first word of a snake_case name, a path or a part of one, a file name, a URL, an address or a ticket number.
_COMPOUND = re.compile(r"(?<![\w.@-])([^\W_]++)(?:-[^\W\d_]++)*+(?=[_/@\\]\w|\.[a-z]{2}|://|::|-?\d|(?<=\d)-)")


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text) if "\\" in text else text


class PromptIndex:
    """Shared by all the rows of one prompt. Each index is built when a step first needs it.

    They are tuples where they can be, which the garbage collector stops visiting: a server holds hundreds of prompts.
    """

    def __init__(self, vocabulary: Vocabulary, text: str = "", own_prose: str = "", request: str = "") -> None:
        self._vocabulary = vocabulary
        self._text = _unescape(text)
        self._own_prose = own_prose
        instruction = f"{request[:_INSTRUCTION]}\n{request[_INSTRUCTION:][-_INSTRUCTION:]}"
        language = likeliest_language(instruction) if request else "en"
        self._capitalises_nouns = language == "de"
        self.asks_for_sameness = asks_for_sameness(instruction, language)
        self._bits: dict[int, int] = {}
        self._following: dict[tuple[Phrase, bool], Stems] = {}

    @classmethod
    def of(cls, prompt: Prompt, vocabulary: Vocabulary) -> "PromptIndex":
        """The model's own code and JSON may be copied; of its own prose only the names, or a catchphrase could be."""
        copyable, own_prose = [prompt.given], []
        for text in (text for own, text in prompt.turns[:-1] if own):
            own_prose.append(text)
            if any(sign in text for sign in "`{[=~"):
                copyable += [text[span.start : span.end] for span in classify(text) if span.mode != "prose"]
        return cls(vocabulary, "\n".join(copyable), "\n".join(own_prose), prompt.request)

    @cached_property
    def _clauses(self) -> tuple[Phrase, ...]:
        return tuple(tuple(words) for words in map(WORD.findall, traits.CLAUSE_END.split(self._text)) if words)

    @cached_property
    def _words(self) -> Phrase:
        return tuple(itertools.chain.from_iterable(self._clauses))

    @cached_property
    def _clause_starts(self) -> set[int]:
        """Of the clauses that are long enough to quote."""
        starts = itertools.accumulate(map(len, self._clauses), initial=0)
        return {start for start, words in zip(starts, self._clauses, strict=False) if len(words) > QUOTATION_WORDS}

    @cached_property
    def _openers(self) -> set[str]:
        return {self._words[start] for start in self._clause_starts}

    @cached_property
    def positions(self) -> dict[str, tuple[int, ...]]:
        """Where each word stands."""
        positions = defaultdict(list)
        for position, word in enumerate(self._words):
            positions[word.lower()[:WORD_LENGTH]].append(position)
        return {word: tuple(places) for word, places in positions.items()}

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
    def _sorted(self) -> tuple[tuple[bytes, str], ...]:
        return tuple(sorted((word.lower().encode(errors="replace"), word) for word in {*self._words, *self._names}))

    @cached_property
    def initials(self) -> set[bytes]:
        """How its words begin, up to `INITIAL` bytes: a quick test that rules most tokens out."""
        beginnings = {word[:INITIAL] for word, _ in self._sorted}
        return {beginning[:size] for beginning in beginnings for size in range(1, INITIAL + 1)}

    def bits(self, token: int, known: Traits) -> int:
        """What the prompt adds to a token's traits."""
        bits = self._bits.get(token)
        if bits is None:
            bits = self._bits[token] = self._find_bits(token, known) if known.stem else 0
        return bits

    def _find_bits(self, token: int, known: Traits) -> int:
        stem = known.stem
        start = bisect.bisect_left(self._sorted, (stem,))
        end = bisect.bisect_left(self._sorted, (stem + b"\xff",), start)
        bits = 0
        for number, (_, word) in enumerate(self._sorted[start : min(end, start + _MAX_SPELLINGS + 1)]):
            if word.lower()[:WORD_LENGTH] in self.positions:
                bits |= traits.PROMPT_WORD | (traits.BARE_PROMPT_WORD if known.bits & traits.BARE_WORD else 0)
            kind = self._kind(word)
            if kind & ~bits and (number == _MAX_SPELLINGS or self._begins(token, word)):
                bits |= kind
        return bits | (traits.NAME if end - start > _MAX_SPELLINGS else 0)

    def _kind(self, word: str) -> int:
        is_mixed = word.isascii() and not word.isalpha()
        is_camel_case = not word[1:].islower() and not word.isupper() and word != word.lower() and len(word) > 1
        kind = traits.IDENTIFIER if word in self._identifiers or is_mixed or is_camel_case else 0
        kind |= traits.PROMPT_OPENER if word in self._openers else 0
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

    def repeats_of(self, stem: bytes) -> int:
        """How often the prompt says this word after the first time."""
        return max(len(self.positions.get(stem.decode(errors="replace"), ())) - 1, 0)

    def following(self, context: Phrase, *, opening: bool = False) -> Stems:
        """The stems of the words that come after these words in the prompt, anywhere or where they open a clause."""
        positions = self.positions
        for word in context:
            if word not in positions:
                return NO_STEMS
        stems = self._following.get((context, opening))
        if stems is None:
            stems = self._following[context, opening] = self._find_following(context, opening)
        return stems

    def _find_following(self, context: Phrase, opening: bool) -> Stems:
        words, size = self._words, len(context)
        rarest = min(range(size), key=lambda index: len(self.positions[context[index]]))
        starts = {position - rarest for position in self.positions[context[rarest]]}
        starts = starts & self._clause_starts if opening else starts
        passages = {words[start : start + size + 1] for start in starts if 0 <= start < len(words) - size}
        lowered = ([word.lower()[:WORD_LENGTH] for word in passage] for passage in passages)
        return frozenset(stem for *before, word in lowered if tuple(before) == context for stem in stems_of(word))
