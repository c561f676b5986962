"""Finished calls: each is checked against its tool, and counted against those that the conversation has made.

An agent is stuck for as long as every call that it makes, with its result, occurs at least twice. That covers one call
over and over, and cycles such as read, test, read, test. Polling whose result changes, and paging, are no repeats.
"""

import itertools
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from safedecode._base import Adjustment, Cause, Change, Forkable, Ids, pointers_of
from safedecode._chat import Exchange, Prompt
from safedecode._chat.call_syntax import CallSyntax
from safedecode._chat.probes import TOOLS, tool_call
from safedecode._chat.template import short_id
from safedecode._reading import Reader, to_pointer, value_spans
from safedecode._schema import GuideOutcome
from safedecode._schema.changes import (
    ForcedBytes,
    MaskedToken,
    OverruledValue,
    Written,
    forced_values,
    overruled_values,
)
from safedecode._vocabulary import Vocabulary
from .grammar import CONTROL
from .parser import Fragment, ParsedCall

_PENALTY = 8.0  # logits, and as many again for each time that the call was made in spite of it
_LONGEST_OPENER = 64  # bytes
_NUMBER = re.compile(r"\d{1,18}")
_NAME = re.compile(rb"[\w.-]*")
_CLOSERS = (b")", b"<", b"]<", CONTROL)  # those that JSON lacks
_END_OF_CLOSER = re.compile(rb"""["']|[^[]>""")  # of a raw string; MiniMax's tags begin with ]<]minimax[>[
_BEFORE_VALUE = re.compile(rb'(?:[>=:,[\xff]|=")\s*\Z')  # an attribute may give its type, as in string="true"


