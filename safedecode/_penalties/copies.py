"""Whether a reply is copying: the prompt, its own draft or prose, or a sentence that it was asked to repeat."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from functools import cached_property

from safedecode._base import Forkable
from safedecode._chat import Prompt
from safedecode._reading import Reader, classify
from safedecode._reading.words import WORD, WORD_LENGTH, Phrase, Words, is_unspaced
from safedecode._vocabulary import Vocabulary
from . import traits
from .languages import has_cue, instruction_of, likeliest_language
from .traits import Traits, stems_of

Stems = frozenset[bytes]

NO_STEMS: Stems = frozenset()
_KEPT_BYTES = 16_384  # a few thousand words; the oldest go, so that a search has a bound
_MATCHES = 16  # the latest, for the same reason

QUOTATION_WORDS = 3  # after this many words of a source, the next is being copied
INITIAL = 4  # bytes
_MAX_SPELLINGS = 24  # words spelt to learn whether a token begins a rare term; past that, it is taken to
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nt](?=[A-Z\\])")
# A word that may be capitalised, and what stands before it if that is the middle of a sentence.
_CAPITALISED = re.compile(r"""(?:(?<=[\w,;:)&=-])(["']?[ \t]+["'(\[“‘«*]*)|([(\[,|/-]"?))?\b([^\W\d_a-z][^\W_]*)""")
# A few words in quotes or backticks, in a sentence: `Replace "river" with "road"`.
_QUOTED_TERM = re.compile(r"""(?<=\w )["'`“‘«„](\w+(?: \w+){0,2})["'`”’»“](?!\w)""")
# The first word of a snake_case name, a path or a part of one, a file name, a URL, an address or a ticket number.
_COMPOUND = re.compile(r"(?<![\w.@-])([^\W_]++)(?:-[^\W\d_]++)*+(?=[_/@\\]\w|\.[a-z]{2}|://|::|-?\d|(?<=\d)-)")

_QUOTATION_CHARACTERS = 5  # what QUOTATION_WORDS are in a script without spaces
_LINE_CLAUSES = 16  # the last of a line, which may become refrains
# The copy score gains 2 for a word that goes on with a quotation, and loses 1 for any other. A replaced word breaks
# three quotations, so five quoted words carry a reply over one replacement, and seven over two in a row. A reply
# that has been using its own words is below zero, and must quote nine: a shorter quotation is only a quotation.
_QUOTATION_GAIN = 2
_BEGINS_TRACKING = 6
_KEEPS_TRACKING = 3
_MAX_SCORE = 9
_MIN_SCORE = -8


class PhraseSet(bytes):
    """One phrase a line, with spaces around each word. As plain bytes it is free to fork, and is searched in C."""

    def plus(self, phrase: str) -> "PhraseSet":
        """The set with this phrase added, or the very same object if it has the phrase already."""
        line = f" {phrase} \n".encode(errors="replace")
        return self if self.find(b"\n" + line) >= 0 else PhraseSet((self[-_KEPT_BYTES:] or b"\n") + line)

    def has_opener(self, stem: bytes) -> bool:
        return self.find(b"\n " + stem) >= 0

    def following(self, words: str, *, anywhere: bool = False) -> Stems:
        """The stems of the words that follow these, at the beginning of a phrase or anywhere in one."""
        wanted = f"\n {words} ".encode(errors="replace")[anywhere:]
        stems = NO_STEMS
        end = len(self)
        for _ in range(_MATCHES):
            if (end := self.rfind(wanted, 0, end)) < 0:
                break
            start = end + len(wanted)
            stems |= stems_of(self[start : self.find(b" ", start)].decode() or "\n")  # the end is an answer too
        return stems


def _unescape(text: str) -> str:
    """Replaces the JSON escapes that would hide a prompt's words."""
    if "\\" not in text:
        return text
    return _ESCAPE.sub(_escaped_character, text)


def _escaped_character(escape: re.Match[str]) -> str:
    """The character that an escape gives by its code. A line break or a tab becomes a space."""
    code = escape[1]
    return chr(int(code, 16)) if code else " "


class PromptIndex:
    """The names, identifiers and passages of a prompt, which a reply may have to repeat. Its rows share one.

    Each index is built when a step first needs it. They are tuples where they can be, which the garbage collector
    stops visiting: a server holds hundreds of prompts.
    """

    def __init__(self, vocabulary: Vocabulary, text: str = "", own_prose: str = "", request: str = "") -> None:
        self._vocabulary = vocabulary
        self._text = _unescape(text)
        self._own_prose = own_prose
        instruction = instruction_of(request)
        language = likeliest_language(instruction) if request else "en"
        self._capitalises_nouns = language == "de"
        self.asks_for_sameness = has_cue("sameness", instruction, language)
        self._bits: dict[int, int] = {}
        self._following: dict[tuple[Phrase, bool], Stems] = {}

    @classmethod
    def of(cls, prompt: Prompt, vocabulary: Vocabulary) -> "PromptIndex":
        """Indexes what a reply may copy from a prompt.

        That includes the code and JSON of the model's earlier replies. Of their prose only the names count, or a
        catchphrase could be copied, too.
        """
        copyable = [prompt.given]
        own_prose = prompt.earlier_replies
        for text in own_prose:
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
        """The positions of the first words of the clauses that are long enough to quote."""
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
        """The words that count as names: quoted terms, and words that are capitalised in mid-sentence."""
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
        """The traits that a token gets for beginning this word of the prompt."""
        is_mixed = word.isascii() and not word.isalpha()
        is_camel_case = not word[1:].islower() and not word.isupper() and word != word.lower() and len(word) > 1
        kind = traits.IDENTIFIER if word in self._identifiers or is_mixed or is_camel_case else 0
        kind |= traits.PROMPT_OPENER if word in self._openers else 0
        is_acronym = len(word) > 1 and word.isupper()
        return kind | (traits.NAME if word in self._names or is_acronym or self._is_rare(word) else 0)

    def _is_rare(self, word: str) -> bool:
        """Whether the tokenizer has no single token for the word."""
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
        words = self._words
        size = len(context)
        rarest = min(range(size), key=lambda index: len(self.positions[context[index]]))
        starts = {position - rarest for position in self.positions[context[rarest]]}
        starts = starts & self._clause_starts if opening else starts
        passages = {words[start : start + size + 1] for start in starts if 0 <= start < len(words) - size}
        lowered = ([word.lower()[:WORD_LENGTH] for word in passage] for passage in passages)
        return frozenset(stem for *before, word in lowered if tuple(before) == context for stem in stems_of(word))


class CopyTracker(Forkable):
    """After `update`, `stems` are those of the words that would go on with a copy.

    `is_tracking` says that the reply follows a source so closely that the source decides what repeats, as in an edit.
    """

    __slots__ = (
        "_draft", "_in_quotes", "_line", "_prose", "_quotes", "clause", "is_tracking", "opens", "prompt", "refrains",
        "score", "stems",
    )  # fmt: skip

    def __init__(self, prompt: PromptIndex) -> None:
        self.prompt = prompt
        self.stems = NO_STEMS
        self.is_tracking = False
        self.opens = traits.ENDS_CLAUSE  # how the last clause ended, while the next has no word yet
        self.refrains = PhraseSet()  # the clauses of earlier lines, if the request asks for the same text again
        self.clause = ""  # its words that have ended, each with a space after it
        self._in_quotes = False
        self._quotes = False  # the last words are in a source
        self.score = 0
        self._line: tuple[str, ...] = ()
        self._prose = PhraseSet()
        self._draft = PhraseSet()

    def end_reasoning(self) -> None:
        self._draft = self._prose
        self._prose = PhraseSet()
        self.refrains = PhraseSet()
        self.score = 0

    def read(self, word: str) -> None:
        """Take in a word that has ended."""
        self.clause += word + " "
        score = self.score
        self.score = min(max(score, _MIN_SCORE) + _QUOTATION_GAIN, _MAX_SCORE) if self._quotes else score - 1
        self.is_tracking = self.score >= (_KEEPS_TRACKING if self.is_tracking else _BEGINS_TRACKING)

    def end_clause(self, ending: int, reader: Reader) -> tuple[str, ...]:
        """Ends the current clause, and returns the clauses that may be refrains from here on.

        `ending` has the traits of the token that ended it.
        """
        clause = self.clause[:-1]
        self.clause = ""
        self._in_quotes = bool(ending & traits.ENDS_IN_QUOTE)
        self.opens = ending & (traits.ENDS_CLAUSE | traits.ENDS_IN_QUOTE)
        in_prose = reader.mode == "prose"
        if clause and in_prose and not reader.words.in_table:
            self._prose = self._prose.plus(clause)
        if not self.prompt.asks_for_sameness:
            return ()
        self._line = (*self._line[-_LINE_CLAUSES:], clause) if clause else self._line
        if in_prose and not ending & traits.ENDS_LINE:
            return ()
        refrains = self._line
        self._line = ()
        return refrains

    def update(self, reader: Reader) -> None:
        words = reader.words
        self.stems = NO_STEMS
        if not (words.in_word or self.clause):
            return
        recent = words.recent
        self.opens = 0
        self._quotes = False
        value = words.field if words.in_value else None
        if value and (reader.mode == "json" or words.in_table):
            self.stems = self._prose.following(" ".join(value), anywhere=True)
        if self._draft or recent[-1] in self.prompt.positions:
            self.stems |= self._quoting(words)
            self.stems |= self.prompt.following(value[-QUOTATION_WORDS:]) if value else NO_STEMS
        if self.refrains:
            self.stems |= self.refrains.following(self.clause + recent[-1] if words.in_word else self.clause[:-1])

    def _quoting(self, words: Words) -> Stems:
        """The stems that would go on with a quotation of the prompt or the draft. Notes whether one is under way."""
        recent = words.recent
        unspaced = is_unspaced(recent[-1])
        size = _QUOTATION_CHARACTERS if unspaced else QUOTATION_WORDS
        stems = self._following(recent[-size:]) if len(recent) >= size else NO_STEMS
        self._quotes = bool(stems)
        if unspaced:  # with no spaces or capitals, a name shows only by its pairs
            return self._following(recent[-1:])
        if (begun := self.clause.count(" ") + words.in_word) >= size:
            return stems
        clause = recent[-begun:]
        return stems | (self._following(clause) if self._in_quotes else self.prompt.following(clause, opening=True))

    def _following(self, context: Phrase) -> Stems:
        stems = self.prompt.following(context)
        return stems | self._draft.following(" ".join(context), anywhere=True) if self._draft else stems
