"""The text around a document: what ends reasoning, opens a block, and closes it again."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from safedecode._base.adjustment import Mask
from safedecode._reading import Reader
from safedecode._schema.follow.cursor import BLANKS
from safedecode._schema.follow.tokens import TokenTables
from safedecode._vocabulary import Vocabulary

_OPEN, _CLOSE = "\n```json\n", "\n```"
_MOST_BLANKS = 16


class MissingCloser(NamedTuple):
    """What is missing from the text that closes a block. Whitespace may come first, up to `blanks` bytes."""

    text: bytes = b""
    blanks: int = _MOST_BLANKS

    def after(self, piece: bytes) -> MissingCloser | None:
        """None if the token does not belong here."""
        text, marks = self.text, piece.lstrip(BLANKS)
        blanks = piece[: len(piece) - len(marks)]
        text = text.removeprefix(b"\n") if b"\n" in blanks else text
        if not marks:
            return MissingCloser(text, self.blanks - len(blanks))
        if text.startswith(marks) or marks.rstrip(BLANKS) == text:
            return MissingCloser(text[len(marks) :], 0)
        return None


class Fences:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._spellings: dict[str, tuple[int, ...]] = {"": ()}

    def spell(self, text: str) -> tuple[int, ...]:
        """The tokens that the model itself would use; none if the tokenizer cannot write the text."""
        if text not in self._spellings:
            self._spellings[text] = tuple(self._vocabulary.spell(text) or ())
        return self._spellings[text]

    def opener(self, reader: Reader, *, block: bool) -> tuple[int, ...]:
        """Closes what is open, ends the reasoning and, for a `block`, opens a JSON fence."""
        if not (block or reader.to_content):
            return ()
        parts = [reader.closer, reader.to_content]
        parts += [_OPEN.removeprefix("\n") if reader.to_content.endswith("\n") else _OPEN] * block
        return self.spell("".join(parts)) or sum(map(self.spell, parts), ())

    def beginnings(self, texts: tuple[str, ...]) -> Mask | None:
        """The tokens that begin one of the texts. A control token cannot be spelt out in ordinary ones."""
        vocabulary, tokens = self._vocabulary, []
        for text in texts:
            own = self.spell(text)
            plain = vocabulary.join(itertools.takewhile(lambda token: token not in vocabulary.special, own))
            tokens += [*own[:1], *(vocabulary.ids.get(plain[:size], -1) for size in range(1, len(plain) + 1))]
        return vocabulary.table(TokenTables).mask_of(tokens) if tokens else None

    def detour(self, reader: Reader) -> int:
        """In a header, the tokens that it would take to begin reasoning instead of the answer, and end it."""
        if len(reader.header_endings) <= 1:
            return 0
        return len(self.spell(reader.header_endings[-1] + reader.layout.format.reasoning_closer))

    def overhead(self, reader: Reader, *, block: bool) -> int:
        """The tokens needed around the document, if it had to begin now."""
        return len(self.opener(reader, block=block)) + block * len(self.spell(_CLOSE))

    def closers(self, closer: MissingCloser, room: int) -> Mask | None:
        """The tokens that go on to close a block within `room` tokens."""
        tokens, pieces = self._vocabulary.table(TokenTables), self._vocabulary.pieces
        own = self.spell(closer.text.decode(errors="ignore"))
        fitting = list(own[:1])
        marked = tokens.by_first_mark.get(closer.text.lstrip(BLANKS)[:1], [])
        for token in marked + tokens.by_first_mark[b""]:
            piece = pieces[token]
            rest = closer.after(piece) if len(piece) - len(piece.lstrip(BLANKS)) <= max(closer.blanks, 0) else None
            if rest and len(self.spell(rest.text.decode(errors="ignore"))) < room:
                fitting.append(token)
        return tokens.mask_of(fitting) if fitting else None