@dataclass(frozen=True)
class ToolCall:
    """One complete and valid call of a tool, as `Result.tool_calls` lists it. It is for you to run.

        for call in result.tool_calls:
            answer = functions[call.name](**call.arguments)

    A call that has `changes` is in `Result.withheld_tool_calls` instead, unless you pass `keep_changed_calls=True`.
    """

    name: str
    """The tool's name."""
    arguments: dict[str, Any]
    """The arguments, which fit the tool's schema. If the tool is a function, they have its annotated types."""
    forced: list[str] = field(init=False)
    """The JSON pointers of the values in `changes`, within `arguments`. The pointer `""` is the call itself: the
    model may have meant another tool, or more arguments.
    """
    id: str = field(default="", compare=False, repr=False)
    """The call's id in `Result.message`. Give it as the `tool_call_id` of the tool's answer."""
    changes: tuple[Change, ...] = field(default=(), compare=False)
    """The values that are not the model's own, each with its cause."""
    repeats: int = field(default=0, compare=False)
    """How often this call has just been made with the same result, since the user last spoke."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "forced", pointers_of(self.changes))


class CallLog(Forkable):
    """The calls of one reply."""

    __slots__ = (
        "_entries", "_forced", "_lost_call", "_masked", "_overruled", "_prompt", "_syntax", "_written", "calls",
        "error", "made",
    )  # fmt: skip

    def __init__(self, syntax: CallSyntax, prompt: Prompt) -> None:
        self._syntax = syntax
        self._prompt = prompt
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
        self.error = self.error or error
        self.made += 1
        self._forced = ()

    def add(self, parsed: ParsedCall) -> None:
        assert parsed.tool
        tool = parsed.tool
        document = _JsonArguments(parsed)
        try:
            value = tool.schema.read(document.text.decode())
        except ValueError as error:
            self.fail(f"the call of {tool.name!r} is not valid: {error}")
            return
        masked = [*map(document.where_parted, self._masked)]
        in_json = [*filter(None, map(document.masked_in_json, masked))]
        overruled = overruled_values(document.text, in_json, self._prompt.given, refused=parsed.refused)
        changes = [*document.call_change(masked, self._syntax.marker), *(each.change for each in overruled)]
        forced = [(at, cause) for at, cause in self._forced if at.end > parsed.run_start and at.start < parsed.end]
        for cause in dict.fromkeys(cause for _, cause in forced):
            places = [document.forced_in_json(place) for place, each in forced if each == cause]
            changes += forced_values(document.text, places, tool.schema, cause)

        place = (len(self.calls), "arguments")
        data = json.loads(document.text)
        self._overruled += tuple(each._replace(path=(*place, *each.path)) for each in overruled)
        self._written += tuple(document.written(to_pointer(place)))
        entry = tool_call(self._next_id(tool.name, document.text), tool.name, data)
        arguments = value if tool.is_function and isinstance(value, dict) else json.loads(document.text)
        call = ToolCall(tool.name, arguments, id=entry["id"], changes=tuple(changes), repeats=self._repeats(entry))
        self.calls = (*self.calls, call)
        self._entries = (*self._entries, entry)
        self.made += 1
        # The token that shows a call to be over may be the first of the next one's name.
        self._forced = tuple(each for each in self._forced if each not in forced or each[0].end > parsed.end)

    def outcome(self, error: str | None, answer: GuideOutcome) -> GuideOutcome:
        """`error` is the reply's as a whole. Pointers lead into the list of calls."""
        changes = [
            replace(change, pointer=f"/{at}/arguments{change.pointer}")
            for at, call in enumerate(self.calls)
            for change in call.changes
        ]
        changes += [Change("", "budget")] * self._lost_call
        error = self.error or error or answer.error
        valid = answer.valid
        if error:
            valid = False
        elif self.calls:
            valid = True
        overruled = answer.overruled + self._overruled
        documents = answer.documents + self._written
        return GuideOutcome(valid, answer.data, (*answer.changes, *changes), error, overruled, documents)

    def message(self, content: str) -> dict[str, Any]:
        message = {"role": "assistant", "content": content}
        return {**message, "tool_calls": json.loads(json.dumps(self._entries))} if self._entries else message

    def _next_id(self, name: str, arguments: bytes) -> str:
        shape = self._prompt.format.probes().shape
        prompt = self._prompt
        lead = self._syntax.opener[max(self._syntax.opener.rfind("<"), 0) :]  # what stands before every call's name
        earlier = (text.count(lead) for text in prompt.earlier_replies)
        seed = f"{zlib.crc32(repr(prompt.turns).encode(errors='replace'))} {self.made} {arguments!r}"
        return shape.call_id(short_id(seed), name, len(self.calls) + (sum(earlier) if shape.ids == "named" else 0))

    def _repeats(self, entry: dict[str, Any]) -> int:
        """The call is compared as the template will write it, since that is how the prompt has the earlier ones."""
        chat = self._prompt.format
        history = self._prompt.exchanges
        text = history and chat.reply_of(chat.with_calls_as_text(self.message("") | {"tool_calls": [entry]}), TOOLS)
        return _count_repeats(history, self._syntax.read(text)[0]) if text else 0


