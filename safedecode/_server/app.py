"""The routes, and who and how much is let in."""

import asyncio
import datetime
import hmac
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .completions.chat import ChatTranslator
from .completions.text import TextTranslator
from .connection import Connection, CountingConnection, json_response, logger
from .json_objects import Json
from .messages.translator import MessagesTranslator
from .refusals import Refusal
from .responses.translator import ResponsesTranslator
from .served import Served
from .translator import Translator

MOST_BODY_BYTES = 16 << 20
_ROUTES: dict[str, tuple[type[Translator], type[Connection]]] = {
    "/v1/chat/completions": (ChatTranslator, Connection),
    "/v1/completions": (TextTranslator, Connection),
    "/v1/responses": (ResponsesTranslator, Connection),
    "/v1/messages": (MessagesTranslator, Connection),
    "/v1/messages/count_tokens": (MessagesTranslator, CountingConnection),
}


def make_app(served: Served, *, api_key: str | None, origins: Collection[str], queue: int) -> FastAPI:
    """Builds the server. At most `queue` requests are running or waiting at a time."""
    app = FastAPI(openapi_url=None)
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(origins), allow_methods=["*"], allow_headers=["*"])

    async def admit(request: Request) -> None:
        _check_origin(request, origins)
        _check_key(request, api_key)

    async def health() -> Response:
        return json_response({"status": "ok"})

    guarded = APIRouter(dependencies=[Depends(admit)])
    _add_generation(guarded, served, queue)
    _add_models(guarded, served)
    _add_stored_responses(guarded, served)
    app.include_router(guarded)
    app.get("/health")(health)
    for kind in (Refusal, HTTPException):
        app.add_exception_handler(kind, _refuse)
    return app


def _add_generation(router: APIRouter, served: Served, queue: int) -> None:
    pool = ThreadPoolExecutor(queue)
    connections = set[Connection]()

    def route(path: str, protocol: type[Translator], kind: type[Connection]) -> Callable[..., Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            body = await _read_body(request)
            if len(connections) >= queue:
                raise Refusal(429, f"the queue is full, with {queue} requests")
            connection = kind(served, path, protocol)
            connections.add(connection)
            running = asyncio.get_running_loop().run_in_executor(pool, connection.work, body)
            running.add_done_callback(lambda _: connections.remove(connection))
            return await connection.respond(request.receive, _error_shape(request))

        return answer

    for path, (protocol, kind) in _ROUTES.items():
        router.post(path)(route(path, protocol, kind))


def _add_models(router: APIRouter, served: Served) -> None:
    started = datetime.datetime.now(datetime.UTC)
    context = served.host.context_length
    model = {
        "id": served.name,
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "safedecode",
        # Clients look for the context where OpenRouter, vLLM or llama-server has it.
        "context_length": context,
        "max_model_len": context,
        "meta": {"n_ctx": context},
        # These are Anthropic's.
        "type": "model",
        "display_name": served.name,
        "created_at": started.isoformat(timespec="seconds"),
        "max_input_tokens": context,
    }

    @router.get("/v1/models")
    async def every_model() -> Response:
        return json_response({"object": "list", "data": [model], "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def any_model() -> Response:
        return json_response(model)


def _add_stored_responses(router: APIRouter, served: Served) -> None:
    def find(response_id: str) -> Json:
        stored = served.responses.get(response_id)
        if stored is None:
            raise Refusal(404, "no response with this id is kept")
        return stored.response

    @router.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str) -> Response:
        return json_response(find(response_id))

    @router.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        served.responses.remove(find(response_id)["id"])
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _check_origin(request: Request, origins: Collection[str]) -> None:
    # A web page can post to loopback with no preflight, but cannot leave its origin out.
    origin = request.headers.get("origin")
    if origin and origin not in origins and "*" not in origins:
        raise Refusal(403, "requests from web pages need --allow-origin")


def _check_key(request: Request, api_key: str | None) -> None:
    if not api_key:
        return
    bearer = request.headers.get("authorization", "").partition(" ")[2]
    given = (bearer, request.headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in given):
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


def _error_shape(request: Request) -> Callable[[Refusal], Json]:
    if request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        return Refusal.for_anthropic
    return Refusal.for_openai


def _refuse(request: Request, error: Exception) -> Response:
    refusal = Refusal(error.status_code, error.detail) if isinstance(error, HTTPException) else error
    assert isinstance(refusal, Refusal)
    logger.info("%s %d", ascii(request.url.path[:40])[1:-1], refusal.status)
    return json_response(_error_shape(request)(refusal), refusal.status)


async def _read_body(request: Request) -> bytes:
    too_large = Refusal(413, f"a body may have at most {MOST_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(499, "the client left") from None
    return bytes(body)
