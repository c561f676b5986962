"""One paragraph of prose, with the code spans, maths, tags and bare JSON inside it."""

import re

from safedecode._base import Forkable
from .json_cursor import Document
from .spans import Track, Zone
from .words import TokenText, signs_of

SPAN_LENGTH = 2000  # a code span or formula still open after this many characters is prose

_NAME = r"[A-Za-z_:@][\w:.-]*+"
_VALUE = r"""(?:"[^"\n]*+"?+|'[^'\n]*+'?+|[^\s"'<>`]*+)"""
_ATTRIBUTES = rf"(?:(?:\s++{_NAME}(?!=)){{0,2}}\s++{_NAME}={_VALUE})*(?:\s++(?:{_NAME})?){{0,3}}"
# Every beginning of an HTML or XML tag, an autolink, a LaTeX command or a link's target.
_MARKUP = re.compile(
    rf"<[/!?|｜]?(?:[A-Za-z][!-;=?-~｜▁]*+{_ATTRIBUTES}/?)?|\\[A-Za-z]*|\]\([!-'*-_a-~]*",
    re.ASCII,
)
_MARKUP_LENGTH = 500
_MATHS_CLOSERS = {"$": "$", "$$": "$$", "\\(": "\\)", "\\[": "\\]", "\\begin{": "\\end"}
_PLAIN_WORDS = re.compile(r"(?<![\\\w])[^\W\d_]{2,},? [^\W\d_]+,? [^\W\d_]{2,}\W\Z")
_PRICE = re.compile(r"\$[\d.,]+[kKMB]?(?:[,.:;)]? (?:[^\W\d_]{2}|[\[{(])|[,.:;)] )")
_FORMULA = re.compile(r"(?:\$ .*\w.* |\$[^\s$].*(?<=[\w)}\]|!'*%]))\$|(?:\$\$|\\.).*\w.*", re.DOTALL)


