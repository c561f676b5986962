"""The keywords that every way in shares, checked and split into a policy and what is asked of the schema."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from safedecode._errors import PolicyError, SchemaError
from safedecode._forking import Shared
from safedecode._policy import OPTIONS, Policy, checks, merge
from safedecode._schema import Schema
from safedecode._sequence import Task

_SCHEMA_CHECKS: dict[str, checks.Check] = {
    "schema_scope": checks.Choice("reply", "block"),
    "answer_tokens": checks.Integer(1),
    "on_budget": checks.Choice("close", "cut", "raise"),
    "strict_schema": checks.Choice(True, False),
}
KEYWORDS = (*OPTIONS, "policy", "schema", "schemas", *_SCHEMA_CHECKS)


@dataclass(frozen=True)
class Request(Shared):
    policy: Policy
    schemas: tuple[Schema | None, ...]  # one for each row, or one for all
    is_per_row: bool
    options: Mapping[str, Any]  # those of `_SCHEMA_CHECKS` that are set

    def updated(self, keywords: Mapping[str, Any]) -> Self:
        """This request with later keywords on top. `schema=None` lifts an earlier schema."""
        for name in keywords:
            if name not in KEYWORDS:
                raise checks.unknown_name("option", name, KEYWORDS)
        given = {name: value for name, value in keywords.items() if value is not None}
        later = Policy(**{name: value for name, value in given.items() if name in OPTIONS})
        options = {name: check(name, given[name]) for name, check in _SCHEMA_CHECKS.items() if name in given}
        request = replace(
            self, policy=merge(self.policy, given.get("policy"), later), options={**self.options, **options}
        )
        if "schemas" in given:
            if "schema" in given:
                raise SchemaError("give schema= for every row or schemas= for each, not both")
            if not isinstance(given["schemas"], list | tuple) or not given["schemas"]:
                raise SchemaError("schemas= must be a list with a schema, or None, for each row")
            return replace(request, schemas=request._parsed(given["schemas"]), is_per_row=True)
        if "schema" in keywords:
            return replace(request, schemas=request._parsed([keywords["schema"]]), is_per_row=False)
        return replace(request, schemas=request._parsed(self.schemas)) if "strict_schema" in given else request

    def _parsed(self, specs: Iterable[object]) -> tuple[Schema | None, ...]:
        strict = self.options.get("strict_schema", False)
        return tuple(None if spec is None else Schema.parse(spec, strict=strict) for spec in specs)

    @property
    def is_guided(self) -> bool:
        return any(schema is not None for schema in self.schemas) or "answer_tokens" in self.options

    def tasks(self, ending: Task) -> list[Task]:
        """One task for each of `schemas`, given what the host knows of how a reply ends."""
        options = {name: value for name, value in self.options.items() if name != "strict_schema"}
        return [replace(ending, schema=schema, **options) for schema in self.schemas]


def request_of(keywords: Mapping[str, Any]) -> Request:
    return Request(Policy(), (None,), False, {}).updated(keywords)


def token_ids(option: str, value: Any) -> frozenset[int]:
    """An option such as `eos_token_id`, which may be None, an id, a list or a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    ids = [] if value is None else value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(token, numbers.Integral) and int(token) >= 0 for token in ids):
        raise PolicyError(f"{option} must be a token id or a list of them, got {value!r}")
    return frozenset(map(int, ids))
