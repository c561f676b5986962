"""`seed=`: sampling from a generator of the call's own, which other threads neither disturb nor notice."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SAMPLERS = (torch.multinomial, torch.Tensor.multinomial)


class SeededSampling(TorchFunctionMode):
    """transformers takes no generator, so this hands one to the torch calls with which it samples.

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
