"""A syntax and a set of tools, as parts."""

import functools
import re
from typing import cast

from safedecode._base.forking import Shared
from safedecode._chat import ChatFormat
from safedecode._schema import Binding, BoundValue, Schema
from safedecode._tools.definitions import Tool
from safedecode._tools.parts import (
    CONTROL,
    Alternatives,
    Blanks,
    End,
    Key,
    Milestone,
    Parameters,
    Part,
    Parts,
    Role,
    Value,
    Word,
)
from safedecode._tools.syntax import ID, INDEX, LEXEME, MARKER, NAME, ParameterSyntax
from safedecode._tools.toolset import Toolset
from safedecode._vocabulary import Vocabulary

_HOLES = {ID: re.compile(r"[A-Za-z0-9_-]{1,40}"), INDEX: re.compile(r"[0-9]{1,3}")}
_UNLISTED_KEY = re.compile(r"[A-Za-z0-9_.-]+")
_PYTHON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
_TYPE_MEMBER = '"type": "function", '  # models that write bare JSON often copy it from the tools' definitions
# That is optional, and so is an id: templates render the caller's, and the model itself often writes none.
_OPTIONAL = re.compile(rf'({_TYPE_MEMBER}|,\s*"\w+":\s*"{ID}"|\[[A-Z_]+\]{ID})')
# Whitespace is free where JSON has it so, and beside a marker.
_FREE_AFTER, _FREE_BEFORE = tuple("{[,:}]>"), tuple("{[]}<")
# Harmony takes the recipient before or after the channel; its template shows the first, and models write the second.
_CHANNEL, _MESSAGE, _CONTENT_TYPES = "<|channel|>commentary", "<|message|>", ("json", "<|constrain|>json", "")
_RECIPIENT = " to"  # in a header, nothing else begins so


