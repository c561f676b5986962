"""Reads a string that is JSON but for a bare quote, a raw line break or a stray backslash."""

import json
import re

_ESCAPE = re.compile(r'(?P<quote>\\["\'])|(?P<sound>(?:\\u[0-9a-fA-F]{4})+|\\[\\/bfnrt])|(?P<stray>\\)')
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_string_body(body: str) -> str | None:
    r"""Returns the text that stands between a string's quotes, or None if it can be read in two ways.

    A stray backslash is a backslash. It also shows that the writer escapes nothing, so beside one, the `\n` of
    `C:\Users\new` may or may not be a line break.
    """
    kinds = {found.lastgroup for found in _ESCAPE.finditer(body)}
    if {"sound", "stray"} <= kinds:
        return None
    text = _ESCAPE.sub(_unescaped, body)
    return None if _SURROGATE.search(text) else text


def _unescaped(found: re.Match[str]) -> str:
    if found["sound"]:
        return str(json.loads(f'"{found[0]}"'))
    return found[0][-1]
