"""`generate` and `agenerate`: prompts in, results out."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack, overload

from safedecode._base.errors import PolicyError
from safedecode._core.keywords import GenerateKeywords
from safedecode._core.reply import Reply
from safedecode._core.result import Result, read_result
from safedecode._hosts.transformers.call import Call
from safedecode._hosts.transformers.prepare import one_by_one, prepare
from safedecode._hosts.transformers.prompts import Messages, is_batch
from safedecode._hosts.transformers.rewinding import run_rewinding
from safedecode._hosts.transformers.step import Dictation

T = TypeVar("T")
One = str | Messages
Many = list[str] | tuple[str, ...] | Sequence[Messages] | list[One]
Keywords = Mapping[str, Any]


@overload
def generate(
    model: Any, tokenizer: Any, prompt: One, *, schema: type[T], **options: Unpack[GenerateKeywords]
) -> Result[T]: ...
@overload
def generate(
    model: Any, tokenizer: Any, prompt: One, *, schema: object = ..., **options: Unpack[GenerateKeywords]
) -> Result: ...
@overload
def generate(
    model: Any, tokenizer: Any, prompt: Many, *, schema: type[T], **options: Unpack[GenerateKeywords]
) -> list[Result[T]]: ...
@overload
def generate(
    model: Any, tokenizer: Any, prompt: Many, *, schema: object = ..., **options: Unpack[GenerateKeywords]
) -> list[Result]: ...
def generate(model: Any, tokenizer: Any, prompt: Any, **options: Any) -> Result | list[Result]:
    """Answer a prompt, which is a string or a list of messages; a list of prompts is one batch and gives a list.

    Takes the keywords of `wrap` and of transformers' `generate`, and `logprobs`. A string is a user's turn if the
    tokenizer has a chat template, and is continued as it stands if not. A last message by the assistant is
    continued too.
    """
    return _generate(model, tokenizer, prompt, options, None)


@overload
async def agenerate(
    model: Any, tokenizer: Any, prompt: One, *, schema: type[T], **options: Unpack[GenerateKeywords]
) -> Result[T]: ...
@overload
async def agenerate(
    model: Any, tokenizer: Any, prompt: One, *, schema: object = ..., **options: Unpack[GenerateKeywords]
) -> Result: ...
@overload
async def agenerate(
    model: Any, tokenizer: Any, prompt: Many, *, schema: type[T], **options: Unpack[GenerateKeywords]
) -> list[Result[T]]: ...
@overload
async def agenerate(
    model: Any, tokenizer: Any, prompt: Many, *, schema: object = ..., **options: Unpack[GenerateKeywords]
) -> list[Result]: ...
async def agenerate(model: Any, tokenizer: Any, prompt: Any, **options: Any) -> Result | list[Result]:
    """`generate`, in a thread. Cancelling the task stops the generation within a token."""
    abandoned = threading.Event()

    def check() -> None:
        if abandoned.is_set():
            raise asyncio.CancelledError

    try:
        return await asyncio.to_thread(_generate, model, tokenizer, prompt, options, check)
    finally:
        abandoned.set()


def _generate(
    model: Any, tokenizer: Any, prompt: Any, options: Keywords, check: Callable[[], None] | None
) -> Result | list[Result]:
    prompts = prompt if is_batch(prompt) else [prompt]
    if not prompts:
        return []
    call = prepare(model, tokenizer, prompts, options)
    refuse_idle_options(call, options)
    call.checks += [check] if check else []
    results = _results(call, tokenizer, prompts, options, ())
    return results if is_batch(prompt) else results[0]


def answer(
    model: Any, tokenizer: Any, prompts: Sequence[Any], options: Keywords, row_options: Sequence[Keywords] | None = None
) -> list[Result]:
    """`generate` for a batch whose rows may each have a policy, a schema and tools of their own."""
    call = prepare(model, tokenizer, prompts, options, row_options or ())
    return _results(call, tokenizer, prompts, options, row_options or ())


def refuse_idle_options(call: Call, options: Keywords) -> None:
    has_schema = any(any(request.schemas) for request in call.requests)
    has_tools = any("tools" in request.options for request in call.requests)
    needs = {
        "schema_in_prompt": ("a schema", has_schema),
        "key_order": ("a schema or tools", has_schema or has_tools),
        "tool_choice": ("tools", has_tools),
        "parallel_tool_calls": ("tools", has_tools),
    }
    for name, (needed, is_given) in needs.items():
        if options.get(name) and not is_given:
            raise PolicyError(f"{name} would have no effect without {needed}")


def _results(
    call: Call, tokenizer: Any, prompts: Sequence[Any], options: Keywords, row_options: Sequence[Keywords]
) -> list[Result]:
    replies = run_rewinding(call).replies
    if call.options.logprobs and call.settings.branches:
        longest = max(1, *(len(reply.tokens) for reply in replies))
        again = prepare(call.model, tokenizer, prompts, one_by_one(options), row_options)
        again.checks = call.checks
        replies = _scored(again, replies, longest)
    return [read_result(reply) for reply in replies]


def _scored(call: Call, replies: list[Reply], longest: int) -> list[Reply]:
    """Which beam or draft wins is known only at the end, so its tokens are scored by writing them once more."""
    dictation = Dictation([reply.tokens for reply in replies])
    scored = call.run(call.step(), {"max_new_tokens": longest}, [dictation]).replies
    return [reply.with_logprobs(again.logprobs) for reply, again in zip(replies, scored, strict=True)]
