"""The one reader of JSON: where a document stands, by its grammar and by its path."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from safedecode._base.forking import Forkable
from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_grammar import JsonState

JsonPath = tuple[str | int, ...]

_TEXT_LENGTH = 4096  # of a key or scalar that is kept, so that a step's work has a bound
_ENDED_KEPT = 16  # more scalars than one token can end
_UNICODE_ESCAPE = len("\\u0000")
_STRINGS = (grammar.STRING, grammar.KEY_STRING)
_SCALARS = (grammar.STRING, grammar.NUMBER, grammar.LITERAL)
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}")
_plain_run = re.compile(r'[^"\\\x00-\x1f]+').match


def to_pointer(path: Iterable[str | int]) -> str:
    """A path as a JSON pointer (RFC 6901)."""
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


class Scalar(NamedTuple):
    path: JsonPath
    text: str  # a string unescaped; a number or literal as written
    is_string: bool


class JsonCursor(Forkable):
    """Follows one JSON value. Every attribute is immutable, so a fork copies nothing.

    A subclass hears of each value through `_value_begins`, `_extend` and `_value_ends`.
    """

    __slots__ = ("_escape", "_steps", "done", "end", "ended", "in_plain_string", "state", "text")

    def __init__(self, start: int = 0) -> None:
        self.end = start  # just past the last character that was surely JSON
        self.state = JsonState()
        self.in_plain_string = False  # in a key or a string, and in no escape
        self.done = False
        self.text = ""  # of the key or scalar being written, or of the last one
        self.ended: tuple[Scalar, ...] = ()  # the last few scalars; whoever reads them may empty it
        self._steps: JsonPath = ()  # for each open container: its latest key, or how many items it has
        self._escape = ""

    @property
    def path(self) -> JsonPath:
        """Of the scalar being written; anywhere else, of the innermost open container."""
        return self._steps if self.state.expects in _SCALARS else self._steps[:-1]

    @property
    def pointer(self) -> str:
        return to_pointer(self.path)

    @property
    def next_path(self) -> JsonPath | None:
        """Of the value that may begin here, if one may."""
        return self._steps if self.state.expects in (grammar.VALUE, grammar.FIRST_VALUE) else None

    def read(self, text: str) -> int:
        """Read on until the text stops being JSON. Returns how many of its characters were read."""
        at = 0
        while at < len(text):
            if self.in_plain_string and (run := _plain_run(text, at)):
                self._extend(run[0])
                self.end, at = self.end + len(run[0]), run.end()
                continue
            after = grammar.advance(self.state, text[at])
            if after is None:
                break
            self._move(after, text[at], self.end)
            self.end, at = self.end + 1, at + 1
        return at

    def finish(self) -> None:
        """The text is over, which is the only end that a number on its own has."""
        if self.state.expects == grammar.NUMBER and self.state.complete:
            self._move(JsonState(grammar.NEXT), " ", self.end)

    def _value_begins(self, path: JsonPath, char: str, at: int) -> None:
        """`char` is the value's first."""

    def _value_ends(self, path: JsonPath, end: int) -> None:
        """`end` is just past the value's last character."""

    def _extend(self, text: str) -> None:
        if len(self.text) < _TEXT_LENGTH:
            self.text = (self.text + text)[:_TEXT_LENGTH]

    def _move(self, after: JsonState, char: str, at: int) -> None:
        was, stack, _ = self.state
        now = after.expects
        if was in _STRINGS:
            if now == was:
                self._read_escaped(char, is_whole=not after.pending)
            else:
                self._end_string(at + 1, is_key=was == grammar.KEY_STRING)
        elif was in _SCALARS and now in (grammar.NUMBER, grammar.LITERAL):
            self._extend(char)
        else:
            if was in _SCALARS:
                is_last_letter = was == grammar.LITERAL and char.isalpha()
                self._extend(char * is_last_letter)
                self._end_scalar(at + is_last_letter, is_string=False)
            self._read_structure(stack, after, char, at)
        self.state = after
        self.in_plain_string = now in _STRINGS and not self._escape
        self.done = now == grammar.NEXT and not after.stack

    def _read_structure(self, stack: str, after: JsonState, char: str, at: int) -> None:
        if len(after.stack) > len(stack):
            self._value_begins(self._steps, char, at)
            self._steps += ("" if char == "{" else 0,)
        elif len(after.stack) < len(stack):
            self._steps = self._steps[:-1]
            self._end_value(at + 1)
        elif after.expects == grammar.KEY_STRING:
            self.text = ""
        elif after.expects in _SCALARS:
            self.text = "" if char == '"' else char
            self._value_begins(self._steps, char, at)

    def _read_escaped(self, char: str, *, is_whole: bool) -> None:
        escape = self._escape + char
        # The first half of a surrogate pair waits for the second.
        if not is_whole or _HIGH_SURROGATE.fullmatch(escape):
            self._escape = escape
        elif _HIGH_SURROGATE.fullmatch(escape, len(escape) - _UNICODE_ESCAPE):
            self._escape = escape[-_UNICODE_ESCAPE:]
            self._extend(_unescaped(escape[:-_UNICODE_ESCAPE]))
        else:
            self._escape = ""
            self._extend(_unescaped(escape))

    def _end_string(self, end: int, *, is_key: bool) -> None:
        if self._escape:
            self._extend(_unescaped(self._escape))
            self._escape = ""
        if is_key:
            self._steps = (*self._steps[:-1], self.text)
        else:
            self._end_scalar(end, is_string=True)

    def _end_scalar(self, end: int, *, is_string: bool) -> None:
        self.ended = (*self.ended[1 - _ENDED_KEPT :], Scalar(self._steps, self.text, is_string))
        self._end_value(end)

    def _end_value(self, end: int) -> None:
        steps = self._steps
        self._value_ends(steps, end)
        if steps and isinstance(steps[-1], int):
            self._steps = (*steps[:-1], steps[-1] + 1)


def _unescaped(escape: str) -> str:
    try:
        return str(json.loads(f'"{escape}"'))
    except ValueError:  # a flaw that the reader of replies lets pass
        return escape
