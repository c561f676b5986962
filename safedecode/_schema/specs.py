"""What callers give as a schema: JSON Schema in any form, Python types, functions and outlines' terms."""

import ast
import contextlib
import functools
import inspect
import json
import operator
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonschema
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from safedecode._base import SafeDecodeError, SchemaError
from safedecode._base.text_files import read_text

MAX_CHARACTERS = 1_000_000
_MAX_FILE = 4 << 20

_CONTENTS = ("response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema")
_TYPES = ("json_schema", "json_object", "function")
_KEYWORDS = frozenset([*jsonschema.Draft202012Validator.VALIDATORS, *jsonschema.Draft7Validator.VALIDATORS])

_DECIMAL = r"^-?\d+(\.\d+)?$"
_HOST = r"(localhost|([a-zA-Z0-9-]+\.)+[a-zA-Z]+|127\.0\.0\.1)(:\d{1,4})?([/?#]|$)"

_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Yields|Raises|Examples?)(?::|\n-+)$|:param )", re.M)
# How Google's, Sphinx's and NumPy's docstrings begin a parameter's description.
_PARAMETER_HEADS = (r"([ \t]+){name}(?: \(.*?\))?:", r"():param (?:\S+ )?{name}:", r"(){name}(?: ?:.*)?$")
_CHOICES = re.compile(r"\s*\(choices:\s*(\[.*\])\)", re.I)  # as transformers reads them


@dataclass(frozen=True)
class SchemaSpec:
    """`text` is a JSON Schema, or if `bare` a pattern for the whole reply. `build` makes `data` of the reply."""

    text: str
    bare: bool = False
    build: Callable[[str], object] | None = None
    origin: object = field(default=None, compare=False)  # the type or term that `build` was made from

    def __reduce__(self) -> tuple[Any, ...]:
        return (read_spec, (self.origin,)) if self.build else (SchemaSpec, (self.text, self.bare))


def read_spec(spec: object) -> SchemaSpec:
    if isinstance(spec, os.PathLike):
        return SchemaSpec(_read_file(Path(spec)))
    if isinstance(spec, str):
        return SchemaSpec(_normal_text(spec, "a string is JSON text, and a file is a pathlib.Path"))
    if isinstance(spec, Mapping | bool):
        return SchemaSpec(_dump(spec))
    if isinstance(spec, re.Pattern) and isinstance(spec.pattern, str):
        flags = "".join(letter for letter in "aisx" if spec.flags & getattr(re, letter.upper()))
        return SchemaSpec(f"(?{flags}){spec.pattern}" if flags else spec.pattern, bare=True)
    if any(base.__module__.startswith("outlines.") for base in type(spec).__mro__):
        return _read_term(spec)
    if hasattr(spec, "to_schema") and type(spec).__module__.startswith("genson."):
        return SchemaSpec(_dump(spec.to_schema()))
    if not (callable(spec) or typing.get_origin(spec) or hasattr(spec, "__value__")):
        raise SchemaError(
            f"a schema is a dict, JSON text, a Path, a type, a function or an outlines term; got {spec!r:.100}"
        )
    return _read_type(spec, repr(spec)) if _is_hashable(spec) else _read_type.__wrapped__(spec, "")


def asks_for_text(spec: object) -> bool:
    """Whether it is the `response_format` of a reply with no schema."""
    return isinstance(spec, Mapping | str | os.PathLike) and read_spec(spec).text == '{"type":"text"}'


def _is_hashable(spec: object) -> bool:
    try:
        hash(spec)
    except TypeError:
        return False
    return True


def _read_file(path: Path) -> str:
    try:
        text = read_text(path, limit=_MAX_FILE)
    except SafeDecodeError as error:
        raise SchemaError(str(error)) from None
    return _normal_text(text, f"in {path}")


def _normal_text(text: str, hint: str) -> str:
    try:
        return _dump(json.loads(_within_limit(text)))
    except SchemaError:
        raise
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON ({hint}): {error}") from None


def _dump(schema: object) -> str:
    return as_json(_unwrapped(schema))


def as_json(schema: object) -> str:
    def plain(value: object) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"it holds {value!r:.100}")
        return dict(value)

    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=plain)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None
    return _within_limit(text)


