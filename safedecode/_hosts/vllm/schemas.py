"""A request's constraint, as the schema that we follow beside vLLM's grammar."""

import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from safedecode._errors import SchemaError, SchemaWarning
from safedecode._hosts.vllm import limits
from safedecode._hosts.vllm.constraints import Constraint, constraint_of
from safedecode._hosts.vllm.patterns import is_unambiguous
from safedecode._schema import Schema

# The `schema` role asks only whether a value has a pattern, so a client's own need never run.
_ANY_TEXT = r"^[\s\S]*$"
_ONLY_FOR_CLOSING = ("minItems", "minLength", "minProperties", "multipleOf")

# Enforcing is vLLM's job here. And Python would remember each client's warning for ever, to show it only once.
warnings.filterwarnings("ignore", category=SchemaWarning, module=re.escape(__name__))


def followed_schema(constraint: Constraint) -> Schema | None:
    """Enough of a constraint to tell which values it fixes. None where the reader's modes tell as much."""
    if constraint.schema is not None:
        return Schema.parse(_rewritten(constraint.schema, _outline), key_order="any")
    return Schema.parse(re.compile(_ANY_TEXT)) if constraint.is_fixed else None


def closable_schema(outputs: Any) -> Schema:
    """The whole of a request's `structured_outputs`, as its back end reads it: with keys in the schema's order."""
    constraint = constraint_of(outputs)
    if constraint.is_embedded:
        raise SchemaError('on_budget="close" cannot end tool calls, or other JSON that a structural tag puts amid text')
    if constraint.regex is not None:
        _check_pattern(constraint.regex, whole=True)
        schema = Schema.parse(re.compile(constraint.regex))
    elif constraint.schema is not None:
        # Of the back ends only llguidance admits unlisted keys by default, and an ending must not count on one.
        edit = _vetted if outputs._backend == "guidance" else _vetted_without_unlisted_keys
        schema = Schema.parse(_rewritten(constraint.schema, edit), key_order="schema")
    else:
        raise SchemaError('on_budget="close" needs JSON or a regex in response_format or structured_outputs')
    if len(schema.shortest) > limits.SHORTEST_DOCUMENT_BYTES:
        raise SchemaError(
            'on_budget="close" needs a schema whose shortest document has '
            f"at most {limits.SHORTEST_DOCUMENT_BYTES:,} bytes"
        )
    return schema


def _rewritten(schema: object, edit: Callable[[dict[str, Any]], object]) -> str:
    """The schema with every object edited, wherever it stands: a `$ref` can make a schema of any of them."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        if len(text) <= limits.SCHEMA_CHARACTERS:
            return json.dumps(json.loads(text, object_hook=edit))
    except SchemaError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None
    raise SchemaError(f"a schema may have at most {limits.SCHEMA_CHARACTERS:,} characters, got {len(text):,}")


def _outline(node: dict[str, Any]) -> dict[str, Any]:
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _ANY_TEXT
    if node.pop("patternProperties", None):
        node.pop("additionalProperties", None)
    return {key: value for key, value in node.items() if key not in _ONLY_FOR_CLOSING or isinstance(value, dict)}


def _vetted(node: dict[str, Any]) -> dict[str, Any]:
    keyed = node.get("patternProperties")
    for pattern in (node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
        if isinstance(pattern, str):
            _check_pattern(pattern, whole=False)
    return node


def _vetted_without_unlisted_keys(node: dict[str, Any]) -> dict[str, Any]:
    listed, required = node.get("properties"), node.get("required", [])
    is_whole_object = node.get("type") == "object" and node.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
    if is_whole_object and isinstance(listed, dict) and listed and isinstance(required, list):
        node.setdefault("additionalProperties", not all(str(name) in listed for name in required))
    return _vetted(node)


def _check_pattern(pattern: str, *, whole: bool) -> None:
    if len(pattern) > limits.PATTERN_CHARACTERS or not is_unambiguous(pattern, whole=whole):
        raise SchemaError(
            f'on_budget="close" cannot use the pattern {pattern!r:.100}: it must have at most '
            f"{limits.PATTERN_CHARACTERS} characters, be anchored with ^ and $, have no flags, look-arounds or "
            "back-references, and never have two ways to match the next character"
        )
