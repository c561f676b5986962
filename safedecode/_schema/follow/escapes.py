"""The inside of a string as it arrives: a token may stop halfway through a character or an escape."""

from __future__ import annotations

import bisect
import codecs
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator

from safedecode._schema.compile.spelling import escape

# The characters that are written as one byte, so that no token can stop halfway through one.
PLAIN = frozenset(map(chr, range(0x20, 0x7F))) - {'"', "\\"}
_HIGH = rb"[dD][89abAB]"
_WHOLE = re.compile(
    rb'(?:[^"\\]++|\\["\\/bfnrt]|\\u%s\w\w\\u\w{4}|\\u(?!%s)\w{4})*+' % (_HIGH, _HIGH),
)
_TRIES = 12  # classes of characters to try, for each automaton
_plain = re.compile(rb'[^"\\\x80-\xff]*').fullmatch


def read_string(data: bytes) -> tuple[str, bytes]:
    """The characters that are complete, and the rest: from the closing quote on, or an unfinished one.

    Raises ValueError on what no JSON string can hold.
    """
    if _plain(data):
        return data.decode(), b""
    found = _WHOLE.match(data)
    text, size = codecs.utf_8_decode(found[0] if found else b"", "strict", False)
    return json.loads(f'"{text}"') if "\\" in text else text, data[size:]


def read_plain(data: bytes) -> tuple[str, bytes]:
    text, size = codecs.utf_8_decode(data, "strict", False)
    return text, data[size:]


def completions(pending: bytes, wanted: Iterable[str], borders: Iterable[list[int]]) -> Iterator[bytes]:
    """A few ways to finish a character: as one that is `wanted`, or as one from each automaton's classes."""
    low, high = reach(pending)
    codes = [*map(ord, wanted)]
    codes += [*(b'\n"\\\t\r\b\f' if pending == b"\\" else ()), low] + [high] * bool(codes)
    for edges in borders:
        start = bisect.bisect(edges, low)
        codes += edges[start : start + _TRIES]
    reachable = (code for code in dict.fromkeys(codes) if low <= code <= high)
    return filter(None, (rest_of(code, pending) for code in reachable))


@functools.lru_cache(maxsize=4096)
def rest_of(code: int, pending: bytes) -> bytes | None:
    """The bytes that make `pending` into this character, if any do."""
    if 0xD800 <= code < 0xE000:
        return None
    if pending[:1] != b"\\":
        return chr(code).encode()[len(pending) :]
    units = "".join(rf"\u{unit}" for unit in chr(code).encode("utf-16-be").hex(" ", 2).split())
    spellings = (escape(chr(code)), units.encode())
    return next((text[len(pending) :] for text in spellings if text.startswith(pending.lower())), None)


@functools.lru_cache(maxsize=4096)
def reach(pending: bytes) -> tuple[int, int]:
    """The lowest and highest code point that the unfinished character can become."""
    if pending[:1] != b"\\":
        size = 2 if pending[0] < 0xE0 else 3 if pending[0] < 0xF0 else 4
        bits = pending[0] & 0x7F >> size
        for byte in pending[1:]:
            bits = bits << 6 | byte & 0x3F
        free = 6 * (size - len(pending))
        first, last = max(bits << free, (0x80, 0x800, 0x10000)[size - 2]), (bits + 1 << free) - 1
        return min(first, sys.maxunicode), min(last, sys.maxunicode)
    digits = pending.replace(b"\\u", b"").replace(b"\\", b"").decode()
    if not re.match(_HIGH.decode(), digits):
        return int(digits.ljust(4, "0"), 16), int(digits.ljust(4, "f"), 16)
    low, high = (bytes.fromhex(digits + pair[len(digits) :]) for pair in ("d800dc00", "dbffdfff"))
    return ord(low.decode("utf-16-be")), ord(high.decode("utf-16-be"))
