"""The methods that transformers lacks, each written from its published formula, for one unpadded row."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .decoding import Processor
from .words import STOPWORDS

DRY_BREAKERS = ("\n", ":", '"', "*")
DRY_LONGEST_MATCH = 50


class FrequencyPresence:
    """OpenAI's `z -= frequency * count + presence * (count > 0)`. As in vLLM, only the reply is counted."""

    def __init__(self, frequency: float, presence: float, prompt_length: int) -> None:
        self._frequency, self._presence, self._prompt_length = frequency, presence, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        seen, counts = np.unique(input_ids[0, self._prompt_length :].numpy(), return_counts=True)
        scores = scores.clone()
        scores.numpy()[0, seen] -= self._frequency * counts + self._presence
        return scores


class LogprobPenalty:
    """transformers' penalty on log-probabilities: a token in the prompt or reply has its own times r."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        logprobs = scores.log_softmax(-1)
        return logprobs.scatter(1, input_ids, logprobs.gather(1, input_ids) * self._penalty)


class Dry:
    """A token that would extend a repeat of n >= allowed_length loses multiplier * base^(n - allowed_length).

    As in text-generation-webui, where DRY was published: the prompt counts, a repeat does not reach across a
    breaker, a breaker is never penalised, and n stops at 50.
    """

    def __init__(self, multiplier: float, breakers: Iterable[int], base: float = 1.75, allowed_length: int = 2) -> None:
        self._multiplier, self._base, self._allowed_length = multiplier, base, allowed_length
        self._breakers = frozenset(breakers)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        for token, length in self._repeats(input_ids[0].tolist()).items():
            if length >= self._allowed_length and token not in self._breakers:
                scores.numpy()[0, token] -= self._multiplier * self._base ** (length - self._allowed_length)
        return scores

    def _repeats(self, ids: list[int]) -> dict[int, int]:
        """For each token, the longest ending of `ids` that it has followed before."""
        longest: dict[int, int] = {}
        for end in (index for index, token in enumerate(ids[:-1]) if token == ids[-1]):
            length = 0
            while (
                length < min(end + 1, DRY_LONGEST_MATCH)
                and ids[end - length] == ids[-1 - length]
                and ids[end - length] not in self._breakers
            ):
                length += 1
            longest[ids[end + 1]] = max(length, longest.get(ids[end + 1], 0))
        return longest


class Exempting:
    """Another processor, with the scores of a fixed list of tokens put back."""

    def __init__(self, inner: Processor, exempt: Tensor) -> None:
        self._inner, self._exempt = inner, exempt

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.where(self._exempt, scores, self._inner(input_ids, scores))


def dry_breakers(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every token that holds a breaker, as in llama.cpp: kinder to JSON than the four bare tokens."""
    texts = enumerate(_token_texts(tokenizer))
    return frozenset(token for token, text in texts if any(mark in text for mark in DRY_BREAKERS))


def exemption_list(tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """A mask of the special tokens, whitespace, punctuation and English stopwords."""
    texts = _token_texts(tokenizer)
    exempt = torch.tensor([not any(map(str.isalnum, t)) or t.strip().lower() in STOPWORDS for t in texts])
    exempt[tokenizer.all_special_ids] = True
    return exempt


def _token_texts(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
