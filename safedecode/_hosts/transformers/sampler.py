"""transformers' own sampling, applied to one row of our scores. A seed gives the reply that it gives in `generate`."""

from typing import Any

import torch
import transformers

from safedecode._hosts.decoding.settings import Sampling
from safedecode._hosts.scores import Scores


class TorchSampler:
    """With no seed, it draws from torch's global generator."""

    def __init__(self, sampling: Sampling, seed: int | None) -> None:
        self._sampling = sampling
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._filters: list[Any] = []
        if sampling.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(sampling.top_p))
        if sampling.min_p > 0:
            self._filters.append(transformers.MinPLogitsWarper(sampling.min_p))
        if sampling.typical_p < 1:
            self._filters.append(transformers.TypicalLogitsWarper(sampling.typical_p))

    def __call__(self, scores: Scores) -> int:
        row = torch.from_numpy(scores)
        candidates = self._candidates(row)
        kept = row[candidates]
        kept = (kept - kept.max())[None]
        if self._sampling.temperature_last:
            kept = self._filtered(kept) / self._sampling.temperature
        else:
            kept = self._filtered(kept / self._sampling.temperature)
        # As `torch.multinomial` draws. Each token has its own noise, so a small change of the scores rarely matters.
        noise = torch.empty_like(row).exponential_(generator=self._generator)
        return int(candidates[(kept[0].softmax(-1) / noise[candidates]).argmax()])

    def _filtered(self, scores: torch.Tensor) -> torch.Tensor:
        for narrow in self._filters:
            scores = narrow(None, scores)
        odds = self._sampling.xtc_probability
        if odds and torch.rand(1, generator=self._generator).item() < odds:
            return _without_top_choices(scores, self._sampling.xtc_threshold)
        return scores

    def _candidates(self, row: torch.Tensor) -> torch.Tensor:
        """Returns the tokens that `top_k` leaves, so that the other filters need not sort the whole vocabulary."""
        if 0 < self._sampling.top_k < len(row):
            lowest = row.topk(self._sampling.top_k).values[-1]
            if lowest > -torch.inf:
                return (row >= lowest).nonzero()[:, 0]
        return (row > -torch.inf).nonzero()[:, 0]


def _without_top_choices(scores: torch.Tensor, threshold: float) -> torch.Tensor:
    """XTC: of the tokens whose probability reaches the threshold, leaves only the least likely."""
    likely = scores[(scores.softmax(-1) >= threshold) & (scores > -torch.inf)]
    if len(likely) < 2:
        return scores
    return scores.masked_fill(scores > likely.min(), -torch.inf)
