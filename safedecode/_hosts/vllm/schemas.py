"""A request's constraint, as the schema that we follow beside vLLM's grammar."""

import json
import re
import warnings
from typing import Any

from safedecode._base.errors import SchemaError, SchemaWarning
from safedecode._core import limits
from safedecode._hosts.vllm.constraints import Constraint, constraint_of
from safedecode._schema import Schema, WorkLimit

# The `schema` role asks only whether there is a pattern, so any stands for them all.
_ANY_TEXT = re.compile(r"[\s\S]*")

# Enforcing is vLLM's job here. And Python would remember each client's warning for ever, to show it only once.
warnings.filterwarnings("ignore", category=SchemaWarning, module=re.escape(__name__))


def followed_schema(constraint: Constraint) -> Schema | None:
    """What tells which values a constraint fixes. None where the reader's modes tell as much."""
    if constraint.schema is None:
        return Schema.parse(_ANY_TEXT) if constraint.is_fixed else None
    with WorkLimit(limits.PREPARATION_WORK):
        return Schema.parse(_read(constraint.schema), key_order="any")


def closable_schema(outputs: Any) -> Schema:
    """The whole of a request's `structured_outputs`, as its back end reads it: with keys in the schema's order."""
    constraint = constraint_of(outputs)
    if constraint.is_embedded:
        raise SchemaError('on_budget="close" cannot end tool calls, or other JSON that a structural tag puts amid text')
    if constraint.regex is not None:
        schema = Schema.parse(_compiled(constraint.regex))
    elif constraint.schema is not None:
        # Of the back ends only llguidance admits unlisted keys by default, and an ending must not count on one.
        edit = None if outputs._backend == "guidance" else _without_unlisted_keys
        schema = Schema.parse(_read(constraint.schema, edit), key_order="schema")
    else:
        raise SchemaError('on_budget="close" needs JSON or a regex in response_format or structured_outputs')
    if len(schema.shortest) > limits.SHORTEST_DOCUMENT_BYTES:
        raise SchemaError(
            'on_budget="close" needs a schema whose shortest document has '
            f"at most {limits.SHORTEST_DOCUMENT_BYTES:,} bytes"
        )
    return schema


def _read(schema: object, edit: Any = None) -> str:
    """As JSON text. `edit` sees every object, wherever it stands: a `$ref` can make a schema of any of them."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        if len(text) <= limits.SCHEMA_CHARACTERS:
            return json.dumps(json.loads(text, object_hook=edit))
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None
    raise SchemaError(f"a schema may have at most {limits.SCHEMA_CHARACTERS:,} characters, got {len(text):,}")


def _compiled(pattern: str) -> re.Pattern[str]:
    if len(pattern) > limits.PATTERN_CHARACTERS:
        raise SchemaError(f'on_budget="close" needs a regex of at most {limits.PATTERN_CHARACTERS:,} characters')
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise SchemaError(f'on_budget="close" cannot read the regex: {error}') from None


def _without_unlisted_keys(node: dict[str, Any]) -> dict[str, Any]:
    listed, required = node.get("properties"), node.get("required", [])
    is_whole_object = node.get("type") == "object" and node.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
    if is_whole_object and isinstance(listed, dict) and listed and isinstance(required, list):
        node.setdefault("additionalProperties", not all(str(name) in listed for name in required))
    return node
