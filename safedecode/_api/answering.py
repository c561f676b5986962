"""Prompts and keywords in, answers out, on any host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from safedecode._base import PolicyError
from safedecode._core import Host, Job, Keywords, Logprob, Outcome, Reply, Request
from safedecode._vocabulary import Vocabulary
from .evidence import evidence_of, source_text, texts_of
from .order import Order
from .prompts import encode
from .result import Result, read_result
from .schema_note import what_is_unsaid, whole_schema


class Answer(NamedTuple):
    job: Job
    reply: Reply
    outcome: Outcome
    result: Result
    stop_text: str | None = None  # the one that ended the reply
    prompt_logprobs: list[Logprob] | None = None  # of all but its first token, where it was scored


def host_of(model: Any, tokenizer: Any) -> Host:
    if hasattr(type(model), "safedecode_host"):  # a GGUF, or a model that is being served
        host: Host = model.safedecode_host(tokenizer)
        return host
    from safedecode._hosts.transformers.host import TransformersHost  # loads torch

    return TransformersHost(model, tokenizer)


class Batch:
    """Prompts that are decoded together. `row_options` give each a policy, schema or tools of its own."""

    def __init__(
        self, host: Host, prompts: Sequence[Any], options: Order | Keywords, row_options: Sequence[Keywords] = ()
    ) -> None:
        """`options` are an order, or the keywords of `generate` from which to make one."""
        if isinstance(options, Order):
            order = options
        else:
            order = Order.of(host, options)
            if not row_options:
                order.refuse_idle(options)
        self.host = host
        self.decoding = order.decoding
        self._prompts = prompts
        self._template_variables = order.template_variables
        requests = order.request.for_rows(len(prompts))
        if row_options:
            requests = [request.updated(own) for request, own in zip(requests, row_options, strict=True)]
        self.jobs = [self._job(row, request) for row, request in enumerate(requests)]

    def answer(self, after_token: Callable[[], None] | None = None) -> list[Answer]:
        replies = self.host.decode(self.jobs, self.decoding, after_token)
        return [answer_of(job, reply) for job, reply in zip(self.jobs, replies, strict=True)]

    def _job(self, row: int, request: Request) -> Job:
        tokenizer = self.host.tokenizer
        prompt = self._prompts[row]
        variables = self._template_variables
        if request.toolset:
            variables = {**variables, "tools": request.toolset.for_template(Vocabulary.of(tokenizer))}
        is_allowed = bool(request.options.get("allow_control_tokens"))
        note = _note(request, prompt)
        tokens, media = encode(tokenizer, prompt, variables, note, allow_control_tokens=is_allowed)
        return Job(tokens, request, media, source_text(self._source(row, request), prompt))

    def _source(self, row: int, request: Request) -> str | bool | None:
        source = request.options.get("source")
        if not isinstance(source, list):
            return source
        if len(source) != len(self._prompts):
            raise PolicyError(f"source has {len(source)} texts, but there are {len(self._prompts)} prompts")
        return source[row]


def answer_of(job: Job, written: Reply) -> Answer:
    reply = written.before_stop()
    outcome = reply.outcome()
    result = read_result(reply, outcome)
    if job.source is not None:
        places, ungrounded = evidence_of(outcome, job.source, job.request.conventions)
        result = replace(result, evidence=places, ungrounded=ungrounded)
    return Answer(job, reply, outcome, result, _stop_text(written, reply))


def _stop_text(written: Reply, kept: Reply) -> str | None:
    """Returns the first stop text in what was cut from a reply."""
    vocabulary = written.start.rules.vocabulary
    whole_tokens = len(kept.tokens) - 1 if kept.last_size else len(kept.tokens)
    cut = vocabulary.join(written.tokens[whole_tokens:])[kept.last_size :].decode(errors="replace")
    return min((text for text in written.start.task.stop if text in cut), key=cut.index, default=None)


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
