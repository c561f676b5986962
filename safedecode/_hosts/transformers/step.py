"""One step of decoding: token ids and scores in, adjusted scores out."""

import numpy as np
import torch
from transformers import LogitsProcessor

from safedecode._base.errors import SafeDecodeError, SchemaError
from safedecode._core.rows import Rows
from safedecode._core.sequence import Sequence
from safedecode._hosts.scores import Change, adjust, unmasked

_BATCH = 4  # rows, from which it pays to settle their penalties together
OTHER_TOKENIZER = "safedecode cannot follow a draft model with another tokenizer: use one that shares the model's"


class Step(LogitsProcessor):
    """Adjusts a batch whose rows are divided evenly, and in order, among `groups`."""

    def __init__(self, groups: list[Rows]) -> None:
        self.groups = groups
        self.sequences: list[Sequence] = []  # of the last step's rows
        self.pushed_rows: set[int] = set()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sequences = self.sequences = self.follow(input_ids, scores)
        adjustments: list[Change] = []
        for row, sequence in enumerate(sequences):
            if len(sequences) >= _BATCH and (tally := sequence.tally()):
                adjustments.append(tally)
                continue
            adjustments.append(adjustment := sequence.adjustment())
            if sequence.guide and sequence.guide.closing:
                group, at = divmod(row, len(sequences) // len(self.groups))
                self.groups[group].weigh(at, unmasked(scores[row], adjustment).numpy(force=True))
            if sequence.is_pushed:
                self.note_push(row, sequence)
        return adjust(scores, adjustments)

    def note_push(self, row: int, sequence: Sequence) -> None:
        self.pushed_rows.add(row)

    def follow(self, input_ids: torch.Tensor, scores: torch.Tensor) -> list[Sequence]:
        ids = (input_ids if input_ids.is_cpu else input_ids.cpu()).numpy().astype(np.int64, copy=False)
        if ids.ndim != 2 or len(shape := scores.shape) != 2 or len(ids) != shape[0]:
            raise SafeDecodeError(
                "expected ids of shape (rows, length) and scores of shape (rows, vocabulary), got "
                f"{tuple(input_ids.shape)} and {tuple(scores.shape)}; continuous batching is not supported"
            )
        if len(self.groups) == 1:
            return self.groups[0].follow(ids)
        size, rest = divmod(len(ids), len(self.groups))
        if rest:
            raise SchemaError(f"schemas= has {len(self.groups)} entries, but the batch has {len(ids)} rows")
        return [row for at, group in enumerate(self.groups) for row in group.follow(ids[at * size : (at + 1) * size])]


class Dictation(LogitsProcessor):
    """Makes each row begin with given tokens, whatever its scores."""

    def __init__(self, scripts: list[list[int]]) -> None:
        self._scripts = scripts
        self._steps = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        at, self._steps = self._steps, self._steps + 1
        due = [(row, script[at]) for row, script in enumerate(self._scripts) if at < len(script)]
        if due:
            scores = scores.clone()
        for row, token in due:
            if token >= scores.shape[1]:
                raise SafeDecodeError(f"the reply holds token {token}, for which this model has no score")
            scores[row] = -torch.inf
            scores[row, token] = 0
        return scores
