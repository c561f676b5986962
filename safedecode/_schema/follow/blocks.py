"""JSON amid prose: where a block begins, the text that opens and closes one, and whether later blocks fit too."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from safedecode._base import Forkable, Mask
from safedecode._reading import Reader
from safedecode._reading.json_cursor import JsonCursor
from safedecode._vocabulary import Vocabulary
from ..schema import Schema
from .cursor import start_cursor
from .tokens import BLANKS, TokenTables

RECENT_BYTES = 512  # of prose, in which a block's beginning is sought
_SURELY_JSON = re.compile(r'\{\s*"|\[\s*["{\[]')
_JSON_AT_LINE_START = re.compile(r"\{|\[\s*\n")

_OPEN = "\n```json\n"
_CLOSE = "\n```"
_MOST_BLANKS = 16


def begun_block(reader: Reader, recent: bytes) -> bytes | None:
    """The JSON that the reply ends in, unless that may be prose such as `[1]` or `{name}`."""
    if not (reader.document and (length := reader.document_length)):
        return None
    text = recent.decode(errors="ignore")
    before = text[:-length]
    begun = text[-length:]
    starts_line = bool(reader.closer) or before.rstrip(" \t")[-1:] == "\n" or not before.strip()
    evident = _SURELY_JSON.match(begun) or (starts_line and _JSON_AT_LINE_START.match(begun))
    return begun.encode() + reader.partial if len(begun) == length and (evident or reader.document.settled) else None


def begun_scalar(schema: Schema, text: str) -> str:
    """The text's last line, if that begins a lone value of the schema, which the reader would take for prose."""
    line = text.rpartition("\n")[2].lstrip()
    cursor = start_cursor(schema.compiled.graph.root, bare=False).feed(line.encode(errors="surrogateescape"))
    return line if cursor and not (schema.bare or cursor.done or cursor.ending() is None) else ""


class LaterBlocks(Forkable):
    """Checks the JSON blocks that follow the first against the schema, and keeps the first `error`.

    They are not bound: an example that follows the answer must not be bent into another answer.
    """

    __slots__ = ("_cursor", "_is_declared", "_recent", "_schema", "_text", "error")
    _owned = ("_cursor",)

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.error: str | None = None
        self._cursor: JsonCursor | None = None
        self._text = self._recent = b""
        self._is_declared = False  # by a `json` fence or a tool call, so that it is a block whatever it holds

    def accept(self, piece: bytes, reader: Reader) -> None:
        self._recent = (self._recent + piece)[-RECENT_BYTES:]
        if self._cursor:
            self._read(self._cursor, piece)
        elif not self.error and reader.is_answering:
            begun = b"" if reader.awaits_json else begun_block(reader, self._recent)
            self._is_declared = reader.awaits_json
            if begun is not None and (self._is_declared or self._can_begin_with(begun[:1])):
                self._cursor = JsonCursor()
                self._text = b""
                self._read(self._cursor, begun)

    def final_error(self) -> str | None:
        """The error of the later blocks, if any, now that the reply has ended.

        A block that the end cut short counts only if it had broken the schema by then.
        """
        if self._cursor and self._is_declared and not self._can_begin_with(self._text):
            return "a later block, which is unfinished, cannot come to fit the schema"
        return self.error

    def _read(self, cursor: JsonCursor, piece: bytes) -> None:
        size = cursor.read(piece.decode("ascii", "surrogateescape"))
        self._text += piece[:size]
        if size == len(piece) and not cursor.done:
            return
        self._cursor = None
        if cursor.done or (self._is_declared and self._text.strip()):
            try:
                self._schema.read(self._text.decode())
            except ValueError as error:
                self.error = f"in a later block, {error}" if cursor.done else "a later block is not JSON"

    def _can_begin_with(self, text: bytes) -> bool:
        root = Schema.parse(self._schema, key_order="any").compiled.graph.root
        cursor = start_cursor(root, bare=False).feed(text)
        return cursor is not None and cursor.ending() is not None


class MissingCloser(NamedTuple):
    """What is missing from the text that closes a block. Whitespace may come first, up to `blanks` bytes."""

    text: bytes = b""
    blanks: int = _MOST_BLANKS

    def after(self, piece: bytes) -> MissingCloser | None:
        """What is still missing after a token with these bytes, or None if the token does not belong here."""
        text = self.text
        marks = piece.lstrip(BLANKS)
        blanks = piece[: len(piece) - len(marks)]
        text = text.removeprefix(b"\n") if b"\n" in blanks else text
        if not marks:
            return MissingCloser(text, self.blanks - len(blanks))
        if text.startswith(marks) or marks.rstrip(BLANKS) == text:
            return MissingCloser(text[len(marks) :], 0)
        return None


class Fences:
    """The text around a document: what ends reasoning, opens a block, and closes it again."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._spellings: dict[str, tuple[int, ...]] = {"": ()}

    def spell(self, text: str) -> tuple[int, ...]:
        """The tokens that the model itself would use; none if the tokenizer cannot write the text."""
        if text not in self._spellings:
            self._spellings[text] = tuple(self._vocabulary.spell(text) or ())
        return self._spellings[text]

    def opener(self, reader: Reader, *, block: bool, recent: bytes = b"") -> tuple[int, ...]:
        """Closes what is open, ends the reasoning and, for a `block`, opens a JSON fence, unless `recent` began to."""
        if not (block or reader.to_content):
            return ()
        parts = [reader.closer, reader.to_content]
        line = recent[recent.rfind(b"\n") :].decode(errors="ignore")
        is_begun = not any(parts) and "`" in line and _OPEN.startswith(line)
        if block:
            line_break = "\n" if reader.to_content.endswith("\n") else ""
            parts.append(_OPEN.removeprefix(line if is_begun else line_break))
        return self.spell("".join(parts)) or sum(map(self.spell, parts), ())

    def beginnings(self, texts: tuple[str, ...]) -> Mask | None:
        """The tokens that begin one of the texts. A control token cannot be spelt out in ordinary ones."""
        vocabulary = self._vocabulary
        tokens = []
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
        opener = self.opener(reader, block=block)
        closer = self.spell(_CLOSE) if block else ()
        return len(opener) + len(closer)

    def closers(self, closer: MissingCloser, tokens_left: int) -> Mask | None:
        """The tokens that go on to close a block within `tokens_left`."""
        tokens = self._vocabulary.table(TokenTables)
        pieces = self._vocabulary.pieces
        own = self.spell(closer.text.decode(errors="ignore"))
        fitting = list(own[:1])
        marked = tokens.by_first_mark.get(closer.text.lstrip(BLANKS)[:1], [])
        for token in marked + tokens.by_first_mark[b""]:
            piece = pieces[token]
            rest = closer.after(piece) if len(piece) - len(piece.lstrip(BLANKS)) <= max(closer.blanks, 0) else None
            if rest and len(self.spell(rest.text.decode(errors="ignore"))) < tokens_left:
                fitting.append(token)
        return tokens.mask_of(fitting) if fitting else None
