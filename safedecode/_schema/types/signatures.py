"""A function's parameters, less those that a `functools.partial` has bound, and what its docstring says of them."""

import ast
import contextlib
import functools
import inspect
import json
import re
from typing import Any

_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Yields|Raises|Examples?)(?::|\n-+)$|:param )", re.M)
# How Google's, Sphinx's and NumPy's docstrings begin a parameter's description.
_PARAMETER_HEADS = (r"([ \t]+){name}(?: \(.*?\))?:", r"():param (?:\S+ )?{name}:", r"(){name}(?: ?:.*)?$")
_CHOICES = re.compile(r"\s*\(choices:\s*(\[.*\])\)", re.I)  # as transformers reads them


def underlying(function: Any) -> Any:
    return underlying(function.func) if isinstance(function, functools.partial) else function


def free_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """`inspect.signature` keeps a bound keyword, as a default that a caller may override."""
    inner = inspect.unwrap(function, stop=lambda each: isinstance(each, functools.partial))
    if not isinstance(inner, functools.partial):
        return dict(inspect.signature(function, eval_str=True).parameters)
    parameters = free_parameters(inner.func)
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


def describe_parameters(function: Any, properties: dict[str, Any]) -> None:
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
