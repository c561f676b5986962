"""Tells comments and docstrings, which are content, from the code around them."""

import re
from typing import NamedTuple

from safedecode._base.forking import Forkable
from safedecode._reading.spans import Zone
from safedecode._reading.token_text import TokenText, signs_of


class _Dialect(NamedTuple):
    """Each pattern is matched at the end of the last few characters, where "a" stands for any word."""

    line_comment: str = "(?!)"
    block_comments: tuple[tuple[str, str], ...] = ()
    quotes: str = "\"'"
    docstrings: bool = False


_HASH = r"(?<=\s)#"
_SLASHES = r"(?<![:\\/])//"
_C_BLOCK = (("/*", "*/"),)
_DIALECTS = {
    name: dialect
    for names, dialect in {
        "python py python3 py3 pyi starlark gdscript": _Dialect("#", docstrings=True),
        "bash sh shell zsh fish powershell ps1 ruby rb perl r yaml yml toml ini dockerfile makefile make cmake "
        "nix elixir julia graphql conf nginx env": _Dialect(_HASH),
        "c h cpp c++ cc objc objective-c java kotlin kt scala swift csharp cs c# rust rs dart php groovy zig "
        "solidity glsl cuda proto scss less verilog": _Dialect(_SLASHES, _C_BLOCK),
        "javascript js jsx mjs typescript ts tsx go golang json5": _Dialect(_SLASHES, _C_BLOCK, "\"'`"),
        "css": _Dialect(block_comments=_C_BLOCK),
        "sql mysql postgresql postgres plsql sqlite tsql": _Dialect(r"(?<=\s)--", _C_BLOCK),
        "lua haskell hs elm ada vhdl": _Dialect(r"(?<=\s)-- ", quotes='"'),
        "html xml svg vue": _Dialect(block_comments=(("<!--", "-->"),), quotes=""),
        "latex tex matlab erlang prolog": _Dialect(r"(?<=\s)%", quotes=""),
        "lisp clojure scheme elisp asm nasm": _Dialect(r"(?<=\s);", quotes='"'),
        "diff patch csv tsv markdown md text txt plaintext tool_call edit": _Dialect(quotes=""),
    }.items()
    for name in names.split()
}
# With no language named, only what is a comment nearly everywhere: `a // b` and `#fff` are not.
_UNKNOWN = _Dialect(r"(?<=\s)# |(?:\n|\s\s|[;{}] )// ", docstrings=True)
_COMMENT_OPENERS = {
    dialect: re.compile(rf"(?:{dialect.line_comment})\Z").search for dialect in (*_DIALECTS.values(), _UNKNOWN)
}
# The signs that may open or close a comment, a string, an escape or an example.
_SIGNS = {
    dialect: frozenset("\\>\n" + dialect.quotes) | (frozenset("#/*-%;") & frozenset(str(dialect[:2])))
    for dialect in _COMMENT_OPENERS
}
_TRIGGERS = {dialect: signs_of("".join(signs)) for dialect, signs in _SIGNS.items()}
_TAIL_LENGTH = 5  # the longest that any pattern looks back
_TRIPLE_QUOTES = ('"""', "'''")


class Code(Forkable):
    __slots__ = (
        "_dialect", "_escaped", "_is_comment", "_is_example", "_last_sign", "_line_is_blank", "_opens_comment",
        "_signs", "_tail", "closer", "triggers",
    )  # fmt: skip

    def __init__(self, language: str | None) -> None:
        self._dialect = _DIALECTS.get((language or "").lower(), _UNKNOWN)
        self._opens_comment = _COMMENT_OPENERS[self._dialect]
        self._signs = _SIGNS[self._dialect]
        self.triggers = _TRIGGERS[self._dialect]
        self.closer = ""  # what ends the open comment or string
        self._is_comment = False
        self._is_example = False  # a `>>>` line in a docstring
        self._escaped = False
        self._tail = "\n"
        self._last_sign = ""  # the last character of code before this point, or before the open quotes
        self._line_is_blank = True

    @property
    def zone(self) -> Zone:
        return Zone.TEXT if self._is_comment and not self._is_example else Zone.CODE

    @property
    def is_quiet(self) -> bool:
        """A space may complete an opener, as in `-- `."""
        return not self._escaped and (bool(self.closer) or self._tail[-1:] not in self._signs)

    def pass_over(self, token_text: TokenText, at: int) -> None:
        ending = token_text.ending
        self._tail = (ending if ending[0] == "a" else self._tail + ending)[-_TAIL_LENGTH:]
        if not self.closer and (last := ending.rstrip()):
            self._last_sign, self._line_is_blank = last[-1], False

    def feed(self, atom: str) -> None:
        is_word = len(atom) > 1 or atom.isalnum()
        self._tail = "a" if is_word else (self._tail + atom)[-_TAIL_LENGTH:]
        if self.closer:
            self._read_enclosed(atom)
        elif is_word:
            self._last_sign, self._line_is_blank = "a", False
        else:
            self._read_sign(atom)
        if atom == "\n":
            self._line_is_blank, self._is_example = True, False

    def _read_sign(self, char: str) -> None:
        dialect, tail = self._dialect, self._tail
        if dialect.docstrings and tail.endswith(_TRIPLE_QUOTES):
            is_statement = self._line_is_blank and self._last_sign not in ("(", "[", "{", ",", "=", "+", "\\")
            self._open(tail[-3:], comment=is_statement)
        elif char in dialect.quotes:
            self.closer = char
        elif (char in self._signs or tail[-2:-1] in self._signs) and self._opens_comment(tail):
            self._open("\n", comment=True)
        elif not char.isspace():
            self._last_sign, self._line_is_blank = char, False
            for opener, closer in dialect.block_comments:
                if tail.endswith(opener):
                    self._open(closer, comment=True)

    def _open(self, closer: str, *, comment: bool) -> None:
        self.closer, self._is_comment, self._tail = closer, comment, ""

    def _read_enclosed(self, atom: str) -> None:
        closer, escaped = self.closer, self._escaped
        self._escaped = atom == "\\" and not escaped and closer[0] in "\"'`"
        if escaped:
            self._tail = "a"
        elif self._tail.endswith(closer) or (atom == "\n" and closer in "\"'"):
            self.closer, self._is_comment = "", False
            if len(closer) > 1:
                self._tail = " "
        elif self._tail.endswith(">>>"):
            self._is_example = True
