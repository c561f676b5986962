"""The reader of one reply: bytes in, the place of the next token out. A finished reply is split by the same reading."""

import codecs
import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from safedecode._base import Forkable
from .inline import Inline
from .json_cursor import Document, Scalar
from .json_grammar import STRING
from .layout import TAIL_LENGTH, Layout, QuietScanner
from .listing import Listing
from .markdown import Markdown
from .markers import CONTROL, KNOWN, ReplyFormat, ReplyPart, trimmed
from .spans import History, Mode, Span, Zone
from .words import ALL_BUT_SPACES, EVERYTHING, Atom, TokenText, Words

ANY_FORMAT = ReplyFormat(own=[], foreign=KNOWN, controls={})

_OPEN_END_LENGTH = 4000
_FENCE_LINE = re.compile(r"^[ \t]*(`{3,}(?=[^`\n]*$)|~{3,})(.*)\n", re.M)


class Reader(Forkable):
    """`mode` and `zone` describe the place where the next token would stand."""

    __slots__ = (
        "_format", "_in_prose", "_in_value_string", "_quiet", "_triggers", "at_line_start", "document", "ended_scalars",
        "layout", "mode", "part", "partial", "words", "zone",
    )  # fmt: skip
    _owned = ("layout", "words")

    def __init__(self, fixed: Mode | None = None, reply_format: ReplyFormat = ANY_FORMAT) -> None:
        self.layout = Layout(reply_format, fixed)
        self.words = Words()
        self.mode: Mode = self.layout.track.mode
        self.zone: Zone = self.layout.zone
        self.part: ReplyPart = "content"
        self.document: Document | None = None
        self.partial = b""  # the first bytes of a character
        self.at_line_start = True
        self.ended_scalars: tuple[Scalar, ...] = ()  # the JSON strings, numbers and literals that the last token ended
        self._in_value_string = False
        self._in_prose = False
        self._format = reply_format
        self._triggers = EVERYTHING  # the signs that the scanners must see here
        self._quiet: QuietScanner | None = None

    def fork(self) -> Self:
        twin = super().fork()
        twin.document = twin.layout.scanner.document
        twin._quiet = self._quiet and twin.layout.quiet
        return twin

    @property
    def document_length(self) -> int:
        document = self.document
        return self.layout.offset - document.start if document else 0

    @property
    def open_document(self) -> Document | None:
        """The JSON document, while a bracket or a string of it is open."""
        document = self.document
        return document if document and (document.state.stack or document.state.in_string) else None

    @property
    def is_in_structure(self) -> bool:
        """Whether an end here would cut a JSON document or a tool call."""
        return (self.document is not None and self.document.settled) or self.part == "call"

    @property
    def awaits_json(self) -> bool:
        scanner = self.layout.scanner
        listing = scanner.listing if isinstance(scanner, Markdown) else scanner
        return isinstance(listing, Listing) and listing.awaits_json

    @property
    def is_answering(self) -> bool:
        return self.part not in ("reasoning", "header")

    @property
    def answers(self) -> int:
        """How often reasoning has ended."""
        return self.layout.answers

    @property
    def to_content(self) -> str:
        """The text that leads from reasoning or a header to where the answer may begin."""
        header = self.layout.header
        family = self.layout.reasoning
        if header or not family:
            return header.to_content if header else ""
        closer = family.reasoning_closer
        return (closer.removeprefix("\n") if self.at_line_start else closer) + family.content_opener

    @property
    def header_endings(self) -> tuple[str, ...]:
        """In a header, the texts that may complete it."""
        return self.layout.header.endings if self.layout.header else ()

    @property
    def closer(self) -> str:
        """The text that would close the open fence, or the listing that a marker opened."""
        scanner = self.layout.scanner
        fence = scanner.fence if isinstance(scanner, Markdown) else None
        return "\n" + fence.marker if fence else self.layout.closer or ""

    def feed(self, data: bytes, token: int | None = None) -> None:
        """Read a token. Without its id, the name of a control token counts as that token."""
        token_text = self._format.token_texts.get(data)
        self.ended_scalars = ()
        if token_text and not token_text.signs & self._triggers:
            # Most tokens change nothing but the last words. This way is the library's hottest, so it makes few calls.
            layout = self.layout
            text = token_text.text
            if self._quiet:
                self._quiet.pass_over(token_text, layout.offset)
            layout.offset += len(text)
            layout.tail = (layout.tail + text)[-TAIL_LENGTH:]
            self.words.read(token_text, self._in_prose)
            return
        self.words.forget_ended()
        reply_format = self._format
        if self.partial or not token_text:
            data = self.partial + data
            text, used = codecs.utf_8_decode(data, "replace", False)
            self.partial = data[used:]
            token_text = reply_format.token_texts.get(data[:used]) or reply_format.analyse(data[:used])
        else:
            text = token_text.text
        if not token_text or token is None or token in reply_format.controls:
            self._read_text(text, token)
        else:
            for stretch in token_text.stretches or (token_text,):
                self._read(stretch)
        self._update_place()

    def feed_open_end(self, text: str, *, begins_turn: bool = False) -> None:
        """Read the text that a prompt leaves open, so that the reply begins in its mode.

        With `begins_turn` it follows the header of the model's turn, and so is part of the reply.
        """
        layout = self.layout
        if begins_turn:
            layout.begin_turn()
        text = _relevant_end(text, layout.format)
        # Any other text is no part of the reply, unless it ends in an opener such as `<think>`.
        cut = 0 if begins_turn else len(text) - layout.format.opened_reasoning(text)
        self._read_text(text[:cut])
        layout.begin_reply()
        self._read_text(text[cut:])
        if text.rstrip(" ").endswith((".", ":", "?", "!", "。")):
            # With no chat template, a reply may begin with a block right after the question.
            layout.break_line()
        self._update_place()
        self.words.ended_words = ()

    def _read_text(self, text: str, token: int | None = None) -> None:
        for stretch, is_control in self.layout.format.stretches(text, token):
            self._read(TokenText(stretch), is_control=is_control)

    def _read(self, token_text: TokenText, *, is_control: bool = False) -> None:
        """Reads a stretch of text in which a marker can end only at the very end."""
        layout = self.layout
        words = self.words
        scanner = layout.scanner
        track = layout.track
        at = layout.offset
        if not token_text.signs & ALL_BUT_SPACES and (quiet := scanner.quiet):
            quiet.pass_over(token_text, at)
            words.feed(token_text.atoms[0])
        else:
            for described in token_text.atoms:
                atom = described[0]
                scanner.feed(atom, at, track)
                at += len(atom)
                if atom == '"' or self._in_value_string:
                    self._follow_string(described)
                else:
                    words.feed(described, track.mode == "prose")
        layout.offset += len(token_text.text)
        layout.follow_markers(token_text.text, is_control=is_control)
        self.at_line_start = token_text.text[-1] == "\n"

    def _follow_string(self, described: Atom) -> None:
        words = self.words
        document = self.layout.scanner.document
        inside = document is not None and document.state.expects == STRING
        if inside and self._in_value_string:
            words.feed_escaped(described)
            return
        if inside != self._in_value_string:
            self._in_value_string = inside
            (words.open_value if inside else words.close_value)()
        words.feed(described, self.layout.track.mode == "prose")

    def _update_place(self) -> None:
        """Note the new place."""
        layout = self.layout
        before = self.document
        document = self.document = layout.scanner.document
        self.mode = layout.track.mode
        self.zone = layout.zone
        self.part = layout.part
        if before and before.ended:
            self.ended_scalars = before.ended
            before.ended = ()
        if document and document.ended:
            self.ended_scalars = self.ended_scalars + document.ended
            document.ended = ()
        quiet = None if self.partial or self.at_line_start else layout.quiet
        self._triggers = quiet.triggers | layout.format.triggers if quiet else EVERYTHING
        self._quiet = None if type(quiet) is Inline else quiet  # on which running text leaves no trace
        self._in_prose = self.mode == "prose" and not self._in_value_string


