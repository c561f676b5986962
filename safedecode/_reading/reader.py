"""The reader of one reply: bytes in, the place of the next token out."""

import codecs
import re
from collections.abc import Iterable

from safedecode._forking import Forkable
from safedecode._reading.atoms import split_atoms
from safedecode._reading.document import Document
from safedecode._reading.json_cursor import Scalar
from safedecode._reading.json_grammar import STRING
from safedecode._reading.layout import Layout, split_after_markers
from safedecode._reading.spans import Mode, Span, Zone
from safedecode._reading.words import Words

_OPEN_END_LENGTH = 4000
_is_plain_word = re.compile(rb" ?[A-Za-z]+").fullmatch
_FENCE_LINE = re.compile(r"^[ \t]*(`{3,}(?=[^`\n]*$)|~{3,})(.*)\n", re.M)


class Reader(Forkable):
    """`mode` and `zone` describe the place where the next token would land."""

    _owned = ("layout", "words")

    def __init__(self, fixed: Mode | None = None) -> None:
        self.layout = Layout(fixed)
        self.words = Words()
        self.mode: Mode = self.layout.marks.mode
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
        return self.layout.reasoning

    @property
    def closer(self) -> str:
        return self.layout.closer

    def feed(self, data: bytes) -> None:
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
        self.feed_text(text)

    def feed_text(self, text: str) -> None:
        layout = self.layout
        self.words.forget_ended()
        before = layout.document
        for part in split_after_markers(text):
            for atom in split_atoms(part):
                layout.feed(atom)
                self._follow_words(atom)
            layout.follow_markers(part)
            self.at_line_start = part[-1] == "\n"
        self.mode, self.zone = layout.marks.mode, layout.zone
        self.ended_scalars = ()
        for document in (before, layout.document):
            if document and document.ended:
                self.ended_scalars, document.ended = self.ended_scalars + document.ended, ()
        self._in_running_text = not (self.partial or self.words.after_comma) and layout.is_idle

    def feed_open_end(self, text: str) -> None:
        """Read the turn that a prompt leaves open, so that the reply begins in its mode."""
        self.feed_text(_relevant_end(text))
        if text.rstrip(" ").endswith((".", ":", "?", "!", "。")):
            # With no chat template, a reply may begin with a block right after the question.
            self.layout.break_line()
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
        if (atom != " " or words.after_comma) and not atom.isalnum() and self.layout.marks.mode == "prose":
            words.separate(atom)


def _relevant_end(text: str) -> str:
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
    thinking = "<think>\n" if text.rfind("<think>", 0, cut) > text.rfind("</think>", 0, cut) else ""
    return thinking + (fence[0].lstrip() if fence else "") + text[cut:]


def read_spans(layout: Layout, chunks: Iterable[str]) -> list[Span]:
    """The spans of the text that `chunks` make up, read on from where `layout` stands."""
    origin, text = layout.offset, []
    for chunk in chunks:
        text.append(chunk)
        for part in split_after_markers(chunk):
            for atom in split_atoms(part):
                layout.feed(atom)
            layout.follow_markers(part)
    layout.close()
    return layout.marks.spans("".join(text), origin)


def classify(text: str) -> list[Span]:
    """Split a finished text into spans of prose, code and JSON, with offsets in characters."""
    if not isinstance(text, str):
        raise TypeError(f"classify takes a str, got {type(text).__name__}")
    return read_spans(Layout(), [text])
