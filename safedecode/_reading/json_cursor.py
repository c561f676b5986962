"""The one reader of JSON: where a document stands, by its grammar and by its path."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from safedecode._base import Forkable
from . import json_grammar as grammar
from .json_grammar import JsonState
from .spans import Zone
from .words import TokenText, signs_of

JsonPath = tuple[str | int, ...]

_TEXT_LENGTH = 4096  # of a key or scalar that is kept, so that a step's work has a bound
_ENDED_KEPT = 16  # more scalars than one token can end
_UNICODE_ESCAPE = len("\\u0000")
_STRINGS = (grammar.STRING, grammar.KEY_STRING)
_SCALARS = (grammar.STRING, grammar.NUMBER, grammar.LITERAL)
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}")
_plain_run = re.compile(r'[^"\\\x00-\x1f]+').match

_BETWEEN_LEXEMES = frozenset(
    [grammar.VALUE, grammar.FIRST_VALUE, grammar.KEY, grammar.FIRST_KEY, grammar.COLON, grammar.NEXT]
)
_CITATION_COMMAS = 2  # [1, 2, 3] in a sentence may cite three papers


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
        """The path of the scalar being written; anywhere else, of the innermost open container."""
        return self._steps if self.state.expects in _SCALARS else self._steps[:-1]

    @property
    def pointer(self) -> str:
        return to_pointer(self.path)

    @property
    def next_path(self) -> JsonPath | None:
        """The path of the value that may begin here, or None if none may."""
        return self._steps if self.state.expects in (grammar.VALUE, grammar.FIRST_VALUE) else None

    def read(self, text: str) -> int:
        """Read on until the text stops being JSON. Returns how many of its characters were read."""
        at = 0
        while at < len(text):
            if self.in_plain_string and (run := _plain_run(text, at)):
                self._extend(run[0])
                self.end += len(run[0])
                at = run.end()
                continue
            after = grammar.advance(self.state, text[at])
            if after is None:
                break
            self._move(after, text[at], self.end)
            self.end += 1
            at += 1
        return at

    def finish(self) -> None:
        """Ends a number that stands on its own, which only the end of the text can do."""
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


class ValueSpan(NamedTuple):
    path: JsonPath
    start: int
    end: int


def value_spans(text: str) -> list[ValueSpan]:
    """Every whole value of the JSON that `text` begins with, in the order of their ends."""
    finder = _SpanFinder()
    finder.read(text)
    finder.finish()
    return finder.spans


class _SpanFinder(JsonCursor):
    __slots__ = ("_starts", "spans")

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[ValueSpan] = []
        self._starts: list[int] = []

    def _value_begins(self, path: JsonPath, char: str, at: int) -> None:
        self._starts.append(at)

    def _value_ends(self, path: JsonPath, end: int) -> None:
        self.spans.append(ValueSpan(path, self._starts.pop(), end))


class PartialJson(JsonCursor):
    """Builds a document's data as its text is `read`. It changes its containers in place, so it must not be forked.

    A string shows as far as it has come. A number or literal shows once it is whole: `1` may yet become `12`.
    """

    __slots__ = ("_first", "_open")

    def __init__(self) -> None:
        super().__init__()
        self._open: list[Any] = [[]]  # a list that holds the document, then each open container
        self._first = ""  # character of the open scalar

    @property
    def value(self) -> Any:
        """The data so far, or None. Later reading leaves it as it is: what is still open is copied."""
        value: list[Any] = [self.text] if self._first == '"' else []
        for container, step in zip(reversed(self._open), reversed((0, *self._steps)), strict=True):
            if isinstance(container, list):
                value = [container + value]
            else:
                value = [{**container, step: value[0]} if value else container.copy()]
        return next(iter(value[0]), None)

    def _extend(self, text: str) -> None:
        self.text += text

    def _value_begins(self, path: JsonPath, char: str, at: int) -> None:
        if char in "[{":
            self._open.append([] if char == "[" else {})
        else:
            self._first = char

    def _value_ends(self, path: JsonPath, end: int) -> None:
        first = self._first
        self._first = ""
        value: Any
        if not first:  # an array or an object
            value = self._open.pop()
        elif first == '"':
            value = self.text
        else:
            value = json.loads(self.text)
        parent = self._open[-1]
        if isinstance(parent, list):
            parent.append(value)
        else:
            parent[path[-1]] = value


class Document(JsonCursor):
    """Follows JSON from its first character.

    Until it is `settled` the text may be prose such as `[1]` or `{name}`, and any flaw ends it. After that it
    reads past the flaws that models make (a trailing comma, `None`, `...`, a comment), and gives up only where
    prose or Markdown seems to have resumed.
    """

    __slots__ = ("_commas", "_strays", "expected", "flawed", "settled", "start")

    triggers = signs_of('"\\\n')  # in a string

    def __init__(self, start: int, *, expected: bool) -> None:
        super().__init__(start)
        self.start = start
        self.settled = False
        self.flawed = False
        self.expected = expected  # it begins a line or a listing, so less evidence will do
        self._commas = 0
        self._strays = ""  # what has been skipped since the last sound character

    @property
    def zone(self) -> Zone:
        expects, _, escape = self.state
        if expects == grammar.KEY_STRING:
            return Zone.KEY
        return Zone.TEXT if expects == grammar.STRING and self.settled and not escape else Zone.SYNTAX

    def feed(self, atom: str, at: int) -> bool:
        """Read an atom; False if the text has stopped being JSON."""
        if self.in_plain_string:
            if atom >= " " and atom not in '"\\':
                self.end = at + len(atom)
                self._strays = ""
                self._extend(atom)
                return True
        elif atom in " \n" and self.state.expects in _BETWEEN_LEXEMES and not self._strays:
            return True
        if len(atom) == 1:
            return self._read(atom, at)
        return all(self._read(char, offset) for offset, char in enumerate(atom, at))

    def pass_over(self, token_text: TokenText, at: int) -> None:
        self.end = at + len(token_text.text)
        self._strays = ""
        self._extend(token_text.text)

    def _read(self, char: str, at: int) -> bool:
        before = self.state
        if self.settled and not self._strays and (after := grammar.advance(before, char)):
            self.end = self.end if char in grammar.WHITESPACE else at + 1
            self._move(after, char, at)
            return True
        if self._strays.startswith("//"):
            self._strays = "" if char == "\n" else "//"
            return True
        inside_stray_word = char.isalnum() and self._strays[-1:].isalpha() and not before.in_string
        after = None if inside_stray_word else grammar.advance(before, char)
        if after is None:
            self.flawed = True
            after = self._recover(char) if self.settled else None
            if after is None:
                return False
        elif char not in grammar.WHITESPACE:
            self.end = at + 1
            self._strays = ""
        elif self._strays[-1:].isalpha():
            self._strays += " "
        self._move(after, char, at)
        if not self.settled:
            self._commas += char == "," and not after.in_string
            self.settled = self._is_convincing(before, after)
        return True

    def _is_convincing(self, before: JsonState, after: JsonState) -> bool:
        if self.expected:
            is_nested = len(after.stack) > 2 or (len(after.stack) > 1 and after.expects == grammar.NEXT)  # not [[wiki]]
            return after.in_string or self._commas > 0 or is_nested
        has_pair = before.expects == grammar.COLON and after.expects == grammar.VALUE
        has_string = before.expects == grammar.STRING and after.expects == grammar.NEXT
        return has_pair or has_string or self._commas > _CITATION_COMMAS

    def _recover(self, char: str) -> JsonState | None:
        expects, stack, _ = state = self.state
        strays = self._strays = self._strays[-8:] + char
        if state.in_string:
            return None if strays.endswith(("\n\n", "\n\r\n")) else JsonState(expects, stack)
        is_second_word = char.isalpha() and strays[-2:-1] == " "
        if is_second_word or char in "`<#" or (char.isalpha() and not char.isascii()) or not stack:
            return None
        if char in '[]{}",:':
            self._strays = ""
        if char in "]}":
            return JsonState(grammar.NEXT, stack[:-1])
        if char == ",":
            return grammar.after_comma(stack)
        if char == ":":
            return JsonState(grammar.VALUE, stack)
        if char == '"' and stack.endswith("{"):
            return JsonState(grammar.KEY_STRING, stack)
        return grammar.begin_value(stack, char) if char in '[{"' else JsonState(grammar.NEXT, stack)
