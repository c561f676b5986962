"""The logits processors: the public one, and the step that it shares with `wrap`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from safedecode._chat import Prompt, unpadded
from safedecode._errors import PolicyError, SafeDecodeError, SchemaError
from safedecode._hosts.scores import adjust, unmasked
from safedecode._policy import checks
from safedecode._reading.formats import split_turns
from safedecode._request import request_of, token_ids
from safedecode._result import warn_of
from safedecode._rows import Rows
from safedecode._rules import Rules
from safedecode._sequence import Sequence, Task
from safedecode._vocabulary import Vocabulary

_WIDTH_PADDING = 512  # models that share a tokenizer may pad their scores differently, but by less than this
OTHER_TOKENIZER = "safedecode cannot follow a draft model with another tokenizer: use one that shares the model's"


class Step(LogitsProcessor):
    """Adjusts a batch whose rows are divided evenly, and in order, among `groups`."""

    def __init__(self, groups: list[Rows]) -> None:
        self.groups = groups

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self._adjusted(scores, self.follow(input_ids, scores))

    def _adjusted(self, scores: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
        adjustments = [sequence.adjustment() for sequence in sequences]
        for row, sequence in enumerate(sequences):
            if sequence.guide and sequence.guide.closing:
                sequence.guide.weigh(unmasked(scores[row], adjustments[row]).numpy(force=True))
        return adjust(scores, adjustments)

    def follow(self, input_ids: torch.Tensor, scores: torch.Tensor) -> list[Sequence]:
        if input_ids.ndim != 2 or scores.ndim != 2 or len(ids := input_ids.numpy(force=True)) != scores.shape[0]:
            raise SafeDecodeError(
                "expected ids of shape (rows, length) and scores of shape (rows, vocabulary), got "
                f"{tuple(input_ids.shape)} and {tuple(scores.shape)}; continuous batching is not supported"
            )
        ids = np.ascontiguousarray(ids, np.int64)
        if len(self.groups) == 1:
            return self.groups[0].follow(ids)
        size, rest = divmod(len(ids), len(self.groups))
        if rest:
            raise SchemaError(f"schemas= has {len(self.groups)} entries, but the batch has {len(ids)} rows")
        return [row for at, group in enumerate(self.groups) for row in group.follow(ids[at * size : (at + 1) * size])]


class SafeLogitsProcessor(Step):
    """Content-only penalties, the loop guard and schemas, for `generate(logits_processor=[...])`.

    Takes `policy=`, every option of `Policy`, and `schema=` with its options. A processor is not told how a
    reply may end, so give it `max_new_tokens` to close a document in time, and `eos_token_id` if that is not the
    tokenizer's. It may be reused, by one generation at a time.
    """

    def __init__(
        self,
        tokenizer: Any,
        policy: Any = None,
        *,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        eos_token_id: int | list[int] | None = None,
        **options: Any,
    ) -> None:
        request = request_of({"policy": policy, **options})
        vocabulary = Vocabulary.of(tokenizer)
        self._rules = Rules.of(request.policy, vocabulary)
        if max_new_tokens is None and "answer_tokens" in request.options:
            raise PolicyError("answer_tokens needs max_new_tokens, to know when that many are left")
        ending = Task(
            eos_ids=token_ids("eos_token_id", vocabulary.eos_id if eos_token_id is None else eos_token_id),
            pad_id=vocabulary.pad_id,
            budget=None if max_new_tokens is None else checks.Integer(1)("max_new_tokens", max_new_tokens),
            min_tokens=checks.Integer(0)("min_new_tokens", min_new_tokens),
        )
        self._tasks = request.tasks(ending)
        if request.is_guided:  # a budget that is too small is refused now, not at the first step
            for task in self._tasks:
                self._starter(task)([])
        self.reset()

    def reset(self) -> None:
        """Take the rows of the next call as new prompts."""
        self.groups = [Rows(self._starter(task), self._ends_turn) for task in self._tasks]
        self._width = 0
        self._reported: set[int] = set()
        self._reported_in = [group.prompts for group in self.groups]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        width, self._width = self._width, scores.shape[-1]
        if width and abs(width - self._width) > _WIDTH_PADDING:
            changed = f"the scores' width changed from {width} to {self._width}"
            self.reset()
            raise SafeDecodeError(f"{changed}; {OTHER_TOKENIZER}")
        sequences = self.follow(input_ids, scores)
        for row, sequence in enumerate(sequences):
            if sequence.guide and sequence.guide.finished:
                self._report(row, sequence)
        return self._adjusted(scores, sequences)

    def _report(self, row: int, sequence: Sequence) -> None:
        """Warn of a finished document once. A token is kept for end-of-sequence, so a step does see it."""
        generation = [group.prompts for group in self.groups]
        if any(map(operator.is_not, generation, self._reported_in)):
            self._reported, self._reported_in = set(), generation
        if row not in self._reported:
            self._reported.add(row)
            warn_of(sequence, row)

    def _starter(self, task: Task) -> Callable[[list[int]], Sequence]:
        rules = self._rules

        def start(tokens: list[int]) -> Sequence:
            return Sequence(rules, Prompt(rules.vocabulary, unpadded(tokens, task.pad_id)), task)

        return start

    def _ends_turn(self, jump: list[int]) -> bool:
        task = self._tasks[0]
        while jump and jump[-1] == task.pad_id:  # a finished row is filled with pads
            jump.pop()
        text = self._rules.vocabulary.join(jump).decode(errors="replace")
        return not task.eos_ids.isdisjoint(jump) or len(split_turns(text, plain=False)) > 1
