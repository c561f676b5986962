"""The modes of a text: chat markers on the outside, Markdown between them."""

import re

from safedecode._forking import Forkable
from safedecode._reading import formats
from safedecode._reading.document import Document
from safedecode._reading.inline import Inline
from safedecode._reading.listing import Listing
from safedecode._reading.markdown import Markdown
from safedecode._reading.spans import Marks, Mode, Zone

split_after_markers = re.compile(r"[^>\]]*[>\]]|.+", re.DOTALL).findall


class Layout(Forkable):
    _owned = ("marks", "scanner")

    def __init__(self, fixed: Mode | None = None) -> None:
        self.marks = Marks()
        self.offset = 0  # characters read
        self.reasoning = ""  # the text that would end the open reasoning block
        self.answers = 0  # how often reasoning has ended
        self._fixed = fixed
        self._closer = ""  # of the listing that a marker opened
        self._in_header = False
        self._tail = ""
        self.scanner: Markdown | Listing | Inline = Markdown()
        if fixed == "prose":
            self.scanner = Inline(plain=True)
        elif fixed:
            self.scanner = Listing(0, "json" if fixed == "json" else "code", self.marks)

    @property
    def zone(self) -> Zone:
        return Zone.SYNTAX if self._in_header else self.scanner.zone

    @property
    def document(self) -> Document | None:
        return self.scanner.document

    @property
    def listing(self) -> Listing | None:
        scanner = self.scanner
        return scanner.listing if isinstance(scanner, Markdown) else scanner if isinstance(scanner, Listing) else None

    @property
    def closer(self) -> str:
        fence = self.scanner.fence if isinstance(self.scanner, Markdown) else None
        return "\n" + fence.marker if fence else self._closer

    @property
    def is_idle(self) -> bool:
        """Whether spaces and letters would leave the place as it is, so that they may be passed over."""
        return self.scanner.is_idle

    def pass_over(self, text: str) -> None:
        if document := self.scanner.document:
            document.pass_over(text, self.offset)
        self.offset += len(text)
        self._tail = (self._tail + text)[-formats.MARKER_LENGTH :]

    def feed(self, atom: str) -> None:
        self.scanner.feed(atom, self.offset, self.marks)
        self.offset += len(atom)

    def follow_markers(self, text: str) -> None:
        """Call with each part of `split_after_markers`, once its atoms have been fed."""
        tail = self._tail = (self._tail + text)[-formats.MARKER_LENGTH :]
        if tail[-1] not in ">]":
            return
        if self._closer and tail.endswith(self._closer) and not self._in_string():
            self._restart(self.offset)
        elif found := formats.marker_at_end(tail):
            self._obey(*found)

    def break_line(self) -> None:
        """Act as if a line had ended here, if that cannot cut anything short."""
        scanner = self.scanner
        if isinstance(scanner, Markdown) and scanner.lead is None and not (scanner.listing or scanner.inline.is_busy):
            scanner.feed("\n", self.offset, self.marks)

    def close(self) -> None:
        if isinstance(self.scanner, Markdown):
            self.scanner.close(self.offset, self.marks)

    def _in_string(self) -> bool:
        return self.document is not None and self.document.state.in_string and not self.document.flawed

    def _is_quoted(self) -> bool:
        """Whether a marker here is only being shown: in a fence, a code span, a string or a tool call."""
        scanner = self.scanner
        if isinstance(scanner, Markdown):
            return bool(scanner.fence) or scanner.inline.in_code_span or self._in_string()
        return not self._fixed or self._in_string()

    def _obey(self, marker: formats.Marker, length: int) -> None:
        ends_something = marker.kind == "turn" or (marker.kind == "answer" and self.reasoning)
        if self._is_quoted() and not ends_something:
            return
        self._in_header = marker.kind == "header"
        if marker.kind == "reasoning":
            self.reasoning = marker.closer
        elif marker.kind == "answer":
            self.reasoning, self.answers = "", self.answers + 1
        start = max(self.offset - length, 0) if marker.kind == "listing" else self.offset
        self._restart(start)
        if marker.kind == "listing" and not self._fixed:
            self.scanner, self._closer = Listing(start, marker.language, self.marks), marker.closer

    def _restart(self, at: int) -> None:
        if not self._fixed:
            self.close()
            self.marks.begin(at, "prose")
            self.scanner, self._closer = Markdown(), ""
