"""The front end's part. A `ValueError` here is the client's HTTP 400, and the engine never sees the request."""

import inspect
from dataclasses import replace
from typing import Any

from safedecode._chat import Prompt
from safedecode._hosts.vllm import limits, options
from safedecode._hosts.vllm.schemas import PastLimitError, closes, schema_of
from safedecode._hosts.vllm.server import build_starting_tables, task_of, vocabulary_of
from safedecode._request import Request
from safedecode._rules import Rules
from safedecode._sequence import Sequence
from safedecode._vocabulary import Vocabulary


def admit(params: Any, tokenizer: Any | None) -> None:
    """Check a request, then take over its penalties. Without a tokenizer, what needs one is left to the engine."""
    if options.is_opted_out(params):
        options.give_back_penalties(params)
        return
    request = options.read_request(params, options.taken_penalties(params) | options.native_penalties(params))
    if closes(request) or params.structured_outputs is not None or options.has_entries(request.policy):
        vocabulary = None if tokenizer is None else vocabulary_of(tokenizer)
        if vocabulary is not None:  # these are built once, and must not count against the first request's time
            vocabulary.table(build_starting_tables)
        with limits.preparation_time():
            _rehearse(params, request, vocabulary)
    options.take_over_penalties(params)


def tokenizer_of_caller() -> Any | None:
    """vLLM gives `validate_params` no tokenizer, but the input processor that calls it has one."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "vllm.v1.engine.input_processor" and "self" in frame.f_locals:
            return getattr(frame.f_locals["self"], "tokenizer", None)
    return None


def _rehearse(params: Any, request: Request, vocabulary: Vocabulary | None) -> None:
    """Do what the engine will, to learn whether it fails or takes too long."""
    rules = None if vocabulary is None else Rules.of(request.policy, vocabulary)
    try:
        task = replace(task_of(params, request, params.max_tokens), schema=schema_of(params, request))
        if rules is not None:
            # Only the engine knows a budget that the request leaves open.
            Sequence(rules, Prompt(rules.vocabulary, []), task if task.budget else replace(task, answer_tokens=None))
    except Exception as error:
        # vLLM has accepted the schema. If we cannot read it, the engine logs why and goes without the `schema` role.
        if closes(request) or isinstance(error, PastLimitError):
            raise
