"""`generate` and `agenerate`: prompts in, results out."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack, overload

from safedecode._api.answering import Batch, host_of
from safedecode._api.prompts import Messages, is_batch
from safedecode._api.result import Result
from safedecode._core.host import Keywords
from safedecode._core.keywords import GenerateKeywords

T = TypeVar("T")
One = str | Messages
Many = list[str] | tuple[str, ...] | Sequence[Messages] | list[One]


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

    def run() -> Result | list[Result]:
        try:
            return _generate(model, tokenizer, prompt, options, check)
        except StopIteration as error:  # a future cannot hold one, and would never finish
            raise RuntimeError("the generation raised StopIteration") from error

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def _generate(
    model: Any, tokenizer: Any, prompt: Any, options: Keywords, after_token: Callable[[], None] | None
) -> Result | list[Result]:
    prompts = prompt if is_batch(prompt) else [prompt]
    answers = Batch(host_of(model, tokenizer), prompts, options).answer(after_token) if prompts else []
    return [answer.result for answer in answers] if is_batch(prompt) else answers[0].result
