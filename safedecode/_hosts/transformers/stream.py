"""`stream` and `astream`: a reply as events, from a generation that runs in a thread of its own."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import Any, TypeVar, Unpack, overload

import torch

from safedecode._base.errors import PolicyError, SafeDecodeError
from safedecode._core.events import Event, EventReader
from safedecode._core.keywords import GenerateKeywords
from safedecode._core.result import read_result
from safedecode._hosts.transformers.generate import One, refuse_idle_options
from safedecode._hosts.transformers.prepare import prepare
from safedecode._hosts.transformers.prompts import is_batch

T = TypeVar("T")
Delivery = Event | BaseException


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

    The model is never more than a token ahead of the reader, so leaving the loop stops it. Text that has been
    shown cannot be taken back, so a loop is pushed in place.
    """
    deliveries: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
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
    deliveries: asyncio.Queue[Delivery] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(delivery: Delivery) -> None:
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


def _opened(delivery: Delivery) -> Event:
    if isinstance(delivery, BaseException):
        raise delivery
    return delivery


class _Abandoned(Exception):
    """Ends a generation whose reader has left."""


class _Generation:
    """Runs the generation, and is its streamer: transformers calls `put` with the prompt, and then each token."""

    def __init__(
        self, deliver: Callable[[Delivery], None], model: Any, tokenizer: Any, prompt: One, options: Mapping[str, Any]
    ) -> None:
        self._deliver = deliver
        self._wanted = threading.Semaphore(1)
        self._is_abandoned = False
        self._ids: list[int] | None = None
        self._reader: EventReader | None = None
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

    def _run(self, model: Any, tokenizer: Any, prompt: One, options: Mapping[str, Any]) -> None:
        try:
            self._deliver(self._generate(model, tokenizer, prompt, options))
        except _Abandoned:
            pass
        except BaseException as error:
            self._deliver(error)

    def _generate(self, model: Any, tokenizer: Any, prompt: One, options: Mapping[str, Any]) -> Event:
        if is_batch(prompt):
            raise SafeDecodeError("a stream is of one prompt: a string, or a list of messages")
        if options.get("streamer") is not None or options.get("loop_rewind"):
            name = "loop_rewind" if options.get("loop_rewind") else "streamer"
            raise PolicyError(f"{name} would have no effect in a stream")
        call = prepare(model, tokenizer, [prompt], {**options, "streamer": self})
        refuse_idle_options(call, options)
        if call.settings.has_beams:
            raise PolicyError("beams have no reply until they end, so a stream needs num_beams=1")
        if call.options.logprobs and call.settings.branches:
            raise PolicyError("a stream gives logprobs only without drafts")
        self._step, self._stop = call.step(), call.options.stop
        (reply,) = call.run(self._step).replies
        return (self._reader or EventReader(reply.start, self._stop)).last(read_result(reply))

    def put(self, tokens: torch.Tensor) -> None:
        self._go_on_if_read()
        if self._ids is None:
            self._ids = tokens.flatten().tolist()
            return
        rows = self._step.groups[0]
        self._reader = self._reader or EventReader(rows.prompts[0].sequence, self._stop)
        for token in tokens.flatten().tolist():
            event = self._reader.read(token, rows.verdict_after(self._ids))
            self._ids.append(token)
            if event:
                self._wanted.acquire()
                self._go_on_if_read()
                self._deliver(event)

    def end(self) -> None:
        """What is still held back goes out with the result."""

    def _go_on_if_read(self) -> None:
        if self._is_abandoned:
            raise _Abandoned
