"""The envelopes that hosted APIs put around a JSON Schema. Taken for schemas themselves, they would allow anything."""

from collections.abc import Mapping
from typing import Any

import jsonschema

_CONTENTS = ("response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema")
_TYPES = ("json_schema", "json_object", "function")
_KEYWORDS = frozenset([*jsonschema.Draft202012Validator.VALIDATORS, *jsonschema.Draft7Validator.VALIDATORS])


def unwrapped(schema: Any) -> Any:
    """The schema inside a `response_format`, a `{"name", "strict", "schema"}` or a tool's definition."""
    while isinstance(schema, Mapping):
        inner = next((key for key in _CONTENTS if isinstance(schema.get(key), Mapping | bool)), None)
        keywords = _KEYWORDS.intersection(schema) - {inner, "type" if schema.get("type") in _TYPES else None}
        if keywords or inner is None:
            return {"type": "object"} if not keywords and schema.get("type") == "json_object" else schema
        schema = schema[inner]
    return schema
