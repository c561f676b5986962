"""`safedecode serve`: a model behind OpenAI's and Anthropic's protocols."""

import functools
import ipaddress
import logging
import os
import signal
import socket
import warnings
from collections import defaultdict
from typing import Annotated, Any

import typer

from safedecode._api.answering import host_of
from safedecode._base import SafeDecodeError
from safedecode._base.text_files import describe
from safedecode._core import DecodeOptions, Rules, build_tables
from safedecode._vocabulary import Vocabulary
from .flags import with_serving_flags
from .messages import INTERRUPTED, say
from .model import Model
from .settings import Settings

_SHUTDOWN_SECONDS = 600
_LLAMA_SERVER_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_HOST_HELP = "Any but loopback needs --api-key or --no-api-key."
_KEY_HELP = "What clients must send."
_ORIGIN_HELP = "Let web pages from there in (CORS)."


@with_serving_flags
def serve(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help=_HOST_HELP)] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", envvar="SAFEDECODE_API_KEY", help=_KEY_HELP)] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let anyone in who can reach the address.")] = False,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="ORIGIN", help=_ORIGIN_HELP)] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse a reply whose values were changed.")] = False,
    queue: Annotated[int, typer.Option(metavar="N", min=1, max=1024, help="Requests running or waiting at once.")] = 64,
    **flags: Any,
) -> None:
    """Serve a model to clients of OpenAI's or Anthropic's API."""
    settings = Settings.read(defaultdict(type(None), flags), gives_json=True)
    try:
        import uvicorn

        from safedecode._server.app import make_app
        from safedecode._server.connection import logger
        from safedecode._server.reports import warn_client
    except ImportError as error:
        raise SafeDecodeError(f"serve needs {error.name}: install safedecode with its serve extra") from None
    with _listening(host, port, is_guarded=bool(api_key) or no_api_key) as listener:
        app = make_app(_served(settings, strict), api_key=api_key, origins=allow_origin or (), queue=queue)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logger.setLevel(logging.INFO)
        # A warning may quote a request, so it goes to its client and not to the log.
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: warn_client(message)
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has finished the requests
        say(f"serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1")
        config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        server = uvicorn.Server(config)
        vars(server)["handle_exit"] = functools.partial(_on_signal, server)
        server.run([listener])


def _on_signal(server: Any, number: int, frame: object) -> None:
    """Lets running requests finish. A second Ctrl-C leaves at once, where uvicorn would log their tracebacks."""
    if server.should_exit and number == signal.SIGINT:
        say("interrupted; the requests that were running are dropped")
        os._exit(INTERRUPTED)
    type(server).handle_exit(server, number, frame)


def _listening(host: str, port: int, *, is_guarded: bool) -> socket.socket:
    """Before the model loads, so that a port in use is known at once."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE))
        if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
            raise SafeDecodeError(
                f"others can reach {host!r}: give --api-key, set SAFEDECODE_API_KEY, or give --no-api-key"
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise SafeDecodeError(f"cannot listen on {host}:{port}: {describe(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _served(settings: Settings, is_strict: bool) -> Any:
    from safedecode._server.served import Served

    model = Model(settings)
    name = os.path.basename(settings.model) if os.path.exists(settings.model) else settings.model
    host = host_of(model.network, model.tokenizer)
    # Clients that send no temperature expect samples.
    usual = DecodeOptions.of(_LLAMA_SERVER_SAMPLING | host.own_sampling)
    decoding = usual.updated(settings.decoding.settled(model_samples=True))
    defaults = {"policy": settings.policy, **settings.guide, **decoding.keywords}
    build_tables(Rules.of(settings.policy, Vocabulary.of(model.tokenizer)))
    return Served(host, name, defaults, is_strict=is_strict)
