"""The cost of a row in `apply`, beside an earlier commit's and transformers' arithmetic, taking turns on one thread."""

import importlib
import io
import re
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.vllm.traffic import MAX_LENGTH, Exchange, Traffic, chats, prose
from harness.replay import STRONG
from harness.vllm_engine import Engine, config

STEPS = 48
_EARLIER = "safedecode_earlier"


def load_earlier(source: str, folder: Path) -> Callable[[Any, Any], Any]:
    """Imports the package of a commit, or of a tar file of one, under another name. Returns a maker of its host."""
    command = ["git", "archive", source, "safedecode"]
    archive = Path(source).read_bytes() if Path(source).is_file() else subprocess.check_output(command)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for path in (folder / "safedecode").rename(folder / _EARLIER).rglob("*.py"):
        text = re.sub(r'(from |import |")safedecode(?=\._| import)', rf"\1{_EARLIER}", path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8")
    sys.path.append(str(folder))
    host, server = (importlib.import_module(f"{_EARLIER}._hosts.vllm.{name}") for name in ("host", "server"))
    return lambda tokenizer, states: (getattr(host, "VllmHost", None) or host.Host)(
        server.Server(config(MAX_LENGTH), tokenizer), states
    )


def penalise_in_place(scores: torch.Tensor, ids: torch.Tensor) -> None:
    """What transformers' `RepetitionPenaltyLogitsProcessor` does, less its copy of the scores."""
    seen, penalty = scores.gather(1, ids), STRONG["repetition_penalty"]
    scores.scatter_(1, ids, torch.where(seen < 0, seen * penalty, seen / penalty))


def seconds(work: Callable[..., object], scores: torch.Tensor, argument: Any) -> float:
    """On a CPU, this thread's time, so that a busy machine does not count."""
    clock, wait = (time.perf_counter, torch.cuda.synchronize) if scores.is_cuda else (time.thread_time, lambda: None)
    wait()
    began = clock()
    work(scores, argument)
    wait()
    return clock() - began


def race(engine: Engine, earlier: Any, exchanges: list[Exchange], shares: Any, drafts: int) -> np.ndarray:
    """For each step, the seconds of our `apply`, of the earlier one, and of transformers' arithmetic."""
    traffic = Traffic(engine, exchanges, [engine.host, earlier], drafts)
    context = traffic.fill(shares)
    fresh = torch.randn(len(context.pos), len(engine.tokenizer), device=engine.device)
    scores, times = torch.empty_like(fresh), []
    for _ in range(1 + STEPS):
        ids = engine.states.all_token_ids.gpu[context.expanded_idx_mapping, : int(traffic.lengths.mean())].long()
        turns = (engine.host.apply, context), (earlier.apply, context), (penalise_in_place, ids)
        times.append([seconds(work, scores.copy_(fresh), argument) for work, argument in turns])
        context = traffic.step()
    return np.array(times[1:])  # the first step reads the replies so far


def report(tokenizer: Any, shared: Path, rows: int, device: str, make_earlier: Callable[[Any, Any], Any]) -> None:
    def at(length: int, drafts: int = 0, **kind: bool) -> tuple[list[Exchange], float, int]:
        total = length + STEPS + drafts
        return prose(tokenizer, shared, rows // (1 + drafts), total + 1, **kind), (length - STEPS / 2) / total, drafts

    cases = {
        "whole chats": lambda: (chats(tokenizer, shared, "answers.jsonl"), np.linspace(0, 0.9, rows), 0),
        "prose, 256 tokens": lambda: at(256),
        "prose, 2,048 tokens": lambda: at(2048),
        "a string under a schema, 512 tokens": lambda: at(512, quoted=True),
        "prose, 512 tokens, 3 drafts each": lambda: at(512, 3),
    }
    print(f"{'µs a row, medians':36}  apply  earlier  ratio   transformers' arithmetic  ratio")
    for name, make in cases.items():
        exchanges, shares, drafts = make()
        engine = Engine(tokenizer, rows // (1 + drafts), MAX_LENGTH, device)
        times = race(engine, make_earlier(tokenizer, engine.states), exchanges, shares, drafts)
        ours, earlier, peer = np.median(times, axis=0) * 1e6 / rows
        print(f"{name:36}{ours:7.1f}{earlier:9.1f}{ours / earlier:7.2f}{peer:27.1f}{ours / peer:7.1f}", flush=True)
