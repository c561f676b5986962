"""Learns from a template by rendering short conversations whose every text is a known word: all else is its own."""

import itertools
import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

from safedecode._reading.markers import CONTROL, TAG
from .template import Message, MessageShape, Template

SYSTEM = "ProbeSystem"
ASKED = "ProbeAsked"
ANSWERED = "ProbeAnswered"
ASKED_AGAIN = "ProbeAgain"
THOUGHT = "ProbeThought"
VALUE = "ProbeValue"
RESULT = "ProbeResult"
TOOL = "probe_tool"
OTHER_TOOL = "probe_other"
KEY = "probe_a"
CALL_IDS = ("probecall", "probenext")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")

PlainCall = tuple[str, dict[str, Any]]  # a tool's name and its arguments

_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "Any."}}, "required": [KEY]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Probes.", "parameters": _PARAMETERS}}
    for name in (TOOL, OTHER_TOOL)
]
USER = {"role": "user", "content": ASKED}
ANSWER = {"role": "assistant", "content": ANSWERED}
_THINKING = {"reasoning_content": THOUGHT}
_THINKING_ON, _THINKING_OFF = ({"enable_thinking": on, "thinking": on} for on in (True, False))
_NAMES = re.compile(f"{TOOL}|{CALL_IDS[0]}")


