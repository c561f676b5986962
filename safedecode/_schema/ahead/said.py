"""Where a value ends in text that no mask has kept in order.

A quote ends a string only if what follows it could follow a value, and no quotation or bracket is open inside:

    "Press "Save" and then "Close".", "next": 1
           1    2          3     4 5

Quotes 1 and 3 are followed by a word, and 2 and 4 close their quotations. Only 5 is followed by a key.
"""

import re
from typing import Any, Literal, NamedTuple

import regex  # type: ignore[import-untyped]

from safedecode._reading.json_cursor import JsonCursor

# What the value stands in. An argument is one that a call's own notation writes, such as `n=3` or `<n>3</n>`.
Setting = Literal["object", "array", "reply", "argument"]

_QUOTED_KEY = rb"""(?:"[^"\n]{0,80}"|'[^'\n]{0,80}')\s*:"""
_ASIDE = rb"//|/\*|</|<\||```"  # a comment, or the end of the block
_AFTER_STRING: dict[Setting, Any] = {
    "object": regex.compile(rb"\s*(?:,\s*)?(?:\}|%s|%s)|\s*,\s*\w+\s*:" % (_QUOTED_KEY, _ASIDE)),
    "array": regex.compile(rb"""\s*(?:\]|%s)|\s*,\s*(?:["'\[\]{\d-]|true|false|null|//)|\s+["']""" % _ASIDE),
    "reply": regex.compile(rb" *(?:[\r\n]|%s)" % _ASIDE),
    "argument": regex.compile(rb"\s*[,)\]}<]| *[\r\n]"),
}
_PUNCTUATION = regex.compile(rb"\s*[,)\]}]")
_AFTER_WORD: dict[Setting, Any] = {
    "object": re.compile(rb"""[\r\n}]|,\s*(?:["'}]|\w+\s*:|//)|\s["#]|%s""" % _ASIDE),
    "array": re.compile(rb"""[\r\n\]]|,\s*[^\d\s]|\s["#]|%s""" % _ASIDE),
    "reply": re.compile(rb"[\r\n]|%s" % _ASIDE),
    "argument": re.compile(rb"[\r\n<)\]}]|,\s*[^\d\s]"),
}
_ITEM = re.compile(rb"(?:-?\d+(?:\.\d+)?|true|false|null)(?=\s*,)")  # in an array, [1,200] is two
_MARKS = re.compile(rb"""\\.|["'()\[\]{}]""", re.DOTALL)
_KEY = re.compile(_QUOTED_KEY)
_BEFORE_KEY = regex.compile(rb"(?r)\s*[,{\n]\s*")
_DEPTHS = {b"(": 1, b"[": 1, b"{": 1, b")": -1, b"]": -1, b"}": -1}


class Said(NamedTuple):
    """A value as the model wrote it. A `raw` one is a string with no quotes, and an `other` one has no reading."""

    kind: Literal["string", "word", "raw", "other"]
    text: bytes  # with any quotes

    @property
    def body(self) -> str:
        """Its text, less its quotes."""
        if self.kind == "string":
            return self.text[1:-1].decode(errors="replace")
        return self.text.decode(errors="replace")


def read_json_value(text: bytes, setting: Setting, *, is_last: bool, is_prose: bool) -> Said | None:
    """Returns the value that a text begins with, or None if it may not have ended.

    `is_last`: the reply ends here. `is_prose`: the schema takes free text, which may hold anything.
    """
    first = text[:1]
    if first in (b'"', b"'"):
        return _read_string(text, setting, is_last=is_last, is_prose=is_prose)
    if first in (b"[", b"{"):
        return _read_container(text)
    if setting == "array" and (item := _ITEM.match(text)):
        return Said("word", item[0])
    if end := _AFTER_WORD[setting].search(text):
        return Said("word", text[: end.start()].rstrip())
    return Said("word", text.rstrip()) if is_last else None


def read_raw_string(text: bytes, closer: bytes, *, is_last: bool) -> Said | None:
    """The same for a string that ends at `closer`, or if there is none, with the reply."""
    if closer and closer in text:
        return Said("raw", text.partition(closer)[0].removesuffix(b"\n"))
    return Said("raw", text) if is_last and not closer else None


def unfinished(text: bytes) -> Said:
    """Returns what there is of a value that did not end."""
    return Said("other", text.removeprefix(b'"').rstrip())


def _read_string(text: bytes, setting: Setting, *, is_last: bool, is_prose: bool) -> Said | None:
    quote = text[:1]
    depth = 0  # of the brackets inside
    has_bare_quote = False
    is_quoting = False
    for mark in _MARKS.finditer(text, 1):
        depth += _DEPTHS.get(mark[0], 0)
        if mark[0] != quote:
            continue
        at = mark.start()
        is_inside = has_bare_quote and (is_quoting or depth > 0)
        if not is_inside:
            if not is_prose and _PUNCTUATION.match(text, at + 1):  # which spares the passes for the next key
                return Said("string", text[: at + 1])
            follower = _AFTER_STRING[setting].match(text, at + 1, partial=True)
            if follower and follower.partial and not is_last:
                return None
            if follower:
                return Said("string", text[: at + 1])
        gap = _BEFORE_KEY.match(text, 0, at)
        if setting == "object" and depth <= 0 and gap and _KEY.match(text, at):  # the next member has begun
            return unfinished(text[: gap.start()])
        has_bare_quote = True
        is_quoting = not is_quoting and not text[at - 1 : at].isalnum()  # 5" and o"clock open none
    return None


def _read_container(text: bytes) -> Said | None:
    cursor = JsonCursor()
    size = cursor.read(text.decode("ascii", "surrogateescape"))
    if cursor.done:
        return Said("other", text[:size].rstrip())
    line, has_ended, _ = text[size:].partition(b"\n")  # it is no JSON, so its line will do
    return Said("other", text[:size] + line) if has_ended else None