def _relevant_end(text: str, reply_format: ReplyFormat) -> str:
    """Of a long turn, what decides its last mode: an open fence or document, and the last few paragraphs."""
    if len(text) <= 2 * _OPEN_END_LENGTH:
        return text
    latest = len(text) - _OPEN_END_LENGTH
    paragraph = text.rfind("\n\n", 0, latest) + 1
    document = max(text.rfind("\n{", 0, latest), text.rfind("\n[", 0, latest)) + 1
    if document >= paragraph and text[document] in "{[":
        cut = document
    else:
        cut = max(text.rfind("\n", latest - _OPEN_END_LENGTH, latest) + 1, 0) or latest
    fence = None
    for line in _FENCE_LINE.finditer(text, 0, cut):
        if fence is None:
            fence = line
        elif line[1].startswith(fence[1]) and not line[2].strip():
            fence = None
    opener = reply_format.reasoning_opener or "<think>\n"
    closer = reply_format.reasoning_closer or "</think>"
    is_reasoning = text.rfind(trimmed(opener), 0, cut) > text.rfind(trimmed(closer), 0, cut)
    return (opener if is_reasoning else reply_format.content_opener) + (fence[0].lstrip() if fence else "") + text[cut:]


class ReplyParts(NamedTuple):
    spans: list[Span]
    reasoning: str
    content: str
    calls: list[str]  # each with its markers
    answer: str  # the content and the calls, as they came


