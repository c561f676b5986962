"""Text files as people save them: UTF-8, -16 or -32, with or without a BOM, and with any kind of line end."""

import codecs
import os
import re
import shutil
import uuid
from pathlib import Path

from safedecode._errors import SafeDecodeError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_SAMPLE_BYTES = 4096


def read_text(path: Path, *, limit: int | None = None, strict: bool = True) -> str:
    """A file's text, with `\\n` for each line end. `limit` is in bytes; for `strict`, see `decode`."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
    except (OSError, ValueError) as error:
        raise SafeDecodeError(f"cannot read {path}: {describe(error)}") from None
    if limit is not None and len(data) > limit:
        raise SafeDecodeError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return decode(data, str(path), strict=strict)


def decode(data: bytes, name: str, *, strict: bool = True) -> str:
    """Unless `strict`, bytes that are not text are left in, for `encoding_fault` to find line by line."""
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "surrogatepass")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SafeDecodeError(f"{name}, line {line}: not valid {encoding.upper()} ({error.reason})") from None
    # Files that were joined with `cat` have a BOM at the start of each part.
    text = re.sub("\r\r?\n|\r", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n")
    if strict and (found := _UNDECODED.search(text)):
        line = text.count("\n", 0, found.start()) + 1
        raise SafeDecodeError(f"{name}, line {line}: {encoding_fault(found[0])}")
    return text


def encoding_fault(text: str) -> str | None:
    """What is wrong with the text, if it held bytes that are not text. A legacy code page is never guessed."""
    found = _UNDECODED.search(text)
    return found and f"byte 0x{ord(found[0]) & 0xFF:02X} is not UTF-8 or UTF-16 text; save the file as UTF-8"


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _ENCODINGS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = (data[start:_SAMPLE_BYTES:2].count(0) for start in (0, 1))
    if max(even, odd) > max(4 * min(even, odd), len(data[:_SAMPLE_BYTES]) // 32):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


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
