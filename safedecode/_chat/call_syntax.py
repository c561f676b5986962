"""How a model writes tool calls, learnt by rendering probes with its own chat template.

Every format that can be bound has one plan, with the arguments as a JSON object or in a `Notation` of its own:

    opener NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closer

For Hermes the opener is `<tool_call>\\n{"name": "`, the middle `", "arguments": ` and the closer `}\\n</tool_call>`.
A syntax is believed only if it predicts how the template renders other calls than those it was learnt from.
"""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, NamedTuple

from safedecode._base import SchemaError
from safedecode._reading.markers import ReplyFormat
from . import probes
from .probes import ANSWER, ANSWERED, ASKED, OTHER_TOOL, TOOL, TOOLS, USER, VALUE, Cutter, PlainCall, Probes
from .template import Message

# Holes in a syntax's texts.
NAME = "\0"
ID = "\1"
INDEX = "\2"
KEY = "\3"
MARKER = re.compile(r'<[^<>\s"=]+>|<\|"\|>|\[/?[A-Z_]+\]')
LEXEME = re.compile(rf"{MARKER.pattern}|\s+|\w+|.")

_KEYS = (probes.KEY, "probe_b")
_STRINGS = dict.fromkeys(_KEYS, VALUE)
_NUMBER = 70707
_NON_STRINGS = (7.5, True, None, [7], {"a": 7})
_TRIAL: tuple[PlainCall, ...] = (
    (OTHER_TOOL, {_KEYS[0]: 'say "a"', _KEYS[1]: [7, 8], "z": 7777}),
    (TOOL, {_KEYS[0]: VALUE}),
)
_INDEX = re.compile(r'(?<=[":])\d{1,3}(?=["<])')
_ID_CONTEXT = 9  # characters that tell an id from an argument, or from a number in a result
# What templates that never render a call tell the model instead: an example, or a sentence.
_EXAMPLE = re.compile(rf'((?:{MARKER.pattern})\s*{{"name": )<[\w -]+>(, "\w+": )<[\w -]+>(}}\s*(?:{MARKER.pattern}))')
_LIST_ORDER = re.compile(rf"({MARKER.pattern}) followed by a JSON list")
_PYTHON_EXAMPLE = re.compile(r"\[\w+\(\w+=")
_LFM_TOOLS = "List of tools: "  # these models know how to call with no instruction


class Wrapper(NamedTuple):
    """The texts around a value, from the end of its key on."""

    before: str = ""
    after: str = ""

    @property
    def is_quotes(self) -> bool:
        """Whether they are Python's, in which a backslash escapes."""
        return self.after in ("'", '"')


@dataclass(frozen=True)
class Notation:
    """How an object or an array is written, where that is not JSON. Of several wrappers, the first is the usual one.

    opener (before_key KEY before VALUE after (separator before_key KEY before VALUE after)*)? closer
    """

    strings: tuple[Wrapper, ...]
    others: tuple[Wrapper, ...]
    before_key: str = ""
    separator: str = ""
    opener: str = ""
    closer: str = ""


def _python(after_key: str, **texts: str) -> Notation:
    strings = tuple(Wrapper(after_key + quote, quote) for quote in "\"'")
    return Notation(strings, (Wrapper(after_key),), separator=", ", **texts)


