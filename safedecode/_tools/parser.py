"""Reads calls. A text may be read in several ways at once, each a `ParseState`, until later bytes decide among them."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safedecode._base import Forkable
from safedecode._chat import ChatFormat
from safedecode._chat.call_syntax import LEXEME
from safedecode._reading import Reader
from safedecode._schema import BoundValue
from safedecode._schema.changes import RefusedValue
from safedecode._schema.follow.tokens import BLANKS
from safedecode._schema.schema import Members
from .grammar import CONTROL, STRING_START, Blanks, Emit, End, Grammar, Milestone, Parts, Value, admits
from .toolset import Tool

# No part begins in the middle of a word, so a value can be given a word at a time.
_CHUNKS = re.compile(rb"\xff[^\xff]+\xff|[\w\x80-\xfc]+|.", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})""")
_NUMBER = re.compile(r"\s*-?\d")
_RECENT = 200  # bytes, in which a call's name and what stands around it fit
_LOOK_BACK = 48  # bytes, for a marker and the patterns below
_IN_A_SENTENCE = re.compile(rb"(?:[\w,] |(?:^|[\s(])(?:[`\"']|\*\*))\Z")
_AT_LINE_START = re.compile(rb"(?:^|[\n\xff]|\|>)[ \t]*\Z")
_AFTER_JSON = re.compile(rb"}[\s;,]*\Z")


class Fragment(NamedTuple):
    """A piece of a call's arguments. `start` and `end` are offsets in the reply."""

    text: BoundValue | bytes  # a value's is converted only if the state lasts
    part: Value | None
    start: int
    end: int

    @property
    def is_value(self) -> bool:
        return self.part is not None or self.end > self.start

    @property
    def is_string(self) -> bool:
        return self.part is not None and self.part.quoting is not None

    @property
    def begins_value(self) -> bool:
        return self.is_value or self.text in (b"[", b"{")

    @property
    def json(self) -> str:
        text = (self.text if isinstance(self.text, bytes) else self.text.text).decode()
        if self.part and self.part.quoting:
            is_escaped = self.part.quoting.escapes
            return json.dumps(
                _ESCAPE.sub(lambda e: e[0].encode().decode("unicode_escape"), text) if is_escaped else text
            )
        # As a number, the version 3.10 would lose a digit.
        strings = self.part and self.part.strings
        is_lossy = strings and _NUMBER.match(text) and json.dumps(json.loads(text)) != text.strip()
        return json.dumps(text.strip()) if strings and is_lossy and admits(strings, text.strip().encode()) else text


class ParsedCall(NamedTuple):
    tool: Tool | None = None
    run_start: int = 0
    name_end: int = 0
    fragments: tuple[Fragment, ...] = ()
    is_whole: bool = False  # only the closer, or what leads to the next call, is missing
    end: int = 0  # of its closer, or of what leads to the next call
    text: bytes = b""  # once it has ended: a stretch of the reply that holds it
    text_start: int = 0
    refused: tuple[RefusedValue, ...] = ()  # the values that a look ahead found no room for


class ParseState(NamedTuple):
    parts: Parts  # those still to be read
    is_committed: bool = False
    is_leading: bool = False  # it began where the answer begins
    run_start: int = 0
    call: ParsedCall = ParsedCall()
    ended: tuple[ParsedCall, ...] = ()  # calls that the scanner has yet to collect
    value: BoundValue | None = None  # if the first part is a Value; it is never changed, only forked
    start: int = 0  # of the first part, if that is a Value or an End
    tail: bytes = b""  # of a raw string: see `Quoting.advance`


def read(grammar: Grammar, states: Iterable[ParseState], text: bytes, at: int = 0) -> list[ParseState]:
    """The states that are left after a text which begins at the offset `at`. Of those with one future, the first."""
    states = list(states)
    for chunk in _CHUNKS.findall(text):
        firsts: dict[object, ParseState] = {}
        for state in states:
            for after in _read(grammar, state, chunk, at):
                firsts.setdefault((after.parts, after.is_committed), after)
        states = list(firsts.values())
        at = at + len(chunk)
    return states


