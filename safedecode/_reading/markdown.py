"""Markdown's blocks, a line at a time: hands each atom to the paragraph or listing that it belongs to."""

import functools
import re
from typing import NamedTuple

from safedecode._base import Forkable
from . import unfenced
from .inline import Inline
from .json_cursor import Document
from .listing import EDIT, Code, Listing
from .spans import Track, Zone
from .words import ALL_BUT_SPACES, TokenText, split_atoms

_LEAD_LENGTH = 512
_CODE_INDENT = 4
_HTML_BLOCK = re.compile(r"</?(?:div|p|table|tr|td|ul|ol|section|details|summary|center|h[1-6])[\s>/]", re.I)

QUOTE = 0  # a container is a quote, or a list item given by the indent of its content
MAX_CONTAINERS = 64
_LINES_KEPT = 1024  # a line comes here with its text cut to one letter, so few differ

# Every beginning of a line that more characters could still turn into another kind of line.
_UNDECIDED = re.compile(
    r"(?:[ \t>]|[-+*][ \t]|[0-9]{1,9}[.)][ \t])*+"
    r"(?:[-*_= \t]*|\+|[0-9]{1,9}[.)]?|#{1,6}[ \t]?|`+|`{3,}[^`\n]*|~+|~{3}.*)\r?"
)
_UNDECIDED_IN_FENCE = re.compile(r"[ \t>]*+(?:`+|~+)?[ \t\r]*")
_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r" {0,3}(?:[-+*]|([0-9]{1,9})[.)])(?: {1,4}(?=\S)| |(?=\n))")
_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*\n)|~{3,}) *([^\s{,]*).*\n")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *\n")
_UNDERLINE = re.compile(r" {0,3}(?:=+|-+) *\n")
_HEADING = re.compile(r" {0,3}#{1,6}[ \n]")


