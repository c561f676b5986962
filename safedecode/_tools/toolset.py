"""The tools of one request, and which calls it allows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from safedecode._base.errors import PolicyError, SchemaError, SchemaWarning
from safedecode._base.forking import Shared
from safedecode._chat import ChatFormat
from safedecode._schema import KeyOrder
from safedecode._tools.definitions import Tool, read_tool
from safedecode._tools.syntax import CallSyntax, learn_syntax
from safedecode._vocabulary import Vocabulary

Choice = Literal["auto", "required", "none"]
_CHOICES: dict[object, Choice] = {"auto": "auto", "required": "required", "none": "none"}


@dataclass(frozen=True, eq=False)
class Toolset(Shared):
    tools: tuple[Tool, ...]
    callable: tuple[Tool, ...]  # all of them, or the one that `tool_choice` names
    choice: Choice
    parallel: bool

    @classmethod
    def parse(
        cls,
        specs: object,
        *,
        choice: object = None,
        parallel: object = None,
        strict: bool = False,
        key_order: KeyOrder | None = None,
    ) -> Self | None:
        """None if there are no tools. Arguments come in any order, unless `key_order` is given."""
        if not (specs is None or isinstance(specs, list | tuple)):
            raise SchemaError(f"tools must be a list of functions, Pydantic models or dicts, got {specs!r:.100}")
        if not (parallel is None or isinstance(parallel, bool)):
            raise PolicyError(f"parallel_tool_calls must be True or False, got {parallel!r:.100}")
        tools: dict[str, Tool] = {}
        for index, spec in enumerate(specs or ()):
            try:
                tool = read_tool(spec, strict=strict, key_order=key_order or "any")
            except SchemaError as error:
                raise SchemaError(f"tools[{index}]: {error}") from None
            if tools.setdefault(tool.name, tool) is not tool:
                raise SchemaError(f"tools[{index}]: two tools are named {tool.name!r}")
        kind, name = _read_choice("auto" if choice is None else choice)
        if kind == "required" and not tools:
            raise PolicyError(f"tool_choice={choice!r:.100} asks for a call, but there are no tools")
        if name is not None and name not in tools:
            raise PolicyError(
                f"tool_choice must be 'auto', 'required', 'none' or one of {list(tools)}, got {name!r:.100}"
            )
        every = tuple(tools.values())
        is_parallel = name is None if parallel is None else parallel  # to name a tool is to ask for one call
        return cls(every, every if name is None else (tools[name],), kind, is_parallel) if tools else None

    def for_template(self, vocabulary: Vocabulary) -> list[dict[str, Any]]:
        """The chat template's `tools`. Raises SchemaError if its calls cannot be bound."""
        if not self.syntax(vocabulary).shows_tools:
            message = "this chat template writes tool calls but does not show the tools: describe them in a message"
            warnings.warn(message, SchemaWarning, stacklevel=2)
        given = [tool.definition for tool in self.tools]
        if ChatFormat.of(vocabulary).render([{"role": "user", "content": "?"}], given) is not None:
            return given
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}  # some insist on these
        return [{**tool, "function": {**defaults, **tool["function"]}} for tool in given]

    def syntax(self, vocabulary: Vocabulary) -> CallSyntax:
        syntax = vocabulary.table(learn_syntax)
        for tool in self.callable if syntax.parameter else ():
            _ = tool.members
        return syntax


def _read_choice(choice: object) -> tuple[Choice, str | None]:
    if isinstance(choice, str):
        return (_CHOICES[choice], None) if choice in _CHOICES else ("required", choice)
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else getattr(choice, "__name__", None)
    if not isinstance(name, str):
        raise PolicyError(
            "tool_choice must be 'auto', 'required', 'none', a tool's name or "
            f'{{"type": "function", "function": {{"name": ...}}}}, got {choice!r:.100}'
        )
    return "required", name
