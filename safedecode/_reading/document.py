"""One JSON document as a model writes it: perhaps flawed, perhaps not JSON after all."""

from safedecode._reading import json_grammar as grammar
from safedecode._reading.json_cursor import JsonCursor
from safedecode._reading.json_grammar import JsonState
from safedecode._reading.spans import Zone
from safedecode._reading.token_text import TokenText, signs_of

_BETWEEN_LEXEMES = frozenset(
    [grammar.VALUE, grammar.FIRST_VALUE, grammar.KEY, grammar.FIRST_KEY, grammar.COLON, grammar.NEXT]
)
_CITATION_COMMAS = 2  # [1, 2, 3] in a sentence may cite three papers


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
                self.end, self._strays = at + len(atom), ""
                self._extend(atom)
                return True
        elif atom in " \n" and self.state.expects in _BETWEEN_LEXEMES and not self._strays:
            return True
        if len(atom) == 1:
            return self._read(atom, at)
        return all(self._read(char, offset) for offset, char in enumerate(atom, at))

    def pass_over(self, token_text: TokenText, at: int) -> None:
        self.end, self._strays = at + len(token_text.text), ""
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
            self.end, self._strays = at + 1, ""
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
