"""A client neither gives up on a slow reply, nor dies of a long conversation."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from safedecode._server import connection
from safedecode._server.turns import Turns
from tests.server.conftest import anthropic_client, saying
from tests.server.test_protocol import HI, TOOLS

ROUTES = {
    "chat/completions": (HI, ": ping"),
    "completions": ({"prompt": "assistant\n"}, ": ping"),
    "responses": ({"input": "Hi"}, "event: response.in_progress"),
    "messages": (HI, "event: ping"),
}
LONG = [{"role": "user", "content": "word " * 3000}]


@pytest.mark.parametrize("is_strict", [False, True])
def test_streams_have_headers_and_pings_while_they_run_or_wait(serve, monkeypatch, is_strict):
    monkeypatch.setattr(connection, "PING_SECONDS", 0.05)
    all_pinged = threading.Event()
    pinged = threading.Barrier(len(ROUTES), all_pinged.set)

    def reply_to(prompt):
        return "Hello." if all_pinged.wait(20) else "Late."

    client = serve(saying(reply_to), is_strict=is_strict)

    def read(route):
        body, ping = ROUTES[route]
        with httpx.stream("POST", f"{client.base_url}{route}", json=body | {"stream": True}, timeout=30) as response:
            lines = response.iter_lines()
            for _ in range(3):
                assert ping in lines
            pinged.wait(20)
            return "".join(lines)

    with ThreadPoolExecutor(len(ROUTES)) as pool:
        assert all("Hello" in rest for rest in pool.map(read, ROUTES))


def test_a_stream_that_cannot_start_has_an_errors_status(serve):
    client = serve(saying("Hello."))
    for faulty in ({"tools": TOOLS, "tool_choice": "required", "max_tokens": 2}, {"logit_bias": {"99999999": 1}}):
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(**HI, **faulty, stream=True)


def test_an_overflow_is_one_that_clients_know(serve):
    client = serve(saying("Hello."))
    context = client.models.list().data[0].context_length
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=f"> {context - 1} maximum") as refusal:
            client.chat.completions.create(model="any", messages=LONG, stream=stream)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
            anthropic_client(client).messages.create(model="any", messages=LONG, max_tokens=9, stream=stream)
        with pytest.raises(openai.APIError) as refusal:
            list(client.responses.create(model="any", input=LONG, stream=stream))
        assert refusal.value.code == "context_length_exceeded"
    assert anthropic_client(client).messages.count_tokens(model="any", messages=LONG).input_tokens > context
    last = httpx.post(f"{client.base_url}responses", json={"input": LONG, "stream": True}).text.rpartition("data: ")[2]
    assert json.loads(last)["response"]["error"]["code"] == "context_length_exceeded"


def test_turns_are_taken_in_the_order_of_arrival():
    turns = Turns()
    order = []

    def take(number, is_waiting):
        def check():
            is_waiting.set()
            if number == 2:
                raise TimeoutError

        with turns.taken(check):
            order.append(number)
            time.sleep(0.01)

    with ThreadPoolExecutor(6) as pool:
        with turns.taken(lambda: None):
            for number in range(6):
                is_waiting = threading.Event()
                pool.submit(take, number, is_waiting)
                is_waiting.wait()
        take("newcomer", threading.Event())  # with a lock, this thread would win it back
    assert order == [0, 1, 3, 4, 5, "newcomer"]