_PYTHON_ARGUMENTS = _python("=")
_PYTHON_LISTS = (_python("", opener="[", closer="]"),)
_PYTHON_DICTS = tuple(_python(f"{quote}: ", before_key=quote, opener="{", closer="}") for quote in "'\"")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    opener: str
    middle: str
    closer: str
    trailer: str = ""  # a tag that follows only the last of several whole calls, and ends the turn
    between: str | None = None  # None where a turn has one call at most
    parameters: Notation | None = None  # None where the arguments are one JSON object
    objects: tuple[Notation, ...] = ()  # how a parameter's value may be written, besides JSON
    arrays: tuple[Notation, ...] = ()
    marker: str = ""  # the start of the opener that can only mean a call; empty for a bare call
    follows_content: bool = False  # whether a call comes after the content's header, rather than in its place
    shows_tools: bool = True

    @property
    def stands_alone(self) -> bool:
        """Whether each call is whole in itself, rather than an item of a list."""
        between, closer, opener = map(_squeezed, (self.between or "", self.closer, self.opener))
        return between.startswith(closer) and between.removeprefix(closer).endswith(opener)

    def write(self, calls: Sequence[PlainCall]) -> str:
        """The calls as the model would write them, with holes for their ids."""
        texts = (name + self.middle.replace(NAME, name) + self._write(data, self.parameters) for name, data in calls)
        return self.opener + (self.between or "").join(texts) + self.closer

    def read(self, text: str) -> list[str]:
        """Each call in a turn's text, in a form that two calls share only if they have the same name and arguments."""
        openers = (self.between or self.opener, self.opener, self.opener.removeprefix(self.marker) or self.opener)
        leads = "|".join(map(as_pattern, openers))
        _, *found = re.split(rf'(?:{leads})\s*([^\s"<>\[\](){{}}]+){as_pattern(self.middle)}', text)
        calls = zip(found[::2], found[1::2], strict=True)
        return [f"{name} {self._plain_arguments(rest)}" for name, rest in calls] or [text.strip()]

    def without_ids(self, calls: str, result: str) -> str:
        """A result, less the id by which the template ties it to one of the calls."""
        for text in (self.opener, self.middle, "}" + self.closer):
            for hole in re.finditer(f"[{ID}{INDEX}]", text):
                lead = re.escape(text[: hole.start()][-_ID_CONTEXT:])
                end = re.escape(text[hole.end() :][:2])
                for id_ in re.finditer(rf"(?<={lead})[\w-]+(?={end})", calls):
                    result = result.replace(calls[max(min(id_.start(), id_.end() - _ID_CONTEXT), 0) : id_.end()], "")
        return result

    def value_borders(self) -> tuple[re.Pattern[str], re.Pattern[str]] | None:
        """Where arguments stand between tags: how a text ends as a value begins, and as the last one has ended."""
        notation = self.parameters
        if notation is None or notation.strings[0].is_quotes:
            return None
        befores = "|".join(as_pattern(each.before) for each in notation.strings + notation.others if ">" in each.before)
        after = notation.strings[0].after
        closers = "|".join(map(re.escape, MARKER.findall(self.closer)))
        end = as_pattern(after) + (rf"\s*(?:{closers})" if notation.others[0].after else "")
        return re.compile(rf"{as_pattern(notation.before_key + KEY)}(?:{befores})\Z"), re.compile(rf"{end}\Z")

    def _write(self, value: Any, notation: Notation | None) -> str:
        if notation is None:
            return json.dumps(value, ensure_ascii=False)
        entries = []
        for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            wrapper = (notation.strings if isinstance(item, str) else notation.others)[0]
            text = item if isinstance(item, str) else self._write(item, self._nested_notation(item))
            if wrapper.is_quotes and isinstance(item, str):
                text = json.dumps(item, ensure_ascii=False)[1:-1]
            elif notation.strings[0].is_quotes and (item is None or isinstance(item, bool)):
                text = repr(item)
            entries.append(notation.before_key + key + wrapper.before + text + wrapper.after.replace(KEY, key))
        return notation.opener + notation.separator.join(entries) + notation.closer

    def _nested_notation(self, value: Any) -> Notation | None:
        """The notation for an object or array inside another. None stands for JSON."""
        if isinstance(value, dict):
            return next(iter(self.objects), None)
        if isinstance(value, list):
            return next(iter(self.arrays), None)
        return None

    def _plain_arguments(self, text: str) -> str:
        """A call's arguments in a form that ignores their order. `text` goes on past them, as far as the next call."""
        if self.parameters is None:
            with contextlib.suppress(ValueError, RecursionError):
                return json.dumps(json.JSONDecoder().raw_decode(text.lstrip())[0], sort_keys=True)
            return text.strip()
        before_key = self.parameters.before_key
        strings = self.parameters.strings[0]
        entries = re.split(rf"{as_pattern(before_key)}(?<![\w/])(?=[\w.-]+{as_pattern(strings.before[:1])})", text)
        closing = {*LEXEME.findall(self.closer + (self.between or "") + strings.after + self.parameters.separator)}

        def trimmed(entry: str) -> str:
            lexemes = LEXEME.findall(entry)
            while lexemes and (lexemes[-1] in closing or lexemes[-1].isspace() or MARKER.fullmatch(lexemes[-1])):
                lexemes.pop()
            return "".join(lexemes)

        return "\n".join(sorted(map(trimmed, entries)))


