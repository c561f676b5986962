"""What `schema_in_prompt` tells the model of the schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from safedecode._schema import Schema

# These hold values, in which a key named "description" or "properties" is no keyword.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas")
_WORD_BORDER = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+")


def whole_schema(schema: Schema) -> str:
    wanted = "text that matches this regular expression" if schema.bare else "JSON that fits this JSON Schema"
    return f"Answer with {wanted}:\n{schema.json_schema}"


def what_is_unsaid(schema: Schema, said: str) -> str:
    """Returns the whole schema, or only its descriptions if the prompt has `said` the name of every field.

    A model that is shown types and choices bends its answer to them by itself, which nothing can report, and a small
    one also answers `null` more often.
    """
    if schema.bare:
        return whole_schema(schema)
    parts = list(_subschemas(json.loads(schema.json_schema), ""))
    fields = [name for _, part in parts for name in part.get("properties", ())]
    words = _words(said)
    if not fields or not all(_is_named(name, words) for name in fields):
        return whole_schema(schema)
    lines = []
    for name, part in parts:
        text = part.get("description")
        if isinstance(text, str) and text not in said:
            lines.append(f"{name}: {text}" if name else text)
    return "\n".join(dict.fromkeys(lines))


def _subschemas(schema: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a schema and all within it, each with the name of the field or definition that it belongs to."""
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item, name)
    if not isinstance(schema, dict):
        return
    yield name, schema
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            for inner_name, inner in value.items():
                yield from _subschemas(inner, inner_name)
        elif keyword not in _DATA_KEYWORDS:
            yield from _subschemas(value, name)


def _is_named(name: str, words: str) -> bool:
    """Whether the words hold the name, as `due date` holds `dueDate`. Some scripts set no spaces around a word."""
    own = _words(name)
    return (own if own.isascii() else own.strip()) in words


def _words(text: str) -> str:
    return f" {_WORD_BORDER.sub(' ', text).strip().casefold()} "
