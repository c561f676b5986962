"""Finished calls: their arguments checked, and the values in them that are not the model's own."""

import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from safedecode._base.changes import Cause, Change, pointers_of
from safedecode._base.forking import Forkable
from safedecode._chat import Prompt
from safedecode._chat.call_syntax import CallSyntax
from safedecode._chat.probes import TOOLS, tool_call
from safedecode._chat.template import short_id
from safedecode._reading import to_pointer, value_spans
from safedecode._schema import (
    ForcedBytes,
    GuideOutcome,
    MaskedToken,
    OverruledValue,
    Written,
    forced_values,
    overruled_values,
)
from safedecode._tools.grammar import CONTROL
from safedecode._tools.parser import Fragment, ParsedCall
from safedecode._tools.repeats import count_repeats

_NAME = re.compile(rb"[\w.-]*")
_CLOSERS = (b")", b"<", b"]<", CONTROL)  # those that JSON lacks
_OPENING_QUOTE = re.compile(rb"""["']|\xff[^\xff]+\xff""")
_BEGINS_VALUE = re.compile(rb"\s*[\w\"'\[{-]|\xff<\|\"")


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
    repeats: int = field(default=0, compare=False)
    """How often this call has just been made with the same result, since the user last spoke."""


class CallLog(Forkable):
    """The calls of one reply."""

    __slots__ = (
        "_entries", "_forced", "_lost_call", "_masked", "_overruled", "_prompt", "_syntax", "_written", "calls",
        "error", "made",
    )  # fmt: skip

    def __init__(self, syntax: CallSyntax, prompt: Prompt) -> None:
        self._syntax, self._prompt = syntax, prompt
        self.calls: tuple[ToolCall, ...] = ()
        self.made = 0  # with those that were not valid
        self.error: str | None = None
        self._entries: tuple[dict[str, Any], ...] = ()  # the calls as a message holds them
        self._masked: tuple[MaskedToken, ...] = ()  # at offsets in the reply
        self._forced: tuple[tuple[ForcedBytes, Cause], ...] = ()
        self._overruled: tuple[OverruledValue, ...] = ()
        self._written: tuple[Written, ...] = ()
        self._lost_call = False

    @property
    def has_faults(self) -> bool:
        return self._lost_call or self.error is not None or any(call.changes for call in self.calls)

    def note_masked(self, at: int, wanted: bytes, share: float) -> None:
        self._masked += (MaskedToken(at, wanted, share),)

    def note_forced(
        self, at: int, piece: bytes, cause: Cause, wanted: bytes | None = None, *, is_refusal: bool = True
    ) -> None:
        """Once the budget has refused a token, all that it narrows is forced."""
        if is_refusal or any(earlier == "budget" for _, earlier in self._forced):
            self._forced += ((ForcedBytes.of(at, piece, None if self._forced else wanted), cause),)

    def note_lost_call(self) -> None:
        """The model wanted a call for which the budget was too short."""
        self._lost_call = True

    def fail(self, error: str) -> None:
        self.error, self.made, self._forced = self.error or error, self.made + 1, ()

    def add(self, parsed: ParsedCall) -> None:
        assert parsed.tool
        tool, document = parsed.tool, _Document(parsed)
        try:
            value = tool.schema.read(document.text.decode())
        except ValueError as error:
            self.fail(f"the call of {tool.name!r} is not valid: {error}")
            return
        masked = [*map(document.where_parted, self._masked)]
        in_json = [*filter(None, map(document.masked_in_json, masked))]
        overruled = overruled_values(document.text, in_json, tool.schema, self._prompt.given)
        changes = [*document.name_change(masked), *(each.change for each in overruled)]
        forced = [(place, cause) for place, cause in self._forced if parsed.run_start < place.end <= parsed.text_end]
        for cause in dict.fromkeys(cause for _, cause in forced):
            places = [document.forced_in_json(place) for place, each in forced if each == cause]
            changes += forced_values(document.text, places, tool.schema, cause)

        place, data = (len(self.calls), "arguments"), json.loads(document.text)
        self._overruled += tuple(each._replace(path=(*place, *each.path)) for each in overruled)
        self._written += tuple(document.written(to_pointer(place)))
        entry = tool_call(self._next_id(tool.name, document.text), tool.name, data)
        arguments = value if tool.is_function and isinstance(value, dict) else json.loads(document.text)
        call = ToolCall(tool.name, arguments, pointers_of(changes), entry["id"], tuple(changes), self._repeats(entry))
        self.calls, self._entries, self.made = (*self.calls, call), (*self._entries, entry), self.made + 1
        self._forced = tuple(each for each in self._forced if each not in forced)
        self._masked = tuple(each for each in self._masked if each.offset >= parsed.text_end)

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
        message = {"role": "assistant", "content": content}
        return {**message, "tool_calls": json.loads(json.dumps(self._entries))} if self._entries else message

    def _next_id(self, name: str, arguments: bytes) -> str:
        shape, prompt = self._prompt.format.probes().shape, self._prompt
        earlier = (text.count(self._syntax.opener.rpartition(">")[2]) for is_own, text in prompt.turns[:-1] if is_own)
        seed = f"{zlib.crc32(repr(prompt.turns).encode(errors='replace'))} {self.made} {arguments!r}"
        return shape.call_id(short_id(seed), name, len(self.calls) + (sum(earlier) if shape.ids == "named" else 0))

    def _repeats(self, entry: dict[str, Any]) -> int:
        """The call is compared as the template will write it, since that is how the prompt has the earlier ones."""
        chat, history = self._prompt.format, self._prompt.exchanges
        text = history and chat.reply_of(chat.with_calls_as_text(self.message("") | {"tool_calls": [entry]}), TOOLS)
        return count_repeats(history, self._syntax.read(text)[0]) if text else 0


