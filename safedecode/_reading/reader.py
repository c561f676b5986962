"""The reader of one reply: bytes in, the place of the next token out."""

import codecs
import re
from typing import Any

from safedecode._forking import Forkable
from safedecode._reading.atoms import split_atoms
from safedecode._reading.document import Document
from safedecode._reading.json_cursor import Scalar
from safedecode._reading.json_grammar import STRING
from safedecode._reading.layout import Layout
from safedecode._reading.markers import Part, ReplyFormat, trimmed
from safedecode._reading.spans import Mode, Zone
from safedecode._reading.words import Words

ANY_FORMAT = ReplyFormat()

_OPEN_END_LENGTH = 4000
_is_plain_word = re.compile(rb" ?[A-Za-z]+").fullmatch
_FENCE_LINE = re.compile(r"^[ \t]*(`{3,}(?=[^`\n]*$)|~{3,})(.*)\n", re.M)


class Reader(Forkable):
    """`mode` and `zone` describe the place where the next token would land."""

    _owned = ("layout", "words")

    def __init__(self, fixed: Mode | None = None, reply_format: ReplyFormat = ANY_FORMAT) -> None:
        self.layout = Layout(reply_format, fixed)
        self.words = Words()
        self.mode: Mode = self.layout.track.mode
        self.zone: Zone = self.layout.zone
        self.partial = b""  # the first bytes of a character
        self.at_line_start = True
        self.ended_scalars: tuple[Scalar, ...] = ()  # the JSON strings, numbers and literals that the last token ended
        self._in_value_string = False
        self._in_running_text = False

    @property
    def document(self) -> Document | None:
        return self.layout.document

    @property
    def document_length(self) -> int:
        document = self.document
        return self.layout.offset - document.start if document else 0

    @property
    def document_settled(self) -> bool:
        return self.document is not None and self.document.settled

    @property
    def awaits_json(self) -> bool:
        listing = self.layout.listing
        return listing is not None and listing.awaits_json

    @property
    def reasoning(self) -> str:
        return self.to_content.strip()

    @property
    def part(self) -> Part:
        return self.layout.part

    @property
    def answers(self) -> int:
        """How often reasoning has ended."""
        return self.layout.answers

    @property
    def to_content(self) -> str:
        """The text that leads from reasoning or a header to where the answer may begin."""
        header, family = self.layout.header, self.layout.reasoning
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
        return self.layout.closer

    def feed(self, data: bytes, token: int | None = None) -> None:
        """Read a token. Without its id, the name of a control token counts as that token."""
        if self._in_running_text and _is_plain_word(data):
            # The commonest token of all, and one that no scanner would act on.
            text = data.decode()
            self.layout.pass_over(text)
            self.ended_scalars = ()
            self.words.feed_word_token(text)
            return
        data = self.partial + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.partial = data[used:]
        self._read(text, token)

    def _read(self, text: str, token: int | None = None) -> None:
        layout = self.layout
        self.words.forget_ended()
        before = layout.document
        for stretch, is_control in layout.format.stretches(text, token):
            for atom in split_atoms(stretch):
                layout.feed(atom)
                self._follow_words(atom)
            layout.follow_markers(stretch, is_control=is_control)
            self.at_line_start = stretch[-1] == "\n"
        self.mode, self.zone = layout.track.mode, layout.zone
        self.ended_scalars = ()
        for document in (before, layout.document):
            if document and document.ended:
                self.ended_scalars, document.ended = self.ended_scalars + document.ended, ()
        self._in_running_text = not (self.partial or self.words.after_comma) and layout.is_idle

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
        self._read(text[:cut])
        layout.begin_reply()
        self._read(text[cut:])
        if text.rstrip(" ").endswith((".", ":", "?", "!", "。")):
            # With no chat template, a reply may begin with a block right after the question.
            layout.break_line()
            self._in_running_text = False
        self.words.ended_words = []

    def _follow_words(self, atom: str) -> None:
        words = self.words
        if atom == '"' or self._in_value_string:
            document = self.layout.document
            inside = document is not None and document.state.expects == STRING
            if inside and self._in_value_string:
                words.feed_escaped(atom)
                return
            if inside != self._in_value_string:
                self._in_value_string = inside
                (words.open_value if inside else words.close_value)()
        words.feed(atom)
        if (atom != " " or words.after_comma) and not atom.isalnum() and self.layout.track.mode == "prose":
            words.separate(atom)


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
    opener, closer = reply_format.reasoning_opener or "<think>\n", reply_format.reasoning_closer or "</think>"
    is_reasoning = text.rfind(trimmed(opener), 0, cut) > text.rfind(trimmed(closer), 0, cut)
    return (opener if is_reasoning else reply_format.content_opener) + (fence[0].lstrip() if fence else "") + text[cut:]


def read_spans(layout: Layout, chunks: list[str]) -> list[Any]:
    from safedecode._reading.finished import split_reply

    start = Reader()
    start.layout = layout
    return split_reply(start, [(None, chunk) for chunk in chunks]).spans
