"""A JSON Schema as its author wrote it: its draft and its references."""

import importlib
import json
import re
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing.exceptions
import referencing.jsonschema

from safedecode._base import SchemaError
from safedecode._reading import to_pointer
from .patterns import read_pattern, to_python
from .work import spend

MAX_SCHEMA_DEPTH = 100
MAX_PATTERN = 10_000
_CONTAINER_WORK = 400  # the metaschema's, for one object or array of a schema

_DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "draft-07": jsonschema.Draft7Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-04": jsonschema.Draft4Validator,
}
# It holds the drafts' own metaschemas, and has no way to fetch anything else.
REGISTRY: Any = importlib.import_module("jsonschema_specifications").REGISTRY
# Keywords that count wherever another does: its helpers, and two that authors use whatever their draft.
_COMPANIONS = {
    "then": "if",
    "else": "if",
    "exclusiveMinimum": "minimum",
    "exclusiveMaximum": "maximum",
    "minContains": "dependentRequired",
    "maxContains": "dependentRequired",
    "const": "enum",
    "dependencies": "required",
}
_is_annotation = re.compile(
    r"\$.*|x-.*|content[A-Z].*|(?:min|max)Contains|id|definitions|title|description|default|examples"
    r"|deprecated|readOnly|writeOnly|nullable"
).fullmatch


