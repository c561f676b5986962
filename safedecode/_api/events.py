"""`Event`: a reply as it is written, in whole characters, with its document so far."""

import json
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic

from safedecode._base import Override
from safedecode._core import ReplyDecoder, Sequence
from safedecode._reading import Mode
from safedecode._reading.json_cursor import PartialJson
from safedecode._tools import ToolCall
from .answering import Answer
from .result import Data, Result


@dataclass(frozen=True)
class Event(Generic[Data]):
    """What is new in a streamed reply."""

    text: str
    """Whole characters. The texts of all events, joined, are `result.text`."""
    mode: Mode
    """As far as it can be told yet: a fence's first backticks are still prose."""
    partial: Any = None
    """The latest JSON document so far, as plain data; None before there is one. Events share its finished parts."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that this text completed, less those that are withheld."""
    result: Result[Data] | None = field(default=None, repr=False)
    """On the last event."""


class EventStream:
    """Turns a reply's tokens into `events`, at a cost that grows only by a shallow copy of the open containers.

    A token is held until the host says to `show` it, since it may be part of a stop text, or yet be rewound.
    """

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.shown = 0
        self._held: deque[tuple[int, Override | None]] = deque()
        self.calls_sent = 0
        self._calls_seen = 0
        self._sent = 0
        self._mode: Mode = "prose"
        self._json: PartialJson | None = None
        self._json_start = -1
        self._unparsed = ""  # the text of a document that may yet turn out to be prose

    @property
    def length(self) -> int:
        return self.shown + len(self._held)

    def begin(self, start: Sequence) -> None:
        self.sequence, self._decoder, self._mode = start.fork(), ReplyDecoder(start), start.reader.mode
        self._follow_json(start.begun_document)

    def add(self, token: int, override: Override | None) -> None:
        self._held.append((token, override))

    def show(self, length: int) -> None:
        while self.shown < length and self._held and self._held[0][0] not in self.sequence.task.eos_ids:
            token, override = self._held.popleft()
            self.emit(token, self._read(token, override))

    def take_back(self, kept: int) -> None:
        while self.length > kept:
            self._held.pop()

    def rewind(self, kept: int, discarded: bytes) -> None:
        self.take_back(kept)
        self.sequence = self.sequence.rewound(kept, discarded)

    def emit(self, token: int, text: str) -> None:
        calls = self.new_calls()
        self._sent += len(text)
        if text or calls:
            self.events.append(Event(text, self._mode, self._json and self._json.value, calls))

    def new_calls(self) -> list[ToolCall]:
        """The calls to offer, of those that have been completed since it was last asked."""
        completed = self.sequence.tool_calls[self._calls_seen :]
        offered = [call for call in completed if not self.sequence.task.withholds(call)]
        self._calls_seen += len(completed)
        self.calls_sent += len(offered)
        return offered

    def last(self, answer: Answer) -> Event:
        """What is still held goes out with the result."""
        result, documents = answer.result, answer.outcome.guide.documents
        for token, override in list(self._held)[: len(result.token_ids) - self.shown]:
            self._read(token, override)
        partial = self._json and self._json.value
        # The reader takes `[]` or a lone number for prose. The guide knows which text is the schema's document.
        if result.valid and not answer.outcome.sequence.tool_calls and not documents[0].bare:
            partial = json.loads(documents[0].text)
        text, calls = result.text[self._sent :], result.tool_calls[self.calls_sent :]
        return Event(text, self._mode, partial, calls, result)

    def _read(self, token: int, override: Override | None) -> str:
        before, was_bound = self._current_mode(), self._is_bound
        self.sequence.accept(token, override)
        self.shown += 1
        text, after = self._decoder.decode(token), self._current_mode()
        # The token that opens a block belongs to it, and so does the one that closes it.
        self._mode = before if after == "prose" else after
        self._follow_json(text, was_bound=was_bound)
        return text

    @property
    def _is_bound(self) -> bool:
        """Whether all the text from here on is a schema's document, which may be a lone string or number."""
        task = self.sequence.task
        is_whole_reply = task.schema is not None and not task.schema.bare and task.schema_scope == "reply"
        is_whole_reply &= task.tools is None
        return is_whole_reply and self.sequence.reader.part == "content"

    def _current_mode(self) -> Mode:
        reader = self.sequence.reader
        opens_object = reader.document and reader.document.expected and reader.document.state.stack.startswith("{")
        return "json" if self._is_bound or opens_object else reader.mode

    def _follow_json(self, text: str, *, was_bound: bool = True) -> None:
        reader = self.sequence.reader
        document = reader.document if reader.part == "content" else None
        if self._is_bound:
            self._json = self._json or PartialJson()
            text = text if was_bound else ""
        elif document and document.start != self._json_start:
            self._unparsed = (self._unparsed + text)[-reader.document_length :]
            if document.settled:
                self._json, self._json_start, text = PartialJson(), document.start, self._unparsed
        if self._json:
            self._json.read(text)
