"""Whether a reply is copying: the prompt, its own draft or prose, or a sentence that it was asked to repeat."""

from safedecode._base.forking import Forkable
from safedecode._penalties import traits
from safedecode._penalties.phrase_set import NO_STEMS, PhraseSet, Stems
from safedecode._penalties.prompt_index import QUOTATION_WORDS, PromptIndex
from safedecode._reading import Reader
from safedecode._reading.atoms import is_unspaced
from safedecode._reading.words import Phrase, Words

_QUOTATION_CHARACTERS = 5  # what QUOTATION_WORDS are in a script without spaces
_LINE_CLAUSES = 16  # the last of a line, which may become refrains

# A reply earns credit with each word that goes on with a quotation, and spends 1 on any other. A replaced word breaks
# three quotations, so five quoted words carry a reply over one replacement, and seven over two in a row. A reply
# that has been using its own words is in debt, and must quote nine: a shorter quotation is only a quotation.
_QUOTATION_CREDIT = 2
_BEGINS_TRACKING = 6
_KEEPS_TRACKING = 3
_MOST_CREDIT = 9
_LEAST_CREDIT = -8


class CopyTracker(Forkable):
    """After `look`, `stems` are those of the words that would go on with a copy.

    `is_tracking` says that the reply follows a source so closely that the source decides what repeats, as in an edit.
    """

    __slots__ = (
        "_draft", "_in_quotes", "_line", "_prose", "_quotes", "clause", "credit", "is_tracking", "opens",
        "prompt", "refrains", "stems",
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
        self.credit = 0
        self._line: tuple[str, ...] = ()
        self._prose = PhraseSet()
        self._draft = PhraseSet()

    def end_reasoning(self) -> None:
        self._draft, self._prose, self.refrains, self.credit = self._prose, PhraseSet(), PhraseSet(), 0

    def read(self, word: str) -> None:
        """Take in a word that has ended."""
        self.clause += word + " "
        credit = self.credit
        self.credit = min(max(credit, _LEAST_CREDIT) + _QUOTATION_CREDIT, _MOST_CREDIT) if self._quotes else credit - 1
        self.is_tracking = self.credit >= (_KEEPS_TRACKING if self.is_tracking else _BEGINS_TRACKING)

    def end_clause(self, ending: int, reader: Reader) -> tuple[str, ...]:
        """`ending` has the traits of the token that ended it. Returns the clauses that may be refrains from here on."""
        clause, self.clause = self.clause[:-1], ""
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
        refrains, self._line = self._line, ()
        return refrains

    def look(self, reader: Reader) -> None:
        words = reader.words
        self.stems = NO_STEMS
        if not (words.in_word or self.clause):
            return
        recent, self.opens, self._quotes = words.recent, 0, False
        value = words.field if words.in_value else None
        if value and (reader.mode == "json" or words.in_table):
            self.stems = self._prose.following(" ".join(value), anywhere=True)
        if self._draft or recent[-1] in self.prompt.positions:
            self.stems |= self._quoting(words)
            self.stems |= self.prompt.following(value[-QUOTATION_WORDS:]) if value else NO_STEMS
        if self.refrains:
            self.stems |= self.refrains.following(self.clause + recent[-1] if words.in_word else self.clause[:-1])

    def _quoting(self, words: Words) -> Stems:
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
