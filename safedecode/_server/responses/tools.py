"""Function, custom and namespace tools as the plain functions that a model knows, and its calls the other way."""

from typing import NamedTuple

from safedecode._tools import ToolCall
from ..json_objects import Json, JsonObject
from ..reports import arguments_text, warn_client, warn_of_hosted_tool

_CUSTOM_ARGUMENT = "input"
_LONGEST_NAMESPACE = 64
_CLIENTS_OWN = ("function", "custom")


class _Origin(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool


class ResponseTools:
    """`functions` are the tools in the shape of chat. A tool in a namespace has that before its name."""

    def __init__(self, tools: list[JsonObject]) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, _Origin] = {}
        for tool in tools:
            if tool.required("type", str) == "namespace":
                self._add_namespace(tool)
            else:
                self._add(tool)

    def call_item(self, call: ToolCall) -> Json:
        """Returns the members of the output item for a call, under the names that the client gave."""
        origin = self._origins[call.name]
        item = {"call_id": call.id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.is_custom:
            return {"type": "custom_tool_call", **item, "input": call.arguments[_CUSTOM_ARGUMENT]}
        return {"type": "function_call", **item, "arguments": arguments_text(call)}

    def _add_namespace(self, group: JsonObject) -> None:
        """Adds its tools. Its own description is said once, with the first of them."""
        namespace = group.required("name", str)
        if len(namespace) > _LONGEST_NAMESPACE:
            group.refuse("name", f"at most {_LONGEST_NAMESPACE} characters long")
        preface = group.optional("description", str)
        for tool in group.children("tools"):
            self._add(tool, namespace, preface)
            preface = None

    def _add(self, tool: JsonObject, namespace: str | None = None, preface: str | None = None) -> None:
        kind = tool.required("type", str)
        if kind not in _CLIENTS_OWN:
            warn_of_hosted_tool(kind)
            return
        origin = _Origin(tool.required("name", str), namespace, kind == "custom")
        function: Json = {"name": _full_name(origin.name, origin.namespace)}
        descriptions = [preface, tool.optional("description", str)]
        if any(descriptions):
            function["description"] = "\n\n".join(filter(None, descriptions))
        if origin.is_custom:
            function["parameters"] = _custom_parameters(tool)
        else:
            function["parameters"] = tool.optional("parameters", dict) or {"type": "object", "properties": {}}
        self._origins[function["name"]] = origin
        self.functions.append({"type": "function", "function": function})


def read_call(item: JsonObject) -> Json:
    """Returns an earlier call in the shape of chat."""
    arguments: str | Json
    if item.members["type"] == "custom_tool_call":
        arguments = {_CUSTOM_ARGUMENT: item.required("input", str)}
    else:
        arguments = item.required("arguments", str)
    return {"id": item.required("call_id", str), "function": {"name": _name_in(item), "arguments": arguments}}


def read_tool_choice(root: JsonObject) -> str | Json | None:
    if not isinstance(root.members.get("tool_choice"), dict):
        return root.optional("tool_choice", str)
    choice = root.child("tool_choice")
    if choice.one_of("type", *_CLIENTS_OWN, "allowed_tools") != "allowed_tools":
        return {"type": "function", "name": _name_in(choice)}
    tools = [tool for tool in choice.children("tools") if tool.required("type", str) in _CLIENTS_OWN]
    return choice.members | {"tools": [_name_in(tool) for tool in tools]}


def _name_in(owner: JsonObject) -> str:
    return _full_name(owner.required("name", str), owner.optional("namespace", str))


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def _custom_parameters(tool: JsonObject) -> Json:
    """A custom tool takes one free text, which becomes its only argument."""
    text = {"type": "string", "description": "The tool's whole input."}
    form = tool.child("format")
    if form.one_of("type", "text", "grammar", default="text") == "grammar":
        definition = form.required("definition", str)
        if form.one_of("syntax", "regex", "lark") == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
            warn_client(f"the grammar of {tool.members['name']!r:.80} is shown to the model, but is not enforced")
    return {"type": "object", "properties": {_CUSTOM_ARGUMENT: text}, "required": [_CUSTOM_ARGUMENT]}