class _Document:
    """A call's arguments as JSON, however they were written, and the way from the reply's offsets to its own."""

    def __init__(self, call: ParsedCall) -> None:
        self._call = call
        texts = [fragment.json.encode() for fragment in call.fragments]
        self.text = b"".join(texts)
        self._fragments = list(
            zip(call.fragments, itertools.accumulate(map(len, texts), initial=0), texts, strict=False)
        )

    def where_parted(self, masked: MaskedToken) -> MaskedToken:
        """What a token shares with the text that was written in its place is no change."""
        at, wanted, _ = masked
        written = self._between(at, at + len(wanted))
        shared = max(size for size in range(len(wanted) or 1) if written.startswith(wanted[:size]))
        return masked._replace(offset=at + (shared := 0 if CONTROL in wanted else shared), piece=wanted[shared:])

    def name_change(self, masked: Sequence[MaskedToken]) -> list[Change]:
        assert self._call.tool
        end = self._call.name_end
        start = end - len(self._call.tool.name.encode())
        for at, wanted, _ in masked:
            more = _NAME.findall(wanted)[0]
            if start < at < end or (more and at in (start, end)):
                return [Change("", "schema", (self._between(start, at) + more).decode(errors="replace"))]
        return []

    def masked_in_json(self, masked: MaskedToken) -> MaskedToken | None:
        """None for keys, and for punctuation that bears on no value."""
        at, wanted, _ = masked
        offset, fragment = self._locate(at)
        if at <= self._call.name_end or fragment is None:
            return None
        if fragment.is_value and at >= fragment.start:
            is_kept = at < fragment.end or not wanted.lstrip().startswith(_CLOSERS)
        elif (
            wanted[:1].isdigit() and self._between(at - 2, at)[1:] == b"," and self.text[offset - 1 : offset].isdigit()
        ):
            is_kept = True  # the comma of 1,200 was taken for the one between arguments
        elif fragment.text == b"]" or (fragment.begins_value and wanted[:1] == b"/"):
            wanted, is_kept = b"," if fragment.text == b"]" else b"]", True  # it wanted more items, or fewer
        else:
            lead = self._between(at, fragment.start)
            is_at_value = fragment.begins_value and (_OPENING_QUOTE.fullmatch(lead) or lead in (b"", b"[", b"{"))
            is_kept = bool(is_at_value and _BEGINS_VALUE.match(wanted)) or wanted.lstrip()[:1] in (b",", b"]")
        return masked._replace(offset=offset, piece=wanted.replace(CONTROL, b"")) if is_kept else None

    def forced_in_json(self, place: ForcedBytes) -> ForcedBytes:
        (start, fragment), (end, _) = self._locate(place.start), self._locate(place.end)
        is_in_value = fragment is not None and fragment.is_value and place.start >= fragment.start
        wanted = place.wanted.replace(CONTROL, b"") if place.wanted and is_in_value else None
        is_at_end = fragment is not None and is_in_value and place.start == fragment.end and not fragment.is_string
        return ForcedBytes(start, max(end, start + (not is_at_end)), place.extends and is_in_value, wanted)

    def written(self, pointer: str) -> Iterator[Written]:
        """Each value as it stands in the reply."""
        paths = {start: path for path, start, _ in value_spans(self.text.decode("ascii", "surrogateescape"))}
        for fragment, offset, text in self._fragments:
            if fragment.is_value:
                own = self._between(fragment.start, fragment.end).replace(CONTROL, b"").decode(errors="replace")
                steps = paths[offset + len(text) - len(text.lstrip())]
                path = to_pointer(steps).encode(errors="surrogateescape").decode()
                yield Written(pointer + path, own, bare=fragment.is_string or fragment.part is None)

    def _locate(self, at: int) -> tuple[int, Fragment | None]:
        """The offset in the JSON, and the fragment that it is in, or else the next."""
        for fragment, offset, text in self._fragments:
            if at < fragment.end or (at == fragment.end and (fragment.is_value or text[-1:] in b"]}")):
                head = self._between(fragment.start, max(at, fragment.start)).replace(CONTROL, b"")
                is_quoted = text[:1] == b'"' and (fragment.is_string or head[:1] != b'"')
                size = len(json.dumps(head.decode(errors="ignore"))) - 1 if is_quoted and head else len(head)
                return offset + min(size, len(text) - is_quoted), fragment
        return len(self.text), None

    def _between(self, start: int, end: int) -> bytes:
        return self._call.text[max(start - self._call.text_start, 0) : max(end - self._call.text_start, 0)]
