"""`Event`: a reply as it is written, in whole characters, with its document so far."""

import json
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic

from safedecode._base import Override
from safedecode._core import Sequence
from safedecode._reading import Mode
from safedecode._reading.json_cursor import PartialJson
from safedecode._tools import ToolCall
from .answering import Answer
from .held_tokens import HeldTokens
from .result import Data, Result


@dataclass(frozen=True)
class Event(Generic[Data]):
    """One piece of a streamed reply, as `stream` and `astream` yield it.

    `text` is the new text, `partial` is the JSON document so far, and `tool_calls` are the calls that have just been
    completed. Only the last event has a `result`.
    """

    text: str
    """The new text, in whole characters. The texts of all events, joined, are `result.text`."""
    mode: Mode
    """Whether the text is prose, code or JSON, as far as is known yet. A fence's first backticks are still prose."""
    partial: Any = None
    """The latest JSON document so far, as plain data, or None before there is one. Events share its finished parts,
    so copy it before you change it.
    """
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls that this text completed, except those that are withheld."""
    result: Result[Data] | None = field(default=None, repr=False)
    """The finished reply on the last event, and None on the others."""


class EventStream(HeldTokens):
    """Turns a reply's tokens into `events`, at a cost that grows only by a shallow copy of the open containers."""

    def __init__(self) -> None:
        super().__init__()
        self.events: deque[Event] = deque()
        self._sent = 0
        self._mode: Mode = "prose"
        self._json: PartialJson | None = None
        self._json_start = -1
        self._unparsed = ""  # the text of a document that may yet turn out to be prose

    def begin(self, start: Sequence) -> None:
        super().begin(start)
        self._mode = start.reader.mode
        self._follow_json(start.begun_document)

    def last(self, answer: Answer) -> Event:
        """Returns the event with the result, and with whatever is still held."""
        result = answer.result
        documents = answer.outcome.guide.documents
        for token, override in list(self._held)[: len(result.token_ids) - self.shown]:
            self._read(token, override)
        partial = self._json and self._json.value
        # The reader takes `[]` or a lone number for prose. The guide knows which text is the schema's document.
        if result.valid and not answer.outcome.sequence.tool_calls and not documents[0].bare:
            partial = json.loads(documents[0].text)
        return Event(result.text[self._sent :], self._mode, partial, result.tool_calls[self._calls_sent :], result)

    def _emit(self, token: int, text: str) -> None:
        calls = self._new_calls()
        self._sent += len(text)
        if text or calls:
            self.events.append(Event(text, self._mode, self._json and self._json.value, calls))

    def _read(self, token: int, override: Override | None) -> str:
        before = self._current_mode()
        was_bound = self._is_bound
        text = super()._read(token, override)
        after = self._current_mode()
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
                self._json = PartialJson()
                self._json_start = document.start
                text = self._unparsed
        if self._json:
            self._json.read(text)
