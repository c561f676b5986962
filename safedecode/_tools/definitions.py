"""One tool, read from a function, a Pydantic model or an OpenAI-style dict."""

import functools
import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safedecode._base.errors import SchemaError
from safedecode._schema import KeyOrder, Schema
from safedecode._schema.schema import Members

# No format escapes a name, so it cannot hold what would end it.
_is_name = re.compile(r'[^\s"\\<>\[\]{}]{1,128}').fullmatch
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")  # as OpenAI, Anthropic and MCP call them
_PLAIN_OBJECT_KEYS = frozenset(["type", "properties", "required", "title", "description", "$schema", "$defs"])
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Yields|Raises|Examples?)(?::|\n-+)$|:param )", re.M)
# How Google's, Sphinx's and NumPy's docstrings begin a parameter's description.
_PARAMETER_HEADS = (r"([ \t]+){name}(?: \(.*?\))?:", r"():param (?:\S+ )?{name}:", r"(){name}(?: ?:.*)?$")


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    schema: Schema
    definition: dict[str, Any]  # what the chat template is shown
    is_function: bool = False  # its arguments are converted to the annotated types

    @functools.cached_property
    def members(self) -> Members:
        """Each parameter's own schema, for the formats that write them one by one."""
        if (members := self.schema.members()) is None:
            raise SchemaError(
                f"this chat template writes each argument on its own, so the parameters of {self.name!r} cannot be "
                "bound: they must be one object, not a choice among several"
            )
        return members


def read_tool(spec: object, *, strict: bool, key_order: KeyOrder) -> Tool:
    if isinstance(spec, Mapping):
        definition = _wrapped(spec)
        name = _checked(definition["function"].get("name"))
        parameters = _closed(definition["function"].get("parameters"))
        return Tool(name, Schema.parse(parameters, strict=strict, key_order=key_order), definition)
    named = spec.func if isinstance(spec, functools.partial) else spec
    if not (inspect.isroutine(named) or inspect.isclass(named)):
        raise SchemaError(f"a tool is a function, a Pydantic model or an OpenAI-style dict, got {spec!r:.100}")
    schema, is_function = Schema.parse(spec, strict=strict, key_order=key_order), not inspect.isclass(named)
    written = json.loads(schema.json_schema)
    parameters = _for_reading(written, written.get("$defs", {}))
    if parameters.get("type") != "object":
        raise SchemaError(f"a tool's arguments are named, as a model's fields are; {spec!r:.100} has none")
    if "#/$defs/" in json.dumps(parameters):
        parameters["$defs"] = written["$defs"]
    description = parameters.pop("description", "")
    if is_function:
        description = _describe(inspect.getdoc(named) or "", parameters["properties"])
    function = {"name": _checked(named.__name__), "description": description, "parameters": parameters}
    return Tool(named.__name__, schema, {"type": "function", "function": function}, is_function)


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
    listed, required = parameters.get("properties"), parameters.get("required", [])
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


def _describe(docstring: str, properties: dict[str, Any]) -> str:
    """Gives each property what the docstring says of it, and returns what it says of the function."""
    summary = _SECTION.split(docstring, maxsplit=1)[0]
    for name, schema in properties.items():
        heads = (head.replace("{name}", re.escape(name)) for head in _PARAMETER_HEADS)
        entries = (re.search(rf"^{head}(.*(?:\n\1[ \t]+.*)*)", docstring[len(summary) :], re.M) for head in heads)
        if entry := next(filter(None, entries), None):
            schema.setdefault("description", " ".join(entry[2].split()))
    return summary.strip()
