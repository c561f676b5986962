"""Tokens a second for four clients of `safedecode serve` on transformers, beside an earlier version."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

CLIENTS = 4
TOKENS = 64


@contextlib.contextmanager
def serving(checkout: Path, model: str) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "safedecode", "serve", "--model", model, "--port", "0"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "serving on" in line).split()[-1]
            yield openai.OpenAI(base_url=address, api_key="none")
        finally:
            server.terminate()


def rate(client: openai.OpenAI, prompts: list[Any]) -> float:
    def tokens_of(messages: Any) -> int:
        reply = client.chat.completions.create(model="any", messages=messages, max_tokens=TOKENS, temperature=0)
        return reply.usage.completion_tokens

    tokens_of([{"role": "user", "content": "Say hello."}])
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(tokens_of, prompts)) / (time.perf_counter() - began)


def report(model: str, earlier: Path, prompts: list[Any]) -> None:
    with serving(Path(__file__).parents[2], model) as ours, serving(earlier.resolve(), model) as theirs:
        now = rate(ours, prompts)
        before = rate(theirs, prompts)
    print(f"{CLIENTS} clients: {now:.1f} / {before:.1f} tokens a second = {now / before:.2f}")