def expand(grammar: Grammar, state: ParseState, at: int = 0) -> Iterator[ParseState]:
    """The state at each part that can take the next byte."""
    part = state.parts[0]
    rest = state.parts[1:]
    if isinstance(part, bytes):
        yield state
    elif isinstance(part, End):
        yield state._replace(start=at)
    elif isinstance(part, Value):
        state = state if state.value else state._replace(value=BoundValue(part.binding), start=at, tail=STRING_START)
        for after in _after_value(grammar, state, part, at):
            yield from expand(grammar, after, at)
        yield state
    elif isinstance(part, Blanks):
        yield state
        yield from expand(grammar, state._replace(parts=rest), at)
    elif isinstance(part, Emit | Tool | Milestone):
        yield from expand(grammar, _noted(state._replace(parts=rest), part, at), at)
    else:
        for way in grammar.ways(part):
            yield from expand(grammar, state._replace(parts=way + rest), at)


def _read(grammar: Grammar, state: ParseState, chunk: bytes, at: int) -> Iterator[ParseState]:
    part = state.parts[0]
    rest = state.parts[1:]
    end = at + len(chunk)
    if isinstance(part, bytes):
        if chunk.startswith(part):
            afters = expand(grammar, state._replace(parts=rest), at + len(part))
            yield from read(grammar, afters, chunk[len(part) :], at + len(part))
        elif part.startswith(chunk):
            yield state._replace(parts=(part[len(chunk) :], *rest))
    elif isinstance(part, Blanks):
        if part.most and chunk in BLANKS:
            gap = Blanks(part.usual[1:] if part.usual[:1] == chunk else b"", part.most - 1)
            yield from expand(grammar, state._replace(parts=(gap, *rest)), end)
    elif isinstance(part, Value):
        tail = part.quoting.advance(state.tail, chunk) if part.quoting else b""
        is_text = CONTROL not in chunk or (part.may_mention and chunk in grammar.markers)
        if state.value and tail is not None and is_text:
            value = state.value.fork()
            if value.prefill(chunk.strip(CONTROL)):
                yield from expand(grammar, state._replace(value=value, tail=tail), end)
    elif part is not End.BLANKS or chunk in BLANKS:
        yield state


def _after_value(grammar: Grammar, state: ParseState, part: Value, at: int) -> list[ParseState]:
    """The state just after its value, if that may end here."""
    value = state.value
    call = state.call
    rest = state.parts[1:]
    if value is None or state.tail == b"\\" or not value.complete:
        return []
    if entries := part.entries:
        key = value.text.decode()
        members = entries.container.contents
        assert isinstance(members, Members)
        if key in members.listed or key in entries.keys or members.other is None:
            return []
        keyed = grammar.after_key(entries, key, members.other)
        rest = keyed + rest[len(keyed) :]
    elif part.role != "id":
        call = call._replace(fragments=(*call.fragments, Fragment(value, part, state.start, at)))
    padding = part.padding
    ways = [(padding, *rest)] if padding else []
    # A string's last newline is the template's. Models do leave that out, and the closer ends the string all the same.
    ways += [] if padding and value.text.endswith(padding) else [rest]
    return [state._replace(parts=way, call=call, value=None, tail=b"") for way in ways]


def _noted(state: ParseState, part: Emit | Milestone | Tool, at: int) -> ParseState:
    call = state.call
    if isinstance(part, Tool):
        return state._replace(call=ParsedCall(part, state.run_start, at))
    if isinstance(part, Emit):
        fragment = Fragment(part.json, None, at - part.size, at)
        return state._replace(call=call._replace(fragments=(*call.fragments, fragment)))
    if part is Milestone.START:
        return state._replace(run_start=at)
    if part is Milestone.ARGUMENTS_END:
        return state._replace(call=call._replace(is_whole=True))
    if part is Milestone.CALL_END:
        return state._replace(call=ParsedCall(), ended=(*state.ended, call._replace(end=at)))
    return state._replace(is_committed=True)


