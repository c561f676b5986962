"""After a loop: a push against going on as the last few words went on before.

Left alone, a model that has been led out of a loop changes one word and goes round again. But any text says some
phrases twice, so the push is gentle unless the echo is long, or the text is full of echoes.
"""

import re
from collections.abc import Iterator

from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.pushes import Push
from safedecode._loops.wording import wording
from safedecode._reading import Reader, Zone

FADING = 0.97  # of the count of recent echoes, with each token: it spans about two sentences
_REACH = 2000  # bytes
_TELLINGS = 16
_PROMPT_TELLINGS = 2  # after which even a phrase of the prompt is an echo
_GENTLEST = 6.0  # in logits, to which each recent echo adds one
_LONG = 24  # characters. An echo of this length is pushed twice as hard, and one of twice this length four times
_UNSPACED = "\u3000"  # the scripts from here on have no spaces between words
_GAP = re.compile(r"[^\w\s]*+\s\W*+|[^\w\s]++\Z")  # between words: a comma or a quote makes no echo new
_last_words = re.compile(r"(?:(?<!\S)(?:\S+ ){2}\S+ ?|\S{12})\Z").search


def against_echo(text: bytes, reader: Reader, prompt: PromptCounts, recent_echoes: float) -> Push | None:
    is_running_text = reader.zone is Zone.TEXT and reader.mode != "code" and not reader.words.in_table
    if not is_running_text or reader.part != "content" or reader.partial:
        return None
    written = text[-_REACH:].decode(errors="ignore")
    recent = _GAP.sub(" ", written).lower()
    words = _last_words(recent[-2 * _LONG :])
    if words is None:
        return None
    sequels = [
        sequel.encode()
        for sequel in _sequels(recent, words[0])
        if _begins_word(words[0], sequel) and not _is_name(sequel.split()[0], written)
    ]
    if not sequels:
        return None
    doublings = sum(recent[-size:] in recent[:-1] for size in (_LONG, 2 * _LONG))
    if not doublings and len(sequels) <= _PROMPT_TELLINGS and prompt.quotes(wording(words[0])):
        return None
    return Push((_GENTLEST + recent_echoes) * 2**doublings, tuple(dict.fromkeys(sequels)))


def _sequels(text: str, words: str) -> Iterator[str]:
    """What came after the last few tellings of the words that a text ends in."""
    end = len(text)
    for _ in range(_TELLINGS):
        if (start := text.rfind(words, 0, end - 1)) < 0:
            return
        end = start + len(words)
        yield text[end : end + _LONG]


def _is_name(word: str, text: str) -> bool:
    """Whether the text has it with a capital in mid-sentence. Another name in its place would be another fact."""
    at = text.rfind(f" {word.capitalize()}")
    return len(word) > 1 and word.islower() and at > 0 and text[at - 1].isalpha()


def _begins_word(before: str, after: str) -> bool:
    """A push within a word would misspell it, and one against a number would change a fact."""
    letter = after.removeprefix(" ")[:1]
    return letter.isalpha() and (after[0] == " " or before[-1].isspace() or letter >= _UNSPACED)
