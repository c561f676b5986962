"""What the two engines on transformers have in common."""

from typing import Any

import torch

from safedecode._hosts.decoding.engine import Memory, Sampler
from safedecode._hosts.decoding.settings import Sampling
from safedecode._hosts.scores import Scores
from .architectures import context_length
from .sampler import TorchSampler

_LEAST_CAPACITY = 65_536
_CPU_PASS_SIZE = 512
_ACCELERATOR_PASS_SIZE = 2048


class TorchEngine:
    slots = 16
    idle_capacity = 16_384
    memory: Memory = "full"

    def __init__(self, model: Any) -> None:
        self.device = input_device(model)
        self.pass_size = _CPU_PASS_SIZE if self.device.type == "cpu" else _ACCELERATOR_PASS_SIZE
        # Each slot's cache grows as it needs to, but together they take no more than one long reply might.
        self.capacity = max(context_length(model.config) or 0, _LEAST_CAPACITY)
        self.width: int = model.get_input_embeddings().num_embeddings

    def sampler(self, sampling: Sampling, seed: int | None) -> Sampler:
        return TorchSampler(sampling, seed)

    def row_of(self, values: list[int]) -> torch.Tensor:
        return torch.tensor([values], device=self.device)


def input_device(model: Any) -> torch.device:
    """The weights of an offloaded model are on no device, and its hooks move the inputs to where they are needed."""
    device: torch.device = model.device
    return torch.device("cpu") if device.type == "meta" else device


def scores_of(logits: torch.Tensor) -> list[Scores]:
    """Brings logits of shape (1, tokens, vocabulary) to numpy, a row for each token."""
    return list(logits[0].cpu().float().numpy())
