"""Finished calls: their arguments checked, and the values that were not the model's own."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from safedecode._base.changes import Cause, Change, pointers_of
from safedecode._base.forking import Forkable
from safedecode._chat import Prompt
from safedecode._reading import to_pointer
from safedecode._schema import (
    ForcedBytes,
    GuideOutcome,
    MaskedToken,
    OverruledValue,
    Written,
    forced_values,
    overruled_values,
)
from safedecode._tools.definitions import Tool
from safedecode._tools.messages import MessageShape, assistant_message, named_id
from safedecode._tools.syntax import LEXEME, CallSyntax
from safedecode._tools.threads import Argument, Draft

_ID_LENGTH = 9  # as Mistral's templates demand


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]
    """They fit the tool's schema. For a function they have its annotated types, ready for `function(**arguments)`."""
    forced: list[str] = field(default_factory=list)
    """JSON pointers into `arguments`, to the values of `changes`.
    `""` is the call itself: the model may have meant another tool, or more arguments."""
    id: str = field(default="", compare=False, repr=False)
    """Its id in `Result.message`, for the `tool_call_id` of the tool's answer."""
    changes: tuple[Change, ...] = field(default=(), compare=False)
    """The values that are not the model's own, each with its cause."""


class _Touch(NamedTuple):
    """A token of a call that we had a hand in. `is_refusal`: the model wanted another."""

    place: ForcedBytes
    is_refusal: bool
    cause: Cause


class CallLog(Forkable):
    """The calls of one reply."""

    __slots__ = (
        "_lost_call", "_masked", "_overruled", "_seed", "_source", "_syntax", "_texts", "_touches", "_was_closed",
        "_written", "calls", "error", "has_faults", "made",
    )  # fmt: skip

    def __init__(self, syntax: CallSyntax, prompt: Prompt) -> None:
        self._syntax, self._seed = syntax, zlib.crc32(repr(prompt.turns).encode(errors="replace"))
        self.calls: tuple[ToolCall, ...] = ()
        self.made = 0  # with those that were not valid
        self.error: str | None = None
        self.has_faults = False
        self._texts: tuple[str, ...] = ()  # each call's arguments, as JSON
        self._touches: tuple[_Touch, ...] = ()  # in the open call
        self._masked: tuple[MaskedToken, ...] = ()
        self._overruled: tuple[OverruledValue, ...] = ()
        self._written: tuple[Written, ...] = ()
        self._source = prompt.given
        self._was_closed = self._lost_call = False

    def touch(self, at: int, piece: bytes, cause: Cause, wanted: bytes | None = None, *, is_refusal: bool) -> None:
        """The budget has narrowed a choice in the open call, or a guard has pushed it."""
        if is_refusal or (self._was_closed and self._touches):
            self._touches += (_Touch(ForcedBytes.of(at, piece, None if self._touches else wanted), is_refusal, cause),)
            self._was_closed |= cause == "budget"

    def note_masked(self, masked: MaskedToken) -> None:
        self._masked += (masked,)

    def lose_call(self) -> None:
        """The model wanted a call that had no room."""
        self._was_closed = self._lost_call = self.has_faults = True

    def abandon(self) -> None:
        self._fail("a tool call took a token that was masked, and could not be completed")
        self.made, self._touches = self.made + 1, ()

    def add(self, draft: Draft) -> None:
        assert draft.tool
        tool, members = draft.tool, [(argument.key, _json(argument)) for argument in draft.arguments]
        if self._syntax.parameter:
            text = "{" + ",".join(f"{json.dumps(key)}:{value}" for key, value in members) + "}"
        else:
            text = members[0][1]
        overruled = list(_overruled(tool, draft.arguments, self._masked, self._source))
        changes = tuple(
            dict.fromkeys([*(value.change for value in overruled), *_forced(tool, draft.arguments, self._touches)])
        )
        self.made, self._touches, self.has_faults = self.made + 1, (), self.has_faults or bool(changes)
        try:
            value = tool.schema.read(text)
        except ValueError as error:
            self._fail(f"the call of {tool.name!r} is not valid: {error}")
            return
        arguments = value if tool.is_function and isinstance(value, dict) else json.loads(text)
        id_ = hashlib.sha256(f"{self._seed} {self.made} {text}".encode()).hexdigest()[:_ID_LENGTH]
        if self._syntax.shape and self._syntax.shape.id_holds_name:
            id_ = named_id(tool.name, len(self.calls))
        place = (len(self.calls), "arguments")
        self._overruled += tuple(value._replace(path=(*place, *value.path)) for value in overruled)
        for each in draft.arguments:
            pointer = to_pointer(place if each.key is None else (*place, each.key))
            self._written += (Written(pointer, _text(each).decode(), each.is_raw),)
        call = ToolCall(tool.name, arguments, pointers_of(changes), id_, changes)
        self.calls, self._texts = (*self.calls, call), (*self._texts, text)

    def outcome(self, error: str | None, answer: GuideOutcome) -> GuideOutcome:
        """`error` is the reply's as a whole. Pointers lead into the list of calls."""
        changes = [
            replace(change, pointer=f"/{at}/arguments{change.pointer}")
            for at, call in enumerate(self.calls)
            for change in call.changes
        ]
        changes += [Change("", "budget")] * self._lost_call
        error = self.error or error or answer.error
        valid = False if error else True if self.calls else answer.valid
        overruled, documents = answer.overruled + self._overruled, answer.documents + self._written
        return GuideOutcome(valid, answer.data, (*answer.changes, *changes), error, overruled, documents)

    def message(self, content: str) -> dict[str, Any]:
        calls = [(call.name, json.loads(text), call.id) for call, text in zip(self.calls, self._texts, strict=True)]
        if calls and not self._syntax.marker:  # only we could tell a bare call from the content
            first, name = re.escape(LEXEME.findall(self._syntax.opener.strip())[0]), re.escape(calls[0][0])
            content = re.split(rf'(?ms)^[ \t]*{first}(?:(?!^{first}|}}).)*?"{name}"', content)[0].rstrip()
        if self._syntax.shape:
            return assistant_message(content, calls, self._syntax.shape)
        written = self._syntax.write([call[:2] for call in calls]) if calls else ""
        return assistant_message("\n".join(filter(None, [content, written])), calls, MessageShape())

    def _fail(self, error: str) -> None:
        self.error, self.has_faults = self.error or error, True


