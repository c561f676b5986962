"""`logprobs=True`: the model's own log-probability of each token that came."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationMixin


class LogprobRecorder:
    """Reads the logits as they leave the model, before any processor. Only one step's are held at a time."""

    def __init__(self, has_guidance: bool) -> None:
        self._has_guidance = has_guidance
        self._thread = threading.get_ident()
        self._logits: torch.Tensor | None = None
        self._chosen: list[torch.Tensor] = []

    @contextlib.contextmanager
    def attached(self, model: torch.nn.Module) -> Iterator[None]:
        # An adapter or a compiled model leaves `generate` to the model inside it.
        inner = next((module for module in model.modules() if isinstance(module, GenerationMixin)), model)
        with inner.register_forward_hook(self._keep):
            yield

    def _keep(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        # Other threads may run the same model. Of a prompt's chunks the last counts, but not guidance's second pass.
        if threading.get_ident() == self._thread and (self._logits is None or not self._has_guidance):
            self._logits = output.logits[:, -1].float().log_softmax(-1)

    def record(self, input_ids: torch.Tensor) -> None:
        assert self._logits is not None, "a token follows a forward pass"
        self._chosen.append(self._logits.gather(1, input_ids[:, -1:].to(self._logits.device)))
        self._logits = None

    def rows(self) -> list[list[float]]:
        return torch.cat(self._chosen, 1).tolist()
