"""Stopping criteria: the one hook that transformers calls with each new token, the last included."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import StoppingCriteria

from safedecode._hosts.transformers.step import Step
from safedecode._vocabulary import Vocabulary


def flags(values: list[bool], input_ids: torch.Tensor) -> Any:
    return torch.tensor(values, dtype=torch.bool, device=input_ids.device)


class AfterToken(StoppingCriteria):
    """Calls back, and stops nothing."""

    def __init__(self, callback: Callable[[torch.Tensor], None]) -> None:
        self._callback = callback

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> Any:
        self._callback(input_ids)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class StopTexts(StoppingCriteria):
    """`stop=`. Unlike transformers' `stop_strings` it needs no table, and never matches in the prompt."""

    def __init__(self, texts: tuple[str, ...], vocabulary: Vocabulary, step: Step, *, branches: bool) -> None:
        self._texts = [text.encode() for text in texts]
        self._vocabulary = vocabulary
        self._step = step
        # A token is at least one byte of a text, but a draft adds any number of tokens at once.
        self._reach = sys.maxsize if branches else max(map(len, self._texts))

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> Any:
        width = input_ids.shape[1]
        start = max(width - self._reach, self._step.groups[0].prompt_width) if self._step.sequences else width
        tails = map(self._vocabulary.join, input_ids[:, start:].tolist())
        return flags([any(text in tail for text in self._texts) for tail in tails], input_ids)