def _text(argument: Argument) -> bytes:
    return argument.value if isinstance(argument.value, bytes) else argument.value.text


def _json(argument: Argument) -> str:
    text = _text(argument).decode()
    return json.dumps(text) if argument.is_raw else text


def _overruled(
    tool: Tool, arguments: Sequence[Argument], masked: Sequence[MaskedToken], source: str
) -> Iterator[OverruledValue]:
    for argument in arguments:
        start, key = argument.start, argument.key
        inside = [each._replace(offset=each.offset - start) for each in masked if start <= each.offset < argument.end]
        schema = tool.schema if key is None else tool.members.listed.get(key)
        for value in overruled_values(_text(argument), inside, schema, source, bare=argument.is_raw):
            yield value if key is None else value._replace(path=(key, *value.path))


def _forced(tool: Tool, arguments: Sequence[Argument], touches: Sequence[_Touch]) -> Iterator[Change]:
    outside = {touch for touch in touches if touch.is_refusal}
    for argument in arguments:
        start, end = argument.start, argument.end
        inside = [touch for touch in touches if touch.place.start <= end and touch.place.end > start]
        outside.difference_update(inside)
        for cause in dict.fromkeys(touch.cause for touch in inside):
            places = [
                place._replace(start=max(place.start - start, 0), end=min(place.end, end) - start)
                for place in (touch.place for touch in inside if touch.cause == cause)
            ]
            schema = tool.schema if argument.key is None else tool.members.listed.get(argument.key)
            changes = [] if argument.is_raw else forced_values(_text(argument), places, schema, cause)
            prefix = "" if argument.key is None else to_pointer([argument.key])
            yield from (replace(each, pointer=prefix + each.pointer) for each in changes or [Change("", cause)])
    yield from (Change("", touch.cause) for touch in touches if touch in outside)