class WrittenSchema:
    def __init__(self, text: str) -> None:
        self.root: Any = json.loads(text)
        self._pointers = dict(_locate(self.root))
        spend(len(text) + _CONTAINER_WORK * len(self._pointers))
        self.draft = _choose_draft(self.root)
        self.references = [name for name in ("$ref", "$dynamicRef", "$recursiveRef") if name in self.draft.VALIDATORS]
        self.has_dynamic_references = any(name in text for name in self.references[1:])
        self.has_nullable = '"nullable"' in text
        self._rules = referencing.jsonschema.specification_with(self.draft.ID_OF(self.draft.META_SCHEMA))
        self._root_resolver = REGISTRY.resolver_with_root(self._rules.create_resource(self.root))
        self._resolvers: dict[int, Any] = {}
        self._targets: dict[tuple[int, str], Any] = {}
        self._visit(self.root, self._root_resolver)

    def pointer(self, schema: Any) -> str:
        return self._pointers.get(id(schema), "")

    def target(self, schema: Any, keyword: str) -> Any:
        """The schema that a reference keyword leads to."""
        if (id(schema), keyword) not in self._targets:
            reference = schema[keyword]
            try:
                found = self._resolvers[id(schema)].lookup(reference)
            except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
                why = "" if str(reference).startswith("#") else "; a remote $ref is never fetched"
                raise self.error(schema, keyword, f"{reference!r} is not in this schema{why}") from None
            if id(found.contents) not in self._resolvers:  # it stands where no metaschema looked
                is_metaschema = isinstance(found.contents, dict) and id(found.contents) not in self._pointers
                if not is_metaschema and (fault := _fault(self.draft, found.contents, self.pointer(found.contents))):
                    raise fault
                self._visit(found.contents, found.resolver)
            self._targets[id(schema), keyword] = found.contents
        return self._targets[id(schema), keyword]

    def in_force(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The keywords that constrain a value under this schema's draft."""
        known = self.draft.VALIDATORS
        if "$ref" in schema and "dependentRequired" not in known:  # before 2019, its siblings are ignored
            return {"$ref": schema["$ref"]}
        return {key: value for key, value in schema.items() if key in known or _COMPANIONS.get(key) in known}

    def unknown_keywords(self) -> list[str]:
        """The root's keys that mean nothing, if it has no keyword that constrains: it may be no schema at all."""
        if not isinstance(self.root, dict) or self.in_force(self.root):
            return []
        return [key for key in self.root if not _is_annotation(key)]

    def resolver(self, schema: Any) -> Any:
        return self._resolvers.get(id(schema), self._root_resolver)

    def error(self, schema: Any, keyword: str, problem: str) -> SchemaError:
        return SchemaError(f"bad schema at {self.pointer(schema) + to_pointer([keyword])!r}: {problem}")

    def _visit(self, schema: Any, resolver: Any) -> None:
        pending = [(schema, resolver)]
        while pending:
            schema, resolver = pending.pop()
            if not isinstance(schema, dict) or id(schema) in self._resolvers:
                continue
            self._resolvers[id(schema)] = resolver
            if id(schema) in self._pointers:
                self._respell(schema)
            children = list(self._rules.subresources_of(schema))
            if isinstance(schema.get("dependencies"), dict):
                children += schema["dependencies"].values()
            for child in (child for child in children if isinstance(child, dict)):
                pending.append((child, resolver.in_subresource(self._rules.create_resource(child))))

    def _respell(self, schema: dict[str, Any]) -> None:
        schema.pop("$schema", None)  # at which jsonschema would switch to a stock validator
        match schema:
            case {"discriminator": {"propertyName": str(tag)}} if "oneOf" in schema or "anyOf" in schema:
                # OpenAPI and pydantic choose the branch by its tag, so a default cannot stand in for it.
                schema["required"] = list(dict.fromkeys([*schema.get("required", ()), tag]))
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = self._python_pattern(schema, "pattern", schema["pattern"])
        if isinstance(patterns := schema.get("patternProperties"), dict):
            respelt = (self._python_pattern(schema, "patternProperties", key) for key in patterns)
            schema["patternProperties"] = dict(zip(respelt, patterns.values(), strict=True))

    def _python_pattern(self, schema: Any, keyword: str, source: str) -> str:
        if len(source) > MAX_PATTERN:
            raise self.error(schema, keyword, f"a pattern may have at most {MAX_PATTERN:,} characters")
        try:
            return read_pattern(to_python(source)).source
        except re.error as error:
            raise self.error(schema, keyword, f"{source!r:.200} is not a usable pattern: {error}") from None


def is_nullable(schema: dict[str, Any]) -> bool:
    """Whether null fits, whatever else the schema says. Transformers writes this OpenAPI keyword for optional types."""
    return schema.get("nullable") is True


def _locate(root: Any) -> Iterator[tuple[int, str]]:
    pending = [(root, "", 1)] if isinstance(root, dict | list) else []
    while pending:
        value, pointer, depth = pending.pop()
        if depth > MAX_SCHEMA_DEPTH:
            raise SchemaError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep at {brief(pointer)!r}")
        yield id(value), pointer
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(child, dict | list):
                pending.append((child, pointer + to_pointer([step]), depth + 1))


def _choose_draft(root: Any) -> Any:
    """The draft that `$schema` names, or else the newest under which the schema is well formed."""
    named = str(root.get("$schema", "")) if isinstance(root, dict) else ""
    if re.search(r"draft-0[0-3]\b", named):
        raise SchemaError(f"bad schema at '/$schema': drafts 4 to 2020-12 are supported, got {named!r}")
    faults = []
    for draft in [draft for name, draft in _DRAFTS.items() if name in named] or _DRAFTS.values():
        fault = _fault(draft, root, "")
        if fault is None:
            return draft
        faults.append(fault)
    raise faults[0]


def _fault(draft: Any, schema: Any, pointer: str) -> SchemaError | None:
    if isinstance(schema, bool):
        return None
    error = next(draft(draft.META_SCHEMA, registry=REGISTRY).iter_errors(schema), None)
    if error is None:
        return None
    error = jsonschema.exceptions.best_match([error])
    return SchemaError(f"bad schema at {pointer + to_pointer(error.absolute_path)!r}: {brief(error.message)}")


def brief(message: str) -> str:
    return message if len(message) <= 200 else f"{message[:100]} ... {message[-100:]}"
