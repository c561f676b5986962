"""Whether a reply is working something out, where it repeats on purpose.

Working keeps returning to numbers, operators, formulas, code and the terms of its problem. A story or an essay keeps
bringing other words. So the first earn credit, and the others spend it. Working begins when enough has been earned,
and ends when all is spent. The reply to a problem starts with full credit.

Nobody asked for the default penalty, so it gives way on less evidence: it is light while there is any credit at all.
"""

from safedecode._base import Forkable
from safedecode._reading import Reader, Zone
from safedecode._reading.words import is_unspaced
from . import traits as t
from .problems import Assignment, term_of

_CODE = Zone.CODE  # quicker to read than an attribute of the enum
_TEXT = Zone.TEXT

# Credit is reckoned in tokens, as `light_after_number` is, which sets what a number earns.
_WORD_COST = 4  # with its pieces, and the function words and signs around it
_CHARACTER_COST = 2  # in a script without spaces
_TERM_CREDIT = 8
_CODE_CREDIT = 4  # for each token
_OPERATOR_CREDIT = 10
_OPENING_CREDIT = 40
_FULL_CREDIT = 100


class WorkingTracker(Forkable):
    """Give it each token and each content word. `is_open` then says whether the next word is working."""

    __slots__ = ("_assignment", "_in_number", "_last_character", "_number_credit", "credit", "is_open")

    def __init__(self, assignment: Assignment, number_credit: int) -> None:
        self._assignment = assignment
        self.credit = 0
        self.is_open = False
        self._in_number = False  # "4:30" and "1,000" are one number each
        self._last_character = ""
        self._number_credit = 0 if assignment.kind == "writing" else number_credit
        if assignment.kind == "problem":
            self._earn(_FULL_CREDIT)

    def read_token(self, bits: int, reader: Reader) -> None:
        if reader.zone is _CODE:
            self._earn(_CODE_CREDIT)
        elif reader.zone is not _TEXT:
            return  # the numbers of a JSON document say nothing of its strings
        elif bits & t.WORD:
            self._in_number = False
        elif bits & t.OPERATOR:
            self._in_number = False
            self._earn(_OPERATOR_CREDIT)
        elif bits & t.NUMBER and not self._in_number:
            self._in_number = True
            self._earn(self._number_credit)

    def read_word(self, word: str) -> None:
        """Takes in a word that has ended, and is no function word."""
        terms = self._assignment.terms
        if not (terms or self.credit):
            return
        if word[0].isdigit() or (len(word) == 1 and word.isascii()):
            return  # a number has earned its credit, and a lone letter is a variable
        cost = _WORD_COST
        if is_unspaced(word):
            cost = _CHARACTER_COST
            pair = self._last_character + word
            self._last_character = word
            word = pair
        if term_of(word) in terms:
            self._earn(_TERM_CREDIT)
        else:
            self._spend(cost)

    def spares_terms(self, *, in_doubt: bool) -> bool:
        """Whether the words that the prompt repeats are a problem's terms. In a piece of writing they never are."""
        if self._assignment.kind == "other":
            return in_doubt
        return self._assignment.kind == "problem"

    def _earn(self, credit: int) -> None:
        self.credit += credit
        if self.credit >= _OPENING_CREDIT:
            self.credit = min(self.credit, _FULL_CREDIT)
            self.is_open = True

    def _spend(self, cost: int) -> None:
        self.credit -= cost
        if self.credit <= 0:
            self.credit = 0
            self.is_open = False
