"""The parts and modes of a text: chat markers on the outside, Markdown between them."""

import re

from safedecode._base import Forkable
from .inline import Inline
from .json_cursor import Document
from .listing import TOOL_CALL, Code, Listing
from .markdown import Markdown
from .markers import CONTROL, THINK, Header, Marker, Markers, PendingOpener, ReplyFormat, ReplyPart, trimmed
from .spans import Mode, Track, Zone
from .words import split_atoms

TAIL_LENGTH = 160  # more than any marker, or an HTML tag with its attributes
_RAW_HTML = re.compile(r"(?:^|(?<=[\n>])) *<(script|style|pre\b)[^<>]*>\Z")
_RAW_HTML_LANGUAGES = {"script": "javascript", "style": "css", "pre": "text"}
_CALL_KEYS = (("name",), ("parameters",), ("arguments",))

OuterScanner = Markdown | Listing | Inline
QuietScanner = Markdown | Inline | Document | Code


def _raw_html_at_end(tail: str) -> re.Match[str] | None:
    return _RAW_HTML.match(tail, len(tail[: tail.rfind("<")].rstrip(" ")))


class Layout(Forkable):
    """For each of the format's `stretches`: let the scanner `read` it, and then `follow_markers`."""

    __slots__ = (
        "_ends_at_prose", "_fixed", "_in_value", "_part_start", "_pending", "answers", "closer", "format",
        "has_bare_calls", "header", "offset", "part", "reasoning", "scanner", "tail", "track",
    )  # fmt: skip
    _owned = ("track", "scanner")

    def __init__(self, reply_format: ReplyFormat, fixed: Mode | None = None) -> None:
        self.format = reply_format
        self.track = Track()
        self.offset = 0  # characters read
        self.tail = ""  # the last of them, with `CONTROL` before each control token
        self.part: ReplyPart = "content"
        self.reasoning: Markers | None = None  # of the open reasoning block
        self.header: Header | None = None
        self.answers = 0  # how often reasoning has ended
        self._fixed = fixed
        self._part_start = 0
        self.closer: str | None = None  # of the listing that a marker opened; "" if only the turn's end closes it
        self._pending: tuple[PendingOpener, OuterScanner] | None = None  # with the scanner to go back to
        self._ends_at_prose = False
        self._in_value = False  # of a call's argument that is raw text
        self.has_bare_calls = False  # whether the model has tools, which it calls by writing JSON with no marker
        self.scanner: OuterScanner = Markdown()
        if fixed == "prose":
            self.scanner = Inline(plain=True)
        elif fixed:
            self.scanner = Listing(0, "json" if fixed == "json" else "code", self.track)

    @property
    def zone(self) -> Zone:
        document = self.scanner.document if self.has_bare_calls else None
        if document and document.path[:1] in _CALL_KEYS:
            return Zone.CODE
        return Zone.SYNTAX if self.header else self.scanner.zone

    @property
    def part_length(self) -> int:
        """The characters since the last marker."""
        return self.offset - self._part_start

    @property
    def quiet(self) -> QuietScanner | None:
        """The innermost scanner, if a token with none of its `triggers` would leave the place as it is."""
        return None if self.header or self._pending else self.scanner.quiet

    def begin_turn(self) -> None:
        """Starts a turn whose own header has just ended. If the format has a header for content, that opens."""
        if self.format.content_opener:
            self._open_header(Header(self.format.first, self.offset))

    def begin_reply(self) -> None:
        """What came before was no part of the reply."""
        self._part_start = self.offset

    def read(self, text: str) -> None:
        for atom in split_atoms(text):
            self.scanner.feed(atom, self.offset, self.track)
            self.offset += len(atom)

    def follow_markers(self, text: str, *, is_control: bool = False) -> None:
        marked = CONTROL + text if is_control else text
        tail = self.tail = (self.tail + marked)[-TAIL_LENGTH:]
        if self._pending:
            pending, scanner = self._pending
            self._judge_opener(pending._replace(text=pending.text + marked), scanner)
        if self._ends_at_prose and isinstance(self.scanner, Listing) and (at := self.scanner.prose_start):
            self._resume(at, Markdown(), text[at - self.offset :])
        if self.header:
            self._extend_header(self.header, text)
        if tail[-1] in self.format.last_characters:
            self._follow_values()
            is_quoted = self._in_value or self._in_string
            if self.closer and tail.endswith(self.format.marked(self.closer)) and not is_quoted:
                self._restart()
            elif marker := self.format.marker_at_end(tail):
                self._meet(marker)
            elif tail[-1] == ">" and (tag := _raw_html_at_end(tail)) and not (self._is_quoted or self._fixed):
                self._open_listing(self.offset - len(tag[0]), _RAW_HTML_LANGUAGES[tag[1]], f"</{tag[1]}>")
        if self.header:
            self._follow_header(self.header)

    def break_line(self) -> None:
        """Act as if a line had ended here, if that cannot cut anything short."""
        scanner = self.scanner
        if isinstance(scanner, Markdown) and scanner.lead is None and not (scanner.listing or scanner.inline.is_busy):
            scanner.feed("\n", self.offset, self.track)

    def close(self) -> None:
        """Ends the text: takes back an undecided opener that stood in a sentence, and closes the Markdown."""
        if self._pending and self._pending[0].in_sentence:
            self._undo_opener(*self._pending)
        if isinstance(self.scanner, Markdown):
            self.scanner.close(self.offset, self.track)

    @property
    def _in_string(self) -> bool:
        document = self.scanner.document
        return document is not None and document.state.in_string and not document.flawed

    @property
    def _in_code_span(self) -> bool:
        return isinstance(self.scanner, Markdown) and self.scanner.inline.in_code_span

    @property
    def _is_quoted(self) -> bool:
        """Whether a marker here is only being shown: in a fence, a code span, a string or a tool call."""
        is_fenced = isinstance(self.scanner, Markdown) and self.scanner.fence is not None
        return is_fenced or self.closer is not None or self._in_code_span or self._in_string

    def _follow_values(self) -> None:
        """Notes whether the text is inside an argument of a tool call.

        An argument may mention the call's closer, and may itself be JSON.
        """
        listing = self.scanner
        if not (isinstance(listing, Listing) and listing.language == TOOL_CALL):
            self._in_value = False
            return
        tail = self.tail.replace(CONTROL, "")
        if self._in_value and self.format.value_end.search(tail):
            self._in_value = False
        elif self.format.value_start.search(tail):
            self._in_value = True
            listing.begin_value()

    def _meet(self, marker: Marker) -> None:
        """Obey a marker, unless its place shows that it is only mentioned."""
        start = max(self.offset - marker.length, 0)
        is_control = CONTROL in marker.text
        in_part = 0 if self.header else max(start - self._part_start, 0)
        before = self.tail[: -len(marker.text)][-in_part:] if in_part else ""
        begins_part = not before.strip()
        begins_line = begins_part or before.rstrip(" \t").endswith("\n")
        # A model's own call may follow its last word directly.
        in_sentence = not begins_line and (before[-1] in " \t\"'(*" or not marker.is_own)
        if marker.kind == "turn end":
            if is_control or not (self._is_quoted or in_sentence):
                self.header = None
                self._skip(start)
        elif marker.kind == "reasoning end" and self.reasoning:
            is_its_own = marker.text == self.format.marked(trimmed(self.reasoning.reasoning_closer))
            if is_its_own and (is_control or not self._in_code_span):
                self._end_reasoning(marker.family, start)
        elif self._is_quoted:
            return
        elif marker.kind == "reasoning end":
            # With nothing open it is an empty block, or the end of any part where each has a header.
            if begins_part or (marker.family.content_opener and not before.endswith(" ")):
                self._end_reasoning(marker.family, start)
        elif marker.kind == "header":
            if begins_line and not self.header:
                self._open_header(Header(marker.family, start, marker.text.replace(CONTROL, "")))
        elif marker.kind == "call":
            self._pending = PendingOpener(marker, start, in_sentence), self.scanner.fork()
            self._open_call(start, marker.family, is_bounded=marker.is_own and bool(marker.family.call_closer))
        elif not self.reasoning and (begins_part or (begins_line and marker.is_own)):
            if not (self.header or (begins_part and (marker.is_own or marker.family == THINK))):
                self._pending = PendingOpener(marker, start, in_sentence=False), self.scanner.fork()
            start = self.header.start if self.header else start
            self.reasoning = marker.family
            self.header = None
            self._skip(start)

    def _judge_opener(self, pending: PendingOpener, scanner: OuterScanner) -> None:
        self._pending = (pending, scanner) if pending.is_mention is None else None
        if pending.is_mention:
            self._undo_opener(pending, scanner)

    def _undo_opener(self, pending: PendingOpener, scanner: OuterScanner) -> None:
        if pending.marker.kind == "reasoning":
            self.reasoning = None
        self._resume(pending.start, scanner.fork(), pending.text.replace(CONTROL, ""))

    def _resume(self, start: int, scanner: OuterScanner, last: str) -> None:
        """Goes back to reading text from `start`, where it was no call after all.

        `scanner` has still to read the `last` text.
        """
        self._pending = self.closer = None
        self._enter(start)
        if not self._fixed:
            listing = scanner.listing if isinstance(scanner, Markdown) else None
            self.track.begin(start, "code" if listing else "prose", listing.language if listing else None)
            self.scanner = scanner
            self.offset -= len(last)
            self.read(last)

    def _end_reasoning(self, family: Markers, start: int) -> None:
        self.reasoning = None
        self.header = None
        self.answers += 1
        self._skip(start)
        if family.content_opener:
            lead = family.reasoning_closer.partition(trimmed(family.reasoning_closer))[2]
            self._open_header(Header(family, self.offset, lead=lead, may_reason=False))

    def _open_header(self, header: Header) -> None:
        self.header = header
        self.part = "header"
        self.track.enter(header.start, "header")

    def _extend_header(self, header: Header, text: str) -> None:
        """Adds text to the header, and drops the header if it has turned out to be none.

        A marker at the end of `text` is judged as it would be had the characters come one by one.
        """
        self.header = header.plus(text)
        if not header.plus(text[:-1]).is_plausible:
            self.header = None
            self._enter(header.start)

    def _follow_header(self, header: Header) -> None:
        announced = header.announced
        if announced == "call":
            self._open_call(header.start + len(header.lead), header.family, is_bounded=True)
        elif announced:
            self.header = None
            self._restart()
        elif not header.is_plausible:
            self.header = None
            self._enter(header.start)

    def _open_call(self, start: int, family: Markers, *, is_bounded: bool) -> None:
        """Begins a tool call. One that is not sure of its closer ends where a sentence follows its JSON."""
        self.header = None
        self._ends_at_prose = not (is_bounded or self._fixed)
        self._open_listing(start, TOOL_CALL, trimmed(family.call_closer))
        if not self.reasoning:  # where it would be a draft
            self.part = "call"
            self.track.enter(start, "call")

    def _open_listing(self, start: int, language: str, closer: str) -> None:
        if not self._fixed:
            self._end_scanner(start)
            self.scanner = Listing(start, language, self.track)
        self.closer = closer

    def _skip(self, start: int) -> None:
        """Passes over the marker from `start` up to here, which belongs to no part."""
        self.track.enter(start, "header")
        self._restart()

    def _restart(self) -> None:
        at = self.offset
        if not self._fixed:
            self._end_scanner(at)
            self.scanner = Markdown()
        self.closer = None
        self._part_start = at
        self._enter(at)

    def _end_scanner(self, at: int) -> None:
        if isinstance(self.scanner, Markdown):
            self.scanner.close(self.offset, self.track)
        self.track.begin(at, "prose")

    def _enter(self, at: int) -> None:
        self.part = "reasoning" if self.reasoning else "content"
        self.track.enter(at, self.part)
