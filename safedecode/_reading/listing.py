"""The inside of a fence, a tool call or a block of unfenced code: code with its comments, or JSON documents."""

import re
from dataclasses import dataclass

from safedecode._base import Forkable
from .json_cursor import Document
from .spans import Track, Zone
from .words import TokenText, is_word, signs_of

TOOL_CALL = "tool_call"
EDIT = "edit"
# The first and the last line of a search-and-replace block, or of a merge conflict.
_OPENS_EDIT = re.compile(r"<{5,9} |-{5,9} SEARCH\s").match
_CLOSES_EDIT = re.compile(r">{5,9}\s|\+{5,9} REPLACE\s").match
_EDIT_LINE_LENGTH = 20
_JSON_LANGUAGES = frozenset(["json", "jsonl", "jsonc", "ndjson", "geojson", "jsonld", "json-ld"])


@dataclass
class _Dialect:
    """Each pattern is matched at the end of the last few characters, where "a" stands for any word."""

    line_comment: str = "(?!)"
    block_comments: tuple[tuple[str, str], ...] = ()
    quotes: str = "\"'"
    docstrings: bool = False

    def __post_init__(self) -> None:
        self.opens_comment = re.compile(rf"(?:{self.line_comment})\Z").search
        # The signs that may open or close a comment, a string, an escape or an example.
        in_comments = frozenset("#/*-%;").intersection(self.line_comment + str(self.block_comments))
        self.signs = frozenset("\\>\n" + self.quotes) | in_comments
        self.triggers = signs_of("".join(self.signs))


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
_TAIL_LENGTH = 5  # the longest that any pattern looks back
_TRIPLE_QUOTES = ('"""', "'''")


class Code(Forkable):
    """Tells comments and docstrings, which are content, from the code around them."""

    __slots__ = (
        "_dialect", "_escaped", "_is_comment", "_is_example", "_last_sign", "_line_is_blank", "_tail",
        "closer", "triggers",
    )  # fmt: skip

    def __init__(self, language: str | None) -> None:
        self._dialect = _DIALECTS.get((language or "").lower(), _UNKNOWN)
        self.triggers = self._dialect.triggers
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
        """Whether words and spaces would leave the state as it is. A space may complete an opener, as in `-- `."""
        return not self._escaped and (bool(self.closer) or self._tail[-1:] not in self._dialect.signs)

    def pass_over(self, token_text: TokenText, at: int) -> None:
        ending = token_text.ending
        self._tail = (ending if ending[0] == "a" else self._tail + ending)[-_TAIL_LENGTH:]
        if not self.closer and (last := ending.rstrip()):
            self._last_sign = last[-1]
            self._line_is_blank = False

    def feed(self, atom: str) -> None:
        is_word = len(atom) > 1 or atom.isalnum()
        self._tail = "a" if is_word else (self._tail + atom)[-_TAIL_LENGTH:]
        if self.closer:
            self._read_enclosed(atom)
        elif is_word:
            self._last_sign = "a"
            self._line_is_blank = False
        else:
            self._read_sign(atom)
        if atom == "\n":
            self._line_is_blank = True
            self._is_example = False

    def _read_sign(self, char: str) -> None:
        dialect = self._dialect
        tail = self._tail
        if dialect.docstrings and tail.endswith(_TRIPLE_QUOTES):
            is_statement = self._line_is_blank and self._last_sign not in ("(", "[", "{", ",", "=", "+", "\\")
            self._open(tail[-3:], comment=is_statement)
        elif char in dialect.quotes:
            self.closer = char
        elif (char in dialect.signs or tail[-2:-1] in dialect.signs) and dialect.opens_comment(tail):
            self._open("\n", comment=True)
        elif not char.isspace():
            self._last_sign = char
            self._line_is_blank = False
            for opener, closer in dialect.block_comments:
                if tail.endswith(opener):
                    self._open(closer, comment=True)

    def _open(self, closer: str, *, comment: bool) -> None:
        self.closer = closer
        self._is_comment = comment
        self._tail = ""

    def _read_enclosed(self, atom: str) -> None:
        closer = self.closer
        escaped = self._escaped
        self._escaped = atom == "\\" and not escaped and closer[0] in "\"'`"
        if escaped:
            self._tail = "a"
        elif self._tail.endswith(closer) or (atom == "\n" and closer in "\"'"):
            self.closer = ""
            self._is_comment = False
            if len(closer) > 1:
                self._tail = " "
        elif self._tail.endswith(">>>"):
            self._is_example = True