HERMES = CallSyntax(
    opener='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closer="}\n</tool_call>",
    marker="<tool_call>",
)


class SyntaxLearner:
    """`reply_of` gives what the model itself would write for a message."""

    def __init__(
        self, probed: Probes, cutter: Cutter, reply: ReplyFormat, reply_of: Callable[[Message], str | None]
    ) -> None:
        self._probes = probed
        self._cutter = cutter
        self._reply = reply
        self._reply_of = reply_of
        self._plain = self._turn(ANSWER)

    def learn(self) -> CallSyntax:
        """Learns how the template writes calls.

        Raises SchemaError if the template knows no tools, or writes calls in a way that cannot be bound.
        """
        prompt = self._probes.render([USER], tools=TOOLS, generation_prompt=True)
        if example := self._render([(TOOL, {_KEYS[0]: VALUE})]):
            with contextlib.suppress(ValueError):
                return replace(self._from_calls(), shows_tools=TOOL in prompt)
            shown = example.replace(TOOL, "NAME").replace(_KEYS[0], "KEY").replace(VALUE, "VALUE")
            raise SchemaError(
                f"tools= cannot bind this chat template's calls, which look like {shown!r:.300}: "
                "a call must have an opener, a name, and then its arguments"
            )
        if TOOL not in prompt:
            raise SchemaError("tools= needs a chat template with tool support, and this tokenizer has none")
        return self._from_instructions(prompt)

    def _from_instructions(self, prompt: str) -> CallSyntax:
        if found := _EXAMPLE.search(prompt):
            opener = f'{found[1]}"'
            closer = found[3]
            syntax = CallSyntax(opener=opener, middle=f'"{found[2]}', between=f"{closer}\n{opener}", closer=closer)
        elif found := _LIST_ORDER.search(prompt):
            syntax = replace(HERMES, opener=f'{found[1]}[{{"name": "', between='}, {"name": "', closer="}]")
        elif _LFM_TOOLS in prompt or _PYTHON_EXAMPLE.search(prompt):
            start, end = ("<|tool_call_start|>", "<|tool_call_end|>") if _LFM_TOOLS in prompt else ("", "")
            syntax = _as_python(CallSyntax(opener=f"{start}[", middle="(", between="), ", closer=f")]{end}"))
        else:
            raise SchemaError(
                "tools= cannot bind this chat template's calls: it shows the tools, but not how to call one"
            )
        return replace(syntax, marker=self._marker(syntax.opener))

    def _from_calls(self) -> CallSyntax:
        """Learns the syntax from calls that the template renders. Raises ValueError if they do not follow the plan."""
        opener, text = self._render([(TOOL, _STRINGS)]).split(TOOL, 1)
        if not opener.strip():
            raise ValueError("nothing tells a call from an answer that begins with a tool's name")
        as_json = re.compile(r"\s*".join(map(re.escape, LEXEME.findall(_squeezed(json.dumps(_STRINGS))))))
        is_json = bool(as_json.search(text))
        parameters = None if is_json else self._notation(lambda value: self._arguments(dict.fromkeys(_KEYS, value)))
        middle = parameters.opener if parameters else as_json.split(text)[0]

        def after_arguments(call: str) -> str:
            if parameters is None:
                return as_json.split(call)[-1]
            return call.rpartition(VALUE)[2].removeprefix(parameters.strings[0].after.replace(KEY, _KEYS[1]))

        first, is_parallel, second = self._render([(TOOL, _STRINGS), (OTHER_TOOL, _STRINGS)]).partition(OTHER_TOOL)
        between = after_arguments(first)
        tail = after_arguments(second or text)
        trial = _TRIAL if is_parallel else _TRIAL[:1]
        closer = self._without_turn_end(tail, trial)
        shorter = closer.removesuffix("".join(LEXEME.findall(closer)[-1:]))
        is_trailer = MARKER.search(shorter) and between == shorter + opener
        syntax = CallSyntax(
            opener=opener,
            middle=middle.replace(TOOL, NAME),
            between=between if is_parallel else None,
            closer=shorter if is_trailer else closer,
            trailer=closer.removeprefix(shorter) if is_trailer else "",
            parameters=parameters and replace(parameters, opener="", closer=""),
            marker=self._marker(opener),
            follows_content=self._reply.content_opener in self._turn(self._probes.calling()),
        )
        syntax = _as_python(syntax) if middle.endswith("(") else self._with_nested_values(syntax)
        if not _comparable(self._render(trial), syntax).startswith(_comparable(syntax.write(trial), syntax)):
            raise ValueError("the syntax does not hold for other calls")
        return syntax

    def _notation(self, render: Callable[[object], str]) -> Notation:
        """Learns a container's notation. `render` writes one with two entries of a given value, and holes for keys."""
        cutter = self._cutter
        head, joint, tail = render(VALUE).split(VALUE)
        after = cutter.common_start(joint, tail)
        start = cutter.common_end(head, joint.removeprefix(after))
        opener = head.removesuffix(start)
        separator = joint.removeprefix(after).removesuffix(start)
        closer = tail.removeprefix(after)
        (before_key, _, before) = start.rpartition(KEY)
        if not (cutter.tag.search(after) or after[:1] in ("'", '"')):
            raise ValueError("nothing but punctuation ends a string")

        def wrapper(value: object, written: str) -> Wrapper:
            first, _, last = render(value).removeprefix(opener).removesuffix(closer).split(written)
            return Wrapper(first.rpartition(KEY)[2], last)

        strings = [Wrapper(before, after)]
        others = [wrapper(_NUMBER, str(_NUMBER))]
        with contextlib.suppress(ValueError):
            strings.append(wrapper(f"{VALUE}<&\n{VALUE}", f"{VALUE}<&\n{VALUE}"))  # it may be guarded, as by CDATA
        if others[0].before != before and others[0].after == after:  # the format names each type
            size = len(LEXEME.findall(before))
            typed = (LEXEME.findall(render(value).partition(KEY)[2])[:size] for value in _NON_STRINGS)
            others += [Wrapper("".join(lexemes), after) for lexemes in typed if lexemes]
        return Notation(_distinct(strings), _distinct(others), before_key, separator, opener, closer)

    def _with_nested_values(self, syntax: CallSyntax) -> CallSyntax:
        if (parameters := syntax.parameters) is None:
            return syntax

        def written(value: object) -> str:
            before = parameters.others[0].before
            ending = self._arguments({_KEYS[0]: _NUMBER}).partition(str(_NUMBER))[2]
            return self._arguments({_KEYS[0]: value}).partition(KEY)[2].removeprefix(before).removesuffix(ending)

        def notations(make: Callable[[object], object], python: tuple[Notation, ...]) -> tuple[Notation, ...]:
            text = self._render([(TOOL, {_KEYS[0]: make(VALUE)})])
            if repr(make(VALUE)) in text:
                return python
            return () if f'"{VALUE}"' in text else (self._notation(lambda value: written(make(value))),)

        objects = notations(lambda value: dict.fromkeys(_KEYS, value), _PYTHON_DICTS)
        return replace(syntax, objects=objects, arrays=notations(lambda value: [value, value], _PYTHON_LISTS))

    def _arguments(self, arguments: dict[str, Any]) -> str:
        """A call from the end of its name on, with a hole for each key."""
        return re.sub("|".join(_KEYS), KEY, self._render([(TOOL, arguments)]).partition(TOOL)[2])

    def _render(self, calls: Sequence[PlainCall]) -> str:
        """What sets a turn with these calls apart from a plain one; empty if the template drops them."""
        turn = LEXEME.findall(self._turn(self._probes.calling(calls)))
        plain = LEXEME.findall(self._plain)
        start = len(commonprefix([turn, plain]))
        end = len(turn) - len(commonprefix([turn[::-1], plain[::-1]]))
        text = "".join(turn[start : end + "".join(turn[end - 1 : end]).isalnum()])  # a closer ends in no bare word
        if closer := self._reply.reasoning_closer.strip():
            text = text.rpartition(closer)[2]
        text = _INDEX.sub(INDEX, re.sub("|".join(probes.CALL_IDS), ID, text))
        return text if calls[0][0] in text else ""

    def _turn(self, message: Message) -> str:
        return self._probes.render([USER, message], tools=TOOLS).rpartition(ASKED)[2]

    def _without_turn_end(self, closer: str, calls: Sequence[PlainCall]) -> str:
        """The closer of calls, less the end of the turn.

        Some templates end a turn of calls with a token of its own, for which any end of sequence will do.
        """
        usual = self._plain.rpartition(ANSWERED)[2].strip()
        message = self._probes.calling(calls)
        if usual and self._turn(message).rstrip().endswith(usual):
            return closer.rstrip().removesuffix(usual)
        reply = self._reply_of(message)
        ends = (found.start() for found in MARKER.finditer(closer) if reply and found[0] not in reply)
        return closer[: next(ends, None)]

    def _marker(self, opener: str) -> str:
        """The opener up to its first tag that no plain turn has. With none it is all of it, unless it is bare."""
        heads = (opener[: tag.end()] for tag in self._cutter.tag.finditer(opener) if "=" not in tag[0])
        is_bare = "{" in opener or opener.strip() == "["
        return next((head for head in heads if head.strip() not in self._plain), "" if is_bare else opener)