class Probes:
    """What a template writes between the probes' words. Such a gap is None where either word is not rendered."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.shape = MessageShape()
        # A template for tool use may not render without tools.
        self._tools = None if template.render([USER]) else TOOLS
        self._learn_text_shape()
        self._learn_call_shape()
        plain = self.render([USER, ANSWER, {"role": "user", "content": ASKED_AGAIN}], generation_prompt=True)
        self.start_to_user = gap(plain.removeprefix(template.bos_token), "", ASKED)
        self.user_to_answer = gap(plain, ASKED, ANSWERED)
        self.answer_to_user = gap(plain, ANSWERED, ASKED_AGAIN)
        answered = self.render([USER, ANSWER])
        self.user_to_last_answer = gap(answered, ASKED, ANSWERED)
        self.after_answer = gap(answered, ANSWERED)
        self.after_user = gap(self.render([USER]), ASKED)
        prompts = (self.render([USER], generation_prompt=True, **way) for way in ({}, _THINKING_ON, _THINKING_OFF))
        self.generation_prompts = [text for text in (gap(prompt, ASKED) for prompt in prompts) if text]

        instructed = self.render([{"role": "system", "content": SYSTEM}, USER])
        self.start_to_system = gap(instructed.removeprefix(template.bos_token), "", SYSTEM)
        self.system_to_user = gap(instructed, SYSTEM, ASKED)
        # Many would copy any role into a header, though the model has never seen it.
        self.knows_developer = bool(re.search(r"""["']developer["']""", template.source))

        reasoned, reasoned_call = self._reasoned()
        self.user_to_thought = gap(reasoned or reasoned_call, ASKED, THOUGHT)
        self.thought_to_answer = gap(reasoned, THOUGHT, ANSWERED)
        self.thought_to_call = gap(reasoned_call, THOUGHT, TOOL)

        ran = self._ran()
        called = self.render([USER, self.calling()], tools=TOOLS)
        self.renders_calls = VALUE in called + ran  # some render only results, and leave calls to the content
        called = called if VALUE in called else ran.partition(RESULT)[0]
        self.user_to_call = gap(called, ASKED, TOOL) if self.renders_calls else None
        self.after_call = gap(called, VALUE)
        self.call_to_result = gap(ran, VALUE if VALUE in ran else ASKED, RESULT)
        self.after_result = gap(ran, RESULT)
        self.rendered = plain + instructed + reasoned + reasoned_call + ran + "".join(self.generation_prompts)

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Renders messages that are in the usual shape. Empty if the template refuses them."""
        adapted = [self.shape.adapt(message) for message in messages]
        return self.template.render(adapted, **{"tools": self._tools, **options}) or ""

    def calling(
        self, calls: Sequence[PlainCall] = ((TOOL, {KEY: VALUE}),), ids: Sequence[str] = CALL_IDS
    ) -> dict[str, Any]:
        entries = [
            tool_call(self.shape.call_id(ids[index], name, index), name, arguments)
            for index, (name, arguments) in enumerate(calls)
        ]
        return {"role": "assistant", "content": "", "tool_calls": entries}

    def _ran(self, id_: str = CALL_IDS[0], **fields: str) -> str:
        call: dict[str, Any] = {**self.calling(ids=[id_]), **fields}
        result = {"role": "tool", "content": RESULT, "name": TOOL, "tool_call_id": call["tool_calls"][0]["id"]}
        return self.render([USER, call, result], tools=TOOLS, generation_prompt=True)

    def _reasoned(self) -> tuple[str, str]:
        """An answer and a call, each after reasoning; empty where the template drops that."""
        answer = self.render([USER, ANSWER | _THINKING], **_THINKING_ON)
        call = self.render([USER, self.calling() | _THINKING], tools=TOOLS, **_THINKING_ON)
        return answer * _shows(answer, THOUGHT), call * _shows(call, THOUGHT)

    def _learn_text_shape(self) -> None:
        in_parts = self.render([{"role": "user", "content": [{"type": "text", "text": ASKED}]}])
        if _shows(in_parts, ASKED):
            self.shape = MessageShape(text_in_parts=ASKED not in self.render([USER]), part_separator="")
        for key in (*REASONING_KEYS, None):
            self.shape = self.shape._replace(reasoning_key=key)
            if any(self._reasoned()):
                return
        # It may show reasoning only under some option.
        named = (key for key in REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", self.template.source))
        self.shape = self.shape._replace(reasoning_key=next(named, REASONING_KEYS[0]))

    def _learn_call_shape(self) -> None:
        usual = self.shape
        for as_text, is_null in itertools.product((False, True), repeat=2):
            self.shape = usual._replace(arguments_as_text=as_text, null_content=is_null)
            ran = self._ran()
            if VALUE in ran and repr({KEY: VALUE}) not in ran:
                break
        else:
            self.shape = usual
            return
        if TOOL not in (gap(ran, ASKED, VALUE) or TOOL) or f"functions.{TOOL}:0" in ran:
            self.shape = self.shape._replace(ids="named")
        elif not self._ran("call_with_a_longer_id"):
            self.shape = self.shape._replace(ids="short")
        talked = self._ran(content=ANSWERED)
        if self.shape.null_content or VALUE not in talked or ANSWERED in (gap(talked, RESULT) or ""):
            self.shape = self.shape._replace(moves_preamble="always")
        elif not self._ran(content=ANSWERED, **_THINKING):
            self.shape = self.shape._replace(moves_preamble="after reasoning")


def tool_call(id_: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def gap(text: str, first: str, second: str | None = None) -> str | None:
    """What lies between two words of a text, or after one."""
    if first not in text:
        return None
    rest = text[text.index(first) + len(first) :]
    if second is None:
        return rest
    if second not in rest:
        return None
    return rest[: rest.index(second)]


def _shows(text: str, word: str) -> bool:
    """Whether the text has the word, and not in quotes, as from a template that prints a list of parts whole."""
    return word in text and not re.search(rf"""["']{word}["']""", text)


class Cutter:
    """Cuts a template's text where its tags and words begin. A tag is a control token's name, or has its shape."""

    def __init__(self, control_names: Iterable[str]) -> None:
        self._controls = frozenset(control_names)
        self.tag = re.compile("|".join([*map(re.escape, sorted(self._controls, key=len, reverse=True)), TAG.pattern]))
        self._units = re.compile(rf"{self.tag.pattern}|\w+|.", re.DOTALL).findall

    def common_start(self, one: str, other: str) -> str:
        return "".join(commonprefix([self._units(one), self._units(other)]))

    def common_end(self, one: str, other: str) -> str:
        return "".join(reversed(commonprefix([self._units(one)[::-1], self._units(other)[::-1]])))

    def distinct_start(self, text: str, others: Iterable[str | None]) -> str:
        """The shortest beginning that ends in a tag and is in none of `others`; "" if there is none."""
        return _first_new((text[: tag.end()] for tag in self.tag.finditer(text)), others)

    def distinct_end(self, text: str, others: Iterable[str | None]) -> str:
        """The shortest ending that begins with a tag and is in none of `others`; "" if there is none."""
        return _first_new([text[tag.start() :] for tag in self.tag.finditer(text)][::-1], others)

    def distinct_words(self, text: str, others: Iterable[str | None]) -> str:
        """The shortest beginning that ends in a tag or a word and is in none of `others`; "" if there is none."""
        units = self._units(text)
        ends = (at + 1 for at, unit in enumerate(units) if len(unit) > 1)
        return _first_new(("".join(units[:end]) for end in ends), others)

    def through_last_tag(self, text: str) -> str:
        return text[: max((tag.end() for tag in self.tag.finditer(text)), default=0)]

    def has_control(self, text: str) -> bool:
        return not self._controls.isdisjoint(self.tag.findall(text))

    def pattern(self, text: str) -> str:
        """A regular expression for a template's text in a real prompt, where names, ids and numbers differ.

        Tokenizers drop or add whitespace beside control tokens, so whitespace inside it may be any or none.
        """
        parts = []
        for unit in self._units(text):
            if unit in self._controls:
                parts.append(rf"{CONTROL}{re.escape(unit)}")
            elif unit.isspace():
                parts += [] if parts[-1:] == [r"\s*+"] else [r"\s*+"]
            else:
                parts += [" ?"] if parts and parts[-1].startswith(CONTROL) else []
                parts.append(r"\d+" if unit.isdigit() else _NAMES.sub(lambda _: r"[\w.:-]*", re.escape(unit)))
        return "".join(parts)


def _first_new(candidates: Iterable[str], others: Iterable[str | None]) -> str:
    known = [other for other in others if other]
    return next((text for text in candidates if not any(text.strip() in other for other in known)), "")
