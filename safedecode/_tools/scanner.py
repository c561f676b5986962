"""Tells a reply's calls from its talk."""

import re

from safedecode._base.forking import Forkable
from safedecode._reading import Reader
from safedecode._tools.grammar import Grammar
from safedecode._tools.parts import End, Parts
from safedecode._tools.threads import Draft, Thread, read, settle

_RECENT = 8  # bytes, which the patterns below look back over
_HEAD = 256  # bytes of an answer, enough to see that it is a call
_IN_A_SENTENCE = re.compile(rb"(?:[\w,] |(?:^|[\s(])(?:[`\"']|\*\*))\Z")
_AT_LINE_START = re.compile(rb"(?:^|[\n\xff])[ \t]*\Z")
_AFTER_JSON = re.compile(rb"}[\s;,]*\Z")


class Scanner(Forkable):
    """While the model `is_talking`, its `threads` are only what might become a call."""

    __slots__ = (
        "_has_called", "_head", "_is_quoting", "_may_open", "_recent", "grammar", "is_talking", "offset", "threads",
    )  # fmt: skip

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.threads: list[Thread] = []
        self.is_talking = True
        self._is_quoting = False  # in a block of code, where a call is only an example until it proves real
        self._may_open, self._has_called = True, False
        self.offset = 0
        self._recent = self._head = b""

    @property
    def unknown_name(self) -> str | None:
        """Bare JSON cannot be told from an answer until its name is past, so a wrong one can only be reported."""
        syntax = self.grammar.syntax
        opener, middle = (re.escape("".join(text.split())) for text in (syntax.opener, syntax.middle))
        head = re.sub(rb"\xff[^\xff]+\xff|\s", b"", self._head).decode(errors="replace")
        return found[1] if not syntax.marker and (found := re.match(f'{opener}([^"]+){middle}{{', head)) else None

    def look(self, reader: Reader) -> None:
        """Notes the place of the next token."""
        self._is_quoting = "```" in reader.closer
        self._may_open = not self.grammar.is_harmony or reader.part == "header"

    def expect(self, parts: Parts, *, is_due: bool) -> None:
        """The answer may begin with these parts, or if they are due it must."""
        leading = settle(self.grammar, Thread(parts, is_committed=is_due, is_leading=True), self.offset)
        self.threads = [*leading, *self.threads]
        self.is_talking &= not is_due

    def pass_over(self, piece: bytes) -> None:
        self.threads, self.offset, self._recent = [], self.offset + len(piece), b""

    def read(self, piece: bytes) -> tuple[Draft, ...]:
        """The calls that the piece ends. If it fits no thread of an open call, there are no threads and no talk."""
        threads = read(self.grammar, self.threads, piece, self.offset) if self.threads else []
        ended: tuple[Draft, ...] = ()
        if last := next((thread for thread in threads if isinstance(thread.parts[0], End)), None):
            threads, ended, self.is_talking = [], last.ended, True
            self._has_called |= bool(ended)
        if self.is_talking:
            threads += self.opened_by(piece)
            self.is_talking = not any(thread.is_committed for thread in threads)
        if threads and all(thread.ended for thread in threads):
            ended, threads = threads[0].ended, [thread._replace(ended=()) for thread in threads]
        # A value that can take no more has a thread after it, which also takes any whitespace.
        self.threads = [thread for thread in threads if not (thread.value and thread.value.done)]
        self.offset, self._recent = self.offset + len(piece), (self._recent + piece)[-_RECENT:]
        if len(self._head) < _HEAD:
            self._head += piece
        return ended

    def leads_to_end(self, piece: bytes | None) -> bool:
        """Whether the piece would belong to the closer, rather than to another call."""
        return bool(piece) and any(isinstance(t.parts[-1], End) for t in read(self.grammar, self.threads, piece or b""))

    def opened_by(self, piece: bytes) -> list[Thread]:
        """The threads that would begin in the piece."""
        grammar, threads, first = self.grammar, [], self.grammar.first_text
        at = piece.find(first[:1])
        while at >= 0:
            rest = piece[at:]
            if first.startswith(rest[: len(first)]) and (parts := self.opening(piece[:at])):
                threads += read(grammar, settle(grammar, Thread(parts)), rest, self.offset + at)
            at = piece.find(first[:1], at + 1)
        return threads

    def opening(self, head: bytes = b"") -> Parts:
        """How a call may begin after `head`. A marker in mid-sentence or in quotes may be a mere mention of it."""
        grammar, before = self.grammar, self._recent + head
        if not self._may_open:
            return ()
        if not grammar.syntax.marker:
            stands_apart = _AT_LINE_START.search(before) or (self._has_called and _AFTER_JSON.search(before))
            return grammar.mentioned if stands_apart and not self._is_quoting else ()
        return grammar.mentioned if self._is_quoting or _IN_A_SENTENCE.search(before) else grammar.opened
