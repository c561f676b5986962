"""Renders conversations with a chat template, as transformers would, and with no need of it."""

import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

Message = Mapping[str, Any]

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # only marks text for training
_UNDEFINED = re.compile(r"'(\w+)' is undefined")
_MOST_UNDEFINED = 4


class Template:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self.source = source
        self.bos_token = variables.get("bos_token", "")
        self._variables = dict(variables)
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = _to_json
        # A fixed day, so that two probes never differ by the clock.
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime(2000, 1, 1).strftime)
        plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._compiled: jinja2.Template | None = environment.from_string(plain)
        except jinja2.TemplateSyntaxError:  # the host reports it, if anyone uses the template
            self._compiled = None

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        generation_prompt: bool = False,
        *,
        adapt: bool = True,
        **variables: Any,
    ) -> str | None:
        """None if the template refuses. Content is tried in parts too, and with `adapt` arguments as a JSON string."""
        variables = {**self._variables, "tools": tools, "add_generation_prompt": generation_prompt, **variables}
        said = next((message["content"] for message in messages if message["role"] == "user"), "")
        for shaped in _shapes(messages, adapt):
            text = self._attempt({**variables, "messages": shaped})
            if text is not None and (not isinstance(said, str) or said.strip() in text):
                return text
        return None

    def _attempt(self, variables: dict[str, Any]) -> str | None:
        for _ in range(_MOST_UNDEFINED):
            try:
                return self._compiled.render(variables) if self._compiled else None
            except Exception as error:  # a template is a program, and may fail in any way
                name = _UNDEFINED.fullmatch(str(error))
                if name is None:
                    break
                variables[name[1]] = ""  # one that its callers are meant to supply
        return None


def _shapes(messages: Sequence[Message], adapt: bool) -> Iterator[list[Message]]:
    yield list(messages)
    if adapt and any(message.get("tool_calls") for message in messages):
        yield [{**message, **_with_arguments_as_text(message)} for message in messages]
    yield [{**message, **_with_content_in_parts(message)} for message in messages]


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": _to_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {"tool_calls": calls} if calls else {}


def _with_content_in_parts(message: Message) -> Message:
    content = message.get("content")
    return {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else {}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
