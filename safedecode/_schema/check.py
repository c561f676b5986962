"""The final check: jsonschema's validation of a finished document, in time that grows only with its size."""

import contextvars
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing.exceptions

from safedecode._reading import to_pointer, value_spans
from .compile.graph import shapes_at
from .compile.search import search
from .compile.shapes import EnumShape, Node, NumberShape, Shape, StringShape, exactly
from .compile.work import spend
from .compile.written import REGISTRY, WrittenSchema, brief, is_nullable

Errors = Iterator[jsonschema.ValidationError]

_ZERO_FRACTION = re.compile(r"\d\.0+\b")
_FRACTIONAL = re.compile(r"-?\d+[.eE]")
_SUBSCHEMA_WORK = 50
# During one check: the first error, or None, of each subschema with each value that it has met.
_first_errors: contextvars.ContextVar[dict[tuple[int, int], Any]] = contextvars.ContextVar("known")


def load_json(text: str) -> object:
    """Raises ValueError also for what `json.loads` lets pass: repeated keys, and numbers that are not finite."""
    return json.loads(text, object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite)


def with_plain_integers(text: str, root: Node) -> str:
    """The document with 1 for 1.0 wherever the schema wants an integer, so that the data holds an `int`."""
    for path, start, end in reversed(value_spans(text) if _ZERO_FRACTION.search(text) else []):
        whole = re.fullmatch(r"(-?\d+)\.0+", text[start:end])
        if whole and _is_integer_place(shapes_at(root, path), int(whole[1])):
            text = text[:start] + whole[1] + text[end:]
    return text


def with_quoted_decimals(text: str, root: Node) -> str:
    """The document with "1.10" for 1.10 wherever it can only be a `Decimal`, which pydantic would read as a float."""
    for path, start, end in reversed(value_spans(text)):
        if _FRACTIONAL.match(text, start, end) and _is_decimal_place(shapes_at(root, path)):
            text = f'{text[:start]}"{text[start:end]}"{text[end:]}'
    return text


class Checker:
    """jsonschema's validator, but for the keywords that can take exponential time, and for `multipleOf`."""

    def __init__(self, schema: WrittenSchema) -> None:
        self._schema = schema
        own = {
            "anyOf": self._any_of,
            "oneOf": self._one_of,
            "multipleOf": _decimal_multiple_of,
            "pattern": _pattern,
            "patternProperties": _pattern_properties,
            "additionalProperties": _additional_properties,
        }
        # Where references are dynamic, what one means depends on the way to it, and no result can be reused.
        self._reuses = not schema.has_dynamic_references
        own |= {"$ref": self._reference, "unevaluatedProperties": self._unevaluated_properties} if self._reuses else {}
        extend: Any = jsonschema.validators.extend
        keywords = {keyword: own.get(keyword, check) for keyword, check in schema.draft.VALIDATORS.items()}
        if schema.has_nullable:
            keywords = {keyword: functools.partial(_unless_null, check) for keyword, check in keywords.items()}
        self._validator = extend(schema.draft, keywords)(schema.root, registry=REGISTRY)

    def accepts(self, schema: Any, value: object) -> bool:
        _first_errors.set({})
        return self._first_error(self._validator, schema, value) is None

    def check(self, value: object) -> None:
        """Raises ValueError, with the place and the reason, if the value does not validate."""
        _first_errors.set({})
        try:
            error = self._first_error(self._validator, self._schema.root, value)
        except referencing.exceptions.Unresolvable as missing:
            raise ValueError(f"the schema has a reference that leads nowhere: {missing}") from None
        finally:
            _first_errors.set({})
        if error:
            raise ValueError(f"the document fails the schema at {to_pointer(error.path)!r}: {brief(error.message)}")

    def _first_error(self, validator: Any, schema: Any, value: object) -> Any:
        known = _first_errors.get()
        key = (id(schema), id(value))
        if key not in known or not self._reuses:
            spend(_SUBSCHEMA_WORK)
            is_outermost = validator is self._validator
            resolver = self._schema.resolver(schema) if self._reuses or is_outermost else None
            known[key] = next(validator.descend(value, schema, resolver=resolver), None)
        return known[key]

    def _reference(self, validator: Any, _: str, value: object, schema: Any) -> Errors:
        if error := self._first_error(validator, self._schema.target(schema, "$ref"), value):
            yield _copied(error)

    def _any_of(self, validator: Any, branches: list[Any], value: object, _: Any) -> Errors:
        if all(self._first_error(validator, branch, value) for branch in branches):
            yield self._nearest_miss(validator, branches, value)

    def _one_of(self, validator: Any, branches: list[Any], value: object, _: Any) -> Errors:
        untold = (branch for branch in branches if not self._has_other_tag(branch, value))
        fitting = (branch for branch in untold if not self._first_error(validator, branch, value))
        count = len(list(itertools.islice(fitting, 2)))
        if count > 1:
            yield jsonschema.ValidationError("it fits more than one branch of oneOf")
        elif not count:
            yield self._nearest_miss(validator, branches, value)

    def _has_other_tag(self, branch: Any, value: object) -> bool:
        """A short way to refuse most branches of a tagged union."""
        if not (isinstance(value, dict) and isinstance(branch, dict)):
            return False
        if "$ref" in branch and not isinstance(branch := self._schema.target(branch, "$ref"), dict):
            return False
        parts = ((key, part) for key, part in branch.get("properties", {}).items() if isinstance(part, dict))
        tags = ((key, p["const"]) for key, p in parts if "const" in p and "$ref" not in p and not is_nullable(p))
        is_heeded = "const" in self._schema.draft.VALIDATORS and "$ref" not in branch
        return is_heeded and any(value.get(key, tag) != tag for key, tag in tags)

    def _nearest_miss(self, validator: Any, branches: list[Any], value: object) -> jsonschema.ValidationError:
        """The error of the branch that got furthest, which is likeliest to be the one that was meant."""
        meant = [branch for branch in branches if not self._has_other_tag(branch, value)] or branches
        errors = (self._first_error(validator, branch, value) for branch in meant)
        return _copied(max(errors, key=lambda error: (len(error.path), error.validator != "type")))

    def _unevaluated_properties(self, validator: Any, rule: Any, value: object, schema: Any) -> Errors:
        if isinstance(value, dict):
            evaluated = set(self._evaluated_keys(validator, schema, value, is_own=True))
            yield from _each_member(validator, rule, {key: value[key] for key in value if key not in evaluated})

    def _evaluated_keys(self, validator: Any, written: Any, value: dict[str, Any], is_own: bool) -> Iterator[str]:
        schema = written if isinstance(written, dict) else {}
        if "additionalProperties" in schema or ("unevaluatedProperties" in schema and not is_own):
            yield from value
            return
        yield from value.keys() - _additional(value, schema)
        parts = [self._schema.target(schema, "$ref")] if "$ref" in schema else []
        parts += (part for key, part in schema.get("dependentSchemas", {}).items() if key in value)
        parts += (part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword, ()))
        if "if" in schema:
            fails = self._first_error(validator, schema["if"], value)
            parts += [schema["if"], schema.get("else" if fails else "then", True)]
        for part in parts:
            if not self._first_error(validator, part, value):
                yield from self._evaluated_keys(validator, part, value, is_own=False)


