import contextlib
import functools
import socket
import threading

import anthropic
import openai
import pytest
import torch
import uvicorn

from safedecode._hosts.transformers.host import TransformersHost
from safedecode._server.app import make_app
from safedecode._server.served import Served
from safedecode._vocabulary import Vocabulary
from tests.support import scripted_model


@pytest.fixture
def serve():
    """Starts a real server on loopback for a host, and returns a client of it."""
    with contextlib.ExitStack() as stack:

        def serve(host, *, api_key=None, origins=(), queue=64, defaults=None, **how):
            served = Served(host, "tiny", defaults or {}, **how)
            app = make_app(served, api_key=api_key, origins=origins, queue=queue)
            server, listener = (
                uvicorn.Server(uvicorn.Config(app, log_level="error")),
                socket.create_server(("127.0.0.1", 0)),
            )
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(lambda: (setattr(server, "should_exit", True), thread.join()))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            return stack.enter_context(openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0))

        yield serve


def anthropic_client(client, **options):
    """Returns a client of the same server, for Anthropic's protocol."""
    root = str(client.base_url).removesuffix("v1/")
    return anthropic.Anthropic(**{"base_url": root, "api_key": client.api_key, "max_retries": 0, **options})


@functools.cache
def hermes_tokenizer():
    from transformers import AutoTokenizer

    from harness.tiny_gguf import TEMPLATE
    from tests.support import SMOLLM2

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def saying(reply_to, steps=None):
    """A host whose model writes `reply_to(prompt)`. Put off that text, it closes what is open."""
    tokenizer = hermes_tokenizer()
    vocabulary = Vocabulary.of(tokenizer)
    ways_out = [tokenizer.eos_token_id, *(vocabulary.spell(text)[0] for text in ("</tool_call>", "}", '"'))]

    def scores_after(ids, scores):
        prompt, _, written = vocabulary.join(ids[0].tolist()).decode(errors="replace").rpartition("assistant\n")
        reply = reply_to if isinstance(reply_to, str) else reply_to(prompt)
        if steps is not None:
            steps.append(prompt)
        scores = torch.full_like(scores, -30)
        scores[0, ways_out] = -torch.linspace(8, 11, len(ways_out))
        if reply.startswith(written):
            scores[0, (vocabulary.spell(reply[len(written) :][:40]) or ways_out)[0]] = 0
        return scores

    return TransformersHost(scripted_model(tokenizer, scores_after), tokenizer)
