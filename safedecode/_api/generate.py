"""`generate` and `stream`, and their forms for asyncio. A stream's generation runs in a thread of its own."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, Unpack, overload

from safedecode._base import SafeDecodeError
from safedecode._core import GenerateKeywords, Keywords
from .answering import Batch, host_of
from .events import Event, EventStream
from .prompts import Messages, is_batch
from .result import Result

T = TypeVar("T")
One = str | Messages
Many = list[str] | tuple[str, ...] | Sequence[Messages] | list[One]
EventOrError = Event | BaseException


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


@overload
def stream(
    model: Any, tokenizer: Any, prompt: One, *, schema: type[T], **options: Unpack[GenerateKeywords]
) -> Generator[Event[T], None, None]: ...
@overload
def stream(
    model: Any, tokenizer: Any, prompt: One, *, schema: object = ..., **options: Unpack[GenerateKeywords]
) -> Generator[Event, None, None]: ...
def stream(model: Any, tokenizer: Any, prompt: One, **options: Any) -> Generator[Event, None, None]:
    """`generate` for one prompt, event by event. The last event has the `Result`.

    The model is never more than a token ahead of the reader, so leaving the loop stops it. Text that repeats
    verbatim is held back, so that a loop can still be rewound.
    """
    deliveries: queue.SimpleQueue[EventOrError] = queue.SimpleQueue()
    generation = _Generation(deliveries.put, model, tokenizer, prompt, options)
    try:
        while (event := _opened(deliveries.get())).result is None:
            yield event
            generation.ask_for_more()
        yield event
    finally:
        generation.abandon()
        generation.join()


@overload
def astream(
    model: Any, tokenizer: Any, prompt: One, *, schema: type[T], **options: Unpack[GenerateKeywords]
) -> AsyncGenerator[Event[T], None]: ...
@overload
def astream(
    model: Any, tokenizer: Any, prompt: One, *, schema: object = ..., **options: Unpack[GenerateKeywords]
) -> AsyncGenerator[Event, None]: ...
async def astream(model: Any, tokenizer: Any, prompt: One, **options: Any) -> AsyncGenerator[Event, None]:
    """`stream`, for `async for`. It never blocks the event loop, and cancelling the task stops the model."""
    deliveries: asyncio.Queue[EventOrError] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(delivery: EventOrError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is reading
            loop.call_soon_threadsafe(deliveries.put_nowait, delivery)

    generation = _Generation(deliver, model, tokenizer, prompt, options)
    try:
        while (event := _opened(await deliveries.get())).result is None:
            yield event
            generation.ask_for_more()
        yield event
    finally:
        generation.abandon()


def _opened(delivery: EventOrError) -> Event:
    if isinstance(delivery, BaseException):
        raise delivery
    return delivery


class _Abandoned(Exception):
    """Ends a generation whose reader has left."""


class _Generation:
    """Runs the generation, and waits with each event until the reader has asked for it."""

    def __init__(
        self, deliver: Callable[[EventOrError], None], model: Any, tokenizer: Any, prompt: One, options: Keywords
    ) -> None:
        self._deliver = deliver
        self._wanted = threading.Semaphore(1)
        self._is_abandoned = False
        self._stream = EventStream()
        arguments = (self._run, model, tokenizer, prompt, options)
        # A daemon, since a reader who keeps the stream but never reads on must not keep the program alive.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True)
        self._thread.start()

    def ask_for_more(self) -> None:
        self._wanted.release()

    def abandon(self) -> None:
        self._is_abandoned = True
        self._wanted.release()

    def join(self) -> None:
        if self._thread is not threading.current_thread():  # the garbage collector may close a stream from anywhere
            self._thread.join()

    def _run(self, model: Any, tokenizer: Any, prompt: One, options: Keywords) -> None:
        try:
            if is_batch(prompt):
                raise SafeDecodeError("a stream is of one prompt: a string, or a list of messages")
            batch = Batch(host_of(model, tokenizer), [prompt], options)
            batch.jobs = [replace(job, stream=self._stream) for job in batch.jobs]
            (answer,) = batch.answer(self._after_token)
            self._after_token()
            self._deliver(self._stream.last(answer))
        except _Abandoned:
            pass
        except BaseException as error:
            self._deliver(error)

    def _after_token(self) -> None:
        while not self._is_abandoned and self._stream.events:
            self._wanted.acquire()
            self._deliver(self._stream.events.popleft())
        if self._is_abandoned:
            raise _Abandoned
