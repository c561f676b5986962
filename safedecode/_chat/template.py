"""A chat template, rendered as transformers would and with no need of it, and the shape of message that it takes."""

import copy
import datetime
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import missing

Message = Mapping[str, Any]

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # only marks text for training
_MOST_UNDEFINED = 4
_SHORT_ID = 9
_END = "END-OF-THE-PREFILL"


class _MissingVariableError(jinja2.UndefinedError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class _Undefined(jinja2.Undefined):
    """Jinja's undefined value, whose error tells which variable the caller left out."""

    __slots__ = ()

    def __init__(
        self, hint: str | None = None, obj: Any = missing, name: str | None = None, exc: Any = jinja2.UndefinedError
    ) -> None:
        if name and obj is missing and hint is None:
            exc = functools.partial(_MissingVariableError, name)
        super().__init__(hint, obj, name, exc)


class Template:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self.source = source
        self.bos_token = variables.get("bos_token", "")
        self._variables = dict(variables)
        try:
            self._compiled: jinja2.Template | None = _compile(source)
        except jinja2.TemplateSyntaxError:  # the host reports it, if anyone uses the template
            self._compiled = None

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        generation_prompt: bool = False,
        **variables: Any,
    ) -> str | None:
        """None if the template refuses."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
        variables = {**self._variables, **given, **variables}
        for _ in range(_MOST_UNDEFINED):
            try:
                return self._compiled.render(variables) if self._compiled else None
            except _MissingVariableError as error:
                variables[error.name] = ""  # one that its callers are meant to supply
            except Exception:  # a template is a program, and may fail in any way
                break
        return None


def render_prompt(
    source: str, messages: Sequence[Message], continue_final_message: bool = False, **variables: Any
) -> str:
    """For a model to read, so with today's date and with errors. The template may change lists, so it gets copies."""
    if continue_final_message:
        last = messages[-1]["content"]
        marked = last + _END if isinstance(last, str) else [*last[:-1], {**last[-1], "text": last[-1]["text"] + _END}]
        messages = [*messages[:-1], {**messages[-1], "content": marked}]
    given = {"tools": None, "documents": None, "strftime_now": datetime.datetime.now().strftime, **variables}
    text = _compile(source).render(copy.deepcopy({**given, "messages": messages}))
    if continue_final_message and _END not in text:
        raise jinja2.TemplateError("it leaves the last message out, so that cannot be continued")
    return text.rpartition(_END)[0] if continue_final_message else text


@functools.lru_cache(maxsize=16)
def variables_of(source: str) -> frozenset[str]:
    """Returns the names that a template reads from its caller; none if it cannot be parsed."""
    try:
        return frozenset(jinja2.meta.find_undeclared_variables(parse_template(source)))
    except jinja2.TemplateSyntaxError:
        return frozenset()


def parse_template(source: str) -> jinja2.nodes.Template:
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, undefined=_Undefined, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    # A fixed day, so that two probes never differ by the clock.
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime(2000, 1, 1).strftime)
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    return environment.parse(plain)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    tree = parse_template(source)
    assert tree.environment
    return tree.environment.from_string(tree)


class MessageShape(NamedTuple):
    """Where a template wants something other than transformers' usual message."""

    text_in_parts: bool = False
    part_separator: str = "\n"  # between text parts; empty where the template would itself run them together
    reasoning_key: str | None = "reasoning_content"  # None where reasoning is a part of the content
    null_content: bool = False  # calls are rendered only if the content is None
    arguments_as_text: bool = False
    ids: Literal["any", "short", "named"] = "any"  # Mistral's have nine letters, and Kimi's are `functions.name:0`
    # When the text before a call must go with the reasoning, because the template fails on it or misplaces it.
    moves_preamble: Literal["never", "after reasoning", "always"] = "never"

    def adapt(self, message: Message) -> dict[str, Any]:
        """A message in the usual shape, as this template takes it."""
        adapted = dict(message)
        content = message["content"]
        reasoning = adapted.pop("reasoning_content", "")
        calls = message.get("tool_calls")
        moves = self.moves_preamble == "always" or (self.moves_preamble == "after reasoning" and reasoning)
        if calls and moves and isinstance(content, str):
            reasoning = "\n\n".join(filter(None, [reasoning, content]))
            content = ""
        if isinstance(content, str) and (self.text_in_parts or (reasoning and not self.reasoning_key)):
            content = [{"type": "text", "text": content}]
        if reasoning and self.reasoning_key:
            adapted[self.reasoning_key] = reasoning
        elif reasoning:
            content = [{"type": "thinking", "thinking": reasoning}, *content]
        if calls and self.arguments_as_text:
            adapted["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": _to_json(call["function"]["arguments"])}}
                for call in calls
            ]
        return adapted | {"content": None if calls and self.null_content else content}

    def call_id(self, given: str, name: str, index: int) -> str:
        """The id of a conversation's `index`-th call: the given one, if the template takes that."""
        if self.ids == "named":
            return f"functions.{name}:{index}"
        if given and (self.ids == "any" or (len(given) == _SHORT_ID and given.isalnum())):
            return given
        return short_id(given or str(index))


def short_id(seed: str) -> str:
    return hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:_SHORT_ID]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
