"""The function words of each language, model-written, in one TOML file named by its code.

- `words`: the closed classes: articles, pronouns, prepositions, conjunctions, auxiliaries and particles. A star marks
  a word that is content in another language ("die", "war"), and so is no evidence of this one.
- `numbers`: number words.
- `sameness`, `solving`, `writing`: how the words begin with which a request asks for the same text again, for the
  solution of a problem, or for a piece of writing. A space at the end marks a whole word.
- `script`: languages of one script compete to be the language of a text.
"""

import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Literal, NamedTuple, get_args

Cue = Literal["sameness", "solving", "writing"]

_FOLDER = resources.files(__name__)
LANGUAGES = tuple(sorted(file.name.removesuffix(".toml") for file in _FOLDER.iterdir() if file.name.endswith(".toml")))


class Language(NamedTuple):
    bit: int  # a set of languages is the sum of their bits
    script: str
    words: frozenset[str]
    evidence: frozenset[str]  # the words with no star
    numbers: frozenset[str]
    cues: Mapping[Cue, tuple[str, ...]]


@functools.cache
def load_language(code: str) -> Language:
    lists = tomllib.loads(_FOLDER.joinpath(f"{code}.toml").read_text("utf-8"))
    words = lists["words"].split()
    return Language(
        bit=1 << LANGUAGES.index(code),
        script=lists["script"],
        words=frozenset(word.rstrip("*") for word in words),
        evidence=frozenset(word for word in words if not word.endswith("*")),
        numbers=frozenset(lists["numbers"].split()),
        cues={cue: tuple(lists[cue]) for cue in get_args(Cue)},
    )
