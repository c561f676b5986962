"""The JSON Schema of a policy file, made from the options themselves. Run this module to print it."""

import json
import math
from typing import Any

from safedecode._policy.checks import LARGEST, MAX_ENTRIES, MAX_ENTRY_LENGTH, Choice, Integer, Names
from safedecode._policy.file_entries import BAN, PATTERN_FLAGS, TAGS, WEIGHTS
from safedecode._policy.file_formats import TOKEN_ID
from safedecode._policy.files import VERSION
from safedecode._policy.policy import OPTIONS
from safedecode._policy.presets import PRESETS
from safedecode._reading import MODES

_TEXT = {"type": "string", "minLength": 1, "maxLength": MAX_ENTRY_LENGTH}
_FIELDS = {
    "text": _TEXT | {"description": "A word or phrase."},
    "id": {"type": "integer", "minimum": 0, "description": "A token id."},
    "pattern": _TEXT | {"description": "A Python regular expression, searched for in each token's text."},
    "flags": {"type": "string", "pattern": f"^[{''.join(PATTERN_FLAGS)}]*$", "description": "The pattern's flags."},
    "file": _TEXT | {"description": "A word list, one entry a line, found from this file's folder."},
    "share": {"type": "number", "minimum": 0, "maximum": 1, "description": "How much of the penalty is waived."},
    "bias": {"anyOf": [{"type": "number", "minimum": -LARGEST, "maximum": LARGEST}, {"enum": [BAN]}]},
}


def policy_schema() -> dict[str, Any]:
    options = {name: {"description": option["help"], **_option(name)} for name, option in OPTIONS.items()}
    references = {name: _reference(name) for name in OPTIONS}
    header = {
        "$schema": {"type": "string"},
        "version": {"description": "The version of this format.", "enum": [VERSION]},
        "preset": {"description": "A preset whose options this file extends.", "enum": list(PRESETS)},
    }
    section = _table({name: reference for name, reference in references.items() if OPTIONS[name]["per_mode"]})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "safedecode policy",
        **_table(header | references),
        "$defs": options | {"section": section} | _FIELDS,
    }


def _option(name: str) -> dict[str, Any]:
    if name in TAGS:
        return _entries(name)
    if name == "modes":
        return _table({mode: _reference("section") for mode in MODES})
    check = OPTIONS[name]["check"]
    if isinstance(check, Choice):
        return {"enum": list(check.choices)}
    if isinstance(check, Names):
        return {"type": "array", "items": {"enum": list(check.known)}}
    kind = "integer" if isinstance(check, Integer) else "number"
    return {"type": kind, "minimum": check.low} | ({"maximum": check.high} if check.high < math.inf else {})


def _entries(name: str) -> dict[str, Any]:
    weight = [WEIGHTS[name]] if name in WEIGHTS else []
    required = weight if name == "logit_bias" else []
    tables = {
        tag: _table({key: _reference(key) for key in (tag, *(["flags"] if tag == "pattern" else []), *weight)})
        | {"required": [tag, *required]}
        for tag in TAGS[name]
    }
    items = [*([] if required else [_reference("text")]), *tables.values()]
    forms = [{"type": "array", "maxItems": MAX_ENTRIES, "items": {"anyOf": items}}]
    forms += [table for tag, table in tables.items() if tag != "id"]
    if weight:
        words = _TEXT | {"not": {"pattern": f"^({TOKEN_ID.pattern}|id)$"}}
        forms.append({"type": "object", "propertyNames": words, "additionalProperties": _reference(weight[0])})
    return {"anyOf": forms}


def _reference(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _table(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


if __name__ == "__main__":
    print(json.dumps(policy_schema(), indent=2))