def _as_python(syntax: CallSyntax) -> CallSyntax:
    """The syntax with Python's notation for arguments, dicts and lists.

    Models write any Python literal, whichever their template shows. Some templates put even numbers in quotes.
    """
    quoted = tuple(each for each in syntax.parameters.others if each.is_quotes) if syntax.parameters else ()
    parameters = replace(_PYTHON_ARGUMENTS, others=_PYTHON_ARGUMENTS.others + quoted)
    return replace(syntax, parameters=parameters, objects=_PYTHON_DICTS, arrays=_PYTHON_LISTS)


def as_pattern(text: str) -> str:
    """A regular expression for a syntax's text, with any whitespace and anything in its holes."""
    holes = {NAME: r'[^\s"<>]+', KEY: r'[^\s"<>/]+', ID: r"[\w-]*", INDEX: r"\d+"}
    pattern = r"\s*".join(re.escape(lexeme) for lexeme in LEXEME.findall(text) if not lexeme.isspace())
    return re.sub(f"[{NAME}-{KEY}]", lambda hole: holes[hole[0]], pattern)


def _distinct(wrappers: list[Wrapper]) -> tuple[Wrapper, ...]:
    return tuple(dict.fromkeys(wrappers))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _comparable(text: str, syntax: CallSyntax) -> str:
    """The text of calls less what may differ: whitespace, the names of types, and what is free in Python."""
    if parameters := syntax.parameters:
        for wrapper in parameters.others:
            text = text.replace(wrapper.before, parameters.others[0].before)
        text = re.sub(r"""["'\\,]""", "", text) if parameters.strings[0].is_quotes else text
    return _squeezed(text)
