"""Text files as people save them: in any Unicode encoding, and with any kind of line end."""

import contextlib
import io
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, cast

from .errors import SafeDecodeError

_LINE_END = re.compile("\r\r?\n|\r")
_NOT_TEXT = re.compile("[\ud800-\udfff\0]")


@contextlib.contextmanager
def open_text(path: Path | None) -> Iterator[TextIO]:
    """A file, or standard input for None. Bytes that are not text are left in, for `encoding_fault` to find."""
    if path is None and sys.stdin is None:
        raise SafeDecodeError("standard input is closed")
    try:
        file = path.open("rb") if path else cast(io.BufferedReader, sys.stdin.buffer)
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek()), "surrogateescape", newline="\n")
    except (OSError, ValueError) as error:
        raise SafeDecodeError(f"cannot read {name_of(path)}: {describe(error)}") from None
    try:
        with text:
            yield text
    except UnicodeError:
        raise SafeDecodeError(f"{name_of(path)} is not valid {text.encoding.upper()}; save it as UTF-8") from None


def read_text(path: Path | None, *, limit: int | None = None) -> str:
    """The whole text, of at most `limit` characters, with `\\n` for each line end."""
    with open_text(path) as file:
        text = file.read(-1 if limit is None else limit + 1)
    if limit is not None and len(text) > limit:
        raise SafeDecodeError(f"{name_of(path)} is longer than the limit of {limit:,} characters")
    text = _LINE_END.sub("\n", text).lstrip("\ufeff")
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise SafeDecodeError(f"{name_of(path)}, line {line}: {encoding_fault(found[0])}")
    return text


def lines_of(file: TextIO) -> Iterator[str]:
    """Each line, without its end. Files that were joined with `cat` have a BOM at the start of each part."""
    for chunk in file:
        for line in chunk.rstrip("\r\n").split("\r"):
            yield line.lstrip("\ufeff")


def encoding_fault(text: str) -> str | None:
    """What is wrong with the text, if it held bytes that are not text."""
    found = _NOT_TEXT.search(text)
    return found and f"byte 0x{ord(found[0]) & 0xFF:02X} is not UTF-8 text; save the file as UTF-8"


def name_of(path: Path | None) -> str:
    return str(path) if path else "standard input"


def write_text(path: Path, text: str) -> None:
    """Write UTF-8. Should that fail halfway, the file that was there is still whole."""
    data = text.encode()
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise SafeDecodeError(f"cannot write {path}: {describe(error)}") from None


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def describe(error: Exception) -> str:
    """The cause of a failed file operation, without its number and path."""
    return (getattr(error, "strerror", None) or str(error)).lower()
