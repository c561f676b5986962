"""Lets the model finish a value that the mask has refused, and writes that value again in the schema's spelling.

Say that the schema wants a date, and the model has written `"12` and wants `/`. On a `Detour` it goes on with no mask,
to `"12/25/2024"`. A `Rewrite` then takes `12` back and puts `2024-12-25` in its place.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safedecode._base import Mask, Override
from safedecode._core import Reply, Sequence
from safedecode._hosts.scores import Scores
from safedecode._schema import Conversion, LookAhead
from safedecode._vocabulary import Vocabulary

_QUOTE = b'"'
_GOES_ON_WORD = b".+-:"


class StepScores(NamedTuple):
    """A step's scores, from which a token has yet to be chosen."""

    adjusted: Scores
    own: Scores
    override: Override | None


@dataclass
class Detour:
    """The tokens that the model writes with no mask, while the `choice` at which that began waits."""

    look_ahead: LookAhead
    choice: StepScores
    tokens: list[int]
    most: int


class Rewrite(NamedTuple):
    """After the reply's first `kept` tokens come these `tokens`, and then one of the `endings`.

    That last token is left to the model. One that was made to write `"` where it would write `",` takes its object to
    be over, and drops the remaining keys.
    """

    kept: int
    sequence: Sequence  # after the kept tokens
    tokens: list[int]
    endings: Mask


def plan_rewrite(conversion: Conversion, reply: Reply, earliest: Sequence, shown: int) -> Rewrite | None:
    """Returns the way to write a conversion, or None if the mask, the budget or a stream does not allow it.

    `earliest` is the reply's sequence at some earlier token. Nothing before that, nor any of the `shown` tokens, can
    be taken back.
    """
    vocabulary = reply.start.rules.vocabulary
    kept = len(reply.tokens) - tokens_covering(vocabulary, reply.tokens, conversion.take_back)
    if kept < max(earliest.length, shown):
        return None
    cut = vocabulary.join(reply.tokens[kept:])
    text = cut[: len(cut) - conversion.take_back] + conversion.text
    is_string = text.endswith(_QUOTE)
    tokens = _spelt(vocabulary, text.removesuffix(_QUOTE))
    endings = vocabulary.table(_closing_quotes if is_string else _word_endings)
    sequence = earliest.fork()
    for at in range(earliest.length, kept):
        sequence.accept(reply.tokens[at], reply.overrides.get(at))
    if tokens is None or not _is_allowed(sequence.fork(), tokens, endings):
        return None
    return Rewrite(kept, sequence, tokens, endings)


def tokens_covering(vocabulary: Vocabulary, tokens: list[int], size: int) -> int:
    """Counts the last tokens that hold the last `size` bytes."""
    count = 0
    while size > 0 and count < len(tokens):
        count += 1
        size -= len(vocabulary.piece(tokens[-count]))
    return count


def _spelt(vocabulary: Vocabulary, text: bytes) -> list[int] | None:
    """A token may have ended within a character, whose other bytes then have to be written one by one."""
    start = next((at for at, byte in enumerate(text) if byte & 0xC0 != 0x80), len(text))
    loose = [vocabulary.ids.get(bytes([byte]), -1) for byte in text[:start]]
    rest = vocabulary.spell(text[start:].decode(errors="replace"))
    if rest is None or vocabulary.join(loose + rest) != text:
        return None
    return loose + rest


def _is_allowed(sequence: Sequence, tokens: list[int], endings: Mask) -> bool:
    """Whether the guide lets the tokens through, and an ending after them. Its mask keeps the budget's promise too."""
    assert sequence.guide, "only a guide refuses a value"
    if sequence.length + len(tokens) >= (sequence.task.budget or 0):
        return False
    for token in tokens:
        mask = sequence.guide.allowed()
        if mask is not None and not mask[token]:
            return False
        sequence.accept(token)
    mask = sequence.guide.allowed()
    return mask is None or bool((mask & endings).any())


def _closing_quotes(vocabulary: Vocabulary) -> Mask:
    return np.array([piece.startswith(_QUOTE) for piece in vocabulary.pieces])


def _word_endings(vocabulary: Vocabulary) -> Mask:
    """Returns the tokens that add nothing to a number, a literal or a time."""
    firsts = (piece[:1] for piece in vocabulary.pieces)
    return np.array([not first.isalnum() and first not in _GOES_ON_WORD for first in firsts])
