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
    """Answers a prompt, and returns a `Result`. A list of prompts runs as one batch, and gives a list of results.

    `model` and `tokenizer` come from `load`, or from transformers. A prompt is a string or a list of messages. A string
    becomes a user's turn if the tokenizer has a chat template, and is continued as it stands if not. A last message by
    the assistant is continued too.

        result = safedecode.generate(model, tokenizer, "Extract the invoice as JSON: ...", schema=Invoice)
        result.data  # an Invoice
        result.changes  # such as (Change(pointer='/currency', cause='schema', wanted='JPY'),)

    With `schema`, the reply is held to a type or a JSON Schema, and is closed before its tokens run out. A valid reply
    may still be wrong: where the schema forbids what the model meant, the model has to write something else. So read
    `result.changes` before you act on `result.data`. It lists each value that the schema, the token budget or the loop
    guard decided, with what the model wanted.

    Keywords for structured output:

    - `schema`: a Pydantic model or any other type that Pydantic knows; a JSON Schema as a dict, JSON text or a `Path`;
      a function, for its arguments; or an `re.Pattern`, for plain text. `response_format` is another name for it.
    - `schemas`: a list with a schema, or None, for each prompt of a batch.
    - `schema_in_prompt`: True shows the model the schema, and "auto" does so if the prompt leaves a field unnamed.
    - `schema_scope`: "reply" (the default) binds the whole reply, and "block" allows prose around the JSON.
    - `key_order`: which keys keep the schema's order: the "required" ones (the default), all ("schema") or none
      ("any").
    - `on_budget`: what to do with a document that does not fit: "close" it (the default), "cut" it off, or "raise".
    - `strict_schema`: True refuses a schema that decoding cannot fully enforce, where the default is to warn.
    - `retry_overruled`: by default a value in another spelling, such as 12/25/2024 for a date, is converted. False
      converts nothing.
    - `locale`, `today`: how the text writes dates and numbers, such as "en_GB", and the date from which "tomorrow"
      counts.
    - `source`: a text in which to look for each value, a list with one for each prompt, or True for the user's and the
      tools' messages. It fills `result.evidence` and `result.ungrounded`.

    Keywords for tools:

    - `tools`: a list of functions, Pydantic models or OpenAI-style dicts. The calls are in `result.tool_calls`, and
      safedecode never runs them.
    - `tool_choice`: "auto" (the default), "required", "none", or the name of a tool.
    - `parallel_tool_calls`: False allows only one call in a reply.
    - `keep_changed_calls`: True leaves a call with a changed value in `result.tool_calls`. By default it goes to
      `result.withheld_tool_calls`.

    Keywords for repetition, which `help(safedecode.Policy)` explains one by one. With none of them, a bounded default
    penalty and the loop guard apply.

    - `policy`: a `Policy`, the name of a preset, or the `Path` of a policy file. `preset` takes only a name. The
      keywords below override both.
    - Penalties: `repetition_penalty`, `frequency_penalty`, `presence_penalty`, `repetition_form`,
      `no_repeat_ngram_size`, `dry_multiplier`, `dry_base`, `dry_allowed_length`, `max_penalty` and
      `light_after_number`.
    - Which earlier tokens count: `window`, `half_life` and `count_prompt`.
    - Which tokens are affected: `protect`, `exempt`, `penalize`, `vary`, `logit_bias`, `languages` and `stopwords`.
    - Prose, code and JSON: `mode` and `modes`.
    - Loops: `loop_guard`, `loop_patience`, `loop_exit`, `loop_rewind` and `max_repeated_calls`.

    Keywords for the reply's length:

    - `max_new_tokens`: the token budget, which is 256 by default. Reasoning counts towards it.
    - `min_new_tokens`, `max_time`: the fewest tokens, and the most seconds.
    - `stop`: a text, or a list of texts, that ends the answer and is left out of it.
    - `max_reasoning_tokens`, `answer_tokens`: end the reasoning after this many tokens, or when this many are left.

    Keywords for decoding:

    - `do_sample`: True turns sampling on. `temperature`, `top_k`, `top_p`, `min_p` and `typical_p` shape it, and `seed`
      makes it repeatable.
    - `logprobs`: True fills `result.logprobs` and `result.confidence`.
    - `drafts`: False decodes one token in each pass of the model.
    - A transformers model also takes the other keywords of transformers' `generate`, such as `num_beams`.

    Keywords for the prompt:

    - `chat_template_kwargs`: variables for the chat template, such as `{"enable_thinking": False}`.
    - `allow_control_tokens`: True lets a user's or a tool's text spell control tokens, such as `<|im_end|>`.

    Raises `PolicyError` for a bad option, `SchemaError` for a bad schema or a budget that no document fits, and their
    base `SafeDecodeError` for a prompt that the model cannot take.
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
    """Runs `generate` in a thread, so that it does not block the event loop.

    It takes, returns and raises what `generate` does. Cancelling the task stops the generation within a token.

        result = await safedecode.agenerate(model, tokenizer, "Name three fish.", schema=list[str])
    """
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
    """Answers one prompt, and yields an `Event` for each new piece of the reply. The last event has the `Result`.

    It takes the keywords of `generate`, except those for beam search.

        for event in safedecode.stream(model, tokenizer, "Describe Lisbon."):
            print(event.text, end="")
        print(event.result.changes)

    The model runs in a thread that waits for the reader, so leaving the loop stops it. Text that may still be taken
    back is held until that is settled: a verbatim repeat, the start of a `stop` text, or a value that may be converted.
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
    """Yields the events of `stream` to an `async for` loop.

    It takes what `stream` does. It never blocks the event loop, and cancelling the task stops the model.

        async for event in safedecode.astream(model, tokenizer, "Describe Lisbon."):
            print(event.text, end="")
    """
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
