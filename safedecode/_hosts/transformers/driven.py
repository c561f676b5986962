"""Our decoding loop, driven by the model's own `generate`, for a model or an input that none of our engines can run.

That is how a value is revised in a reply to a picture, or on an adapter. `generate` only supplies logits, and is made
to write each token that a `Decoding` takes. It cannot go back, so a row that does is stopped, and begins again in the
next round with all that it has kept as its prompt.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from safedecode._core import Job, Keywords, Reply
from safedecode._core.decode_options import SAMPLING_KEYWORDS
from safedecode._core.media import at_positions
from safedecode._hosts.decoding.decoding import Decoding
from safedecode._hosts.decoding.settings import LoopSettings
from safedecode._hosts.decoding.starting import start_decodings
from safedecode._vocabulary import Vocabulary
from .hooks import AfterToken
from .inputs import batched, pad_of, stackable
from .routing import TAKEN_OVER
from .sampler import TorchSampler

# The loop does all of this itself.
_SWITCHED_OFF = {
    **TAKEN_OVER,
    **dict.fromkeys((*SAMPLING_KEYWORDS, "min_new_tokens", "max_time", "suppress_tokens")),
    "do_sample": False,
}


class Driver:
    """`keywords` are those of transformers' that bear only on how logits are computed."""

    def __init__(self, model: Any, generate: Callable[..., Any], vocabulary: Vocabulary, keywords: Keywords) -> None:
        self._model = model
        self._generate = generate
        self._vocabulary = vocabulary
        self._keywords = dict(keywords)
        self._processors = self._keywords.pop("logits_processor", None) or ()

    def decode(self, jobs: list[Job], settings: LoopSettings, after_token: Callable[[], None] | None) -> list[Reply]:
        decodings = start_decodings(jobs, self._vocabulary, settings, TorchSampler, None)
        for decoding in decodings:
            decoding.evaluated_from = 0
        while waiting := [decoding for decoding in decodings if not decoding.is_over]:
            rows = [_with_row(decoding.job, decoding.row) for decoding in waiting]
            together = stackable(rows)[0]
            self._run([rows[at] for at in together], _Round([waiting[at] for at in together], after_token), settings)
        return [decoding.reply for decoding in decodings]

    def _run(self, rows: list[Job], current: "_Round", settings: LoopSettings) -> None:
        pad = pad_of(self._vocabulary)
        most = settings.max_new_tokens
        if settings.context_length:
            most = min(most, settings.context_length - max(len(row.tokens) for row in rows))
        self._generate(
            **batched(self._model, rows, pad),
            **_SWITCHED_OFF,
            **self._keywords,
            max_new_tokens=max(most, 1),
            eos_token_id=sorted(settings.eos_ids) or None,
            pad_token_id=pad,
            logits_processor=transformers.LogitsProcessorList([*self._processors, current.choose]),
            stopping_criteria=transformers.StoppingCriteriaList([AfterToken(current.stops)]),
        )


class _Round:
    """One call of `generate`. A row runs in it until its decoding ends or goes back."""

    def __init__(self, decodings: list[Decoding], after_token: Callable[[], None] | None) -> None:
        self._decodings = decodings
        self._after_token = after_token
        self._has_stopped = [False] * len(decodings)

    def choose(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits = scores.to("cpu", torch.float32, copy=True).numpy()
        forced = torch.zeros_like(scores)
        for row, decoding in enumerate(self._decodings):
            token = None if self._has_stopped[row] else decoding.advance(logits[row])
            if token is None:
                self._has_stopped[row] = True
            else:
                forced[row, token] = 1
        return forced

    def stops(self, input_ids: torch.Tensor) -> list[bool]:
        if self._after_token:
            self._after_token()
        return self._has_stopped


def _with_row(job: Job, row: list[int]) -> Job:
    """Returns the job with a longer or shorter prompt. An input with an entry for each token repeats its last."""
    positions = [min(at, len(job.tokens) - 1) for at in range(len(row))]
    media = at_positions(job.media, len(job.tokens), positions)
    return replace(job, tokens=row, media=media, stream=None)
