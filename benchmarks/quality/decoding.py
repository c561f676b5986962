"""Decode each prompt under many logits processors at once.

Processors that have chosen the same tokens so far share one row of the model, and fork where they part. Each
is called as `generate` would call it on its prompt alone: once a token, with all the ids so far.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .model import Rows

Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Request:
    """One prompt under one processor. `decode` fills in `tokens` and `stopped`."""

    prompt: tuple[int, ...]
    processor: Processor
    seed: int = 0
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False


@torch.inference_mode()
def decode(
    model: PreTrainedModel,
    requests: list[Request],
    budget: int,
    stops: Callable[[list[int]], bool],
    temperature: float = 0.0,
) -> None:
    rows = Rows(model, len(requests))
    by_prompt = defaultdict(list)
    for request in requests:
        by_prompt[request.prompt].append(request)
    branches = list(by_prompt.values())
    logits = torch.stack([rows.add(list(prompt)) for prompt in by_prompt])
    for step in range(budget):
        noise = _noise(branches, step, logits.shape[1], temperature)
        for branch, row_logits in zip(branches, logits, strict=True):
            ids = torch.from_numpy(np.array([[*branch[0].prompt, *branch[0].tokens]]))
            for request in branch:
                scores = request.processor(ids, row_logits[None].clone())[0].numpy()
                request.tokens.append(int((scores + noise[request.seed]).argmax()))
                request.stopped = stops(request.tokens)
        if step + 1 == budget or not (branches := _regroup(rows, branches)):
            return
        logits = rows.step([branch[0].tokens[-1] for branch in branches])


def _noise(branches: list[list[Request]], step: int, width: int, temperature: float) -> dict[int, np.ndarray | float]:
    """Gumbel noise turns argmax into sampling, and gives every method with the same seed the same luck."""
    seeds = {request.seed for branch in branches for request in branch}
    if not temperature:
        return dict.fromkeys(seeds, 0.0)
    return {seed: np.random.default_rng([seed, step]).gumbel(0, temperature, width) for seed in seeds}


def _regroup(rows: Rows, branches: list[list[Request]]) -> list[list[Request]]:
    """Split each branch by its newest token, and pack the live ones into the first rows."""
    placed: list[list[Request]] = []
    forks: list[list[Request]] = []
    for slot, branch in enumerate(branches):
        by_token = defaultdict(list)
        for request in branch:
            if not request.stopped:
                by_token[request.tokens[-1]].append(request)
        first, *others = list(by_token.values()) or [[]]
        placed.append(first)
        for other in others:
            rows.copy(slot, len(branches) + len(forks))
            forks.append(other)
    placed += forks
    while [] in placed:
        last = placed.pop()
        if last:
            hole = placed.index([])
            rows.copy(len(placed), hole)
            placed[hole] = last
    return placed
