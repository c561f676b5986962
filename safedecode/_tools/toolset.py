"""The tools of one request, read from functions, Pydantic models or OpenAI-style dicts, and which calls it allows."""

import functools
import inspect
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeGuard

from safedecode._base import PolicyError, SchemaError, SchemaWarning
from safedecode._chat import ChatFormat
from safedecode._chat.call_syntax import CallSyntax
from safedecode._schema import Schema
from safedecode._schema.compile.shapes import KeyOrder
from safedecode._schema.schema import Members
from safedecode._schema.specs import as_json, summary_of, underlying, without_bound_values
from safedecode._vocabulary import Vocabulary

Choice = Literal["auto", "required", "none"]

_CHOICES: dict[object, Choice] = {"auto": "auto", "required": "required", "none": "none"}
_KEPT_TOOLS = 2048  # an agent sends all its tools again with every request
# No format escapes a name, so it cannot hold what would end it.
_is_name = re.compile(r'[^\s"\\<>\[\]{}]{1,128}').fullmatch
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # as OpenAI, Anthropic and MCP call them
_PLAIN_OBJECT_KEYS = frozenset(["type", "properties", "required", "title", "description", "$schema", "$defs"])


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    schema: Schema
    definition: dict[str, Any]  # what the chat template is shown
    is_function: bool = False  # its arguments are converted to the annotated types


@functools.lru_cache(maxsize=_KEPT_TOOLS)
def members_of(tool: Tool) -> list[Members]:
    """For the formats that write arguments one by one: each kind of object that they may form."""
    if not (kinds := [each for each in tool.schema.containers() if isinstance(each, Members)]):
        raise SchemaError(
            f"this chat template writes each argument on its own, so the parameters of {tool.name!r} cannot be "
            "bound: they must be listed as properties, not as whole values"
        )
    return kinds


@dataclass(frozen=True)
class Toolset:
    """Two requests with the same tools have equal toolsets, and so share a grammar."""

    tools: tuple[Tool, ...]
    callable: tuple[Tool, ...]  # all of them, or those that `tool_choice` names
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
                tool = _read_tool(spec, strict, key_order or "any")
            except SchemaError as error:
                raise SchemaError(f"tools[{index}]: {error}") from None
            if tool.name in tools:
                raise SchemaError(f"tools[{index}]: two tools are named {tool.name!r}")
            tools[tool.name] = tool
        kind, names = _read_choice("auto" if choice is None else choice)
        if kind == "required" and (not tools or names == []):
            raise PolicyError(f"tool_choice={choice!r:.100} asks for a call, but there are no tools")
        if unknown := [name for name in names or () if name not in tools]:
            raise PolicyError(
                f"tool_choice must be 'auto', 'required', 'none' or one of {list(tools)}, got {unknown[0]!r:.100}"
            )
        allowed = tuple(tool for name, tool in tools.items() if names is None or name in names)
        if parallel is None:  # to name a tool is to ask for one call
            parallel = names is None or _is_allowed_tools(choice)
        return cls(tuple(tools.values()), allowed, kind, parallel) if tools else None

    def for_template(self, vocabulary: Vocabulary) -> list[dict[str, Any]]:
        """The chat template's `tools`. Raises SchemaError if its calls cannot be bound."""
        if not self.syntax(vocabulary).shows_tools:
            message = "this chat template writes tool calls but does not show the tools: describe them in a message"
            warnings.warn(message, SchemaWarning, stacklevel=2)
        given = [tool.definition for tool in self.tools]
        if ChatFormat.of(vocabulary).render([{"role": "user", "content": "?"}], given) is not None:
            return given
        return [{**tool, "function": _with_every_field(tool["function"])} for tool in given]

    def syntax(self, vocabulary: Vocabulary) -> CallSyntax:
        syntax = ChatFormat.of(vocabulary).require_call_syntax()
        for tool in self.callable if syntax.parameters else ():
            members_of(tool)
        return syntax


def _read_choice(choice: object) -> tuple[Choice, list[str] | None]:
    """Also the names of the tools that may be called, unless all may."""
    if isinstance(choice, str) and choice in _CHOICES:
        return _CHOICES[choice], None
    if not _is_allowed_tools(choice):
        return "required", [_chosen_name(choice)]
    allowed = choice.get("allowed_tools", choice)
    mode, tools = (allowed.get("mode", "auto"), allowed.get("tools")) if isinstance(allowed, Mapping) else (None, None)
    if mode not in ("auto", "required") or not isinstance(tools, list | tuple):
        raise PolicyError(f"allowed_tools needs a mode, 'auto' or 'required', and a list of tools; got {choice!r:.200}")
    return (_CHOICES[mode], [*map(_chosen_name, tools)]) if tools or mode == "required" else ("none", None)