class Scanner(Forkable):
    """Tells a reply's calls from its free text. Outside a call, its `states` are only what might become one."""

    __slots__ = (
        "_is_quoting", "grammar", "in_call", "may_open", "offset", "recent", "spans", "states", "unknown_name",
    )  # fmt: skip

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.states: list[ParseState] = []
        self.in_call = False
        self.may_open = True
        self.offset = 0
        self.recent = b""  # the last of the text, with all that the states have read
        self.spans: tuple[tuple[int, int], ...] = ()  # of the runs of calls that have ended
        self.unknown_name: str | None = None  # of a call that could not be told from an answer until its name was past
        self._is_quoting = False  # in a block of code, where a call is only an example until it proves real

    def look(self, reader: Reader) -> None:
        """Notes the place of the next token."""
        self._is_quoting = "```" in reader.closer
        self.may_open = not self.grammar.is_harmony or reader.part == "header"

    def expect(self, parts: Parts, *, is_due: bool) -> None:
        """The answer may begin with these parts, or if they are due it must."""
        leading = expand(self.grammar, ParseState(parts, is_committed=is_due, is_leading=True), self.offset)
        self.states = [*leading, *self.states]
        self.in_call |= is_due

    def pass_over(self, piece: bytes) -> None:
        self.states = []
        self.in_call = False
        self.offset += len(piece)
        self.recent = b""

    def read(self, piece: bytes) -> tuple[ParsedCall, ...]:
        """The calls that the piece ends. If it does not fit an open call, it is still `in_call`, with no states."""
        grammar = self.grammar
        end = self.offset + len(piece)
        self.recent = self.recent if self.states else self.recent[-_RECENT:]
        states = read(grammar, self.states, piece, self.offset) if self.states else []
        ended: tuple[ParsedCall, ...] = ()
        if last := next((state for state in states if isinstance(state.parts[0], End)), None):
            states = []
            ended = last.ended
            self.in_call = False
            self.spans += ((last.run_start, last.start),) if last.parts[0] is not End.REASONING else ()
            if ended and grammar.trailer:
                closers = expand(grammar, ParseState(grammar.trailer), last.start)
                states = read(grammar, closers, piece[last.start - self.offset :], last.start)
        if not self.in_call:
            states += self.opened_by(piece)
            self.in_call = any(state.is_committed for state in states)
        if states and all(state.ended for state in states):
            ended = states[0].ended
            states = [state._replace(ended=()) for state in states]
        # A value that can take no more has a state after it, which also takes any whitespace.
        self.states = [state for state in states if not (state.value and state.value.done)]
        self.offset = end
        self.recent = self.recent + piece
        if grammar.any_call and not (states or self._is_quoting or self.spans or self.unknown_name):
            found = grammar.any_call.search(self.recent.replace(CONTROL, b"").decode(errors="replace"))
            self.unknown_name = found[1] if found else None
        return tuple(call._replace(text=self.recent, text_start=end - len(self.recent)) for call in ended)

    def predicted(self, source: str) -> bytes:
        """How the open call goes on, up to the next choice that is the model's."""
        states = self.states
        text = b""
        while states and len(text) < _LOOK_BACK:
            heads = [state.parts[0] for state in states]
            step = next((head.usual for head in heads if isinstance(head, Blanks) and head.usual), b"")
            if not step and (value := next((state.value for state in states if state.value), None)):
                step = value.predicted(source)
            elif not step and not any(isinstance(head, End) for head in heads):
                texts = [head for head in heads if isinstance(head, bytes)]
                step = os.path.commonprefix(texts[:1] if states[0].call.tool else texts) or b""
            states = read(self.grammar, states, step) if step else []
            text = text + step
            states = [state for state in states if not (state.value and state.value.done)]
        return text.replace(CONTROL, b"")

    def loses_a_call(self, wanted: bytes, taken: bytes) -> bool:
        """Whether `wanted` is no part of the closer, or may lead to another call where `taken` cannot."""
        afters = (read(self.grammar, self.states, piece) for piece in (wanted, taken))
        meant, left = ({isinstance(state.parts[-1], End) for state in states} for states in afters)
        return True not in meant or False in meant - left

    def opened_by(self, piece: bytes) -> list[ParseState]:
        """The states that would begin in the piece."""
        grammar = self.grammar
        states = []
        for first in grammar.first_texts:
            at = piece.find(first[:1])
            while at >= 0:
                rest = piece[at:]
                for parts in self.openings(piece[:at]) if first.startswith(rest[: len(first)]) else ():
                    begun = expand(grammar, ParseState(parts), self.offset + at) if parts[1] == first else ()
                    states += read(grammar, begun, rest, self.offset + at)
                at = piece.find(first[:1], at + 1)
        return states

    def openings(self, head: bytes = b"") -> list[Parts]:
        """How a call may begin after `head`. A marker in mid-sentence or in quotes may be a mere mention of it."""
        grammar = self.grammar
        before = self.recent[-_LOOK_BACK:] + head
        if not self.may_open:
            return []
        stands_apart = bool(_AT_LINE_START.search(before)) and not self._is_quoting
        if not grammar.syntax.marker:
            return [grammar.mentioned] * (stands_apart or bool(self.spans and _AFTER_JSON.search(before)))
        marked = grammar.mentioned if self._is_quoting or _IN_A_SENTENCE.search(before) else grammar.opened
        lacks_marker = stands_apart and grammar.unmarked and not before.rstrip().endswith(grammar.marker)
        return [marked, grammar.unmarked] if lacks_marker else [marked]


