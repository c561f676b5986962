"""`safedecode serve` beside llama-server, each on one thread, and alone under a load of faulty clients."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from pydantic import BaseModel

from benchmarks.quality.tasks import all_tasks
from harness.tiny_gguf import write_tiny_gguf

OURS = [sys.executable, "-m", "safedecode", "serve"]
ROUNDS, TOKENS, TIGHT_TOKENS = 4, 64, 24


class Person(BaseModel):
    name: str
    age: int
    job: str
    city: str


@contextlib.contextmanager
def running(command: list[str], model: Path) -> Iterator[tuple[httpx.Client, int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", str(model), "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    process = subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").status_code == 200:
                        break
                time.sleep(0.2)
            yield client, process.pid
    finally:
        process.terminate()
        process.wait()


def ask(prompt: str, **fields: Any) -> dict[str, Any]:
    return {"model": "any", "messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields}


def streamed(client: httpx.Client, prompt: str) -> tuple[float, int]:
    """The seconds until the first text, and the reply's tokens."""
    began, waits = time.perf_counter(), []
    body = ask(prompt, max_tokens=TOKENS, stream=True, stream_options={"include_usage": True})
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for chunk in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
            waits += [time.perf_counter() - began for choice in chunk["choices"] if choice["delta"].get("content")]
    return waits[0], chunk["usage"]["completion_tokens"]


def race(clients: list[httpx.Client], prompts: list[str]) -> None:
    for client in clients:
        streamed(client, "Warm up.")
    for count in (1, 4):
        rounds = []
        for _ in range(ROUNDS):
            asked = [prompts.pop() for _ in range(count)]
            for client in clients:
                began = time.perf_counter()
                with ThreadPoolExecutor(count) as pool:
                    waits, tokens = zip(*pool.map(streamed, [client] * count, asked), strict=True)
                rounds.append((sum(tokens) / (time.perf_counter() - began), np.mean(waits) * 1e3))
        (rate, wait), (peer_rate, peer_wait) = np.median(rounds[::2], axis=0), np.median(rounds[1::2], axis=0)
        print(
            f"{count} clients: {rate:.1f} / {peer_rate:.1f} tokens a second = {rate / peer_rate:.2f}; "
            f"first token {wait:.0f} / {peer_wait:.0f} ms = {wait / peer_wait:.2f}",
            flush=True,
        )


def count_parsing(client: httpx.Client, sentences: list[str]) -> int:
    def parses(sentence: str) -> bool:
        form = {"type": "json_schema", "json_schema": {"name": "person", "schema": Person.model_json_schema()}}
        body = ask(f"As JSON: {sentence}", max_tokens=TIGHT_TOKENS, response_format=form)
        with contextlib.suppress(ValueError, KeyError):
            Person.model_validate_json(
                client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
            )
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(parses, sentences))


class Route(NamedTuple):
    """How one protocol asks for a document, and where its response has it."""

    path: str
    messages_key: str
    with_schema: Callable[[dict[str, Any]], dict[str, Any]]
    text_of: Callable[[Any], str]


ROUTES = [
    Route(
        "/v1/chat/completions",
        "messages",
        lambda schema: {"json_schema": schema, "max_tokens": 30},
        lambda response: response["choices"][0]["message"]["content"],
    ),
    Route(
        "/v1/responses",
        "input",
        lambda schema: {"text": {"format": {"type": "json_schema", "schema": schema}}, "max_output_tokens": 30},
        lambda response: response["output"][-1]["content"][0]["text"],
    ),
    Route(
        "/v1/messages",
        "messages",
        lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}, "max_tokens": 30},
        lambda response: response["content"][-1]["text"],
    ),
]


def soak(client: httpx.Client, pid: int, count: int = 2000) -> None:
    """Mixes the protocols. Each request's schema demands its own number, so a reply that went astray would show."""

    def send(number: int) -> bool | None:
        route = ROUTES[number % len(ROUTES)]
        question = f"Request {number} " * random.Random(number).randint(1, 9)
        asked = {route.messages_key: [{"role": "user", "content": question}], "temperature": 0}
        body = asked | route.with_schema({"const": number})
        if number % 10 == 0:
            return client.post(route.path, content=json.dumps(body)[: -number % 90 - 1]).status_code == 400
        if number % 10 == 1:
            with client.stream("POST", route.path, json=asked | {"stream": True, "min_tokens": 1800}):
                return None
        return json.loads(route.text_of(client.post(route.path, json=body).json())) == number

    def resident() -> int:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) // 1024

    outcomes, sizes = [], []
    with ThreadPoolExecutor(16) as pool:
        for first in range(0, count, count // 4):
            outcomes += pool.map(send, range(first, first + count // 4))
            sizes.append(resident())
    print(f"{outcomes.count(True)} right, {outcomes.count(False)} wrong, {outcomes.count(None)} abandoned")
    print(f"megabytes after each quarter: {sizes}")


def report(model: Path, shared: Path, llama_server: str) -> None:
    tasks, peer = all_tasks(shared), [llama_server, "--parallel", "4", "--kv-unified", "--ctx-size", "16384", "--jinja"]
    sentences = [each for case in tasks["extraction"].cases for each in case.turns[0].partition("\n")[0].split(". ")]
    with running(OURS, model) as (ours, _), running(peer, model) as (theirs, _):
        race([ours, theirs], [case.turns[0] for case in tasks["prose"].cases])
        counts = [count_parsing(client, sentences[:50]) for client in (ours, theirs)]
        print(f"of 50 schema replies in {TIGHT_TOKENS} tokens, {counts[0]} / {counts[1]} parse", flush=True)


def report_soak() -> None:
    with tempfile.TemporaryDirectory() as folder, running(OURS, write_tiny_gguf(Path(folder, "tiny.gguf"))) as server:
        soak(*server)
