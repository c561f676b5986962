"""`Event`: a reply as it is written, in whole characters, with its document so far."""

from dataclasses import dataclass, field
from typing import Any, Generic

from safedecode._core.reply import ReplyDecoder
from safedecode._core.result import Data, Result
from safedecode._core.sequence import Sequence
from safedecode._reading import Mode, PartialJson
from safedecode._schema import Verdict
from safedecode._tools import ToolCall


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
    """The calls that this text completed."""
    result: Result[Data] | None = field(default=None, repr=False)
    """On the last event."""


class EventReader:
    """Turns a reply's tokens into events, at a cost that grows only by a shallow copy of the open containers."""

    def __init__(self, start: Sequence, stop: tuple[str, ...]) -> None:
        self._sequence = start.fork()
        self._decoder = ReplyDecoder(start)
        self._stop = stop
        self._held = ""  # it may be the beginning of a stop text
        self._sent = self._calls_sent = 0
        self._is_over = False
        self._mode: Mode = start.reader.mode
        self._json: PartialJson | None = None
        self._json_start = -1
        self._unparsed = ""  # the text of a document that may yet turn out to be prose
        self._follow_json(start.begun_document)

    def read(self, token: int, verdict: Verdict | None) -> Event | None:
        sequence = self._sequence
        if self._is_over or token in sequence.task.eos_ids:
            self._is_over = True
            return None
        before, was_content = self._current_mode(), self._is_bound
        if sequence.guide and verdict:
            sequence.guide.recall(verdict)
        sequence.accept(token)
        text, after = self._decoder.decode(token), self._current_mode()
        # The token that opens a block belongs to it, and so does the one that closes it.
        self._mode = before if after == "prose" else after
        self._follow_json(text, was_bound=was_content)
        text = self._released(text)
        self._sent += len(text)
        calls = list(sequence.tool_calls[self._calls_sent :])
        self._calls_sent += len(calls)
        return Event(text, self._mode, self._json and self._json.value, calls) if text or calls else None

    def last(self, result: Result) -> Event:
        if self._json and result.finish_reason != "length":
            self._json.finish()
        text, calls = result.text[self._sent :], result.tool_calls[self._calls_sent :]
        return Event(text, self._mode, self._json and self._json.value, calls, result)

    @property
    def _is_bound(self) -> bool:
        """Whether all the text from here on is a schema's document, which may be a lone string or number."""
        task = self._sequence.task
        is_whole_reply = task.schema is not None and not task.schema.bare and task.schema_scope == "reply"
        is_whole_reply &= task.tools is None
        return is_whole_reply and self._sequence.reader.part == "content"

    def _current_mode(self) -> Mode:
        reader = self._sequence.reader
        opens_object = reader.document and reader.document.expected and reader.document.state.stack.startswith("{")
        return "json" if self._is_bound or opens_object else reader.mode

    def _follow_json(self, text: str, *, was_bound: bool = True) -> None:
        reader = self._sequence.reader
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

    def _released(self, text: str) -> str:
        """What can be shown, of the held text and this."""
        text = self._held + text
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self._is_over = True
            return text[: min(found)]
        first = len(text) - max(map(len, self._stop), default=0)
        begun = (at for at in range(max(first, 0), len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        end = next(begun, len(text))
        self._held = text[end:]
        return text[:end]
