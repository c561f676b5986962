"""The text around a document: what ends reasoning, opens a block, and closes it again."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safedecode._schema.cursor import BLANKS
from safedecode._schema.tokens import Mask, Tokens
from safedecode._vocabulary import Vocabulary

if TYPE_CHECKING:
    from safedecode._reading import Reader

_OPEN, _CLOSE = "\n```json\n", "\n```"
_MOST_BLANKS = 16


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
        if not (block or reader.reasoning):
            return ()
        parts = [reader.closer]
        if reader.reasoning:
            # A format whose marker ends in a message header takes its answer with no blank line.
            parts += ["" if reader.at_line_start else "\n", reader.reasoning]
            parts += [] if reader.reasoning.endswith("|>") else ["\n" if block else "\n\n"]
        parts += [_OPEN] * block
        return self.spell("".join(parts)) or sum(map(self.spell, parts), ())

    def overhead(self, reader: Reader, *, block: bool) -> int:
        """The tokens needed around the document, if it had to begin now."""
        return len(self.opener(reader, block=block)) + block * len(self.spell(_CLOSE))

    def still_owed(self, owed: bytes, piece: bytes) -> bytes | None:
        """What is missing from a block's closer after a token; None if the token does not belong there."""
        marks = piece.lstrip(BLANKS)
        if owed.startswith(b"\n"):
            if b"\n" not in piece[: len(piece) - len(marks)]:
                return None if marks else owed
            owed = owed[1:]
        if owed.startswith(marks):
            return owed[len(marks) :]
        return b"" if marks.rstrip(BLANKS) == owed else None

    def closers(self, owed: bytes, written: int, room: int | None) -> Mask | None:
        """The tokens that go on to close a block. `written` counts the bytes since the document ended."""
        tokens, pieces = self._vocabulary.table(Tokens), self._vocabulary.pieces
        own = self.spell(owed.decode(errors="ignore"))
        fitting = list(own[:1])
        if written < _MOST_BLANKS and (room is None or room > len(own) + 2):
            begun = not (owed.startswith(b"\n") or written == 0 or owed[:1] in b"<[")
            marked = tokens.by_first_mark.get(owed.lstrip(BLANKS)[:1], [])
            for token in marked + tokens.by_first_mark[b""]:
                piece = pieces[token]
                indented = piece[:1] in BLANKS if begun else piece.endswith((b" ", b"\t"))
                if not indented and len(piece) <= _MOST_BLANKS and self.still_owed(owed, piece) is not None:
                    fitting.append(token)
        return tokens.mask_of(fitting) if fitting else None