class ReplySplitter:
    """Reads on from where `start` stands, which stays as it is."""

    def __init__(self, start: Reader) -> None:
        self._layout = layout = start.layout.fork()
        self._history = layout.track = History(layout.track, layout.part)
        self._origin = layout.offset
        self._text = ""

    def read(self, token: int | None, text: str) -> None:
        self._text += text
        for stretch, is_control in self._layout.format.stretches(text, token):
            self._layout.read(stretch)
            self._layout.follow_markers(stretch, is_control=is_control)

    def settled(self) -> tuple[str, str]:
        """The reasoning and the rest so far, less an end that may yet turn out to belong to a marker."""
        text = self._text[: max(len(self._text) - len(self._begun_marker().replace(CONTROL, "")), 0)]
        return self._joined(text, "reasoning").strip(), self._joined(text, "content", "call").rstrip()

    def finish(self) -> ReplyParts:
        self._layout.close()
        whole = self._text
        origin = self._origin
        begun = self._begun_marker()
        # Ordinary text may end as a marker begins, but a control token is never text.
        kept = whole.removesuffix(begun.replace(CONTROL, "")) if CONTROL in begun else whole
        calls = [text for part, text in self._history.parts(whole, origin) if part == "call"]
        content, rest = (self._joined(kept, "content", *more) for more in ((), ("call",)))
        reasoning = self._joined(kept, "reasoning").strip()
        return ReplyParts(self._history.spans(whole, origin), reasoning, content, calls, rest)

    def _begun_marker(self) -> str:
        """The end of the text that may be the beginning of a marker.

        It is taken from the layout's tail, which alone has the prefill, and shows which tokens were controls.
        """
        tail = self._layout.tail
        return tail[len(tail) - self._layout.format.begun_marker(tail) :]

    def _joined(self, text: str, *kinds: str) -> str:
        parts = self._history.parts(text, self._origin)
        joined = "".join(each for part, each in parts if part in kinds)
        if joined == self._text:
            return joined
        # The whitespace beside a marker is the template's, which would write it again.
        is_first = parts and parts[0][0] in kinds and parts[0][1].strip()
        return joined.rstrip() if is_first else joined.strip()


def split_reply(start: Reader, tokens: Iterable[tuple[int | None, str]]) -> ReplyParts:
    """Splits a whole reply into its parts, given each token's id (if known) and text."""
    splitter = ReplySplitter(start)
    for token, text in tokens:
        splitter.read(token, text)
    return splitter.finish()


def classify(text: str) -> list[Span]:
    """Splits a finished text into prose, code and JSON, and returns a `Span` for each stretch, in order.

    It reads the text as a reply is read while it is decoded, and needs no model or tokenizer.

        [span.mode for span in safedecode.classify('Here it is: {"a": 1}')]  # ['prose', 'json']
    """
    if not isinstance(text, str):
        raise TypeError(f"classify takes a str, got {type(text).__name__}")
    return split_reply(Reader(), [(None, text)]).spans
