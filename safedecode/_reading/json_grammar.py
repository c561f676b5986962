"""The JSON that `json.loads` accepts, as a pure function of one character at a time."""

import functools
from typing import NamedTuple

MAX_DEPTH = 4096
_MOVES_KEPT = 4096  # documents are alike, and looking a state up is quicker than making it
WHITESPACE = " \t\n\r"

# What comes next.
VALUE = "value"
FIRST_VALUE = "value or ]"
KEY = "key"
FIRST_KEY = "key or }"
COLON = "colon"
NEXT = "comma or closer"
# What we are inside.
STRING = "string"
KEY_STRING = "key string"
NUMBER = "number"
LITERAL = "literal"

_CLOSERS = {"]": "[", "}": "{"}
_LITERALS = {"t": "rue", "f": "alse", "n": "ull", "N": "aN", "I": "nfinity"}
# Each state of a number is named by its shortest example. "1" stands for any digit but 0.
_NUMBERS = {
    "": {"-": "-", "0": "0", "1": "1"},
    "-": {"0": "0", "1": "1"},
    "0": {".": "1.", "e": "1e"},
    "1": {"0": "1", "1": "1", ".": "1.", "e": "1e"},
    "1.": {"0": "1.1", "1": "1.1"},
    "1.1": {"0": "1.1", "1": "1.1", "e": "1e"},
    "1e": {"+": "1e+", "-": "1e+", "0": "1e1", "1": "1e1"},
    "1e+": {"0": "1e1", "1": "1e1"},
    "1e1": {"0": "1e1", "1": "1e1"},
}
_NUMBER_CLASS = dict.fromkeys("23456789", "1") | {"E": "e"}


class JsonState(NamedTuple):
    expects: str = VALUE
    stack: str = ""  # the open brackets
    pending: str = ""  # the state of a number, the rest of a literal, or the rest of an escape

    @property
    def in_string(self) -> bool:
        return self.expects in (STRING, KEY_STRING)

    @property
    def complete(self) -> bool:
        return not self.stack and (self.expects == NEXT or (self.expects == NUMBER and self.pending[-1] in "01"))


@functools.lru_cache(maxsize=_MOVES_KEPT)
def advance(state: JsonState, char: str) -> JsonState | None:
    """The state after `char`, or None if it breaks the document."""
    expects, stack, pending = state
    if expects in (STRING, KEY_STRING):
        return _in_string(state, char)
    if expects == LITERAL:
        if char != pending[0]:
            return None
        return JsonState(LITERAL, stack, pending[1:]) if pending[1:] else JsonState(NEXT, stack)
    if expects == NUMBER:
        return _in_number(stack, pending, char)
    if char in WHITESPACE:
        return state
    if char in _CLOSERS:
        may_close = expects in (NEXT, FIRST_VALUE, FIRST_KEY) and stack.endswith(_CLOSERS[char])
        return JsonState(NEXT, stack[:-1]) if may_close else None
    if expects == NEXT:
        return after_comma(stack) if char == "," and stack else None
    if expects == COLON:
        return JsonState(VALUE, stack) if char == ":" else None
    if expects in (KEY, FIRST_KEY):
        return JsonState(KEY_STRING, stack) if char == '"' else None
    return begin_value(stack, char)


def trace(state: JsonState, data: bytes) -> tuple[JsonState | None, list[int]]:
    """The state after `data`, or None if that breaks the document, and the depth of each comma between its items.

    Any byte past ASCII is a character of a string, or nothing legal.
    """
    commas: list[int] = []
    for char in data.decode("latin-1"):
        if (after := advance(state, char)) is None:
            return None, commas
        if char == "," and not state.in_string:
            commas.append(len(after.stack))
        state = after
    return state, commas


def after_comma(stack: str) -> JsonState:
    return JsonState(KEY if stack.endswith("{") else VALUE, stack)


def begin_value(stack: str, char: str) -> JsonState | None:
    if char == '"':
        return JsonState(STRING, stack)
    if char in "[{":
        if len(stack) >= MAX_DEPTH:
            return None
        return JsonState(FIRST_KEY if char == "{" else FIRST_VALUE, stack + char)
    if char in _LITERALS:
        return JsonState(LITERAL, stack, _LITERALS[char])
    number = _NUMBERS[""].get(_NUMBER_CLASS.get(char, char))
    return JsonState(NUMBER, stack, number) if number else None


def _in_string(state: JsonState, char: str) -> JsonState | None:
    expects, stack, escape = state
    if escape == "\\":
        if char not in '"\\/bfnrtu':
            return None
        return JsonState(expects, stack, "hhhh" if char == "u" else "")
    if escape:
        return JsonState(expects, stack, escape[1:]) if char in "0123456789abcdefABCDEF" else None
    if char == '"':
        return JsonState(COLON if expects == KEY_STRING else NEXT, stack)
    if char == "\\":
        return JsonState(expects, stack, "\\")
    return state if char >= " " else None


def _in_number(stack: str, number: str, char: str) -> JsonState | None:
    if longer := _NUMBERS[number].get(_NUMBER_CLASS.get(char, char)):
        return JsonState(NUMBER, stack, longer)
    if number == "-" and char == "I":
        return begin_value(stack, char)
    return advance(JsonState(NEXT, stack), char) if number[-1] in "01" else None
