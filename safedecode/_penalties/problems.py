"""What a prompt asks for: the solution of a problem, a piece of writing, or something else."""

import itertools
import re
import unicodedata
from collections import Counter
from typing import Literal, NamedTuple

from safedecode._chat import Prompt
from safedecode._languages import load_language
from safedecode._reading.words import WORD, is_unspaced
from .languages import has_cue, instruction_of, likeliest_language

_FEWEST_GIVENS = 2
_TERMS_FOR_A_GIVEN = 2  # any question may repeat its topic, but a puzzle repeats several things
_LONGEST_BRIEF = 600  # characters. A longer request may hold the article that it names, and ask for its facts
_IN_SENTENCE = r"[^.!?。！？؟\n]"
# A whole sentence, with any decimal points. A question that ends in a quote is a character's.
_QUESTION = re.compile(rf"(?<!{_IN_SENTENCE})(?:{_IN_SENTENCE}|\.\d)*+[?？؟](?![\"”»」])")
_NUMERAL = re.compile(r"\d+(?:[.,:]\d+)*")
_YEAR = re.compile(r"1\d{3}|20\d{2}")
_LISTING = re.compile(r"```\w+\n[^`]+```")  # a program is a problem, whatever is said of it
_FORMULA = re.compile(r"```|>>>|\w ?= ?[-\w(\[]|\\[(\[]|\$[^\s\d$][^$\n]*\$|\d ?[+*×÷^] ?\d")


class Assignment(NamedTuple):
    kind: Literal["problem", "writing", "other"] = "other"
    terms: frozenset[bytes] = frozenset()  # a problem's words, each as its `term_of`

    @classmethod
    def of(cls, prompt: Prompt) -> "Assignment":
        """Judges the request. After one like "Are you sure?", the problem of the turn before still stands."""
        system = instruction_of("\n".join(text for role, text in prompt.turns if role == "system"))
        in_fiction = has_cue("writing", system, likeliest_language(system))
        assignment = _judge(prompt.request, in_fiction=in_fiction)
        requests = [text for role, text in prompt.turns if role == "user"]
        if assignment.kind == "other" and len(requests) > 1:
            earlier = _judge(requests[-2], in_fiction=in_fiction)
            if earlier.kind == "problem":
                return earlier
        return assignment


def term_of(word: str) -> bytes:
    """Returns the start that a word's inflections share: four Latin letters, three Cyrillic or two of Hangul."""
    return word[:4].encode(errors="replace")[:6]


def _judge(request: str, *, in_fiction: bool) -> Assignment:
    """A problem gives some facts, and asks something about them. In a role-play, a question alone is dialogue."""
    text = instruction_of(request).lower()
    language = likeliest_language(text)
    questions = "\n".join(_QUESTION.findall(text))
    # "How many pages has her essay?" names a piece of writing, but asks for none.
    if has_cue("writing", text, language) and not has_cue("solving", questions, language):
        is_own_writing = len(request) <= _LONGEST_BRIEF
        return Assignment("writing" if is_own_writing else "other")

    words = WORD.findall(text)
    terms = _terms(words, language)
    asks_to_solve = has_cue("solving", text, language)
    givens = _count_quantities(text, words, language) + _count_repeated(terms) // _TERMS_FOR_A_GIVEN
    if asks_to_solve:
        givens += 1
    if _FORMULA.search(text):
        givens += _FEWEST_GIVENS

    is_asked = asks_to_solve or (bool(questions) and not in_fiction)
    if (is_asked and givens >= _FEWEST_GIVENS) or _LISTING.search(text):
        return Assignment("problem", frozenset(map(term_of, terms)))
    return Assignment()


def _terms(words: list[str], language: str) -> list[str]:
    """Returns the content words. In a script without spaces, each pair of characters stands for one."""
    function_words = load_language(language).words
    terms = []
    last_character = ""
    for word in words:
        if word in function_words or word.isdigit():
            continue
        if is_unspaced(word):
            terms.append(last_character + word)
            last_character = word
        else:
            terms.append(word)
    return terms


def _count_repeated(terms: list[str]) -> int:
    """Counts the terms that come back. The overlapping pairs of one longer word count once."""
    counts = Counter(terms)
    repeated = set()
    for before, term in itertools.pairwise(["", *terms]):
        goes_on = is_unspaced(term) and counts[before] > 1
        if counts[term] > 1 and not goes_on:
            repeated.add(term)
    return len(repeated)


def _count_quantities(text: str, words: list[str], language: str) -> int:
    """Counts the numbers, in digits or in words. A year is none, nor is "one", which is also an article."""
    numerals = [numeral for numeral in _NUMERAL.findall(text) if not _YEAR.fullmatch(numeral)]
    number_words = load_language(language).numbers
    spelt = [word for word in words if word in number_words or _is_number_sign(word)]
    return len(numerals) + len(spelt)


def _is_number_sign(word: str) -> bool:
    """Whether the word is a character such as 三 or ½."""
    return len(word) == 1 and not word.isdigit() and unicodedata.numeric(word, 1) != 1
