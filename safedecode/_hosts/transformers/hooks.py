"""What we add to a run of transformers' `generate`: seeds, log-probabilities and stopping."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin, StoppingCriteria, generation

from safedecode._core import Logprob

_SAMPLERS = (torch.multinomial, torch.Tensor.multinomial)
_STATEFUL = ("UnbatchedClassifierFreeGuidanceLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor")


def is_stateless(hook: Any) -> bool:
    """A hook that counts its calls, as outlines' does, cannot follow a row that grows shorter."""
    is_transformers_own = type(hook).__module__.startswith(generation.__name__)
    return getattr(hook, "stateless", is_transformers_own and type(hook).__name__ not in _STATEFUL) is True


class SeededSampling(TorchFunctionMode):
    """transformers takes no generator, so this hands one of the call's own to the torch calls with which it samples.

    A mode slows every torch call that is made under it. This one is on from a step's last logits processor
    (`begin`) to its stopping criteria (`end`), which leaves the forward pass out.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self._scope = contextlib.ExitStack()
        self._is_on = False

    def begin(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._is_on:
            self._scope.enter_context(self)
            self._is_on = True
        return scores

    def end(self) -> None:
        self._is_on = False
        self._scope.close()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SAMPLERS:
            return function(*args, **{"generator": self._generator(args[0].device), **kwargs})
        if function is torch.rand_like:  # whether to keep a draft's token
            return torch.empty_like(*args, **kwargs).uniform_(generator=self._generator(args[0].device))
        return function(*args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


class LogprobRecorder:
    """Reads the logits as they leave the model, before any processor. Only one step's are held at a time."""

    def __init__(self, top: int, *, has_guidance: bool) -> None:
        self._top = top
        self._has_guidance = has_guidance
        self._thread = threading.get_ident()
        self._logits: torch.Tensor | None = None
        self._steps: list[tuple[torch.Tensor, ...]] = []

    def attached(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
        # An adapter or a compiled model leaves `generate` to the model inside it.
        inner = next((module for module in model.modules() if isinstance(module, GenerationMixin)), model)
        return inner.register_forward_hook(self._keep)

    def _keep(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():  # a graph cannot hold this; `read_scores` stands in
            return
        # Other threads may run the same model. Of a prompt's chunks the last counts, but not guidance's second pass.
        if threading.get_ident() == self._thread and (self._logits is None or not self._has_guidance):
            self._logits = output.logits[:, -1].float().log_softmax(-1)

    def read_scores(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The first logits processor after transformers' own."""
        self._logits = scores.log_softmax(-1) if self._logits is None else self._logits
        return scores

    def record(self, input_ids: torch.Tensor) -> None:
        logits = self._logits
        self._logits = None
        assert logits is not None, "a token follows a step"
        self._steps.append((logits.gather(1, input_ids[:, -1:].to(logits.device))[:, 0], *logits.topk(self._top)))

    def rows(self) -> list[list[Logprob]]:
        columns = (torch.stack(column, 1).tolist() for column in zip(*self._steps, strict=True))
        return [
            [Logprob(value, tuple(zip(ids, top, strict=True))) for value, top, ids in zip(*row, strict=True)]
            for row in zip(*columns, strict=True)
        ]


class AfterToken(StoppingCriteria):
    """The one hook that transformers calls with each new token, the last included. `callback` names rows to stop."""

    def __init__(self, callback: Callable[[torch.Tensor], list[bool] | None]) -> None:
        self._callback = callback

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> Any:
        stops = self._callback(input_ids) or ()
        if any(stops):
            return torch.tensor(stops, dtype=torch.bool, device=input_ids.device)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class VerifiedLength:
    """A streamer. Some versions also show a stopping criterion each draft, but none streams a token unverified."""

    length = 0

    def put(self, tokens: torch.Tensor) -> None:
        self.length += tokens.shape[-1]

    def end(self) -> None:
        pass


class CallerStops:
    """Notes where the caller's criteria end a row: the pads that follow may look like the model's EOS."""

    def __init__(self) -> None:
        self._ended: list[list[int]] = []

    def watching(self, criterion: Callable[..., Any]) -> Callable[..., Any]:
        def watched(input_ids: torch.Tensor, scores: Any, **keywords: Any) -> Any:
            answer = criterion(input_ids, scores, **keywords)
            stops = torch.as_tensor(answer, dtype=torch.bool, device=input_ids.device).expand(len(input_ids))
            self._ended += [row for row in input_ids[stops].tolist() if self.length(row) is None]
            return answer

        return watched

    def length(self, row: list[int]) -> int | None:
        """How much of a returned row there was when a criterion ended it."""
        return next((len(ids) for ids in self._ended if row[: len(ids)] == ids), None)
