"""JSON amid prose: where the model has begun a block by itself, and whether those after the first fit too."""

from __future__ import annotations

import re

from safedecode._base.forking import Forkable
from safedecode._reading import JsonCursor, Reader
from safedecode._schema.follow.states import start_cursor
from safedecode._schema.schema import Schema

RECENT_BYTES = 512  # of prose, in which a block's beginning is sought
_SURELY_JSON = re.compile(r'\{\s*"|\[\s*["{\[]')
_JSON_AT_LINE_START = re.compile(r"\{|\[\s*\n")


def begun_block(reader: Reader, recent: bytes) -> bytes | None:
    """The JSON that the reply ends in, unless that may be prose such as `[1]` or `{name}`."""
    if not (length := reader.document_length):
        return None
    text = recent.decode(errors="ignore")
    before, begun = text[:-length], text[-length:]
    starts_line = bool(reader.closer) or before.rstrip(" \t")[-1:] == "\n" or not before.strip()
    evident = _SURELY_JSON.match(begun) or (starts_line and _JSON_AT_LINE_START.match(begun))
    return begun.encode() + reader.partial if len(begun) == length and (evident or reader.document_settled) else None


class LaterBlocks(Forkable):
    """They are checked and not bound: an example that follows the answer must not be bent into another answer."""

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
                self._cursor, self._text = JsonCursor(), b""
                self._read(self._cursor, begun)

    def final_error(self) -> str | None:
        """A block that the reply's end cut short counts only if it has broken the schema by then."""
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
