"""Reads calls. A text may be read in several ways at once, each a thread, until later bytes decide among them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safedecode._schema import BoundValue
from safedecode._tools.definitions import Tool
from safedecode._tools.grammar import Grammar
from safedecode._tools.parts import (
    BLANKS,
    CONTROL,
    Alternatives,
    Blanks,
    End,
    Key,
    Milestone,
    Parameters,
    Parts,
    Value,
    Word,
)

# No part begins in the middle of a word, so a value can be given a word at a time.
_CHUNKS = re.compile(rb"\xff[^\xff]+\xff|[\w\x80-\xfd]+|.", re.DOTALL)


class Argument(NamedTuple):
    """One parameter, or with no key all of them. `start` and `end` are offsets in the reply."""

    key: str | None
    value: BoundValue | bytes  # its text is joined only if the thread lasts
    is_raw: bool
    start: int
    end: int


class Draft(NamedTuple):
    tool: Tool | None = None
    arguments: tuple[Argument, ...] = ()
    key: str | None = None  # of the parameter being written
    is_whole: bool = False  # only the closer, or what leads to the next call, is missing


class Thread(NamedTuple):
    parts: Parts  # those still to be read
    is_committed: bool = False
    is_leading: bool = False  # it began where the answer begins
    draft: Draft = Draft()
    ended: tuple[Draft, ...] = ()  # calls that the guide has yet to collect
    value: BoundValue | None = None  # if the first part is a Value; it is never changed, only forked
    start: int = 0  # of that value
    tail: bytes = b""  # of a raw string: as much as may be the start of its closer


def read(grammar: Grammar, threads: Iterable[Thread], text: bytes, at: int = 0) -> list[Thread]:
    """The threads that are left after a text which begins at the offset `at`."""
    threads = list(threads)
    for chunk in _CHUNKS.findall(text):
        afters = (after for thread in threads for after in _read(grammar, thread, chunk, at))
        threads, at = _distinct(afters), at + len(chunk)
    return threads


def settle(grammar: Grammar, thread: Thread, at: int = 0) -> Iterator[Thread]:
    """The thread at each part that can take the next byte."""
    part, rest = thread.parts[0], thread.parts[1:]
    if isinstance(part, bytes | End):
        yield thread
    elif isinstance(part, Value):
        thread = thread if thread.value else thread._replace(value=BoundValue(part.binding), start=at, tail=b"")
        for after in _left(thread, part, at):
            yield from settle(grammar, after, at)
        yield thread
    elif isinstance(part, Blanks):
        yield thread
        yield from settle(grammar, thread._replace(parts=rest), at)
    elif isinstance(part, Alternatives | Parameters) or part is Milestone.MORE:
        for way in grammar.ways(part):
            yield from settle(grammar, thread._replace(parts=way + rest), at)
    else:
        yield from settle(grammar, _noted(thread._replace(parts=rest), part, at), at)


def _read(grammar: Grammar, thread: Thread, chunk: bytes, at: int) -> Iterator[Thread]:
    part, rest, end = thread.parts[0], thread.parts[1:], at + len(chunk)
    if isinstance(part, bytes):
        if chunk.startswith(part):
            afters = settle(grammar, thread._replace(parts=rest), at + len(part))
            yield from read(grammar, afters, chunk[len(part) :], at + len(part))
        elif part.startswith(chunk):
            yield thread._replace(parts=(part[len(chunk) :], *rest))
    elif isinstance(part, Blanks):
        if part.most and chunk in BLANKS:
            gap = Blanks(part.usual[1:] if part.usual[:1] == chunk else b"", part.most - 1)
            yield from settle(grammar, thread._replace(parts=(gap, *rest)), end)
    elif isinstance(part, Value):
        tail = thread.tail + chunk if part.closer else b""
        if thread.value and CONTROL not in chunk and not (part.closer and part.closer in tail):
            value = thread.value.fork()
            if value.prefill(chunk):
                yield from settle(grammar, thread._replace(value=value, tail=tail[-len(part.closer) :]), end)
    elif part is not End.BLANKS or chunk in BLANKS:
        yield thread


def _left(thread: Thread, part: Value, at: int) -> list[Thread]:
    """The thread just after its value, if that may end here."""
    value, draft, rest = thread.value, thread.draft, thread.parts[1:]
    if value is None or not value.complete:
        return []
    if part.role == "key":
        key = value.text.decode()
        if draft.tool is None or key in draft.tool.members.listed or any(key == a.key for a in draft.arguments):
            return []
        draft = draft._replace(key=key)
    elif part.role != "id":
        argument = Argument(draft.key, value, part.role == "string", thread.start, at)
        draft = draft._replace(arguments=(*draft.arguments, argument))
    ways = [(part.padding, *rest)] if part.padding else []
    # A string's last newline is the template's. Models do leave that out, and the closer ends the string all the same.
    ways += [] if part.padding and thread.tail.endswith(part.padding) else [rest]
    return [thread._replace(parts=way, draft=draft, value=None) for way in ways]


def _noted(thread: Thread, part: Key | Word | Milestone | Tool, at: int) -> Thread:
    draft = thread.draft
    if isinstance(part, Tool):
        return thread._replace(draft=Draft(part))
    if isinstance(part, Key):
        return thread._replace(draft=draft._replace(key=part.name))
    if isinstance(part, Word):
        argument = Argument(draft.key, part.json, False, at - len(part.json), at)
        return thread._replace(draft=draft._replace(arguments=(*draft.arguments, argument)))
    if part is Milestone.ARGUMENTS_END:
        return thread._replace(draft=draft._replace(is_whole=True))
    if part is Milestone.CALL_END:
        return thread._replace(draft=Draft(), ended=(*thread.ended, draft))
    return thread._replace(is_committed=True)


def _distinct(threads: Iterable[Thread]) -> list[Thread]:
    """Of threads with the same future, the first."""
    firsts: dict[object, Thread] = {}
    for thread in threads:
        firsts.setdefault((thread.parts, thread.is_committed), thread)
    return list(firsts.values())
