"""The JSON Schema of a policy file, made from the options: `python -m harness.policy_schema` prints it."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from safedecode._policy.checks import MAX_ENTRIES, TOKEN_ID, Word, annotations_of
from safedecode._policy.files import ENTRY_OPTIONS, TAG_KEYS, VERSION, WEIGHT_KEYS
from safedecode._policy.policy import OPTIONS, PRESETS, Policy
from safedecode._reading import MODES

# Types that are made while the program runs, which a type checker cannot follow.
_annotated: Any = Annotated
_literal: Any = Literal
_typed_dict: Any = TypedDict


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> Any:
        """A null is read as left out, but is nothing for an editor to offer."""
        return self.generate_inner(schema["schema"])

    def tagged_union_schema(self, schema: Any) -> Any:
        return self.get_union_of_schemas([self.generate_inner(form) for form in schema["choices"].values()])

    def dict_schema(self, schema: Any) -> Any:
        return {"additionalProperties": False} | super().dict_schema(schema)  # beside `patternProperties`

    def typed_dict_schema(self, schema: Any) -> Any:
        table = super().typed_dict_schema(schema)
        if tags := [tag for tag in TAG_KEYS if tag in table["properties"]]:
            table |= {"oneOf": [{"required": [tag]} for tag in tags], "dependentRequired": {"flags": ["pattern"]}}
        return table


def policy_schema() -> dict[str, Any]:
    section = _table("Section", {name: _option(name) for name in OPTIONS if OPTIONS[name]["per_mode"]})
    modes = _described(_table("Modes", dict.fromkeys(MODES, section)), OPTIONS["modes"]["help"])
    keys = {
        "$schema": str,
        "version": _described(_literal[VERSION], "The version of this format."),
        "preset": _described(_literal[tuple(PRESETS)], "A preset whose options this file extends."),
    } | {name: modes if name == "modes" else _option(name) for name in OPTIONS}
    schema = TypeAdapter(_table("safedecode policy", keys)).json_schema(schema_generator=_Generator)
    return {"$schema": _Generator.schema_dialect, **schema}


def _option(name: str) -> Any:
    return _described(_entries(name) if name in ENTRY_OPTIONS else annotations_of(Policy)[name], OPTIONS[name]["help"])


def _entries(name: str) -> Any:
    table: Any = ENTRY_OPTIONS[name]
    item = table if name == "logit_bias" else Word | table
    forms = _annotated[list[item], Field(max_length=MAX_ENTRIES)] | _without(table, {"required": ["id"]})  # type: ignore[valid-type]
    if name not in WEIGHT_KEYS:
        return forms
    words = {"propertyNames": {"minLength": 1, "not": {"pattern": f"^({TOKEN_ID.pattern}|id)$"}}}
    weight = annotations_of(table)[WEIGHT_KEYS[name]]
    return forms | _annotated[dict[str, weight], Field(json_schema_extra=words)]  # type: ignore[valid-type,arg-type]


def _without(annotation: Any, schema: dict[str, Any]) -> Any:
    return _annotated[annotation, Field(json_schema_extra={"not": schema})]


def _described(annotation: Any, description: str) -> Any:
    return _annotated[annotation, Field(description=description)]


def _table(title: str, keys: dict[str, Any]) -> Any:
    return with_config(ConfigDict(extra="forbid"))(_typed_dict(title, keys, total=False))


if __name__ == "__main__":
    print(json.dumps(policy_schema(), indent=2))
