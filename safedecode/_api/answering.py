"""Prompts and keywords in, answers out, on any host. A value overruled for its spelling is asked for again."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from safedecode._base import EngineError, PolicyError, SafeDecodeError
from safedecode._core import KEYWORDS, Host, Job, Keywords, Outcome, Reply, Request
from safedecode._core.host import is_irrevocable
from safedecode._schema.changes import OverruledValue, hint, is_respelling, loses_a_copy
from safedecode._vocabulary import Vocabulary
from .prompts import encode, schema_note
from .result import Result, read_result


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
        began, answers = time.monotonic(), self._decode(self.jobs, self.keywords, after_token)
        notes = {row: note for row, answer in enumerate(answers) if (note := self._spelling_note(answer))}
        keywords = self.keywords
        if (seconds := keywords.get("max_time")) is not None:
            keywords = keywords | {"max_time": seconds - (time.monotonic() - began)}
        if not notes or keywords.get("max_time", 1) <= 0:
            return answers
        try:
            jobs = [self._job(row, self.jobs[row].request, note) for row, note in notes.items()]
            jobs = [replace(job, step_work=self.jobs[0].step_work) for job in jobs]
            for row, second in zip(notes, self._decode(jobs, keywords, after_token), strict=True):
                answers[row] = _better(answers[row], second)
        except EngineError:
            raise
        except SafeDecodeError:  # the note did not fit: the first attempt stands, and reports its changes
            pass
        return answers

    def _job(self, row: int, request: Request, note: str = "") -> Job:
        tokenizer, schema, template_options = self.host.tokenizer, request.schemas[0], self._template_options
        if schema and request.options.get("schema_in_prompt"):
            note = f"{schema_note(schema)}\n\n{note}".rstrip()
        if request.toolset:
            template_options = {**template_options, "tools": request.toolset.for_template(Vocabulary.of(tokenizer))}
        is_allowed = request.options.get("allow_control_tokens", False)
        tokens, media = encode(tokenizer, self._prompts[row], template_options, note, allow_control_tokens=is_allowed)
        return Job(tokens, request, media)

    def _decode(self, jobs: list[Job], keywords: Keywords, after_token: Callable[[], None] | None) -> list[Answer]:
        replies = self.host.decode(jobs, keywords, after_token)
        return [answer_of(job, reply) for job, reply in zip(jobs, replies, strict=True)]

    def _spelling_note(self, answer: Answer) -> str:
        """It names only the values at fault: a hint for every field makes small models worse at the others."""
        is_sent = answer.job.stream or is_irrevocable(self.keywords)
        if is_sent or answer.job.script or not answer.job.request.options.get("retry_overruled", True):
            return ""
        hints = (hint(value.path, value.spelling) for value in answer.outcome.guide.overruled if value.spelling)
        return " ".join(dict.fromkeys(hints))


def answer_of(job: Job, reply: Reply) -> Answer:
    reply = reply.before_stop()
    return Answer(job, reply, outcome := reply.outcome(), read_result(reply, outcome))


def _better(first: Answer, second: Answer) -> Answer:
    """A change of the first attempt stays on record unless the second shows that it was only one of spelling."""
    source, written = first.reply.start.prompt.given, _values(second)
    free = written.keys() - second.result.forced
    unforced = [value for value in first.outcome.guide.overruled if value.change.pointer in free]
    calls = [[call.name for call in answer.outcome.sequence.tool_calls] for answer in (first, second)]
    is_better = any(value.spelling for value in unforced) and len(second.result.changes) < len(first.result.changes)
    own = {pointer: value for pointer, value in _values(first).items() if pointer not in first.result.forced}
    # Our note can spoil other values: asked for plain numbers, a model may drop a decimal point.
    if not (is_better and second.result.valid and calls[0] == calls[1]) or loses_a_copy(own, written, source):
        return first._replace(result=replace(first.result, attempts=2))

    def is_repaired(value: OverruledValue) -> bool:
        whole = " ".join(each.text for each in second.outcome.guide.documents)
        return bool(value.spelling) and is_respelling(written[value.change.pointer], value.wanted, source, whole)

    inherited = list(itertools.filterfalse(is_repaired, unforced))
    result = read_result(second.reply, second.outcome, inherited)
    return second._replace(result=replace(result, attempts=2))


def _values(answer: Answer) -> dict[str, str]:
    documents = answer.outcome.guide.documents
    return {pointer: each.text[start:end] for each in documents for pointer, start, end in each.values(leaves=False)}


def _refuse_idle_options(requests: list[Request], options: Keywords) -> None:
    has_schema = any(any(request.schemas) for request in requests)
    has_tools = any("tools" in request.options for request in requests)
    needs = {
        "schema_in_prompt": ("a schema", has_schema),
        "key_order": ("a schema or tools", has_schema or has_tools),
        "tool_choice": ("tools", has_tools),
        "parallel_tool_calls": ("tools", has_tools),
    }
    for name, (needed, is_given) in needs.items():
        if options.get(name) and not is_given:
            raise PolicyError(f"{name} would have no effect without {needed}")
