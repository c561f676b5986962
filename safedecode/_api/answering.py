"""Prompts and keywords in, answers out, on any host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from safedecode._base import PolicyError
from safedecode._core import KEYWORDS, Host, Job, Keywords, Outcome, Reply, Request
from safedecode._vocabulary import Vocabulary
from .evidence import evidence_of, source_text, texts_of
from .prompts import encode
from .result import Result, read_result
from .schema_note import what_is_unsaid, whole_schema


class Answer(NamedTuple):
    job: Job
    reply: Reply
    outcome: Outcome
    result: Result


def host_of(model: Any, tokenizer: Any) -> Host:
    if hasattr(type(model), "safedecode_host"):  # a GGUF, or a model that is being served
        host: Host = model.safedecode_host(tokenizer)
        return host
    from safedecode._hosts.transformers.host import TransformersHost  # loads torch

    return TransformersHost(model, tokenizer)


class Batch:
    """Prompts that are decoded together. `row_options` give each a policy, schema or tools of its own."""

    def __init__(
        self, host: Host, prompts: Sequence[Any], options: Keywords, row_options: Sequence[Keywords] = ()
    ) -> None:
        self.host, self._prompts = host, prompts
        self.keywords = {name: value for name, value in options.items() if name not in KEYWORDS}  # the engine's own
        self._template_options = self.keywords.pop("chat_template_kwargs", None) or {}
        ours = {name: value for name, value in options.items() if name in KEYWORDS}
        requests = host.request(self.keywords).updated(ours).for_rows(len(prompts))
        if row_options:
            requests = [request.updated(own) for request, own in zip(requests, row_options, strict=True)]
        else:
            _refuse_idle_options(requests, options)
        self.jobs = [self._job(row, request) for row, request in enumerate(requests)]

    def answer(self, after_token: Callable[[], None] | None = None) -> list[Answer]:
        replies = self.host.decode(self.jobs, self.keywords, after_token)
        return [answer_of(job, reply) for job, reply in zip(self.jobs, replies, strict=True)]

    def _job(self, row: int, request: Request) -> Job:
        tokenizer = self.host.tokenizer
        prompt = self._prompts[row]
        template_options = self._template_options
        if request.toolset:
            template_options = {**template_options, "tools": request.toolset.for_template(Vocabulary.of(tokenizer))}
        is_allowed = request.options.get("allow_control_tokens", False)
        note = _note(request, prompt)
        tokens, media = encode(tokenizer, prompt, template_options, note, allow_control_tokens=is_allowed)
        return Job(tokens, request, media, source_text(self._source(row, request), prompt))

    def _source(self, row: int, request: Request) -> str | bool | None:
        source: str | bool | list[str] | None = request.options.get("source")
        if not isinstance(source, list):
            return source
        if len(source) != len(self._prompts):
            raise PolicyError(f"source has {len(source)} texts, but there are {len(self._prompts)} prompts")
        return source[row]


def answer_of(job: Job, reply: Reply) -> Answer:
    reply = reply.before_stop()
    outcome = reply.outcome()
    result = read_result(reply, outcome)
    if job.source is not None:
        places, ungrounded = evidence_of(outcome, job.source, job.request.conventions)
        result = replace(result, evidence=places, ungrounded=ungrounded)
    return Answer(job, reply, outcome, result)


def _note(request: Request, prompt: Any) -> str:
    """Returns what `schema_in_prompt` adds to the prompt."""
    schema = request.schemas[0]
    shown = request.options.get("schema_in_prompt")
    if not (schema and shown):
        return ""
    if shown == "auto":
        said = "\n".join(texts_of(prompt, ("system", "developer", "user")))
        return what_is_unsaid(schema, said)
    return whole_schema(schema)


def _refuse_idle_options(requests: list[Request], options: Keywords) -> None:
    has_schema = any(any(request.schemas) for request in requests)
    has_tools = any("tools" in request.options for request in requests)
    needs = {
        "schema_in_prompt": ("a schema", has_schema),
        "key_order": ("a schema or tools", has_schema or has_tools),
        **dict.fromkeys(("locale", "today", "source"), ("a schema or tools", has_schema or has_tools)),
        "tool_choice": ("tools", has_tools),
        "parallel_tool_calls": ("tools", has_tools),
    }
    for name, (needed, is_given) in needs.items():
        if options.get(name) and not is_given:
            raise PolicyError(f"{name} would have no effect without {needed}")
