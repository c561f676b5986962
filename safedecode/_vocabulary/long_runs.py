"""Cuts a text where it has an unbroken run that is too long for llama.cpp to tokenise.

Many of its pre-tokenizers use `std::regex`, which recurses for each character of a word, a number, or a run of signs
or blanks. Some tens of thousands overflow the stack, and end the process. A cut changes at most the tokens beside it.
"""

import itertools
import re

_LONGEST_RUN = 4096  # characters
_MARGIN = 256  # no cut falls this near to a run's end, where a control token's name may begin
# What one word of a pre-tokenizer may be made of. Their tables of Unicode differ from Python's, so these say what is
# sure to end a word, and take any other character to continue it.
_KINDS = (
    r"[^\0-@\[-`{-\x7f，。]",  # letters
    r"[^\0-/:-\x7f，。]",  # digits
    r"[^\t\n\r 0-9A-Za-z\u4e00-\u9fa5]",  # signs
    r"[\s/]",  # blanks; one pre-tokenizer takes line ends and slashes together
)
_RUNS = [re.compile(rf"(?<!{kind}){kind}{{{_LONGEST_RUN + _MARGIN},}}") for kind in _KINDS]


def cut_long_runs(text: str) -> list[str]:
    """Stretches that make up the text. Nearly any text is one stretch."""
    cuts: set[int] = set()
    for pattern in _RUNS:
        for run in pattern.finditer(text):
            cuts.update(range(run.start() + _LONGEST_RUN, run.end() - _MARGIN, _LONGEST_RUN))
    borders = [0, *sorted(cuts), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(borders)]