class Inline(Forkable):
    """A code span or formula is known only at its end, so its text is held, and read again if none comes."""

    __slots__ = ("_alone", "_held", "_line_is_blank", "_markup", "_opener", "_plain", "_text", "_ticks", "document")
    _owned = ("document",)
    triggers = signs_of("<\\`${[]\n")

    def __init__(self, *, plain: bool = False) -> None:
        self._plain = plain  # under mode="prose", nothing switches mode
        self.document: Document | None = None
        self._alone: Document | None = None  # `[1]` at a line's start: JSON if the line ends there
        self._markup = ""
        self._opener = ""
        self._held: tuple[tuple[str, int], ...] = ()
        self._text = ""  # the held atoms, joined
        self._ticks = 0  # the run of backticks being read
        self._line_is_blank = True

    @property
    def in_code_span(self) -> bool:
        return self._opener.startswith("`")

    @property
    def is_busy(self) -> bool:
        return bool(self._opener or self.document)

    @property
    def quiet(self) -> "Inline | Document | None":
        if self._line_is_blank:
            return None
        if document := self.document:
            return document if document.settled and document.in_plain_string else None
        return None if self._opener or self._markup or self._alone else self

    def pass_over(self, token_text: TokenText, at: int) -> None:
        """Does nothing, since running text leaves no trace."""

    @property
    def zone(self) -> Zone:
        if self.document:
            return self.document.zone
        if self._opener:
            return Zone.TEXT if self._ticks == len(self._opener) else Zone.CODE
        return Zone.TEXT if self._markup in ("", "]") else Zone.SYNTAX

    def feed(self, atom: str, at: int, track: Track) -> None:
        if self._alone:
            self._settle_alone(atom, track)
        taken = (
            (self.document and self._read_document(self.document, atom, at, track))
            or (self._opener and self._read_held(atom, at, track))
            or (self._markup and self._read_markup(atom, at))
        )
        if not taken and atom in "<\\`${[]":
            self._open(atom, at)
        self._line_is_blank = atom == "\n" or (self._line_is_blank and atom == " ")

    def close(self, track: Track) -> None:
        """Ends the paragraph: releases any held text, and leaves an open document."""
        while self._opener:
            self._release(track)
        if self.document:
            self._leave_document(self.document, track)

    def _open(self, char: str, at: int) -> None:
        if char in "<\\]":
            self._markup = char
        elif self._plain:
            return
        elif char in "`$":
            self._hold(char, at)
        else:
            self.document = Document(at, expected=self._line_is_blank)
            self.document.feed(char, at)

    def _read_markup(self, atom: str, at: int) -> bool:
        markup = self._markup + atom
        self._markup = ""
        if markup in _MATHS_CLOSERS and not self._plain:
            self._hold(markup, at + 1 - len(markup))
            return True
        if len(markup) <= _MARKUP_LENGTH and _MARKUP.fullmatch(markup):
            self._markup = markup
            return True
        return markup == "\\" + atom  # an escaped character opens nothing

    def _read_document(self, document: Document, atom: str, at: int, track: Track) -> bool:
        was_settled = document.settled
        is_json = document.feed(atom, at)
        if document.settled and not was_settled:
            track.begin(document.start, "json", "json")
        if document.done and is_json:
            document.end = at + 1
            self._alone = document if document.expected and not document.settled else None
        if document.done or not is_json:
            self._leave_document(document, track)
        return is_json

    def _leave_document(self, document: Document, track: Track) -> None:
        self.document = None
        if document.settled:
            track.begin(document.end, "prose")

    def _settle_alone(self, atom: str, track: Track) -> None:
        if self._alone and atom in "\r\n":
            track.begin(self._alone.start, "json", "json")
            track.begin(self._alone.end, "prose")
        self._alone = None

    def _hold(self, opener: str, at: int) -> None:
        self._opener = opener
        self._text = opener
        self._held = ((opener, at),)
        self._ticks = 0

    def _read_held(self, atom: str, at: int, track: Track) -> bool:
        if self._text == self._opener and self._opener[0] == atom and self._opener not in ("$$", "\\(", "\\["):
            self._hold(self._opener + atom, self._held[0][1])
            return True
        if atom != "`" and self._ticks == len(self._opener):
            self._release(track)
            return False
        self._held += ((atom, at),)
        self._text += atom
        self._ticks = self._ticks + 1 if atom == "`" and self.in_code_span else 0
        if len(self._text) > SPAN_LENGTH or (not self.in_code_span and self._ends_maths(atom)):
            self._release(track)
        return True

    def _ends_maths(self, atom: str) -> bool:
        if atom.isalnum():
            return False
        text = self._text
        if self._opener == "$" and (atom in '\n"' or _PRICE.match(text)):
            return True
        has_words = "\\text" not in text and _PLAIN_WORDS.search(text[-80:]) is not None
        return has_words or atom == "`" or self._maths_is_closed()

    def _maths_is_closed(self) -> bool:
        body = self._text[len(self._opener) :]
        closer = _MATHS_CLOSERS[self._opener]
        if closer == "\\end":
            return body.endswith(closer + "{" + body.partition("}")[0] + "}")
        return body.endswith(closer) and not body.endswith("\\$")

    def _release(self, track: Track) -> None:
        """Mark the held text if its end has come; otherwise read it again as prose, less its opener."""
        held = self._held
        text = self._text
        if self.in_code_span:
            is_whole = self._ticks == len(self._opener)
            language = None
        else:
            is_whole = self._maths_is_closed() and bool(_FORMULA.fullmatch(text))
            language = "math"
        self._opener = ""
        self._text = ""
        self._held = ()
        self._ticks = 0
        if is_whole and len(text) <= SPAN_LENGTH:
            track.begin(held[0][1], "code", language)
            track.begin(held[-1][1] + 1, "prose")
            return
        self._line_is_blank = False
        for atom, at in held[1:]:
            self.feed(atom, at, track)
