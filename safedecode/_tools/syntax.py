"""How a model writes tool calls, learnt by rendering probes with its own chat template.

Every format that can be bound has one plan, with the arguments as a JSON object or as one parameter after another:

    opener NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closer

For Hermes the opener is `<tool_call>\\n{"name": "`, the middle `", "arguments": ` and the closer `}\\n</tool_call>`.
A syntax is believed only if it foretells how the template renders other calls than those it was learnt from.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safedecode._base.errors import SchemaError
from safedecode._chat import ChatFormat
from safedecode._tools.messages import MessageShape, assistant_message
from safedecode._vocabulary import Vocabulary

# Holes in a syntax's texts.
NAME, ID, INDEX = "\0", "\1", "\2"
MARKER = re.compile(r'<[^<>\s"=]+>|\[/?[A-Z_]+\]')
LEXEME = re.compile(rf"{MARKER.pattern}|\s+|\w+|.")

Call = tuple[str, dict[str, Any]]

_FIRST, _SECOND, _KEY, _OTHER_KEY, _TEXT, _OTHER_TEXT = "zqalpha", "zqbeta", "zqk1", "zqk2", "zqv1", "zqv2"
_IDS = ("zqcallida", "zqcallidb")  # nine letters, as Mistral's templates demand
_STRINGS = {_KEY: _TEXT, _OTHER_KEY: _OTHER_TEXT}
_NON_STRINGS = (7, 7.5, True, None, [7], {"a": 7})
_TRIAL: tuple[Call, ...] = ((_SECOND, {_KEY: 'say "a"', _OTHER_KEY: [7, 8], "zqk3": 7}), (_FIRST, {_KEY: _TEXT}))
_INDEX = re.compile(r'(?<=[":])\d+(?=["<])')
_USER = {"role": "user", "content": "zquser"}
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A"}}, "required": [_KEY]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "B", "parameters": _PARAMETERS}}
    for name in (_FIRST, _SECOND)
]
# What templates that never render a call tell the model instead: an example, or a sentence.
_EXAMPLE = re.compile(rf'((?:{MARKER.pattern})\s*{{"name": )<[\w -]+>(, "\w+": )<[\w -]+>(}}\s*(?:{MARKER.pattern}))')
_LIST_ORDER = re.compile(rf"({MARKER.pattern}) followed by a JSON list")


class ParameterSyntax(NamedTuple):
    """The texts around one argument. A string is written raw, and any other value as JSON."""

    before_key: str
    before_string: str
    before_others: tuple[str, ...]  # several, where a format names the type
    after_value: str


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    opener: str
    middle: str
    closer: str
    between: str | None = None  # None where a turn has one call at most
    parameter: ParameterSyntax | None = None  # None where the arguments are one JSON object
    marker: str = ""  # the start of the opener that can only mean a call; empty for bare JSON
    follows_content: bool = False  # whether a call comes after the content's header, rather than in its place
    shows_tools: bool = True
    shape: MessageShape | None = None  # None where the template drops calls, so the content must hold them

    @property
    def stands_alone(self) -> bool:
        """Whether each call is whole in itself, rather than an item of a list."""
        between, closer, opener = map(_squeezed, (self.between or "", self.closer, self.opener))
        return between.startswith(closer) and between.removeprefix(closer).endswith(opener)

    def write(self, calls: Sequence[Call]) -> str:
        """The calls as the model would write them, with holes for their ids."""
        texts = (name + self.middle.replace(NAME, name) + self._arguments(arguments) for name, arguments in calls)
        return self.opener + (self.between or "").join(texts) + self.closer

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if self.parameter is None:
            return json.dumps(arguments, ensure_ascii=False)
        before_key, before_string, before_others, after = self.parameter
        values = (
            before_string + v if isinstance(v, str) else before_others[0] + json.dumps(v) for v in arguments.values()
        )
        return "".join(before_key + key + value + after for key, value in zip(arguments, values, strict=True))


def learn_syntax(vocabulary: Vocabulary) -> CallSyntax:
    """Raises SchemaError if the template knows no tools, or writes calls in a way that cannot be bound."""
    chat = ChatFormat.of(vocabulary)
    prompt = chat.render([_USER], _TOOLS, generation_prompt=True) or ""
    plain = chat.render([_USER, {"role": "assistant", "content": _TEXT}], _TOOLS) or ""
    example = ""
    for options in itertools.product((False, True), repeat=len(MessageShape._fields)):
        prober = _Prober(chat, plain, MessageShape(*options))
        if prober.shape.arguments_as_text and example and repr({_KEY: _TEXT}) not in example:
            continue  # the template has its own way to write a dict, and would only pass a text through
        example = example or prober.render([(_FIRST, {_KEY: _TEXT})])
        with contextlib.suppress(ValueError):
            return replace(prober.learn(), shows_tools=_FIRST in prompt)
    if example:
        shown = example.replace(_FIRST, "NAME").replace(_KEY, "KEY").replace(_TEXT, "VALUE")
        raise SchemaError(
            f"tools= cannot bind this chat template's calls, which look like {shown!r:.300}: "
            "a call must have an opener, a name, and then JSON or XML parameters"
        )
    if _FIRST not in prompt:
        raise SchemaError("tools= needs a chat template with tool support, and this tokenizer has none")
    return _instructed(prompt)


def _instructed(prompt: str) -> CallSyntax:
    if found := _EXAMPLE.search(prompt):
        opener, middle, closer = f'{found[1]}"', f'"{found[2]}', found[3]
        between = f"{closer}\n{opener}"
    elif found := _LIST_ORDER.search(prompt):
        opener, middle, between, closer = f'{found[1]}[{{"name": "', '", "arguments": ', '}, {"name": "', "}]"
    else:
        raise SchemaError("tools= cannot bind this chat template's calls: it shows the tools, but not how to call one")
    return CallSyntax(opener=opener, middle=middle, between=between, closer=closer, marker=_marker(opener))


@dataclass(frozen=True)
class _Prober:
    chat: ChatFormat
    plain: str  # a conversation in which the assistant only talks
    shape: MessageShape

    def learn(self) -> CallSyntax:
        """Raises ValueError if the calls do not follow the plan."""
        text = self.render([(_FIRST, _STRINGS), (_SECOND, _STRINGS)])
        is_parallel = _SECOND in text
        trial = _TRIAL[: 1 + is_parallel]
        text = text if is_parallel else self.render([(_FIRST, _STRINGS)])
        opener, text = text.split(_FIRST, 1)
        if not opener.strip():
            raise ValueError("nothing tells a call from an answer that begins with a tool's name")
        arguments = re.compile(r"\s*".join(map(re.escape, LEXEME.findall(_squeezed(json.dumps(_STRINGS))))))
        if arguments.search(text):
            parameter, (middle, *tails) = None, arguments.split(text)
        else:
            parameter, middle, tails = self._parameters(text)
        syntax = CallSyntax(
            opener=opener,
            middle=middle.replace(_FIRST, NAME),
            between=tails[0].partition(_SECOND)[0] if is_parallel else None,
            closer=self._without_turn_end(tails[-1], trial),
            parameter=parameter,
            marker=_marker(opener, self.plain.rpartition(_USER["content"])[2]),
            follows_content=self.chat.reply.content_opener in self._turn([(_FIRST, _STRINGS)]),
            shape=self.shape,
        )
        if not _comparable(self.render(trial), parameter).startswith(_comparable(syntax.write(trial), parameter)):
            raise ValueError("the syntax does not hold for other calls")
        return syntax

    def render(self, calls: Sequence[Call]) -> str:
        """What sets a turn with these calls apart from a plain one; empty if the template drops them."""
        turn, plain = LEXEME.findall(self._turn(calls)), LEXEME.findall(self.plain.rpartition(_USER["content"])[2])
        start, end = shared_length(turn, plain), len(turn) - shared_length(turn[::-1], plain[::-1])
        text = "".join(turn[start : end + "".join(turn[end - 1 : end]).isalnum()])  # a closer ends in no bare word
        if closer := self.chat.reply.reasoning_closer.strip():
            text = text.rpartition(closer)[2]
        text = _INDEX.sub(INDEX, re.sub("|".join(_IDS), ID, text))
        return text if calls[0][0] in text else ""

    def _message(self, calls: Sequence[Call]) -> dict[str, Any]:
        return assistant_message("", [(*call, id_) for call, id_ in zip(calls, _IDS, strict=False)], self.shape)

    def _turn(self, calls: Sequence[Call]) -> str:
        text = self.chat.probes().template.render([_USER, self._message(calls)], _TOOLS) or ""
        return text.rpartition(_USER["content"])[2]

    def _without_turn_end(self, closer: str, calls: Sequence[Call]) -> str:
        """Some templates end a turn of calls with a token of its own, for which any end of sequence will do."""
        usual = self.plain.rpartition(_TEXT)[2].strip()
        if usual and self._turn(calls).rstrip().endswith(usual):
            return closer.rstrip().removesuffix(usual)
        reply = self.chat.reply_of(self._message(calls), _TOOLS)
        ends = (found.start() for found in MARKER.finditer(closer) if reply and found[0] not in reply)
        return closer[: next(ends, None)]

    def _parameters(self, text: str) -> tuple[ParameterSyntax, str, list[str]]:
        """Also the middle, and the text after each call's arguments."""
        head, before_string, joint, _, tail, *second = re.split("|".join([*_STRINGS, *_STRINGS.values()]), text)
        lexemes = LEXEME.findall(joint)
        after_value = "".join(lexemes[: shared_length(lexemes, LEXEME.findall(tail))])
        if not MARKER.search(after_value):
            raise ValueError("nothing but punctuation ends a string")
        before_key, size = joint.removeprefix(after_value), len(LEXEME.findall(before_string))
        values = (self.render([(_FIRST, {_KEY: value})]).partition(_KEY)[2] for value in _NON_STRINGS)
        before_others = dict.fromkeys("".join(LEXEME.findall(value)[:size]) for value in values if value)
        parameter = ParameterSyntax(before_key, before_string, tuple(before_others), after_value)
        tails = [text.removeprefix(after_value) for text in (tail, *second[-1:])]
        return parameter, head.removesuffix(before_key), tails


def _marker(opener: str, plain: str = "") -> str:
    """The opener up to its first marker that no plain turn has. Where it has none, all of it, unless it is JSON."""
    heads = (opener[: found.end()] for found in MARKER.finditer(opener))
    return next((head for head in heads if head.strip() not in plain), "" if "{" in opener else opener)


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _comparable(text: str, parameter: ParameterSyntax | None) -> str:
    """Less whitespace, and the names of types."""
    befores = parameter.before_others if parameter else ()
    for before in befores:
        text = text.replace(before, befores[0])
    return _squeezed(text)
