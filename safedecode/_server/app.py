"""The routes, and who and how much is let in."""

import asyncio
import contextlib
import hmac
import json
import logging
import time
import traceback
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from safedecode._base import EngineError, SafeDecodeError, first_line
from safedecode._vocabulary import Vocabulary
from .requests import Order, read_order
from .responses import Json
from .worker import Finished, Refusal, Served, Work

logger = logging.getLogger("safedecode.server")
MOST_BODY_BYTES = 16 << 20
Delivery = list[Json] | Finished | Refusal


def make_app(served: Served, *, api_key: str | None, origins: Collection[str], queue: int) -> FastAPI:
    """At most `queue` requests are running or waiting at a time."""
    app = FastAPI(openapi_url=None)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"])
    pool, connections, started = ThreadPoolExecutor(queue), set[_Connection](), int(time.time())

    def admit(request: Request) -> None:
        # A web page can post to loopback with no preflight, but cannot leave its origin out.
        if (origin := request.headers.get("origin")) and not {origin, "*"} & set(origins):
            raise Refusal(403, "requests from web pages need --allow-origin")
        given = request.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if api_key and not hmac.compare_digest(given, api_key.encode()):
            raise Refusal(401, "the API key is missing or wrong")

    async def complete(request: Request) -> Response:
        admit(request)
        body = await _read_body(request)
        if len(connections) >= queue:
            raise Refusal(429, f"the queue is full, with {queue} requests")
        connections.add(connection := _Connection(served, request.url.path))
        running = asyncio.get_running_loop().run_in_executor(pool, connection.work, body)
        running.add_done_callback(lambda _: connections.remove(connection))
        return await connection.respond(request.receive)

    async def models(request: Request) -> Response:
        admit(request)
        model = {"id": served.name, "object": "model", "created": started, "owned_by": "safedecode"}
        return _json(model if request.path_params else {"object": "list", "data": [model]})

    async def health() -> Response:
        return _json({"status": "ok"})

    def refuse(request: Request, error: Exception) -> Response:
        refusal = Refusal(error.status_code, error.detail) if isinstance(error, HTTPException) else error
        assert isinstance(refusal, Refusal)
        logger.info("%s %d", ascii(request.url.path[:40])[1:-1], refusal.status)
        return _json(refusal.body, refusal.status)

    for path in ("/v1/chat/completions", "/v1/completions"):
        app.post(path)(complete)
    for path in ("/v1/models", "/v1/models/{name:path}"):
        app.get(path)(models)
    app.get("/health")(health)
    for kind in (Refusal, HTTPException):
        app.add_exception_handler(kind, refuse)
    return app


class _Connection:
    """One request and its response. `work` runs in a thread, and hands what it has to `respond` in the event loop."""

    def __init__(self, served: Served, path: str) -> None:
        self._served, self._path, self._is_chat = served, path, "chat" in path
        self._loop, self._deliveries = asyncio.get_running_loop(), asyncio.Queue[Delivery]()
        self._work, self._began = Work(served, self._deliver), time.monotonic()
        self._order: Order | None = None
        self._head = {"id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time())}

    def work(self, body: bytes) -> None:
        outcome: Finished | Refusal
        try:
            vocabulary = Vocabulary.of(self._served.host.tokenizer)
            self._order = read_order(_parsed(body), self._served.defaults, vocabulary, is_chat=self._is_chat)
            outcome = self._work.run(self._order)
        except Refusal as refusal:
            outcome = refusal.with_traceback(None)
        except EngineError as error:
            logger.error("%s the engine failed: %s", self._path, error)
            outcome = Refusal(500, str(error))
        except SafeDecodeError as error:
            outcome = Refusal(400, str(error))
        except RecursionError:
            outcome = Refusal(400, "the request is nested too deeply")
        except Exception as error:
            logger.error("%s failed with %s", self._path, _origin(error))
            outcome = Refusal(500, f"{type(error).__name__}: {first_line(error)}")
        logger.info("%s %s, %.2f s", self._path, _summary(outcome), time.monotonic() - self._began)
        self._deliver(outcome)

    async def respond(self, receive: Callable[[], Awaitable[Any]]) -> Response:
        """The status waits for the first piece, so that a refusal can still have its own."""
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnection comes
        leaving.add_done_callback(lambda _: setattr(self._work, "is_abandoned", True))
        first = await self._deliveries.get()
        if isinstance(first, Refusal):
            return _json(first.body, first.status)
        if isinstance(first, Finished) and not (self._order and self._order.streams):
            return _json(self._body(first.choices, is_chunk=False) | {"usage": first.usage})
        return StreamingResponse(self._events(first), 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def _events(self, delivery: Delivery) -> AsyncIterator[str]:
        assert self._order
        for at in range(len(self._order.prompts) * self._is_chat):
            opening = {"index": at, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield _event(self._body([opening]))
        while isinstance(delivery, list):
            yield "".join(_event(self._body([piece])) for piece in delivery)
            delivery = await self._deliveries.get()
        if isinstance(delivery, Refusal):
            yield _event(delivery.body)
            return
        yield "".join(_event(self._body([choice])) for choice in delivery.choices)
        yield _event(self._body([]) | {"usage": delivery.usage}) * self._order.includes_usage + "data: [DONE]\n\n"

    def _body(self, choices: list[Json], *, is_chunk: bool = True) -> Json:
        kind = "chat.completion" + ".chunk" * is_chunk if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "model": self._served.name, "choices": choices}

    def _deliver(self, delivery: Delivery) -> None:
        with contextlib.suppress(RuntimeError):  # the server has been stopped by force
            self._loop.call_soon_threadsafe(self._deliveries.put_nowait, delivery)


async def _read_body(request: Request) -> bytes:
    too_large, body = Refusal(413, f"a body may have at most {MOST_BODY_BYTES:,} bytes"), bytearray()
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(499, "the client left") from None
    return bytes(body)


def _parsed(body: bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        value = json.loads(body, parse_constant=refuse)
        # Half a surrogate pair is no text. In messages it is mended, since a client cannot leave its history out.
        settings = value | {"messages": None} if isinstance(value, dict) else value
        json.dumps(settings, ensure_ascii=False).encode()
        return value
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None


def _summary(outcome: Finished | Refusal) -> str:
    """Never any text: an error's message and a change's pointer may quote the user or the model."""
    if isinstance(outcome, Refusal):
        return str(outcome.status)
    usage, own = outcome.usage, [choice["safedecode"] for choice in outcome.choices]
    return (
        f"200, {usage['prompt_tokens']} prompt tokens ({usage['prompt_tokens_details']['cached_tokens']} cached), "
        f"{usage['completion_tokens']} completion tokens, {sum(len(each['changes']) for each in own)} changes, "
        f"{sum(each['loops'] for each in own)} loops"
    )


def _origin(error: Exception) -> str:
    """An error's kind and where it was raised. Its message may quote the user, so that goes only to the client."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}, {frame.filename}:{frame.lineno}"


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
