"""One step of decoding: token ids and scores in, adjusted scores out."""

import numpy as np
import torch
from transformers import LogitsProcessor

from safedecode._base.errors import SafeDecodeError, SchemaError
from safedecode._core.host import Observer, Stream
from safedecode._core.rows import Rows
from safedecode._core.sequence import Sequence
from safedecode._hosts.tensors import ReadOverrides, adjust

OTHER_TOKENIZER = "safedecode cannot follow a draft model with another tokenizer: use one that shares the model's"


class Step(LogitsProcessor):
    """Adjusts a batch whose rows are divided evenly, and in order, among `groups`."""

    def __init__(self, groups: list[Rows], observer: Observer | None = None) -> None:
        self.groups, self._observer = groups, observer
        self.sequences: list[Sequence] = []  # of the rows as they were last seen
        self.pushed_rows: set[int] = set()
        self._read_overrides: ReadOverrides | None = None
        self._ids = np.zeros((0, 0), np.int64)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.ndim != 2 or scores.ndim != 2 or len(input_ids) != len(scores):
            raise SafeDecodeError(
                "expected ids of shape (rows, length) and scores of shape (rows, vocabulary), got "
                f"{tuple(input_ids.shape)} and {tuple(scores.shape)}; continuous batching is not supported"
            )
        sequences = self.follow(input_ids)
        adjusted, read_overrides = adjust(scores, [sequence.adjustment() for sequence in sequences])
        for row, sequence in enumerate(sequences):
            if sequence.guide:
                self._read_overrides = read_overrides or dict
            if sequence.is_pushed:
                self.note_push(row, sequence)
        if self._observer:
            before, after = (each[0].float().numpy(force=True) for each in (scores, adjusted))
            self._observer(sequences[0], self._ids.item(0, -1) if sequences[0].length else None, before, after)
        return adjusted

    def note_push(self, row: int, sequence: Sequence) -> None:
        self.pushed_rows.add(row)

    def follow(self, input_ids: torch.Tensor) -> list[Sequence]:
        ids = self._ids = (input_ids if input_ids.is_cpu else input_ids.cpu()).numpy().astype(np.int64, copy=False)
        if self._read_overrides:
            self.record_overrides()  # the device has just been waited for
        if len(self.groups) == 1:
            self.sequences = self.groups[0].follow(ids)
            return self.sequences
        size, rest = divmod(len(ids), len(self.groups))
        if rest:
            raise SchemaError(f"schemas= has {len(self.groups)} entries, but the batch has {len(ids)} rows")
        parts = (group.follow(ids[at * size : (at + 1) * size]) for at, group in enumerate(self.groups))
        self.sequences = [sequence for part in parts for sequence in part]
        return self.sequences

    def record_overrides(self) -> None:
        """Those of the last step."""
        read, self._read_overrides = self._read_overrides, None
        if read:
            overrides, size = read(), len(self.sequences) // len(self.groups)
            for at, group in enumerate(self.groups):
                group.record([overrides.get(at * size + row) for row in range(size)])

    def feed(self, stream: Stream) -> None:
        """Hands it the tokens of the only row that it has yet to see, of which a draft brings several."""
        row, new = self._ids[0], self.sequences[0].length - stream.length
        for at in range(len(row) - new, len(row)):
            stream.add(row.item(at), self.groups[0].override_after(row[:at].tobytes()))


class ForceTokens(LogitsProcessor):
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