class Markdown(Forkable):
    """The `lead` of a line (its indent and markers) is held until an atom shows what kind of line it is.

    At any time either `listing` is open (fenced, indented or recognised by its looks) or `inline` reads prose.
    """

    __slots__ = (
        "_containers", "_head", "_head_start", "_in_heading", "_in_html", "_in_paragraph", "_line_start", "_margin",
        "fence", "inline", "lead", "listing",
    )  # fmt: skip
    _owned = ("inline", "listing")
    triggers = ALL_BUT_SPACES  # in an indent

    def __init__(self) -> None:
        self.inline = Inline()
        self.listing: Listing | None = None
        self.fence: Fence | None = None
        self.lead: str | None = ""
        self._containers: tuple[int, ...] = ()
        self._line_start = 0
        self._head: str | None = None  # the line so far, while it may switch between prose and unfenced code
        self._head_start = 0
        self._margin = 0  # the indent of an unfenced listing's first line
        self._in_paragraph = False
        self._in_heading = False
        self._in_html = False

    @property
    def document(self) -> Document | None:
        return self.listing.document if self.listing else self.inline.document

    @property
    def zone(self) -> Zone:
        if self.listing:
            return self.listing.zone
        if lead := self.lead:
            if "`" in lead or "~~~" in lead or "-----" in lead:  # `------- SEARCH`
                return Zone.SYNTAX
            # The next token may bring the last space of the indent with it.
            if not self._in_paragraph and lead.isspace() and len(lead) - sum(self._containers) >= _CODE_INDENT - 1:
                return Zone.CODE
        return Zone.CODE if self._head and unfenced.may_open_code(self._head) else self.inline.zone

    @property
    def quiet(self) -> "Markdown | Inline | Document | Code | None":
        if self.lead is None:
            return (self.listing or self.inline).quiet if self._head is None else None
        return self if self._in_plain_indent else None

    @property
    def _in_plain_indent(self) -> bool:
        """Whether the line is only spaces so far, in a fence that no list or quotation holds.

        There only the fence's closer is Markdown, and a long indent says no more than a short.
        """
        return self.fence is not None and not (self._containers or (self.lead or "").strip(" "))

    def pass_over(self, token_text: TokenText, at: int) -> None:
        self.lead = f"{self.lead}{token_text.text}"[:_CODE_INDENT]

    def feed(self, atom: str, at: int, track: Track) -> None:
        lead = self.lead
        if lead is None:
            self._read(atom, at, track)
            return
        if not lead:
            self._line_start = at
        if self.listing and atom not in "`~>\t\r" and self._in_plain_indent:
            if atom == " ":
                self.lead = (lead + atom)[:_CODE_INDENT]
            else:
                self.lead = None
                for space in lead[:2]:
                    self.listing.feed(space, at - 1, track)
                self._read(atom, at, track)
        elif self.inline.document and atom not in "`~" and not lead.strip(" \t>"):
            # Bare JSON is not Markdown, so nothing but a fence opens a block in it. A quote's markers are dropped.
            if atom in " \t" or (atom == ">" and QUOTE in self._containers):
                self.lead = (lead + atom)[:_LEAD_LENGTH]
            else:
                self.lead = None
                self._read(atom, at, track)
        elif len(lead) + len(atom) <= _LEAD_LENGTH and self._undecided(lead).fullmatch(lead + atom):
            self.lead = lead + atom
        else:
            self._begin_line(lead, atom, at, track)

    def close(self, at: int, track: Track) -> None:
        """Ends the open line and paragraph, because the text has ended or a chat marker at `at` cuts it short."""
        if self.lead != "":
            self.feed("\n", at, track)
        self.inline.close(track)

    def _undecided(self, lead: str) -> re.Pattern[str]:
        """The pattern for the beginnings of a line that do not yet show its kind.

        It differs inside a fence, and a fence ends with the quote or list item that holds it.
        """
        containers = self._containers
        in_fence = self.fence is not None and _continue_containers(containers, lead)[0] == len(containers)
        return _UNDECIDED_IN_FENCE if in_fence else _UNDECIDED

    def _read(self, atom: str, at: int, track: Track) -> None:
        if self.listing:
            self.listing.feed(atom, at, track)
        else:
            self.inline.feed(atom, at, track)
        if atom == "\n":
            self.lead = ""
        if self._head is not None:
            self._watch_head(self._head + atom, atom, track)
        if self._in_heading and atom == "\n":
            self._end_block(at + 1, track)

    def _begin_line(self, lead: str, atom: str, at: int, track: Track) -> None:
        # "x" stands for the atom, so that the line's kind does not depend on how much of a word has come.
        stand_in = atom if atom in ("\n", "`") else "x"
        whole = lead.expandtabs(4).removesuffix("\r") + stand_in
        depth, line = _continue_containers(self._containers, whole)
        self.lead = self._head = None
        if not (self.listing and depth == len(self._containers) and self._continue_listing(line, at, track)):
            line = self._begin_block(depth, line, at, lead.endswith("\r"), track)
        if line or atom != "\n":
            rest = line[:-1]
            self._head_start = max(at - len(rest.lstrip()), self._line_start)
            for offset, held in _with_offsets(rest, max(at - len(rest), self._line_start)) if rest else ():
                self.feed(held, min(offset, at), track)
            self.feed(atom, at, track)
        else:
            self.lead = ""

    def _continue_listing(self, line: str, at: int, track: Track) -> bool:
        """Whether the line is still the listing's, at least until its head says otherwise."""
        assert self.listing is not None
        if self.fence:
            return not self.fence.is_closed_by(line)
        if self.listing.language == EDIT:
            return self.listing.in_edit
        if _is_blank(line) or self.listing.code.closer:
            return True
        indent = _indent_of(line)
        if self._margin == _CODE_INDENT:
            return indent >= _CODE_INDENT
        if indent <= (0 if self.listing.language == "diff" else self._margin) and not self.listing.document:
            self._head = ""
        return _open_fence(line) is None or (indent > 0 and self.listing.language == "diff")

    def _begin_block(self, depth: int, line: str, at: int, has_return: bool, track: Track) -> str:
        """Open what the line opens. Returns what is left of it to read: nothing for a fence line or a rule."""
        is_inside = depth == len(self._containers)
        if self.fence and is_inside:
            self._end_block(at, track)
            return ""
        in_paragraph = self._in_paragraph and is_inside
        ends_paragraph, opened, line, fence, heading, is_empty, indent = _block_of(line, in_paragraph)
        if ends_paragraph:
            self._end_block(at, track)
            return ""
        if not self._in_paragraph or opened or fence or heading or is_empty:
            self._end_block(self._line_start, track)
            self._containers = (self._containers[:depth] + opened)[:MAX_CONTAINERS]
        start = max(at + 1 - has_return - len(line.lstrip(" ")), self._line_start)
        if is_empty:
            self._in_html = False
            return ""
        if fence:
            # CommonMark sees no fence in raw HTML. Its text is protected all the same, but makes no span.
            self.fence = fence
            self.listing = Listing(start, fence.language, Track() if self._in_html else track)
            return ""
        if not self._in_paragraph and indent >= _CODE_INDENT and not self._in_html:
            self._margin = _CODE_INDENT
            self.listing = Listing(max(at + 1 - len(line), self._line_start), None, track)
            return line
        self._in_paragraph = True
        self._in_heading = heading
        self._margin = min(indent, _CODE_INDENT - 1)
        self._head = None if heading or self.inline.is_busy else ""
        return line.lstrip(" ")

    def _end_block(self, end: int, track: Track) -> None:
        if self.listing:
            track.begin(end, "prose")
        elif self._in_paragraph:
            self.inline.close(track)
            self.inline = Inline()
        self.listing = self.fence = self._head = None
        self._in_paragraph = self._in_heading = False

    def _watch_head(self, head: str, atom: str, track: Track) -> None:
        head = head.lstrip(" ")
        if not self.listing and unfenced.begins_sentence(head):
            self._head = None
            return
        is_over = atom == "\n" or len(head) > unfenced.HEAD_LENGTH or (self.document and self.document.settled)
        self._head = None if is_over else head
        if atom.isalnum() or not head.strip() or len(head) > unfenced.HEAD_LENGTH:
            return
        if self.listing:
            if unfenced.resumes_prose(head, self.listing.language):
                self._end_block(self._line_start, track)
                self._reread(head, track)
            return
        if head[0] == "<" and _HTML_BLOCK.match(head):
            self._in_html = True
            self._head = None
        is_code, language = unfenced.opens_code(head, in_list=bool(self._containers))
        if is_code:
            self.inline = Inline()
            self._head = None
            self._in_paragraph = False
            self.listing = Listing(self._head_start, language, track)
            for at, held in _with_offsets(head, self._head_start):
                self.listing.feed(held, at, track)
        elif unfenced.is_prose(head):
            self._head = None

    def _reread(self, head: str, track: Track) -> None:
        """Read a line again as prose, having first read it as code."""
        line_start = self._line_start
        containers = self._containers
        self._containers = ()  # their prefixes are not part of the head
        self.lead = ""
        for at, atom in _with_offsets(head, self._head_start):
            self.feed(atom, at, track)
        self._line_start = line_start
        self._containers = (containers + self._containers)[:MAX_CONTAINERS]


