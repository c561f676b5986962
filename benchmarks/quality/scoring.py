"""Whether a reply to a structured task is well-formed, and how right it is. Nothing here runs a reply."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jsonschema

RECORDS = 12


class Score(NamedTuple):
    valid: bool
    right: float


Scorer = Callable[[str, Any], Score]


def extraction(text: str, people: list[dict[str, Any]]) -> Score:
    data = first_json(text)
    return Score(data is not None, _records(data) == _records(people))


def mixed(text: str, orders: list[dict[str, Any]]) -> Score:
    """Valid: at least five words of prose, then a closed fence that holds JSON."""
    match = re.match(r"(.*?)```(?:json)?\n(.*?)```", text, re.DOTALL)
    data = first_json(match[2]) if match and len(match[1].split()) >= 5 else None
    return Score(data is not None, _records(data) == _records(orders))


def copied(text: str, wanted: str) -> Score:
    """Valid: the reply gets to the passage's last three words. Right: it holds all its words, in a row."""
    words, wanted_words = " ".join(re.findall(r"\w+", text)), re.findall(r"\w+", wanted)
    return Score(" ".join(wanted_words[-3:]) in words, " ".join(wanted_words) in words)


def last_number(text: str, wanted: int) -> Score:
    numbers = re.findall(r"\d+(?:\.\d+)?", text)
    return Score(bool(numbers), bool(numbers) and float(numbers[-1]) == wanted)


def cities(text: str, _: None) -> Score:
    """Valid: there are twelve records, all of them active. Right: how many different cities they have."""
    found, statuses = (re.findall(rf'"{key}": *"([^"]*)"', text.lower())[:RECORDS] for key in ("city", "status"))
    return Score(statuses == ["active"] * RECORDS, len(set(found)))


def tool_calls(text: str, row: dict[str, Any]) -> Score:
    """Valid: every call fits its function's schema. Right: the share of calls with accepted arguments."""
    calls = [first_json(line) for line in text.split("\n") if line.startswith("{")]
    if not calls or not all(map(_is_call, calls)):
        return Score(False, 0.0)
    schemas = {function["name"]: function["parameters"] for function in row["functions"]}
    valid = all(
        jsonschema.Draft202012Validator(schemas.get(call["name"], False)).is_valid(call["arguments"]) for call in calls
    )
    unmatched = list(row["ground_truth"])
    for call in calls:
        for truth in unmatched:
            if call["name"] in truth and _accepted(call["arguments"], truth[call["name"]]):
                unmatched.remove(truth)
                break
    wanted = len(row["ground_truth"])
    return Score(valid, (wanted - len(unmatched)) / max(wanted, len(calls)))


def code(text: str, row: dict[str, Any]) -> Score:
    """Valid and right are one here: the code parses, and the function has a body that returns a value."""
    parses = function_body(text, row["entry_point"]) is not None
    return Score(parses, parses)


def function_body(text: str, name: str) -> str | None:
    """The syntax tree of a function in the reply's first fence, which ignores comments and layout."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text.removeprefix("```python\n").partition("```")[0])
    except (SyntaxError, ValueError):
        return None
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            returns = any(isinstance(child, ast.Return) and child.value for child in ast.walk(node))
            return ast.dump(node) if returns else None
    return None


def first_json(text: str) -> Any:
    """The document that starts at the first bracket or brace, or None if it does not parse."""
    start = re.search(r"[\[{]", text)
    try:
        return json.JSONDecoder().raw_decode(text, start.start())[0] if start else None
    except ValueError:
        return None


def _records(data: Any) -> list[dict[str, str]] | None:
    """Records, less what the prompts leave open: case, quotes around a number, an object around the array."""
    if isinstance(data, dict) and len(data) == 1:
        [data] = data.values()
    if not isinstance(data, list) or not all(isinstance(record, dict) for record in data):
        return None
    return [{key: str(value).lower() for key, value in record.items()} for record in data]


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)


def _accepted(arguments: dict[str, Any], options: dict[str, list[Any]]) -> bool:
    """BFCL lists the accepted values of each argument; an empty string among them makes it optional."""
    return arguments.keys() <= options.keys() and all(
        _folded(arguments.get(key, "")) in map(_folded, values) for key, values in options.items()
    )


def _folded(value: Any) -> Any:
    if isinstance(value, list):
        return [_folded(item) for item in value]
    return value.lower().replace(" ", "") if isinstance(value, str) else value