class Drafts(Forkable):
    """The calls in a reply's reasoning. They are never masked, and count only if the reply ends with them."""

    __slots__ = ("_closer", "_has_failed", "_since", "calls", "scanner")
    _owned = ("scanner",)

    def __init__(self, grammar: Grammar) -> None:
        self.scanner = Scanner(grammar)
        self._closer = _squeezed(ChatFormat.of(grammar.vocabulary).reply.reasoning_closer.encode())
        self.calls: tuple[ParsedCall, ...] = ()
        self._since = b""  # the text after them, less whitespace
        self._has_failed = False

    @property
    def are_last(self) -> bool:
        """Whether there are whole `calls`, which nothing has followed but the end of the reasoning."""
        return bool(self.calls) and not self.scanner.in_call and self._since in (b"", self._closer)

    @property
    def ends_in_failure(self) -> bool:
        """Whether the text ends with the closer of a call that did not fit its tool."""
        closer = "".join(LEXEME.findall(self.scanner.grammar.syntax.closer.strip())[-1:]).encode()
        text = _squeezed(self.scanner.recent).removesuffix(self._closer)
        return self._has_failed and len(closer) > 1 and text.endswith(closer)

    def read(self, piece: bytes, *, may_open: bool) -> None:
        scanner = self.scanner
        spans = self.scanner.spans
        if not (may_open or self.calls or self._has_failed):
            scanner.pass_over(piece)
            return
        scanner.may_open &= may_open
        scanner.states = scanner.states if may_open else []
        self.calls += scanner.read(piece)
        if scanner.in_call and not scanner.states:
            scanner.in_call = False
            self._has_failed = True
            self.calls = ()
            scanner.spans = ()
        self._since = b"" if len(scanner.spans) > len(spans) else self._since + _squeezed(piece)
        if not (scanner.states or self._closer.startswith(self._since)):
            self.calls = ()
            self._since = b""
            scanner.spans = ()


def _squeezed(text: bytes) -> bytes:
    return text.translate(None, BLANKS + CONTROL)