class Grammar(Shared):
    """What all the replies with these tools share.

    A run of calls begins with `opened`, which commits the model at the marker, or with `mentioned`, which does
    so only once a real tool's arguments are due.
    """

    def __init__(self, toolset: Toolset, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        self.toolset, self.vocabulary, self.eos_ids = toolset, vocabulary, eos_ids
        self.syntax = syntax = toolset.syntax(vocabulary)
        self._values: dict[tuple[Tool, str | None], Parts] = {}
        self._texts: dict[str, Parts] = {}
        self.is_harmony = _CHANNEL in syntax.middle and syntax.opener.startswith(_RECIPIENT)
        self._header: Parts = (Alternatives(((), self.parts(_CHANNEL))),) if self.is_harmony else ()
        self.is_repeatable = toolset.parallel and syntax.between is not None
        names = self._names(())
        self._more = self._endings(names)
        opener = self.parts(syntax.opener)
        if syntax.opener.startswith('{"'):
            opener = (b"{", Blanks(), *self.parts(_TYPE_MEMBER + syntax.opener[1:]))
        self.opened = self.mentioned = _trimmed((*opener, self._names((Milestone.COMMIT,))))
        if marker := _RECIPIENT if self.is_harmony else syntax.marker:
            rest = syntax.opener.removeprefix(marker)
            gap = (Blanks(),) if rest.startswith(_FREE_BEFORE) else ()
            self.opened = _trimmed((*self.parts(marker), Milestone.COMMIT, *gap, *self.parts(rest), names))
        self.first_text = cast("bytes", self.opened[0])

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
        if text not in self._texts:
            pieces = (self._plain_parts(piece) for piece in _OPTIONAL.split(text))
            self._texts[text] = sum(((Alternatives(((), p)),) if n % 2 else p for n, p in enumerate(pieces)), ())
        return self._texts[text]

    def _marked(self, text: str) -> bytes:
        """The text as it is matched, with its control tokens set off."""
        data = text.encode()
        names = {name for token in self.vocabulary.special if (name := self.vocabulary.pieces[token]) in data and name}
        pattern = b"|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(pattern, lambda found: CONTROL + found[0] + CONTROL, data) if names else data

    def ways(self, part: Alternatives | Parameters | Milestone) -> list[Parts]:
        """What may stand in the part's place."""
        if isinstance(part, Alternatives):
            return list(part.ways)
        if not isinstance(part, Parameters):
            return self._more
        members = part.tool.members
        keys = [key for key in members.listed if key not in part.written]
        ways = [self._parameter(part, key) for key in [*keys, *([None] if members.other else [])]]
        return [*ways, ()] if part.written.issuperset(members.required) else ways

    def shortest_ways(self, part: Alternatives | Parameters | Milestone) -> list[Parts]:
        """Those of `ways` that may end soonest."""
        if isinstance(part, Parameters):
            key = next((key for key in part.tool.members.required if key not in part.written), None)
            return [() if key is None else self._parameter(part, key)]
        return self._more[:1] if part is Milestone.MORE else self.ways(part)

    def _endings(self, names: Alternatives) -> list[Parts]:
        syntax, vocabulary = self.syntax, self.vocabulary
        stops = (vocabulary.piece(token).decode(errors="replace") for token in self.eos_ids & vocabulary.special)
        closer = functools.reduce(lambda text, stop: text.partition(stop)[0], stops, syntax.closer).rstrip()
        ways = [(*self._tail(closer), Milestone.CALL_END, End.ANY if closer and self.is_repeatable else End.BLANKS)]
        if self.is_repeatable and not syntax.stands_alone:
            ways.append((*self._tail(syntax.between or ""), Milestone.CALL_END, names))
        return ways

    def _tail(self, text: str) -> Parts:
        parts = self.parts(text)
        return parts if not parts or isinstance(parts[0], Blanks) else (Blanks(), *parts)

    def _names(self, commit: Parts) -> Alternatives:
        def call(tool: Tool) -> Parts:
            arguments: Part = Parameters(tool) if self.syntax.parameter else self._value(tool.schema, "arguments")
            return (
                tool.name.encode(),
                tool,
                *self._middle(tool),
                *commit,
                arguments,
                Milestone.ARGUMENTS_END,
                Milestone.MORE,
            )

        return Alternatives(tuple(map(call, self.toolset.callable)))

    def _middle(self, tool: Tool) -> Parts:
        if not self.is_harmony:
            return self.parts(self.syntax.middle.replace(NAME, tool.name))
        return (
            *self._header,
            Blanks(b" "),
            Alternatives(tuple(map(self.parts, _CONTENT_TYPES))),
            *self.parts(_MESSAGE),
        )

    def _parameter(self, part: Parameters, key: str | None) -> Parts:
        tool = part.tool
        if (tool, key) not in self._values and (syntax := self.syntax.parameter):
            schema = tool.members.other if key is None else tool.members.listed[key]
            named = (self._pattern(_UNLISTED_KEY, "key"),) if key is None else (key.encode(), Key(key))
            values = Alternatives(tuple(self._spellings(schema, syntax)) if schema else ())
            self._values[tool, key] = (*self.parts(syntax.before_key), *named, values)
        return (*self._values[tool, key], part if key is None else Parameters(tool, part.written | {key}))

    def _spellings(self, schema: Schema, syntax: ParameterSyntax) -> list[Parts]:
        """A text that reads both as a string and as another value, such as `null`, is the other value."""
        ways: list[Parts] = []
        if others := schema.without_strings():
            value = self._value(others, "json")
            words = ((word, Word(json)) for word, json in _PYTHON_WORDS.items() if _admits(value, json))
            before = Alternatives(tuple(map(self.parts, syntax.before_others)))
            ways.append((before, Alternatives(((value,), *words)), *self._tail(syntax.after_value)))
        if strings := schema.unquoted():
            after, lead = syntax.after_value.lstrip(), syntax.before_string.rstrip()
            padding = syntax.after_value.removesuffix(after).encode()
            closer = self._marked(after[: found.end()] if (found := MARKER.search(after)) else after)
            string = Value(Binding(strings, self.vocabulary, self.eos_ids), "string", closer, padding)
            blanks = syntax.before_string.removeprefix(lead).encode()  # no Blanks, for more would belong to the string
            ways.append((*self.parts(lead), *([blanks] if blanks else []), string, *self.parts(after)))
        return ways

    def _plain_parts(self, text: str) -> Parts:
        parts: list[Part] = []
        lexemes, pending = LEXEME.findall(text), ""
        for before, lexeme, after in zip(["", *lexemes], lexemes, [*lexemes[1:], ""], strict=False):
            following: Part | None = None
            if lexeme in _HOLES:
                following = self._pattern(_HOLES[lexeme], "id")
            elif lexeme.isspace() and (
                "\n" in lexeme or before.endswith(_FREE_AFTER) or after.startswith(_FREE_BEFORE)
            ):
                following = Blanks(lexeme.encode())
            else:
                pending += lexeme
                is_joint = lexeme.endswith(_FREE_AFTER) and after.startswith((*_FREE_BEFORE, '"', ","))
                following = Blanks() if is_joint and not (lexeme[-1] == ">" and after == '"') else None
            if following:
                parts += [self._marked(pending), following] if pending else [following]
                pending = ""
        return (*parts, self._marked(pending)) if pending else tuple(parts)

    def _pattern(self, pattern: re.Pattern[str], role: Role) -> Value:
        return self._value(Schema.parse(pattern), role)

    def _value(self, schema: Schema, role: Role) -> Value:
        return Value(Binding(schema, self.vocabulary, self.eos_ids), role)


def _admits(value: Value, text: bytes) -> bool:
    bound = BoundValue(value.binding)
    return bound.prefill(text) and bound.complete


def _trimmed(parts: Parts) -> Parts:
    return parts[isinstance(parts[0], Blanks) :]
