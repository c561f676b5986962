"""The throughput that a server keeps, with and without `SafeWorker`, around a forward pass of 30 ms.

On a CPU this is a simulation: the plug-in really runs, and a clock adds its time to the waits for a device that
works through its queue in order. On a GPU the queue is real, and matrix products stand in for the model.
"""

import contextlib
import gc
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.vllm.traffic import MAX_LENGTH, Traffic, chats
from harness.vllm_engine import Engine, batch_of
from safedecode._hosts.vllm import histories

PASS_SECONDS = 0.030
ENGINE_SECONDS = 0.005  # assumed: vLLM's own Python in a step, on the thread that also runs the plug-in
STEPS = 600
LOOPING_ONE_IN = 20  # of the replies; replayed, they never leave their loops
_STEPS_TO_A_SCORE = 32  # scores that are penalised again and again would overflow


class SimulatedDevice:
    def __init__(self) -> None:
        self._skew = 0.0  # of the simulated clock, against this thread's time
        self._idle_from = 0.0
        self._marks: list[float] = []

    def _now(self) -> float:
        return time.thread_time() + self._skew

    def _wait_until(self, moment: float) -> None:
        self._skew += max(moment - self._now(), 0)

    def spend(self, seconds: float) -> None:
        self._skew += seconds

    def forward(self, scores: torch.Tensor) -> None:
        began = self._now()
        self._idle_from = max(self._idle_from, began) + PASS_SECONDS
        if len(self._marks) % _STEPS_TO_A_SCORE == 0:
            scores.fill_(1)
            self._skew -= self._now() - began

    def sample(self) -> None:
        self._idle_from = max(self._idle_from, self._now())
        self._marks.append(self._idle_from)

    def step_seconds(self) -> np.ndarray:
        marks, self._marks = self._marks, []
        return np.diff(marks)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        def download(values: torch.Tensor) -> Callable[[], np.ndarray]:
            arrival = self._idle_from
            return lambda: (self._wait_until(arrival), values.numpy())[1]

        with mock.patch.object(histories, "download", download):
            yield


class Gpu:
    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []
        self._graph = torch.cuda.CUDAGraph()

    def spend(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    def forward(self, scores: torch.Tensor) -> None:
        self._graph.replay()
        scores.fill_(1)

    def sample(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record()

    def step_seconds(self) -> np.ndarray:
        torch.cuda.synchronize()
        marks, self._marks = self._marks, []
        return np.array(list(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1e3

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        weights, trials = torch.eye(4096, dtype=torch.bfloat16, device="cuda"), 500
        for _ in range(2):  # the first round warms the card up
            self.sample()
            for _ in range(trials):
                weights @ weights
            self.sample()
            products = round(PASS_SECONDS * trials / self.step_seconds()[0])
        with torch.cuda.graph(self._graph):
            for _ in range(products):
                weights @ weights
        yield


class Work(NamedTuple):
    """What the plug-in had to do in one step."""

    seconds: float
    collecting_seconds: float  # of those, in Python's garbage collector
    prompt_tokens: int  # of new requests


def serve(engine: Engine, traffic: Traffic, device: Any, scores: torch.Tensor, way: str, steps: int) -> list[Work]:
    works, collections = [], []
    gc.callbacks.append(note := lambda *_: collections.append(time.thread_time()))
    for _ in range(1 + steps):
        context = traffic.step() if way != "stock" else None
        device.spend(ENGINE_SECONDS)
        if way == "SafeWorker":
            engine.host.read_ahead(batch_of(context))
        device.forward(scores)
        collections.clear()
        began = time.thread_time()
        if context:
            engine.host.apply(scores, context)
        device.sample()
        read = sum(len(exchange.prompt) for exchange in traffic.arrivals)
        works.append(Work(time.thread_time() - began, sum(collections[1::2]) - sum(collections[::2]), read))
    gc.callbacks.remove(note)
    return works[1:]


def report(tokenizer: Any, shared: Path, rows: int, device_name: str) -> None:
    exchanges = chats(tokenizer, shared, "answers.jsonl", "honest.jsonl")
    exchanges += chats(tokenizer, shared, "looping.jsonl")[: len(exchanges) // (LOOPING_ONE_IN - 1)]
    random.Random(0).shuffle(exchanges)
    engine = Engine(tokenizer, rows, MAX_LENGTH, device_name)
    gc.freeze()  # as vLLM does once it has started
    traffic, scores = Traffic(engine, exchanges, [engine.host]), torch.ones(rows, len(tokenizer), device=device_name)
    engine.host.apply(scores, traffic.fill(np.linspace(0, 0.99, rows)))
    device = Gpu() if scores.is_cuda else SimulatedDevice()
    print(f"{'ms a step, ' + type(device).__name__:28}median    p99  worst  throughput")
    with device.attached():
        for way, steps in ("stock", STEPS // 6), ("the processor alone", STEPS // 3), ("SafeWorker", STEPS):
            works, times = serve(engine, traffic, device, scores, way, steps), device.step_seconds() * 1e3
            if way == "stock":
                stock = times.mean()
            median, tail, worst = np.percentile(times, [50, 99, 100])
            print(f"{way:28}{median:6.1f}{tail:7.1f}{worst:7.1f}{stock / times.mean():12.1%}", flush=True)
    if not scores.is_cuda:  # where a thread waits for a GPU, it spins
        median, tail = np.percentile([work.seconds * 1e3 for work in works], [50, 99])
        print(f"apply took {median:.1f} ms at the median, and {tail:.1f} at the 99th percentile")
    work = works[times.argmax()]
    print(f"the worst step read {work.prompt_tokens:,} tokens of new prompts", end=", ")
    print(f"and spent {work.collecting_seconds * 1e3:.1f} ms collecting garbage")