class Listing(Forkable):
    """A listing with no language, and a tool call, are JSON if that is what they turn out to hold."""

    __slots__ = (
        "_follows_document", "_has_document", "_has_values", "_is_json", "_line", "_may_be_json", "_tag", "code",
        "document", "in_edit", "language", "prose_start", "start",
    )  # fmt: skip
    _owned = ("code", "document")

    def __init__(self, start: int, language: str | None, track: Track) -> None:
        self.start = start
        self.language = language
        self.code = Code(language)
        self.document: Document | None = None
        self._is_json = (language or "").lower() in _JSON_LANGUAGES
        self._may_be_json = self._is_json or language in (None, TOOL_CALL)
        self._has_document = False
        self._has_values = False  # it is a call whose arguments stand between tags
        self.prose_start = 0  # where a word or a full stop came straight after a document, if one has
        self._follows_document = False
        self._tag = ""
        self.in_edit = False  # where every word, in a comment too, must match the file's
        self._line: str | None = ""  # so far, while it may open or close an edit
        if self._is_json:
            track.begin(start, "json", "json")
        else:
            track.begin(start, "code", language)

    @property
    def awaits_json(self) -> bool:
        is_declared = self._is_json or (self.language == TOOL_CALL and self._may_be_json and not self._has_values)
        return is_declared and not self._has_document and self.document is None

    @property
    def quiet(self) -> Document | Code | None:
        if self._line is not None:
            return None
        if self._may_be_json:
            return self.document if self.document and self.document.in_plain_string else None
        return self.code if self.code.is_quiet else None

    @property
    def zone(self) -> Zone:
        if self.language == TOOL_CALL or self.in_edit:
            return Zone.CODE
        if self.document:
            return self.document.zone
        return Zone.SYNTAX if self._is_json else self.code.zone

    def feed(self, atom: str, at: int, track: Track) -> None:
        if self._line is not None or atom == "\n":
            self._follow_edits(atom)
        if not self._is_json:
            self.code.feed(atom)
        document = self.document
        if self._has_values:
            self._read_value(atom, at)
        elif document and self._has_document and self._is_json:
            self.document = document if document.feed(atom, at) and not document.done else None
        elif self._may_be_json:
            self._read_json(atom, at, track)

    def begin_value(self) -> None:
        """One of those arguments begins. It is read as JSON if it begins with a bracket."""
        self._has_values = True
        self._may_be_json = True
        self.document = None

    def _follow_edits(self, atom: str) -> None:
        line = (self._line or "") + atom
        if (_CLOSES_EDIT if self.in_edit else _OPENS_EDIT)(line):
            self.in_edit = not self.in_edit
            self.code = Code(self.language)  # the block may have cut a string or comment short
        if atom == "\n":
            self._line = ""
        elif line[0] in "<>-+" and len(line) < _EDIT_LINE_LENGTH:
            self._line = line
        else:
            self._line = None  # the line can no longer open or close an edit

    def _read_value(self, atom: str, at: int) -> None:
        if self._may_be_json and (self.document or not atom.isspace()):
            document = self.document or (Document(at, expected=True) if atom in ("[", "{") else None)
            self.document = document if document and document.feed(atom, at) and not document.done else None
            self._may_be_json = self.document is not None

    def _read_json(self, atom: str, at: int, track: Track) -> None:
        if self._follows_document and not atom.isspace():
            self._follows_document = False
            self.prose_start = self.prose_start or (at if is_word(atom) or atom == "." else 0)
        if self.document is None and (atom in ("{", "[") or (atom == '"' and self.awaits_json and self._is_json)):
            self.document = Document(at, expected=True)
        document = self.document
        if document is None or not document.feed(atom, at):
            self.document = None
            if not self._is_json and self._rules_out_json(atom):
                self._may_be_json = False
                track.begin(self.start, "code", self.language)
            return
        if (document.settled or document.done) and not self._has_document:
            self._has_document = True
            track.begin(self.start, "json", "json")
        if document.done:
            self.document = None
            self._follows_document = True

    def _rules_out_json(self, atom: str) -> bool:
        if self.language != TOOL_CALL:
            return not atom.isspace()
        # A name or more markers may stand before a call's JSON; `f(x)` and `<parameter>` are other syntaxes.
        self._tag = atom if atom == "<" else (self._tag + atom)[:8]
        return not self._has_document and (atom == "(" or self._tag.startswith(("<param", "<invoke", "<arg")))
