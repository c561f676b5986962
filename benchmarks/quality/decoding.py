"""Decode many prompts under many logits processors, and never ask the model the same thing twice.

The best logits after every sequence are kept on disk. A processor is called as `generate` would call it on its
prompt alone, and follows the stored logits until it chooses a token that none chose there before. So methods share
the work on what they agree on, and a change to safedecode costs only the text that it changes.
"""

import hashlib
import sqlite3
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model import Model, Tokens
from .ours import Rewinding

Processor = Callable[[Tensor, Tensor], Tensor]

KEPT_LOGITS = 64
TOP_K = 20  # when sampling
NEW_ROWS = 4  # at each step, which bounds the tokens in one forward pass


@dataclass(eq=False)
class Request:
    """One prompt under one processor. `decode` fills in `tokens` and `stopped`."""

    prompt: Tokens
    processor: Processor
    budget: int
    stops: Callable[[list[int]], bool]
    temperature: float = 0.0
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False

    @property
    def sequence(self) -> Tokens:
        return (*self.prompt, *self.tokens)

    @property
    def is_done(self) -> bool:
        return self.stopped or len(self.tokens) == self.budget

    def choose(self, logits: np.ndarray, floor: float = -np.inf) -> bool:
        """Add a token, unless a logit under `floor`, whose true value is unknown, could have changed the choice."""
        scores = self.processor(torch.from_numpy(np.array([self.sequence])), torch.tensor(logits[None]))[0].numpy()
        best = np.argpartition(scores, -TOP_K)[-TOP_K:] if self.temperature else scores.argmax(keepdims=True)
        if scores[best].min() < floor:
            return False
        if self.temperature:
            # Gumbel noise turns argmax into sampling, and gives every method the same luck on one prompt.
            luck = np.random.default_rng([len(self.tokens), *self.prompt]).gumbel(0, self.temperature, len(scores))
            best = best[(scores[best] + luck[best]).argmax(keepdims=True)]
        self.tokens.append(int(best[0]))
        self.stopped = self.stops(self.tokens)
        if isinstance(self.processor, Rewinding) and not self.stopped:
            self.processor.accept(self.tokens)
        return True


class Stored(NamedTuple):
    logits: np.ndarray  # all but the best share their probability evenly
    floor: float  # the least of the best


class LogitStore:
    """One model's best logits after each sequence."""

    def __init__(self, path: Path) -> None:
        self._table = sqlite3.connect(path)
        self._table.execute("PRAGMA synchronous = OFF")
        self._table.execute("CREATE TABLE IF NOT EXISTS best (key BLOB PRIMARY KEY, width, rest, ids, logits)")

    def get(self, sequence: Tokens) -> Stored | None:
        query = "SELECT width, rest, ids, logits FROM best WHERE key = ?"
        if not (found := self._table.execute(query, [_key(sequence)]).fetchone()):
            return None
        width, rest, ids, best = found
        logits, values = np.full(width, rest, np.float32), np.frombuffer(best, np.float32)
        logits[np.frombuffer(ids, np.int32)] = values
        return Stored(logits, values[-1])

    def put(self, sequences: list[Tokens], logits: Tensor) -> None:
        width = logits.shape[1]
        values, ids = logits.topk(KEPT_LOGITS)
        rests = logits.scatter(1, ids, -torch.inf).logsumexp(1) - np.log(width - KEPT_LOGITS)
        rows = zip(sequences, rests.tolist(), ids.int().numpy(), values.numpy(), strict=True)
        with self._table:
            self._table.executemany(
                "INSERT OR IGNORE INTO best VALUES (?, ?, ?, ?, ?)",
                [
                    (_key(sequence), width, rest, best.tobytes(), value.tobytes())
                    for sequence, rest, best, value in rows
                ],
            )


def _key(sequence: Tokens) -> bytes:
    return hashlib.blake2b(np.array(sequence, np.int32), digest_size=16).digest()


def decode(
    requests: Iterable[Request], model: Callable[[], Model], store: LogitStore, max_rows: int = 64
) -> Iterator[Request]:
    """Each request, when it is done. The model is loaded only if the store lacks something."""
    queue, live = deque(requests), []
    while True:
        waiting: dict[Tokens, list[Request]] = defaultdict(list)
        for request in live:
            yield from _advance(request, store, waiting)
        limit = min(len(waiting) + NEW_ROWS, max_rows)
        while queue and len(waiting) < limit:
            prompt = queue[0].prompt
            while queue and queue[0].prompt == prompt:
                yield from _advance(queue.popleft(), store, waiting)
        if not waiting:
            return
        logits = model().logits(list(waiting))
        store.put(list(waiting), logits)
        for group, row in zip(waiting.values(), logits.numpy(), strict=True):
            for request in group:
                request.choose(row)
        live = [request for group in waiting.values() for request in group]


def _advance(request: Request, store: LogitStore, waiting: dict[Tokens, list[Request]]) -> Iterator[Request]:
    """Follow the store as far as it goes. The request is then done, or waits for the model."""
    while not request.is_done:
        stored = store.get(request.sequence)
        if not (stored and request.choose(*stored)):
            waiting[request.sequence].append(request)
            return
    yield request