def _within_limit(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise SchemaError(f"a schema may have at most {MAX_CHARACTERS:,} characters")
    return text


def _read_term(term: Any) -> SchemaSpec:
    from outlines.types import dsl

    if isinstance(term, dsl.JsonSchema):
        if term.whitespace_pattern is not None:
            raise SchemaError("whitespace_pattern is not supported: any bounded whitespace is allowed")
        return read_spec(term.schema)
    try:
        pattern = dsl.to_regex(term)
    except TypeError:
        kind = type(term).__name__
        raise SchemaError(f"outlines' {kind} is not supported; use a regex, a choice or a JSON type") from None
    # `to_regex` wraps a lone pattern in a group, where global flags such as (?i) are an error.
    text = term.pattern if isinstance(term, dsl.Regex) else pattern
    items = {str(item): item for item in term.items} if isinstance(term, dsl.Choice) else {}
    return SchemaSpec(_within_limit(text), bare=True, build=lambda reply: items.get(reply, reply), origin=term)


@functools.lru_cache(maxsize=128)
def _read_type(spec: Any, _spelling: str) -> SchemaSpec:
    """`_spelling` tells apart types that Python finds equal, such as unions in another order."""
    try:
        if inspect.isroutine(spec) or isinstance(spec, functools.partial):
            return _adapt(_arguments_of(spec), spec, is_function=True)
        return _adapt(_portable(spec, {}), spec)
    except (pydantic.PydanticUserError, NameError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise SchemaError(f"cannot make a schema of {spec!r:.100}: {reason}") from None


def _arguments_of(function: Any) -> Any:
    """The data is a dict of the arguments. The function is never called."""
    fields: dict[str, Any] = {}
    for name, parameter in _free_parameters(function).items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.annotation is parameter.empty:
            raise TypeError(f"its parameter {name!r} has no type annotation")
        annotation = _portable(parameter.annotation, {})
        optional = parameter.default is not parameter.empty
        if isinstance(parameter.default, FieldInfo):  # it fills in its own default, which the function itself lacks
            annotation = typing.Annotated[annotation, parameter.default]
            optional = False
        fields[name] = typing.NotRequired[annotation] if optional else annotation
    return _typed_dict("Arguments", fields)


def _adapt(kind: Any, origin: object, *, is_function: bool = False) -> SchemaSpec:
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema(schema_generator=WithStringPatterns)
    if is_function:
        _describe_parameters(origin, schema["properties"])
    return SchemaSpec(_dump(schema), build=adapter.validate_json, origin=origin)


def _typed_dict(name: str, fields: dict[str, Any]) -> Any:
    make: Any = typing_extensions.TypedDict
    return make(name, fields)


def _portable(kind: Any, made: dict[Any, Any]) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions."""
    if typing.is_typeddict(kind):
        if kind not in made:
            made[kind] = twin = _typed_dict(kind.__name__, {})
            hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
            twin.__annotations__.update({name: _portable(hint, made) for name, hint in hints.items()})
            twin.__required_keys__ = kind.__required_keys__
            twin.__optional_keys__ = kind.__optional_keys__
        return made[kind]
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    portable = tuple(_portable(argument, made) for argument in arguments)
    if all(map(operator.is_, portable, arguments)):
        return kind
    if origin is types.UnionType:
        return functools.reduce(operator.or_, portable)
    return origin[portable if len(portable) > 1 else portable[0]]


def _unwrapped(schema: Any) -> Any:
    """The schema inside a `response_format`, a `{"name", "strict", "schema"}` or a tool's definition."""
    while isinstance(schema, Mapping):
        inner = next((key for key in _CONTENTS if isinstance(schema.get(key), Mapping | bool)), None)
        keywords = _KEYWORDS.intersection(schema) - {inner, "type" if schema.get("type") in _TYPES else None}
        if keywords or inner is None:
            return {"type": "object"} if not keywords and schema.get("type") == "json_object" else schema
        schema = _with_description(schema[inner], schema.get("description") if inner == "schema" else None)
    return schema


def _with_description(schema: Any, description: object) -> Any:
    """Returns the schema with its `response_format`'s description before its own."""
    if not (isinstance(schema, Mapping) and isinstance(description, str)):
        return schema
    texts = (text for text in (description, schema.get("description")) if text and isinstance(text, str))
    return {**schema, "description": "\n".join(dict.fromkeys(texts))}


class WithStringPatterns(GenerateJsonSchema):
    """pydantic's JSON Schema, with patterns and formats where pydantic checks a string but does not say how."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        written = super().decimal_schema(schema)
        limited = schema.keys() & {"gt", "ge", "lt", "le", "multiple_of"}  # a pattern cannot say these
        number, text = written["anyOf"]
        number["format"] = "decimal"
        return number if limited else {"anyOf": [number, {"pattern": _DECIMAL, **text}]}

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _with_zone_rule(super().datetime_schema(schema), schema.get("tz_constraint"))

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _with_zone_rule(super().time_schema(schema), schema.get("tz_constraint"))

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(scheme.replace("+", r"\+") for scheme in schema.get("allowed_schemes") or ())
        pattern = {"pattern": f"^({schemes})://{_HOST}"} if schemes.startswith(("http", "ws", "ftp")) else {}
        return {**super().url_schema(schema), **pattern}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        whole_keys = schema.get("keys_schema", {}).get("type") == "int"
        names = {"propertyNames": {"pattern": "^-?[0-9]+$"}} if whole_keys else {}
        return {**super().dict_schema(schema), **names}


def _with_zone_rule(written: dict[str, Any], rule: str | int | None) -> dict[str, Any]:
    suffix = ""
    if rule is not None:
        suffix = "-local" if rule == "naive" else "-zoned"
    return {**written, "format": written["format"] + suffix}


def underlying(function: Any) -> Any:
    return underlying(function.func) if isinstance(function, functools.partial) else function


def _free_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """`inspect.signature` keeps a bound keyword, as a default that a caller may override."""
    inner = inspect.unwrap(function, stop=lambda each: isinstance(each, functools.partial))
    if not isinstance(inner, functools.partial):
        return dict(inspect.signature(function, eval_str=True).parameters)
    parameters = _free_parameters(inner.func)
    bound = inspect.Signature(list(parameters.values())).bind_partial(*inner.args, **inner.keywords).arguments
    return {name: parameter for name, parameter in parameters.items() if name not in bound}


def without_bound_values(function: Any) -> Any:
    """A stand-in for a partial, the same for all that bind the same parameters, which a cache may therefore keep."""
    if not isinstance(function, functools.partial):
        return function
    names = (getattr(function, "__name__", None), vars(function).get("__doc__"))
    return _stand_in(without_bound_values(function.func), len(function.args), frozenset(function.keywords), *names)


@functools.lru_cache(maxsize=2048)
def _stand_in(function: Any, count: int, keywords: frozenset[str], name: str | None, docstring: str | None) -> Any:
    partial = functools.partial(function, *[None] * count, **dict.fromkeys(keywords))
    vars(partial).update({key: text for key, text in {"__name__": name, "__doc__": docstring}.items() if text})
    return partial


def summary_of(function: Any) -> str:
    return _SECTION.split(_docstring(function), maxsplit=1)[0].strip()


def _describe_parameters(function: Any, properties: dict[str, Any]) -> None:
    """Gives each parameter's JSON Schema the description and the choices that the docstring has for it."""
    sections = _docstring(function).removeprefix(summary_of(function))
    for name, schema in properties.items():
        heads = (head.replace("{name}", re.escape(name)) for head in _PARAMETER_HEADS)
        entries = (re.search(rf"^{head}(.*(?:\n\1[ \t]+.*)*)", sections, re.M) for head in heads)
        if entry := next(filter(None, entries), None):
            text = " ".join(entry[2].split())
            schema.setdefault("description", _CHOICES.sub("", text))
            for kind in schema.get("anyOf", [schema]):
                if (choices := _CHOICES.search(text)) and kind.get("type") != "null":
                    kind.get("items", kind)["enum"] = _read_choices(name, choices[1])


def _docstring(function: Any) -> str:
    has_own = not isinstance(function, functools.partial) or "__doc__" in vars(function)
    return (inspect.getdoc(function) or "") if has_own else _docstring(function.func)


def _read_choices(name: str, text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return read(text)
    raise TypeError(f"the choices of its parameter {name!r} are no list of values: {text:.100}")