def _is_allowed_tools(choice: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"


def _chosen_name(choice: object) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else _name_of(choice) or choice
    if not isinstance(name, str):
        raise PolicyError(
            "tool_choice must be 'auto', 'required', 'none', a tool's name, or a dict of the type 'function' or "
            f"'allowed_tools'; got {choice!r:.100}"
        )
    return name


def _name_of(function: object) -> object:
    return getattr(function, "__name__", getattr(underlying(function), "__name__", None))


def _read_tool(spec: Any, strict: bool, key_order: KeyOrder) -> Tool:
    if hasattr(spec, "model_dump") and not inspect.isclass(spec):  # a client library's object
        spec = spec.model_dump(exclude_none=True)
    if isinstance(spec, Mapping):
        return _tool_of_dict(as_json(_wrapped(spec)), strict, key_order)
    if not (inspect.isroutine(underlying(spec)) or inspect.isclass(underlying(spec))):
        raise SchemaError(f"a tool is a function, a Pydantic model or an OpenAI-style dict, got {spec!r:.100}")
    return _tool_of_type(without_bound_values(spec), strict, key_order)


@functools.lru_cache(maxsize=_KEPT_TOOLS)
def _tool_of_dict(text: str, strict: bool, key_order: KeyOrder) -> Tool:
    definition = json.loads(text)
    name = _checked(definition["function"].get("name"))
    parameters = _closed(definition["function"].get("parameters"))
    return Tool(name, Schema.parse(parameters, strict=strict, key_order=key_order), definition)


@functools.lru_cache(maxsize=_KEPT_TOOLS)
def _tool_of_type(spec: Any, strict: bool, key_order: KeyOrder) -> Tool:
    schema = Schema.parse(spec, strict=strict, key_order=key_order)
    is_function = not inspect.isclass(underlying(spec))
    written = json.loads(schema.json_schema)
    parameters = _for_reading(written, written.get("$defs", {}))
    if parameters.get("type") != "object":
        raise SchemaError(f"a tool's arguments are named, as a model's fields are; {spec!r:.100} has none")
    if "#/$defs/" in json.dumps(parameters):
        parameters["$defs"] = written["$defs"]
    description = parameters.pop("description", "")
    name = _checked(_name_of(spec))
    function = {"name": name, "description": summary_of(spec) if is_function else description, "parameters": parameters}
    return Tool(name, schema, {"type": "function", "function": function}, is_function)


def _checked(name: object) -> str:
    if not (isinstance(name, str) and _is_name(name)):
        raise SchemaError(f"a tool needs a name of up to 128 characters, with no spaces or brackets; got {name!r:.100}")
    return name


def _wrapped(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The form that chat templates expect."""
    if spec.get("type", "function") != "function":
        raise SchemaError(
            f'a dict is {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}, or its inner part;'
            f" got the type {spec['type']!r:.100}"
        )
    given = spec.get("function", {key: value for key, value in spec.items() if key != "type"})
    if not isinstance(given, Mapping):
        raise SchemaError(f'"function" must be a dict with a name and parameters, got {given!r:.100}')
    function = {"parameters" if key in _PARAMETER_KEYS else key: value for key, value in given.items()}
    unknown = function.keys() - {"name", "description", "strict"}
    if unknown and "parameters" not in function:
        raise SchemaError(f'it has no "parameters", but has {sorted(map(str, unknown))}')
    return {"type": "function", "function": function}


def _closed(parameters: object) -> dict[str, Any]:
    """A function fails on an argument that it does not list, so a plain list of properties admits no others."""
    if parameters is None or parameters == {}:
        parameters = {"properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise SchemaError(f'"parameters" must be a JSON Schema of the type "object", got {parameters!r:.100}')
    listed = parameters.get("properties")
    required = parameters.get("required", [])
    is_plain = parameters.keys() <= _PLAIN_OBJECT_KEYS and isinstance(listed, Mapping) and isinstance(required, list)
    closes = is_plain and all(isinstance(name, str) and name in parameters["properties"] for name in required)
    return {**parameters, "type": "object", **({"additionalProperties": False} if closes else {})}


def _for_reading(schema: Any, definitions: dict[str, Any]) -> Any:
    """Pydantic's schema as models are used to it. Many templates show only `type`, and follow no reference."""
    if isinstance(schema, list):
        return [_for_reading(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rest = {key: value for key, value in schema.items() if key not in ("title", "$defs")}
    if (name := rest.get("$ref", "").removeprefix("#/$defs/")) in definitions:
        del rest["$ref"]
        return _for_reading({**definitions[name], **rest}, {k: v for k, v in definitions.items() if k != name})
    if rest.get("anyOf", [])[1:] == [{"type": "null"}]:
        return _for_reading({**rest.pop("anyOf")[0], "nullable": True, **rest}, definitions)
    for key in rest.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}:
        rest[key] = _for_reading(rest[key], definitions)
    if "properties" in rest:
        rest["properties"] = {key: _for_reading(value, definitions) for key, value in rest["properties"].items()}
    return {"type": rest["type"], **rest} if "type" in rest else rest


def _with_every_field(function: dict[str, Any]) -> dict[str, Any]:
    """Some templates fail on a tool, or a parameter, with no description."""
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    listed = parameters["properties"].items()
    described = {key: {"description": "", **each} if isinstance(each, dict) else each for key, each in listed}
    return {"description": "", **function, "parameters": {**parameters, "properties": described}}
