"""The words of each language that safedecode knows, model-written, in one TOML file named by its code.

- `words`: the closed classes: articles, pronouns, prepositions, conjunctions, auxiliaries and particles. A star marks
  a word that is content in another language ("die", "war"), and so is no evidence of this one.
- `numbers`: number words.
- `sameness`, `solving`, `writing`: how the words begin with which a request asks for the same text again, for the
  solution of a problem, or for a piece of writing. A space at the end marks a whole word.
- `script`: languages of one script compete to be the language of a text.

A file may also have these tables. Most of a calendar's words come from CLDR, so only what that lacks is here.

- `days`: the days from today that a word names. `hour_parts`: the minutes that words such as "half past" add.
- `lists`: the short lists that `ListName` names.
"""

import functools
from collections.abc import Mapping
from importlib import resources
from typing import Literal, NamedTuple, get_args

import tomli

Cue = Literal["sameness", "solving", "writing"]
ListName = Literal[
    "times",  # as in "30 times"
    "joined_times",  # patterns for the same, where the word is joined to its count, whose end the group takes
    "vague_counts",  # "many times" names no number
    "each",  # patterns for a whole word, as in "for each line"
    "joined_each",  # the same, in scripts where it has no spaces around it
    "date_fillers",  # they stand in a date and say nothing, as "of" does
    "ordinal_marks",  # as in "4th"
    "day_signs",  # as in "4日"
    "range_words",  # as in "4 to 6 March"
    "hours",
    "minutes",
    "seconds",
    "half_hour",
]

_FOLDER = resources.files(__name__)
LANGUAGES = tuple(sorted(file.name.removesuffix(".toml") for file in _FOLDER.iterdir() if file.name.endswith(".toml")))


class Language(NamedTuple):
    bit: int  # a set of languages is the sum of their bits
    script: str
    words: frozenset[str]
    evidence: frozenset[str]  # the words with no star
    numbers: frozenset[str]
    cues: Mapping[Cue, tuple[str, ...]]
    lists: Mapping[ListName, list[str]]
    days: Mapping[str, int]
    hour_parts: Mapping[str, int]


@functools.cache
def load_language(code: str) -> Language:
    file = tomli.loads(_FOLDER.joinpath(f"{code}.toml").read_text("utf-8"))
    words = file["words"].split()
    return Language(
        bit=1 << LANGUAGES.index(code),
        script=file["script"],
        words=frozenset(word.rstrip("*") for word in words),
        evidence=frozenset(word for word in words if not word.endswith("*")),
        numbers=frozenset(file["numbers"].split()),
        cues={cue: tuple(file[cue]) for cue in get_args(Cue)},
        lists=file.get("lists", {}),
        days=file.get("days", {}),
        hour_parts=file.get("hour_parts", {}),
    )


def in_all_languages(name: ListName) -> list[str]:
    """Returns the entries of one list in every language, each once."""
    entries = (entry for code in LANGUAGES for entry in load_language(code).lists.get(name, ()))
    return list(dict.fromkeys(entries))
