"""Anthropic's tools, and its choice among them, in the shapes of chat."""

from ..fields import tool_keywords
from ..json_objects import Json, JsonObject
from ..reports import warn_of_hosted_tool

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_tools(root: JsonObject) -> Json:
    """Returns the keywords of `generate` for a request's tools."""
    functions = []
    for tool in root.children("tools"):
        kind = tool.optional("type", str) or "custom"
        if kind == "custom":
            functions.append(_function(tool))
        else:
            warn_of_hosted_tool(kind)
    choice = root.child("tool_choice")
    kind = choice.one_of("type", *_CHOICES, "tool", default=None if choice.members else "auto")
    parallel = False if choice.optional("disable_parallel_tool_use", bool) else None
    if kind == "tool":
        return tool_keywords(functions, {"type": "function", "name": choice.required("name", str)}, parallel)
    return tool_keywords(functions, _CHOICES[kind], parallel)


def _function(tool: JsonObject) -> Json:
    function: Json = {"name": tool.required("name", str)}
    if description := tool.optional("description", str):
        function["description"] = description
    function["parameters"] = tool.required("input_schema", dict)
    return {"type": "function", "function": function}