def _is_integer_place(shapes: set[Shape], value: int) -> bool:
    """Whether a whole number that has one of these shapes can only be meant as an integer."""
    constants = (known for shape in shapes if isinstance(shape, EnumShape) for known in shape.values if known == value)
    is_float = any(isinstance(shape, NumberShape) and not shape.integer for shape in shapes)
    return not (is_float or any(isinstance(known, float) for known in constants))


def _is_decimal_place(shapes: set[Shape]) -> bool:
    fractions = [shape for shape in shapes if isinstance(shape, NumberShape) and not shape.integer]
    takes_any_text = any(isinstance(shape, StringShape) and shape.is_free for shape in shapes)
    return bool(fractions) and all(shape.decimal for shape in fractions) and not takes_any_text


def _copied(error: Any) -> jsonschema.ValidationError:
    """An error gains steps of its path on the way up, so one that is remembered must not go there itself."""
    return jsonschema.ValidationError(error.message, path=error.path, validator=error.validator)


def _unless_null(check: Any, validator: Any, rule: Any, value: object, schema: Any) -> Any:
    return None if value is None and is_nullable(schema) else check(validator, rule, value, schema)


def _pattern(_: Any, pattern: str, value: object, __: Any) -> Errors:
    if isinstance(value, str) and not search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, rules: dict[str, Any], value: object, _: Any) -> Errors:
    if isinstance(value, dict):
        for pattern, rule in rules.items():
            yield from _each_member(validator, rule, {key: value[key] for key in value if search(pattern, key)})


def _additional_properties(validator: Any, rule: Any, value: object, schema: Any) -> Errors:
    if isinstance(value, dict):
        yield from _each_member(validator, rule, _additional(value, schema))


def _additional(value: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    listed = schema.get("properties", ())
    patterns = schema.get("patternProperties", ())
    return {key: value[key] for key in value if key not in listed and not any(search(p, key) for p in patterns)}


def _each_member(validator: Any, rule: Any, members: dict[str, Any]) -> Errors:
    for key, member in members.items():
        if rule is False:
            yield jsonschema.ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(member, rule, path=key)


def _decimal_multiple_of(validator: Any, step: float, value: Any, _: Any) -> Errors:
    """jsonschema divides in binary, and finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and exactly(value) % exactly(step):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object in the document repeats a key")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return float(text)