def _with_offsets(text: str, at: int) -> list[tuple[int, str]]:
    atoms = []
    for atom in split_atoms(text):
        atoms.append((at, atom))
        at += len(atom)
    return atoms


@functools.lru_cache(maxsize=_LINES_KEPT)
def _continue_containers(containers: tuple[int, ...], line: str) -> tuple[int, str]:
    """How many of the open containers the line stays in, and the line less their prefixes."""
    for depth, indent in enumerate(containers):
        if indent == QUOTE:
            quote = _QUOTE.match(line)
            if quote is None:
                return depth, line
            line = line[quote.end() :]
        elif line.startswith(" " * indent):
            line = line[indent:]
        elif not _is_blank(line):
            return depth, line
    return len(containers), line


def _open_containers(line: str, *, in_paragraph: bool) -> tuple[tuple[int, ...], str]:
    """The containers that the line opens, and the line less their markers."""
    opened: tuple[int, ...] = ()
    while not _RULE.match(line):
        if marker := _QUOTE.match(line):
            opened += (QUOTE,)
        elif marker := _ITEM.match(line):
            is_empty = _is_blank(line[marker.end() :])
            if in_paragraph and not opened and (is_empty or marker[1] not in (None, "1")):
                break
            opened += (len(marker[0].rstrip()) + 1 if is_empty else marker.end(),)
        else:
            break
        line = line[marker.end() :]
    return opened, line


class Fence(NamedTuple):
    marker: str
    language: str | None

    def is_closed_by(self, line: str) -> bool:
        marker = line.strip()
        is_alone = line.endswith("\n") and _indent_of(line) < 4 and not marker.strip(self.marker[0])
        return is_alone and len(marker) >= len(self.marker)


def _open_fence(line: str) -> Fence | None:
    match = _FENCE.match(line)
    return Fence(match[1], match[2] or None) if match else None


def _is_blank(line: str) -> bool:
    return line.endswith("\n") and line.isspace()


class Block(NamedTuple):
    """What a line opens."""

    ends_paragraph: bool  # it is a rule, or a heading's underline
    containers: tuple[int, ...]
    rest: str  # the line less their markers
    fence: Fence | None
    is_heading: bool
    is_empty: bool
    indent: int


@functools.lru_cache(maxsize=_LINES_KEPT)
def _block_of(line: str, in_paragraph: bool) -> Block:
    ends_paragraph = in_paragraph and bool(_RULE.match(line) or _UNDERLINE.match(line))
    opened, rest = _open_containers(line, in_paragraph=in_paragraph)
    is_empty = _is_blank(rest) or bool(_RULE.match(rest))
    is_heading = bool(_HEADING.match(rest))
    return Block(ends_paragraph, opened, rest, _open_fence(rest), is_heading, is_empty, _indent_of(rest))


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" "))