class _JsonArguments:
    """A call's arguments as JSON, however they were written, and the way from the reply's offsets to its own."""

    def __init__(self, call: ParsedCall) -> None:
        self._call = call
        texts = [fragment.json.encode() for fragment in call.fragments]
        self.text = b"".join(texts)
        offsets = itertools.accumulate(map(len, texts), initial=0)
        self._fragments = list(zip(call.fragments, offsets, texts, strict=False))

    def where_parted(self, masked: MaskedToken) -> MaskedToken:
        """What a token shares with the text that was written in its place is no change."""
        at, wanted, _ = masked
        written = b"" if CONTROL in wanted else self._between(at, at + len(wanted))
        shared = max(size for size in range(len(wanted) or 1) if written.startswith(wanted[:size]))
        return masked._replace(offset=at + shared, piece=wanted[shared:])

    def call_change(self, masked: Sequence[MaskedToken], marker: str) -> list[Change]:
        """The model may have meant another tool, or no call: `<think>` begins as `<tool_call>` does."""
        assert self._call.tool
        opened = self._call.run_start
        end = self._call.name_end
        start = end - len(self._call.tool.name.encode())
        for at, wanted, _ in masked:
            if opened < at < min(opened + len(marker.strip()), start):
                return [Change("", "schema", (self._between(opened, at) + wanted).decode(errors="replace"))]
            is_at_start = at <= start and not self._between(at, start).strip()
            more = _NAME.findall(wanted.lstrip() if is_at_start else wanted)[0]
            if start < at < end or (more and (is_at_start or at == end)):
                return [Change("", "schema", (self._between(start, at) + more).decode(errors="replace"))]
        return []

    def masked_in_json(self, masked: MaskedToken) -> MaskedToken | None:
        """None for keys, and for punctuation that bears on no value."""
        at, wanted, _ = masked
        offset, fragment = self._locate(at)
        if at <= self._call.name_end or fragment is None:
            return None
        if fragment.is_string and at >= fragment.end:
            wanted = self._between(fragment.end, at) + wanted.replace(b'"', rb"\"")
            closer = self._between(fragment.end, self._call.end).lstrip()
            is_kept = not (wanted.strip() and closer.startswith(wanted.lstrip()))
        elif fragment.is_value and at >= fragment.start:
            # A blank that would have begun a raw string, or ended an empty one, belongs inside the quotes.
            offset += fragment.is_string and at == fragment.start and wanted.isspace()
            is_kept = at < fragment.end or not wanted.lstrip().startswith(_CLOSERS)
        elif wanted[:1].isdigit() and self._between(at - 2, at)[1:] == b"," and self.text[:offset][-1:].isdigit():
            is_kept = True  # the comma of 1,200 was taken for the one between arguments
        elif fragment.text == b"]" or (fragment.begins_value and wanted[:1] == b"/"):
            wanted = b"," if fragment.text == b"]" else b"]"  # it wanted more items, or fewer
            is_kept = True
        else:
            is_at_value = fragment.begins_value and _BEFORE_VALUE.search(self._between(self._call.name_end, at))
            is_kept = bool(is_at_value) or wanted.lstrip()[:1] in (b",", b"]")
        return masked._replace(offset=offset, piece=wanted.replace(CONTROL, b"")) if is_kept else None

    def forced_in_json(self, place: ForcedBytes) -> ForcedBytes:
        (start, fragment) = self._locate(place.start)
        (end, _) = self._locate(place.end)
        if fragment is None and not self._call.fragments[-1].is_value:  # with no brace, the call's closer ends them
            start -= 1
        is_in_value = fragment is not None and fragment.is_value and place.start >= fragment.start
        wanted = place.wanted.replace(CONTROL, b"") if place.wanted and is_in_value else None
        is_at_end = fragment is not None and is_in_value and place.start == fragment.end and not fragment.is_string
        least_end = start if is_at_end else start + 1
        return ForcedBytes(start, max(end, least_end), place.extends and is_in_value, wanted)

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
            # A value may go on at its end, and so may the arguments. Any other bracket is past once it has been read,
            # but one that the notation does not write is yet to be chosen.
            is_choice = offset or at == self._call.name_end  # of a value, or of the tool
            is_unwritten = is_choice and fragment.begins_value and self._between(at - 1, at) != text
            may_go_on = fragment.is_value or is_unwritten or fragment is self._call.fragments[-1]
            # Until a raw string's closer is whole, it may be more of the string.
            is_open = fragment.is_string and not _END_OF_CLOSER.search(self._between(fragment.end, at))
            if self._between(at, fragment.end).strip() or (at <= fragment.end and may_go_on) or is_open:
                head = self._between(fragment.start, max(at, fragment.start)).replace(CONTROL, b"")
                is_quoted = text[:1] == b'"' and (fragment.is_string or head[:1] != b'"')
                size = len(json.dumps(head.decode(errors="ignore"))) - 1 if is_quoted and head else len(head)
                return offset + min(size, len(text) - is_quoted), fragment
        return len(self.text), None

    def _between(self, start: int, end: int) -> bytes:
        return self._call.text[max(start - self._call.text_start, 0) : max(end - self._call.text_start, 0)]


def _count_repeats(history: Sequence[Exchange], call: str) -> int:
    """How often the call has just been made with the same result. It is given as `CallSyntax.read` gives it."""
    alike = [each for each in history if _NUMBER.sub("0", each.call) == _NUMBER.sub("0", call)]
    same = [each for each in alike if each.call == call]
    if not alike:
        return 0
    *keys, key = _keys([*history, (same or alike)[-1]._replace(call=call)])
    was_just_made = len(same) == 1 and same[0].turn == history[-1].turn
    return _stuck(keys)[key] or int(was_just_made)


