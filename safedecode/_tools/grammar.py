"""The grammar of a run of calls: a syntax and a set of tools, as a tuple of parts.

Parts are immutable, so the tuple of those still to be read says where a reply stands. Text is matched as bytes. A
control token is its name between two 0xFF bytes, which UTF-8 never has, so that ordinary tokens cannot spell one.
"""

from __future__ import annotations

import enum
import functools
import json
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from safedecode._chat import ChatFormat
from safedecode._chat.call_syntax import ID, INDEX, KEY, LEXEME, NAME, Notation, Wrapper, as_pattern
from safedecode._schema import BoundValue, Schema
from safedecode._schema.follow.tokens import BLANKS
from safedecode._schema.follow.value import Binding
from safedecode._schema.schema import Items, Members
from safedecode._vocabulary import Vocabulary
from .toolset import Tool, Toolset, members_of

T = TypeVar("T")

CONTROL = b"\xff"
STRING_START = b"\xfd"  # stands before a raw string's first byte

_LONGEST_KEY = 64  # of those that a schema does not list
_COSTLY_KEY = "~^" * (_LONGEST_KEY // 2)  # stands for such a key until it has been read
_CACHE_SIZE = 4096  # entries, of a few hundred bytes each
_HOLES = {ID: re.compile(r"[A-Za-z0-9_-]{1,40}"), INDEX: re.compile(r"[0-9]{1,3}")}
_PYTHON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
_TYPE_MEMBER = '"type": "function", '  # models that write bare JSON often copy it from the tools' definitions
_ARGUMENT_KEYS = ('"parameters"', '"arguments"')  # and they write one of these for the other
# An id is optional too: templates render the caller's, and the model itself often writes none.
_VARIABLE = re.compile(rf'({_TYPE_MEMBER}|,\s*"\w+":\s*"{ID}"|\[[A-Z_]+\]{ID}|{"|".join(_ARGUMENT_KEYS)})')
# Whitespace is free where JSON has it so, and beside a marker.
_FREE_AFTER = tuple("{[,:}]>")
_FREE_BEFORE = tuple("{[]}<")
_CALL_TAG = re.compile(r'\s*<\S+(?: name="|=)\Z')  # the tag of one call, inside the marker of them all
# Harmony takes the recipient before or after the channel; its template shows the first, and models write the second.
_CHANNEL = "<|channel|>commentary"
_MESSAGE = "<|message|>"
_CONTENT_TYPES = ("json", "<|constrain|>json", "<|constrain|> json", "")
_RECIPIENT = b" to"  # in a header, nothing else begins so
_ANY_RECIPIENT = r"(?:^|assistant|<\|channel\|>\w+) to=([\w.-]+)[ <]"  # such as the model's built-in browser


@dataclass(frozen=True, slots=True)
class Blanks:
    """Up to `most` bytes of whitespace. `usual` is the template's, for which the budget keeps room."""

    usual: bytes = b""
    most: int = 24  # enough for a new line of indented JSON


@dataclass(frozen=True, slots=True, eq=False)
class Alternatives:
    """Where several ways read the same text, the first counts."""

    ways: tuple[Parts, ...]


@dataclass(frozen=True)
class Quoting:
    """What a raw string cannot hold. A lone closer is no such thing, since the string may be about it."""

    stops: tuple[bytes, ...]  # whitespace inside one is passed over
    padding: bytes  # the template's, before the closer
    escapes: bool

    def advance(self, tail: bytes, text: bytes) -> bytes | None:
        """`tail` is as much of a stop as the string ends in. Returns that after more text, or None if it is whole."""
        for byte in text:
            if tail == b"\\":
                tail = b""
            elif not (byte in BLANKS and tail.strip(BLANKS + STRING_START)):
                tail += bytes([byte])
                if tail.endswith(self.stops):
                    return None
                while tail not in self._tails:
                    tail = tail[1:]
        return tail

    @functools.cached_property
    def _tails(self) -> frozenset[bytes]:
        return frozenset([*(stop[:size] for stop in self.stops for size in range(len(stop))), b"\\" * self.escapes])


@dataclass(frozen=True, slots=True)
class Value:
    """Text that a schema binds."""

    binding: Binding
    role: Literal["arguments", "json", "string", "key", "id"]
    quoting: Quoting | None = None  # of a string
    strings: Binding | None = None  # those that are written just as this JSON is
    entries: EntriesLeft | None = None  # of which this key begins one

    @property
    def padding(self) -> bytes:
        return self.quoting.padding if self.quoting else b""

    @property
    def may_mention(self) -> bool:
        """Whether a marker's own token may be text in it."""
        return self.role not in ("key", "id")


@dataclass(frozen=True, slots=True)
class Emit:
    """What has just been read is this in JSON. `size`: how many bytes of it were a value, such as `True`."""

    json: bytes
    size: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Container:
    """An object or an array that is not written as JSON. `ending` is the text that follows its last entry."""

    contents: Members | Items
    notation: Notation
    ending: str


@dataclass(frozen=True, slots=True)
class EntriesLeft:
    """Those of a container that are still to come."""

    container: Container
    count: int = 0
    keys: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class EntryValue:
    """One value of a container, from the end of its key on. It is expanded only when reached, as schemas recur."""

    container: Container
    schema: Schema
    key: str = ""  # where the value's closing tag repeats it


@dataclass(frozen=True, slots=True)
class CallsLeft:
    """Another call of a list, or the closer."""


class Milestone(enum.Enum):
    START = enum.auto()  # of the run's own text
    COMMIT = enum.auto()  # what has been read can no longer be free text
    ARGUMENTS_END = enum.auto()
    CALL_END = enum.auto()


class End(enum.Enum):
    """The last part. It takes what is left of the token that reached it."""

    ANY = enum.auto()
    BLANKS = enum.auto()
    REASONING = enum.auto()  # the model has begun to reason instead, and still owes the parts after this one


Branch = Alternatives | EntriesLeft | EntryValue | CallsLeft
# Bytes stand for themselves, and a tool for the fact that its name has been read.
Part = bytes | Blanks | Value | Emit | Branch | Milestone | End | Tool
Parts = tuple[Part, ...]


class Cache(dict[Hashable, Any]):
    """It is emptied when full."""

    def get_or_build(self, key: Hashable, build: Callable[[], T]) -> T:
        if (value := self.get(key)) is None:
            if len(self) >= _CACHE_SIZE:
                self.clear()
            value = self[key] = build()
        return value


class Grammar:
    """What all the replies with these tools share.

    A run of calls begins with `opened`, which commits the model at the marker, or with `mentioned`, which does so
    only once a real tool's arguments are due. `unmarked` is the like for a call's own tag with no marker before it.
    """

    def __init__(self, toolset: Toolset, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        self.toolset = toolset
        self.vocabulary = vocabulary
        self.eos_ids = eos_ids
        self.syntax = syntax = toolset.syntax(vocabulary)
        self._cache = Cache()
        # What is compiled is never dropped.
        self._binding = functools.cache(functools.partial(Binding, vocabulary=vocabulary, eos_ids=eos_ids))
        self._strings_and_others = functools.cache(lambda schema: (schema.unquoted(), schema.without_strings()))
        self._contents_of = functools.cache(Schema.containers)
        chat = ChatFormat.of(vocabulary)
        # The control tokens that a value may mention.
        self.markers = {CONTROL + vocabulary.pieces[t] + CONTROL: t for t in vocabulary.special - chat.silent - eos_ids}
        names = {vocabulary.pieces[token].decode(errors="replace") for token in vocabulary.special}
        written = "".join([repr(syntax), *_CONTENT_TYPES, *chat.reply.controls.values()])
        used = sorted((name for name in names if name.strip() and name in written), key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, used)) or "(?!)")
        self._lexemes = re.compile(f"{self._controls.pattern}|{LEXEME.pattern}").findall

        self.is_harmony = _CHANNEL in syntax.middle and syntax.opener.encode().startswith(_RECIPIENT)
        self._header: Parts = (Alternatives(((), self.parts(_CHANNEL))),) if self.is_harmony else ()
        self.is_repeatable = toolset.parallel and syntax.between is not None
        self._arguments = {tool: self._arguments_of(tool) for tool in toolset.callable}
        calls = self._calls((), (CallsLeft(),))
        self._more = self._endings(calls)
        opener = self.parts(syntax.opener)
        if syntax.opener.startswith('{"'):
            opener = (b"{", Blanks(), *self.parts(_TYPE_MEMBER + syntax.opener[1:]))
        self.opened = self.mentioned = _run(*opener, self._calls((Milestone.COMMIT,), (CallsLeft(),)))
        self.unmarked: Parts = ()
        rest = syntax.opener.removeprefix(syntax.marker)
        trailer = syntax.trailer
        if self.is_harmony:  # the recipient may be a built-in tool, so its first word commits to nothing
            self.opened = _run(_RECIPIENT, syntax.opener.encode().removeprefix(_RECIPIENT), Milestone.COMMIT, calls)
        elif syntax.marker:
            gap = (Blanks(),) if rest.startswith(_FREE_BEFORE) else ()
            self.opened = _run(*self.parts(syntax.marker), Milestone.COMMIT, *gap, *self.parts(rest), calls)
        if syntax.marker and _CALL_TAG.match(rest):
            own, tag_end, trailer = syntax.closer.partition(">")
            ending = (*self._after_value(own + tag_end), Milestone.CALL_END, End.ANY)
            self.unmarked = _run(*self.parts(rest), self._calls((Milestone.COMMIT,), ending))
        self.trailer = (Blanks(), *_run(*self.parts(trailer), End.ANY)) if trailer else ()  # it may follow a run
        self.marker = self._marked(syntax.marker.strip())
        self.first_texts = {cast("bytes", run[1]) for run in (self.opened, self.mentioned, self.unmarked) if run}

    @functools.cached_property
    def any_call(self) -> re.Pattern[str] | None:
        """Finds a call's name, where that is past before the model is committed: a wrong one can only be reported."""
        opener = as_pattern(self.syntax.opener)
        middle = as_pattern(self.syntax.middle)
        bare = None if self.syntax.marker else re.compile(rf"(?m)^\s*{opener}([\w.-]+){middle}\s*(?:{{|\w+=)")
        return re.compile(_ANY_RECIPIENT) if self.is_harmony else bare

    def way_to_call(self, to_content: str, *, may_reason: bool) -> Parts:
        """From a place where `to_content` would lead to the answer, to the end of a call instead."""
        markers = ChatFormat.of(self.vocabulary).reply
        lead = to_content if self.syntax.follows_content else to_content.removesuffix(markers.content_opener)
        way = (*self.parts(lead.rstrip()), Blanks(), *self._header, *self.opened)
        if not (may_reason and markers.reasoning_opener):
            return way
        after = self.way_to_call(markers.reasoning_closer + markers.content_opener, may_reason=False)
        return (Alternatives((way, (Blanks(), *self.parts(markers.reasoning_opener.strip()), End.REASONING, *after))),)

    def parts(self, text: str) -> Parts:
        """A text of the template's, with all that models vary in it."""

        def build() -> Iterator[Part]:
            for at, piece in enumerate(_VARIABLE.split(text)):
                variants = _ARGUMENT_KEYS if piece in _ARGUMENT_KEYS else ("",)
                ways = (tuple(self._plain_parts(each)) for each in dict.fromkeys([piece, *variants]))
                yield from [Alternatives(tuple(ways))] if at % 2 else self._plain_parts(piece)

        return self._cache.get_or_build(text, lambda: tuple(build()))

    def ways(self, part: Branch) -> list[Parts]:
        """What may stand in the part's place."""
        if isinstance(part, Alternatives):
            return list(part.ways)
        if isinstance(part, CallsLeft):
            return self._more
        if isinstance(part, EntryValue):
            return self._cache.get_or_build(part, lambda: list(self._spellings(part)))
        return self._cache.get_or_build(part, lambda: self._next_entries(part))

    def shortest_ways(self, part: Branch) -> list[Parts]:
        """Those of `ways` that may end soonest. Any container can be written as JSON, which keeps the search finite."""
        if isinstance(part, EntriesLeft):
            contents = part.container.contents
            if isinstance(contents, Items):
                return self.ways(part)[-1:]
            key = next((key for key in contents.required if key not in part.keys), None)
            return [self._close(part) if key is None else self._member(part, key)]
        if isinstance(part, EntryValue):
            return [way for way in self.ways(part) if not any(isinstance(each, EntriesLeft) for each in way)]
        return self._more[:1] if isinstance(part, CallsLeft) else self.ways(part)

    def after_key(self, entries: EntriesLeft, key: str, schema: Schema) -> Parts:
        """A member's value and the members after it. `entries` are those from before its key."""
        container = entries.container
        name = b"," * entries.count + json.dumps(key).encode() + b":"
        is_repeated = KEY in container.notation.strings[0].after
        return (
            Emit(name),
            EntryValue(container, schema, key * is_repeated),
            EntriesLeft(container, 1, entries.keys | {key}),
        )

    def _endings(self, calls: Alternatives) -> list[Parts]:
        syntax = self.syntax
        vocabulary = self.vocabulary
        stops = (vocabulary.piece(token).decode(errors="replace") for token in self.eos_ids & vocabulary.special)
        closer = functools.reduce(lambda text, stop: text.partition(stop)[0], stops, syntax.closer).rstrip()
        end = End.ANY if closer and self.is_repeatable else End.BLANKS
        ways = [(*self._after_value(closer), Milestone.CALL_END, end)]
        if self.is_repeatable and not syntax.stands_alone:
            ways.append((*self._after_value(syntax.between or ""), Milestone.CALL_END, calls))
        return ways

    def _calls(self, commit: Parts, ending: Parts) -> Alternatives:
        return Alternatives(
            tuple(
                (tool.name.encode(), tool, *self._middle(tool), *commit, arguments, Milestone.ARGUMENTS_END, *ending)
                for tool, arguments in self._arguments.items()
            )
        )

    def _middle(self, tool: Tool) -> Parts:
        if not self.is_harmony:
            return self.parts(self.syntax.middle.replace(NAME, tool.name))
        content_type = Alternatives(tuple(map(self.parts, _CONTENT_TYPES)))
        return *self._header, Blanks(b" "), content_type, *self.parts(_MESSAGE)

    def _arguments_of(self, tool: Tool) -> Part:
        if (notation := self.syntax.parameters) is None:
            return Value(self._binding(tool.schema), "arguments")
        kinds = (Container(members, notation, self.syntax.closer) for members in members_of(tool))
        return Alternatives(tuple((Emit(b"{"), EntriesLeft(container), Emit(b"}")) for container in kinds))

    def _next_entries(self, entries: EntriesLeft) -> list[Parts]:
        """The way that closes the container is last."""
        container = entries.container
        count = entries.count
        contents = container.contents
        notation = container.notation
        ways: list[Parts] = []
        if isinstance(contents, Items):
            schema = contents.prefix[count] if count < len(contents.prefix) else contents.rest
            if schema and count != contents.most:
                # Past the schema's last bound, all counts have the same future.
                last = contents.most or max(contents.least, len(contents.prefix), 1)
                rest = EntriesLeft(container, min(count + 1, last))
                comma = Emit(b"," if count else b"")
                ways.append((*self._separator(entries), comma, EntryValue(container, schema), rest))
            return ways if count < contents.least else [*ways, self._close(entries)]
        ways += [self._member(entries, key) for key in contents.listed if key not in entries.keys]
        if contents.other:
            # A key begins with no punctuation, and holds nothing that would end it.
            stop = re.escape(notation.others[0].before[:1])
            pattern = rf"""[^\x00-"'(),:<=>\[\]{{}}\\/][^\x00-\x1f\\{stop}]{{0,{_LONGEST_KEY - 1}}}"""
            key = Value(self._binding(Schema.parse(re.compile(pattern))), "key", entries=entries)
            value = self.after_key(entries, _COSTLY_KEY, contents.other)
            ways.append((*self._separator(entries), *self.parts(notation.before_key), key, *value))
        return [*ways, self._close(entries)] if entries.keys.issuperset(contents.required) else ways

    def _member(self, entries: EntriesLeft, key: str) -> Parts:
        contents = entries.container.contents
        assert isinstance(contents, Members)
        before = (*self._separator(entries), *self.parts(entries.container.notation.before_key))
        return *before, *filter(None, [key.encode()]), *self.after_key(entries, key, contents.listed[key])

    def _separator(self, entries: EntriesLeft) -> Parts:
        separator = entries.container.notation.separator
        if not separator:
            return ()
        mark = separator.rstrip()
        return (*self.parts(mark), Blanks(separator.removeprefix(mark).encode())) if entries.count else (Blanks(),)

    def _close(self, entries: EntriesLeft) -> Parts:
        contents = entries.container.contents
        notation = entries.container.notation
        is_full = isinstance(contents, Items) and entries.count == contents.most
        comma = self.parts(notation.separator.strip()) if entries.count and not is_full else ()
        closer = self._after_value(notation.closer)
        return (Alternatives(((), comma)), *closer) if comma else closer

    def _spellings(self, entry: EntryValue) -> Iterator[Parts]:
        """A text that reads both as a string and as another value, such as `null`, is the other value."""
        notation = entry.container.notation
        strings, others = self._strings_and_others(entry.schema)
        is_python = notation.strings[0].is_quotes
        is_unmarked = notation.strings[0] in notation.others
        if is_python and strings and re.search(rb"[\\'\"]", strings.shortest[1:-1]):
            strings = None  # raw text would need escapes, and JSON's are exact
            others = entry.schema
        raw = [self._string(entry, self._binding(strings), each) for each in notation.strings] if strings else []
        if strings and is_unmarked and self.syntax.arrays and admits(self._binding(strings), b""):
            empty = notation.strings[0]  # with nothing between, it might also be an empty container
            yield *self.parts(empty.before), Emit(b'""'), *self.parts(empty.after.replace(KEY, entry.key))
        if others:
            binding = self._binding(others)
            value = Value(binding, "json", strings=self._binding(strings) if strings and is_unmarked else None)
            words = [(word, Emit(text, len(word))) for word, text in _PYTHON_WORDS.items() if admits(binding, text)]
            for wrapper in notation.others:
                yield from raw if wrapper.is_quotes else ()  # a number in quotes is a string, if it may be
                before = self.parts(wrapper.before)
                after = self._after_value(wrapper.after.replace(KEY, entry.key))
                yield *before, Alternatives(((value,), *words)), *after
                for container in self._containers(others, wrapper.after):
                    opener, closer = (b"[", b"]") if isinstance(container.contents, Items) else (b"{", b"}")
                    start = (*before, *self.parts(container.notation.opener), Emit(opener))
                    yield *start, EntriesLeft(container), *after, Emit(closer)
        yield from raw

    def _containers(self, schema: Schema, after: str) -> Iterator[Container]:
        is_used = self.syntax.objects or self.syntax.arrays
        for contents in self._contents_of(schema) if is_used else ():
            for notation in self.syntax.arrays if isinstance(contents, Items) else self.syntax.objects:
                yield Container(contents, notation, notation.closer or after)

    def _string(self, entry: EntryValue, binding: Binding, wrapper: Wrapper) -> Parts:
        notation = entry.container.notation
        lead = wrapper.before.rstrip()
        after = wrapper.after.replace(KEY, entry.key).lstrip()
        padding = wrapper.after[: len(wrapper.after) - len(wrapper.after.lstrip())]
        closer = self._marked("".join(after.split()))
        next_entry = notation.separator.strip() or notation.before_key or notation.strings[0].before
        following = [self._lexemes(text.strip()) for text in (next_entry, entry.container.ending) if text.strip()]
        if padding:  # the closer ends the string where it begins a line, so in mid-line it takes a whole tag more
            tags = ("".join(next_entry.split()), *(each for each in following[-1] if len(each) > 1))
            stops = [padding.encode() + closer, *(closer + self._marked(tag) for tag in tags)]
        else:
            starts = (self._marked(lexemes[0]) for lexemes in following)
            stops = [closer + (start if start.startswith(CONTROL) else start[:1]) for start in starts]
        # Nor may it begin as a guarded string does, such as one in CDATA.
        guards = (each.before.partition(wrapper.before)[2] for each in notation.strings)
        stops += [STRING_START + guard.encode() for guard in guards if guard]
        string = Value(binding, "string", Quoting(tuple(stops), padding.encode(), wrapper.is_quotes))
        blanks = wrapper.before.removeprefix(lead).encode()  # no Blanks, for more would belong to the string
        gap = [] if after[-1:].isspace() else [Blanks()]
        return *self.parts(lead), *filter(None, [blanks]), string, *self.parts(after), *gap

    def _after_value(self, text: str) -> Parts:
        parts = self.parts(text)
        return parts if not parts or isinstance(parts[0], Blanks) else (Blanks(), *parts)

    def _plain_parts(self, text: str) -> Iterator[Part]:
        lexemes = self._lexemes(text)
        pending = ""
        for before, lexeme, after in zip(["", *lexemes], lexemes, [*lexemes[1:], ""], strict=False):
            following: Part | None = None
            is_free = "\n" in lexeme or before.endswith(_FREE_AFTER) or after.startswith(_FREE_BEFORE)
            if lexeme in _HOLES:
                following = Value(self._binding(Schema.parse(_HOLES[lexeme])), "id")
            elif lexeme.isspace() and is_free:
                following = Blanks(lexeme.encode())
            else:
                pending += lexeme
                is_joint = lexeme.endswith(_FREE_AFTER) and after.startswith((*_FREE_BEFORE, '"', ","))
                following = Blanks() if is_joint and not (lexeme[-1] == ">" and after == '"') else None
            if following:
                yield from [self._marked(pending), following] if pending else [following]
                pending = ""
        if pending:
            yield self._marked(pending)

    def _marked(self, text: str) -> bytes:
        """The text as it is matched, with its control tokens set off."""
        marked = self._controls.sub(lambda found: f"\udcff{found[0]}\udcff", text)
        return marked.encode(errors="surrogateescape")


def admits(binding: Binding, text: bytes) -> bool:
    value = BoundValue(binding)
    return value.prefill(text) and value.complete


def _run(*parts: Part) -> Parts:
    """A run of calls, which is found by its first text."""
    return Milestone.START, *parts[isinstance(parts[0], Blanks) :]
