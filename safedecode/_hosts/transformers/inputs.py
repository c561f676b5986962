"""Jobs as the inputs of transformers' `generate`: padded ids, and what a processor made of pictures and sounds."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import BatchFeature

from safedecode._core import Job
from safedecode._core.media import is_per_token
from safedecode._vocabulary import Vocabulary
from .engine import input_device


def pad_of(vocabulary: Vocabulary) -> int:
    return next((token for token in (vocabulary.pad_id, vocabulary.eos_id) if token is not None), 0)


def stackable(jobs: list[Job]) -> list[list[int]]:
    """The jobs' numbers, grouped by the shapes of their media. Streams, and media that are not tensors, go alone."""
    groups: dict[object, list[int]] = {}
    for at, job in enumerate(jobs):
        media = {name: value for name, value in job.media.items() if not _is_padded(value, job)}
        shapes = ((name, value.shape[1:] if torch.is_tensor(value) else at) for name, value in media.items())
        groups.setdefault((job.stream, *job.media, *shapes), []).append(at)
    return list(groups.values())


def _is_padded(value: Any, job: Job) -> bool:
    """Whether an input is one number for each token, and so is padded as the ids are."""
    return is_per_token(value, len(job.tokens)) and value.ndim == 2


def batched(model: Any, jobs: list[Job], pad: int) -> dict[str, Any]:
    def padded(rows: Iterable[torch.Tensor], filler: int = 0) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([*rows], True, filler, "right" if is_encoder_decoder else "left")

    ids = [torch.tensor(job.tokens) for job in jobs]
    is_encoder_decoder = model.config.is_encoder_decoder
    inputs = {"input_ids": padded(ids, pad), "attention_mask": padded(map(torch.ones_like, ids)), **jobs[0].media}
    for name, first in jobs[0].media.items() if len(jobs) > 1 else ():
        values = [job.media[name] for job in jobs]
        inputs[name] = padded(value[0] for value in values) if _is_padded(first, jobs[0]) else torch.cat(values)
    return dict(BatchFeature(inputs).to(input_device(model), dtype=model.dtype))