def _keys(history: Sequence[Exchange]) -> list[Hashable]:
    """Equal for exchanges that are the same, or whose calls differ only in a number that goes up in even steps."""
    shapes = [(_NUMBER.sub("0", each.call), each.result) for each in history]
    numbers = defaultdict(list)
    for shape, each in zip(shapes, history, strict=True):
        numbers[shape].append([*map(int, _NUMBER.findall(each.call))])

    def counts_on(rows: list[list[int]]) -> bool:
        steps = {tuple(b - a for a, b in zip(*pair, strict=True)) for pair in itertools.pairwise(rows[-3:])}
        return len(rows) > 2 and len(steps) == 1 and len(set(steps.pop()) - {0}) == 1

    counters = {shape for shape, rows in numbers.items() if counts_on(rows)}
    return [
        shape if shape in counters else (each.call, each.result) for shape, each in zip(shapes, history, strict=True)
    ]


def _stuck(keys: Sequence[Hashable]) -> Counter[Hashable]:
    """The counts in the longest ending in which every key occurs at least twice."""
    counts = Counter[Hashable]()
    lone = 0
    length = 0
    for seen, key in enumerate(reversed(keys), 1):
        counts[key] += 1
        lone += (counts[key] == 1) - (counts[key] == 2)
        length = length if lone else seen
    return Counter(keys[len(keys) - length :])


class RepeatGuard(Forkable):
    """It lowers only the tokens that would open the reply's first call, so it can change no name and no argument.

    `pushing`: whether the next token is in a place where a call usually begins.
    """

    __slots__ = ("_has_text", "_is_control", "_is_over", "_may_open", "_openers", "_penalty", "pushing")

    @classmethod
    def of(cls, most: int | None, prompt: Prompt, vocabulary: Vocabulary, reader: Reader) -> Self | None:
        """None unless the prompt's last call has been made `most` times."""
        if not most or not (history := prompt.exchanges):
            return None
        keys = _keys(history)
        # Alike calls of one turn are a batch, and no repeat.
        turns = dict.fromkeys(zip(keys, (each.turn for each in history), strict=True))
        count = _stuck([key for key, _ in turns])[keys[-1]] or 1
        if count < most:
            return None
        return cls(
            _openers(prompt.earlier_calls()[-1][0], vocabulary), _PENALTY * (count - most + 1), vocabulary, reader
        )

    def __init__(self, openers: Ids, penalty: float, vocabulary: Vocabulary, reader: Reader) -> None:
        self._openers = openers
        self._penalty = penalty
        self._is_control = vocabulary.special.issuperset(openers.tolist())
        self._is_over = self._may_open = self.pushing = self._has_text = False
        self.accept(-1, b"", reader)

    def accept(self, token: int, piece: bytes, reader: Reader) -> None:
        header = reader.layout.header
        is_in_call = reader.part == "call" or (header is not None and "=" in header.text)
        self._is_over |= is_in_call or (self._may_open and token in self._openers)
        self._has_text = reader.part == "content" and (self._has_text or bool(piece.strip())) and piece[-1:] != b">"
        is_free = not (self._is_over or reader.part == "reasoning" or reader.document or reader.mode != "prose")
        self.pushing = is_free and (reader.at_line_start or not self._has_text)
        self._may_open = self.pushing or (is_free and self._is_control)

    def push(self, adjustment: Adjustment) -> None:
        if self._may_open:
            adjustment.shift(self._openers, np.full(len(self._openers), -self._penalty, np.float32))


def _openers(call: str, vocabulary: Vocabulary) -> Ids:
    """The tokens with which the call could begin: a control token, or else any that spell its start."""
    text = call.lstrip().encode(errors="replace")[:_LONGEST_OPENER]
    controls = [token for token in vocabulary.special if (name := vocabulary.pieces[token]) and text.startswith(name)]
    heads = (space + text[:size] for space in (b"", b" ") for size in range(1, len(text)))
    return np.array(controls or [vocabulary.ids[head] for head in heads if head in vocabulary.ids], np.int64)
