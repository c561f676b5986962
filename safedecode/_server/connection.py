"""One request and its response. The work runs in a thread, which hands what it has to the event loop."""

import asyncio
import contextlib
import json
import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from fastapi import Response
from fastapi.responses import StreamingResponse

from safedecode._api.turn_events import TurnEnd
from safedecode._base import EngineError
from .json_objects import Json, parse_body
from .refusals import Refusal
from .reports import WARNINGS, Usage
from .served import Served
from .translator import Translator
from .worker import ChoiceEvents, Work, batch_of

logger = logging.getLogger("safedecode.server")
PING_SECONDS = 10.0


class Accepted(NamedTuple):
    """A stream may begin."""

    translator: Translator
    prompt_tokens: int


class NewEvents(NamedTuple):
    events: ChoiceEvents
    is_last: bool = False


# A stream is `Accepted`, and then has `NewEvents`. Any other request has one delivery: its body, as JSON text.
Delivery = Accepted | NewEvents | Refusal | str


class Connection:
    def __init__(self, served: Served, path: str, protocol: type[Translator]) -> None:
        self._served = served
        self._path = path
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._deliveries = asyncio.Queue[Delivery]()
        self._began = time.monotonic()
        self._is_abandoned = False

    def work(self, data: bytes) -> None:
        """Answers the request. It runs in a thread, and always ends with a delivery."""
        WARNINGS.set([])
        body: Json = {}
        last: Delivery
        try:
            body = parse_body(data)
            last, summary = self._answer(self._protocol(body, self._served))
        except Exception as error:
            last = self._refusal_of(error, body)
            summary = str(last.status)
        logger.info("%s %s, %.2f s", self._path, summary, time.monotonic() - self._began)
        self._deliver(last)

    async def respond(self, receive: Callable[[], Awaitable[Any]], shape: Callable[[Refusal], Json]) -> Response:
        """Waits for the status, which a stream has as soon as its request is accepted."""
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnection comes
        leaving.add_done_callback(self._abandon)
        first = await self._deliveries.get()
        if isinstance(first, Refusal):
            return json_response(shape(first), first.status)
        if isinstance(first, Accepted):
            return StreamingResponse(self._stream(first), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        return Response(first, media_type="application/json")

    def _answer(self, translator: Translator) -> tuple[Delivery, str]:
        """Returns the last delivery, and a line for the log."""
        submission = translator.submission
        work = self._accept(translator)
        events = work.run(lambda events: self._deliver(NewEvents(events)), lambda: self._is_abandoned)
        summary = _summary([event for _, event in events if isinstance(event, TurnEnd)], submission.n)
        if submission.streams:
            return NewEvents(events, is_last=True), summary
        for _ in (*translator.opening(work.prompt_tokens), *_frames(translator, events)):
            pass  # only the body that they build is wanted
        return json.dumps(translator.body()), summary

    def _accept(self, translator: Translator) -> Work:
        streams = translator.submission.streams
        try:
            work = Work(self._served, translator.submission)
        except Exception as error:
            if streams and translator.streams_refusal(Refusal.of(error, {})):
                self._deliver(Accepted(translator, 0))
            raise
        if streams:
            self._deliver(Accepted(translator, work.prompt_tokens))
        return work

    async def _stream(self, accepted: Accepted) -> AsyncIterator[str]:
        translator = accepted.translator
        text = "".join(translator.opening(accepted.prompt_tokens)) or translator.ping()
        while True:
            if text:  # events that are hidden from the client must not put the ping off
                yield text
                ping_time = self._loop.time() + PING_SECONDS
            try:
                async with asyncio.timeout_at(ping_time):
                    delivery = await self._deliveries.get()
            except TimeoutError:
                text = translator.ping()
                continue
            if isinstance(delivery, Refusal):
                yield "".join(translator.failure(delivery))
                return
            assert isinstance(delivery, NewEvents)
            text = "".join(_frames(translator, delivery.events))
            if delivery.is_last:
                yield text
                return

    def _refusal_of(self, error: Exception, body: Json) -> Refusal:
        if isinstance(error, Refusal):
            return error.with_traceback(None)
        refusal = Refusal.of(error, body)
        if isinstance(error, EngineError):
            logger.error("%s the engine failed: %s", self._path, error)
        elif refusal.status == 500:
            logger.error("%s failed with %s", self._path, _origin(error))
        return refusal

    def _abandon(self, _: object) -> None:
        self._is_abandoned = True

    def _deliver(self, delivery: Delivery) -> None:
        with contextlib.suppress(RuntimeError):  # the server has been stopped by force
            self._loop.call_soon_threadsafe(self._deliveries.put_nowait, delivery)


class CountingConnection(Connection):
    """Answers with the size of the prompt, which may be more than the context holds."""

    def _answer(self, translator: Translator) -> tuple[Delivery, str]:
        (job,) = batch_of(self._served, translator.submission).jobs
        return json.dumps({"input_tokens": len(job.tokens)}), f"200, {len(job.tokens)} prompt tokens"


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _frames(translator: Translator, events: ChoiceEvents) -> Iterator[str]:
    for choice, event in events:
        yield from translator.frames(choice, event)


def _summary(ends: list[TurnEnd], n: int) -> str:
    """Sums a request up, with no text: a warning and a change's pointer may quote the user or the model."""
    usage = Usage.of(ends, n)
    changes = sum(len(end.answer.result.changes) for end in ends)
    loops = sum(len(end.answer.result.loops) for end in ends)
    return (
        f"200, {usage.prompt} prompt tokens ({usage.cached} cached), {usage.completion} completion tokens, "
        f"{changes} changes, {loops} loops, {len(set(WARNINGS.get()))} warnings"
    )


def _origin(error: Exception) -> str:
    """Names an error's kind and where it was raised. Its message may quote the user, so only the client gets that."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}, {frame.filename}:{frame.lineno}"
