"""The inside of a fence, a tool call or a block of unfenced code: code, or JSON documents."""

import re

from safedecode._base.forking import Forkable
from safedecode._reading.atoms import is_word
from safedecode._reading.code import Code
from safedecode._reading.document import Document
from safedecode._reading.spans import Track, Zone

TOOL_CALL = "tool_call"
EDIT = "edit"
# The first and the last line of a search-and-replace block, or of a merge conflict.
_OPENS_EDIT = re.compile(r"<{5,9} |-{5,9} SEARCH\s").match
_CLOSES_EDIT = re.compile(r">{5,9}\s|\+{5,9} REPLACE\s").match
_EDIT_LINE_LENGTH = 20
_JSON_LANGUAGES = frozenset(["json", "jsonl", "jsonc", "ndjson", "geojson", "jsonld", "json-ld"])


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
        self._has_values, self._may_be_json, self.document = True, True, None

    def _follow_edits(self, atom: str) -> None:
        line = (self._line or "") + atom
        if (_CLOSES_EDIT if self.in_edit else _OPENS_EDIT)(line):
            self.in_edit = not self.in_edit
            self.code = Code(self.language)  # the block may have cut a string or comment short
        self._line = "" if atom == "\n" else line if line[0] in "<>-+" and len(line) < _EDIT_LINE_LENGTH else None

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
            self.document, self._follows_document = None, True

    def _rules_out_json(self, atom: str) -> bool:
        if self.language != TOOL_CALL:
            return not atom.isspace()
        # A name or more markers may stand before a call's JSON; `f(x)` and `<parameter>` are other syntaxes.
        self._tag = atom if atom == "<" else (self._tag + atom)[:8]
        return not self._has_document and (atom == "(" or self._tag.startswith(("<param", "<invoke", "<arg")))
