"""A prompt, taken apart: its turns, what a reply may copy from it, and the open end that the reply continues."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

from safedecode._reading.formats import Turn, split_turns
from safedecode._vocabulary import Vocabulary


class Prompt:
    """For an encoder-decoder model, `tokens` are the encoder's and `decoder_tokens` begin the reply."""

    def __init__(
        self, vocabulary: Vocabulary, tokens: Sequence[int], decoder_tokens: Sequence[int] | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._tokens = [*tokens, *(decoder_tokens or ())]
        # With this error handler, text and bytes can be cut at the same places.
        self._text = vocabulary.join(tokens).decode(errors="surrogateescape")
        self._turns = split_turns(self._text)
        if decoder_tokens is not None:
            begun = vocabulary.join(itertools.dropwhile(vocabulary.special.__contains__, decoder_tokens))
            self._text += vocabulary.join(decoder_tokens).decode(errors="surrogateescape")
            self._turns.append(
                Turn(True, len(self._text) - len(begun.decode(errors="surrogateescape")), len(self._text))
            )
        self.open_end = self._text_of(self._turns[-1])
        self.is_prefilled = self._turns[-1].own

    def _text_of(self, turn: Turn) -> str:
        return self._text[turn.start : turn.end].encode(errors="surrogateescape").decode(errors="replace")

    @cached_property
    def request(self) -> str:
        """The last thing that the model was told."""
        told = (self._text_of(turn) for turn in reversed(self._turns) if not turn.own)
        return next((text for text in told if text.strip()), "")

    @cached_property
    def given(self) -> str:
        """Everything that the model did not write itself."""
        return "\n".join(self._text_of(turn) for turn in self._turns if not turn.own)

    @cached_property
    def turns(self) -> list[tuple[bool, str]]:
        """For each turn: whether it is the model's own, and its text. The last is the open end."""
        return [(turn.own, self._text_of(turn)) for turn in self._turns]

    def turn_tokens(self) -> Iterator[tuple[bool, list[int], list[int]]]:
        """For each turn: whether it is the model's own, the tokens of its header, and those of its text."""
        ends = list(itertools.accumulate(len(self._vocabulary.piece(token)) for token in self._tokens))
        characters = size = done = 0
        for turn in self._turns:
            borders = []
            for border in (turn.start, turn.end):
                size += len(self._text[characters:border].encode(errors="surrogateescape"))
                characters = border
                borders.append(bisect.bisect_right(ends, size))
            yield turn.own, self._tokens[done : borders[0]], self._tokens[borders[0] : borders[1]]
            done = borders[1]


def unpadded(tokens: Sequence[int], pad_id: int | None) -> list[int]:
    """With no attention mask to go by, a row's pads are the run of them at its left."""
    return list(itertools.dropwhile(lambda token: token == pad_id, tokens))
