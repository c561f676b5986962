"""The keywords that every way in shares, checked and split into a policy and what is asked of schemas and tools."""

import hashlib
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

from safedecode._base import PolicyError, SchemaError
from safedecode._policy import OPTIONS, Policy, checks, merge
from safedecode._schema import Schema
from safedecode._schema.specs import asks_for_text
from safedecode._tools import Toolset
from safedecode._values import Conventions
from .decode_options import DecodeOptions
from .keywords import GuideKeywords, RequestOptions, WrapKeywords
from .sequence import Task

KEYWORDS = ("policy", *WrapKeywords.__annotations__)
_PARSING = ("strict_schema", "key_order")  # options that are part of a parsed schema
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
_TASK_OPTIONS = ("schema_scope", "answer_tokens", "max_reasoning_tokens", "on_budget", "keep_changed_calls")
RUN_OPTIONS = ("seed", "stop", "logprobs")


@dataclass(frozen=True)
class Request:
    """What a reply must be, checked: the policy under which it is written, and its schema or tools."""

    policy: Policy
    schemas: tuple[Schema | None, ...]  # one for each row, or one for all
    is_per_row: bool
    options: RequestOptions  # only those that are set
    toolset: Toolset | None = None
    conventions: Conventions = field(default_factory=Conventions)
    shows_controls: bool = False  # the reply's text keeps every control token but the one that ends it

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes, and a caller's schema or tools may not bear copying

    def updated(self, keywords: Mapping[str, Any]) -> Self:
        """This request with later keywords on top. `schema=None` lifts an earlier schema, and `tools=None` tools."""
        checks.require_known("option", keywords, KEYWORDS)
        if keywords.get("response_format") is not None:
            if keywords.get("schema") is not None:
                raise SchemaError("response_format= is another name for schema=: give one of them")
            keywords = {**keywords, "schema": keywords["response_format"]}
        given = {name: value for name, value in keywords.items() if value is not None}
        later = Policy(**{name: value for name, value in given.items() if name in OPTIONS})
        preset = Policy.preset(given["preset"]) if "preset" in given else None
        options = self._options_with(keywords)
        request = replace(self, policy=merge(self.policy, preset, given.get("policy"), later), options=options)
        if "locale" in given or "today" in given:
            request = replace(request, conventions=Conventions.of(options.get("locale"), options.get("today")))
        if "tools" in keywords or given.keys() & (*_PARSING, *_TOOL_OPTIONS):
            request = replace(request, toolset=request._parsed_tools() if "tools" in options else None)
        return request._with_schemas(keywords)

    def _options_with(self, keywords: Mapping[str, Any]) -> RequestOptions:
        options = {**self.options, **checks.check_keywords(GuideKeywords, keywords)}
        if "tools" in keywords and not keywords["tools"]:
            options.pop("tools", None)
            options.pop("tool_choice", None)
        options |= {name: keywords[name] for name in ("tools", "tool_choice") if keywords.get(name) is not None}
        return cast("RequestOptions", options)

    def _with_schemas(self, keywords: Mapping[str, Any]) -> Self:
        if (schemas := keywords.get("schemas")) is not None:
            if keywords.get("schema") is not None:
                raise SchemaError("give schema= for every row or schemas= for each, not both")
            if not isinstance(schemas, list | tuple) or not schemas:
                raise SchemaError("schemas= must be a list with a schema, or None, for each row")
            return replace(self, schemas=self._parsed(schemas), is_per_row=True)
        if "schema" in keywords:
            return replace(self, schemas=self._parsed([keywords["schema"]]), is_per_row=False)
        if any(keywords.get(name) is not None for name in _PARSING):
            return replace(self, schemas=self._parsed(self.schemas))
        return self

    @property
    def _parsing(self) -> dict[str, Any]:
        return {"strict": self.options.get("strict_schema", False), "key_order": self.options.get("key_order")}

    def _parsed_tools(self) -> Toolset | None:
        choice, parallel = map(self.options.get, _TOOL_OPTIONS)
        return Toolset.parse(self.options.get("tools"), choice=choice, parallel=parallel, **self._parsing)

    def _parsed(self, specs: Iterable[object]) -> tuple[Schema | None, ...]:
        return tuple(
            None if spec is None or asks_for_text(spec) else Schema.parse(spec, **self._parsing) for spec in specs
        )

    @property
    def is_guided(self) -> bool:
        limits_reasoning = not self.options.keys().isdisjoint(("answer_tokens", "max_reasoning_tokens"))
        return any(self.schemas) or self.toolset is not None or limits_reasoning

    @property
    def converts(self) -> bool:
        """Whether a value that the model spelt in another way is written again."""
        return bool(self.options.get("retry_overruled", True))

    def for_rows(self, count: int) -> list[Self]:
        """A request with one schema for each of `count` rows."""
        if not self.is_per_row:
            return [self] * count
        if len(self.schemas) != count:
            raise SchemaError(f"schemas= has {len(self.schemas)} entries, but the batch has {count} rows")
        return [replace(self, schemas=(schema,), is_per_row=False) for schema in self.schemas]

    def refuse_prompt_options(self) -> None:
        """Refuses what a host cannot do if it is handed the prompt's tokens, and hands back only the reply's."""
        for name in ("schema_in_prompt", "retry_overruled", "locale", "today", "source"):
            if self.options.get(name):
                raise PolicyError(f"{name} works where safedecode builds the prompt, as in safedecode.generate")
        for name in ("allow_control_tokens", "keep_changed_calls"):
            if self.options.get(name) is False:
                raise PolicyError(f"{name}=False cannot be done with token ids alone: use safedecode.generate")

    def tasks(self, ending: Task) -> list[Task]:
        """One task for each of `schemas`, given what the host knows of how a reply ends."""
        options: dict[str, Any] = {name: value for name, value in self.options.items() if name in _TASK_OPTIONS}
        options["shows_controls"] = self.shows_controls
        # A choice may be set before its tools are, but not be left without them.
        tools = self.toolset or self._parsed_tools()
        return [replace(ending, schema=schema, tools=tools, **options) for schema in self.schemas]


class RunOptions(NamedTuple):
    """Our keywords for one call, as opposed to those that `wrap` can keep as defaults."""

    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    top_logprobs: int = 0  # for the server

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        return cls.within(DecodeOptions.of({name: keywords.get(name) for name in cls._fields}))

    @classmethod
    def within(cls, options: DecodeOptions) -> Self:
        return cls(options.seed, tuple(options.stop or ()), bool(options.logprobs), options.top_logprobs or 0)


def derived_seed(seed: int, number: int) -> int:
    """A seed for one of several samples. With a sum, seed 1's second sample would be seed 2's first."""
    digest = hashlib.blake2b(f"{seed} {number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def request_of(keywords: Mapping[str, Any]) -> Request:
    return Request(Policy(), (None,), False, {}).updated(keywords)


def token_ids(option: str, value: Any) -> frozenset[int]:
    """An option such as `eos_token_id`, which may be None, an id, a list or a tensor."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return frozenset()
    ids = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(token, numbers.Integral) and int(token) >= 0 for token in ids):
        raise PolicyError(f"{option} must be a token id or a list of them, got {value!r}")
    return frozenset(map(int, ids))
