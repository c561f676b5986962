"""What a request's `structured_outputs` binds, and the schema that we follow beside vLLM's grammar.

vLLM rewrites every constraint for gpt-oss, and strict tool calls for most models, as a *structural tag*: a tree of
formats, with JSON Schemas, regexes, constant text and free text for leaves.
"""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from safedecode._base import SchemaError, SchemaWarning
from safedecode._core import limits
from safedecode._schema import Schema, WorkLimit

_Format = dict[str, Any]

# For xgrammar, vLLM has rewritten a `choice` by the time that we see it.
_CHOICE_GRAMMAR = re.compile(r'root ::= (?:"(?:[^"\\]|\\.)*+"(?: \| )?)++')
_ANSWER_HEADER = "<|channel|>final"  # gpt-oss's; the reader knows it for a header, and no part of the answer
_FREE_TEXT = {"any_text", "any_tokens", "triggered_tags", "token_triggered_tags", "dispatch", "token_dispatch"}
_OPEN = {*_FREE_TEXT, "json_schema", "qwen_xml_parameter", "grammar", "exclude_token"}


class Constraint(NamedTuple):
    """The answer is JSON that fits `schema`, or text that matches `regex`. With neither, it is free or `is_fixed`."""

    schema: object = None  # JSON text or data
    regex: str | None = None
    is_fixed: bool = False  # the grammar chooses all of the answer's words
    is_embedded: bool = False  # such JSON is only a part of the answer, if it comes at all


def constraint_of(outputs: Any) -> Constraint:
    if outputs is None:
        return Constraint()
    if outputs.structural_tag is not None:
        return _of_tag(json.loads(outputs.structural_tag))
    is_choice = outputs.choice is not None or _CHOICE_GRAMMAR.fullmatch(outputs.grammar or "") is not None
    schema = {"type": "object"} if outputs.json_object else outputs.json
    return Constraint(schema, outputs.regex, is_fixed=is_choice or outputs.regex is not None)


def is_amid_free_text(outputs: Any) -> bool:
    """Whether the grammar binds only parts of the answer. A tag that we cannot read is taken to bind all of it."""
    try:
        return constraint_of(outputs).is_embedded
    except Exception:  # the tag is the client's, and may have any shape
        return False


def _of_tag(tag: dict[str, Any]) -> Constraint:
    if "structures" in tag:  # the older spelling: tags that may come anywhere in free text
        return _embedded([structure["schema"] for structure in tag["structures"]])
    answers = _distinct(list(_answers(tag["format"])))
    if len(answers) == 1 and _is_json(answers[0]):
        return Constraint(answers[0]["json_schema"])
    if len(answers) == 1 and _kind(answers[0]) == "regex":
        return Constraint(regex=answers[0]["pattern"], is_fixed=True)
    if not any(_kind(part) in _OPEN for part in _parts(answers)):
        return Constraint(is_fixed=True)
    return _embedded([part["json_schema"] for part in _parts(answers) if _is_json(part)])


def _answers(node: _Format) -> Iterator[_Format]:
    """Each format that the answer may have, less the reasoning and the header that come before it."""
    if _kind(node) == "or":
        for element in node["elements"]:
            yield from _answers(element)
    elif _kind(node) == "sequence" and node["elements"] and all(map(_is_reasoning, node["elements"][:-1])):
        yield from _answers(node["elements"][-1])
    elif _kind(node) == "tag" and str(node["begin"]).startswith(_ANSWER_HEADER) and " to=" not in node["begin"]:
        yield from _answers(node["content"])
    else:
        yield node


def _kind(node: _Format) -> str:
    """A format may leave its type out. Unless it is a tag, it is then taken to bind nothing."""
    return str(node.get("type", "tag" if "begin" in node else "any_text"))


def _is_reasoning(node: _Format) -> bool:
    kinds = {_kind(part) for part in _parts(node)}
    return "tag" in kinds and kinds & _OPEN == {"any_text"}


def _is_json(node: _Format) -> bool:
    return _kind(node) == "json_schema" and node.get("style", "json") == "json"


def _parts(tree: object) -> Iterator[_Format]:
    """Every format in a tree, but nothing from within a schema."""
    if isinstance(tree, list):
        for item in tree:
            yield from _parts(item)
    elif isinstance(tree, dict):
        yield tree
        yield from _parts([value for key, value in tree.items() if key != "json_schema"])


def _embedded(schemas: list[Any]) -> Constraint:
    schemas = [schema for schema in _distinct(schemas) if isinstance(schema, dict)]
    # With an `$id` of its own, each stays the root that its references start from.
    roots = [{**schema, "$id": f"urn:safedecode:{number}"} for number, schema in enumerate(schemas)]
    return Constraint({"anyOf": roots}, is_embedded=True) if roots else Constraint()


def _distinct(items: list[Any]) -> list[Any]:
    return list({json.dumps(item): item for item in items}.values())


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
    listed = node.get("properties")
    required = node.get("required", [])
    is_whole_object = node.get("type") == "object" and node.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
    if is_whole_object and isinstance(listed, dict) and listed and isinstance(required, list):
        node.setdefault("additionalProperties", not all(str(name) in listed for name in required))
    return node
