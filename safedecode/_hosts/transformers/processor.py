"""Our logits processors: `Step`, which adjusts one step's scores, and its public form, `SafeLogitsProcessor`."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Unpack

import numpy as np
import torch
from transformers import LogitsProcessor

from safedecode._base import PolicyError, SafeDecodeError, SchemaError
from safedecode._chat import ChatFormat, Prompt, unpadded
from safedecode._core import Observer, Request, Rows, Rules, Sequence, Stream, Task, request_of, token_ids
from safedecode._core.keywords import PolicySource, RequestKeywords, TokenCount
from safedecode._core.reply import changes_of, warn_of_document, warn_of_loop
from safedecode._hosts.tensors import ReadOverrides, adjust
from safedecode._policy import checks
from safedecode._vocabulary import Vocabulary

OTHER_TOKENIZER = "safedecode cannot follow a draft model with another tokenizer: use one that shares the model's"


class Step(LogitsProcessor):
    """Adjusts a batch whose rows are divided evenly, and in order, among `groups`."""

    def __init__(self, groups: list[Rows], observer: Observer | None = None) -> None:
        self.groups = groups
        self._observer = observer
        self.sequences: list[Sequence] = []  # of the rows as they were last seen
        self.pushed_rows: set[int] = set()
        self._read_overrides: ReadOverrides | None = None
        self._ids = np.zeros((0, 0), np.int64)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Shapes, because `len` of a tensor would cost a twentieth of the step.
        scores_shape = scores.shape
        ids_shape = input_ids.shape
        if len(scores_shape) != 2 or len(ids_shape) != 2 or scores_shape[0] != ids_shape[0]:
            raise SafeDecodeError(
                "expected ids of shape (rows, length) and scores of shape (rows, vocabulary), got "
                f"{tuple(ids_shape)} and {tuple(scores_shape)}; continuous batching is not supported"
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
        """Hands each group of rows the overrides of the last step."""
        read = self._read_overrides
        self._read_overrides = None
        if read:
            overrides = read()
            size = len(self.sequences) // len(self.groups)
            for at, group in enumerate(self.groups):
                group.record([overrides.get(at * size + row) for row in range(size)])

    def feed(self, stream: Stream) -> None:
        """Hands it the tokens of the only row that it has yet to see, of which a draft brings several."""
        row = self._ids[0]
        new = self.sequences[0].length - stream.length
        for at in range(len(row) - new, len(row)):
            stream.add(row.item(at), self.groups[0].override_after(row[:at].tobytes()))


class ForceTokens(LogitsProcessor):
    """Makes each row begin with given tokens, whatever its scores."""

    def __init__(self, scripts: list[list[int]]) -> None:
        self._scripts = scripts
        self._steps = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        at = self._steps
        self._steps = self._steps + 1
        due = [(row, script[at]) for row, script in enumerate(self._scripts) if at < len(script)]
        if due:
            scores = scores.clone()
        for row, token in due:
            if token >= scores.shape[1]:
                raise SafeDecodeError(f"the reply holds token {token}, for which this model has no score")
            scores[row] = -torch.inf
            scores[row, token] = 0
        return scores


_Minimum = Annotated[int, checks.whole_number(0)]
_WITHIN_REACH = 5.0  # logits below the likeliest token, down to which one may well be sampled
_WIDTH_PADDING = 512  # models that share a tokenizer may pad their scores differently, but by less than this


class SafeLogitsProcessor(Step):
    """A transformers logits processor that applies safedecode's penalties, loop guard, schemas and tools.

        step = safedecode.SafeLogitsProcessor(tokenizer, frequency_penalty=0.5)
        ids = model.generate(**inputs, max_new_tokens=100, logits_processor=[step])

    It takes the policy and the options of `wrap`, and reports changes by the same warnings. A processor is not told how
    a reply may end. So give it `max_new_tokens` if it is to close a document in time, `min_new_tokens` if you set that,
    and `eos_token_id` if that is not the tokenizer's.

    Unlike `wrap`, it can neither rewind a loop nor switch off a penalty in the checkpoint's generation config. It may
    be reused, by one generation at a time. If a new prompt only extends the last one, call `reset` first.
    """

    def __init__(
        self,
        tokenizer: Any,
        policy: PolicySource = None,
        *,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        eos_token_id: int | list[int] | None = None,
        schema: object = None,
        **options: Unpack[RequestKeywords],
    ) -> None:
        request = request_of({"policy": policy, "schema": schema, **options})
        request.refuse_prompt_options()
        vocabulary = Vocabulary.of(tokenizer)
        if max_new_tokens is None and "answer_tokens" in request.options:
            raise PolicyError("answer_tokens needs max_new_tokens, to know when that many are left")
        ending = Task(
            eos_ids=token_ids("eos_token_id", vocabulary.eos_id if eos_token_id is None else eos_token_id),
            pad_id=vocabulary.pad_id,
            budget=None if max_new_tokens is None else checks.check(TokenCount, "max_new_tokens", max_new_tokens),
            min_tokens=checks.check(_Minimum, "min_new_tokens", min_new_tokens),
        )
        self._set_up(tokenizer, request, ending)
        if request.is_guided:  # a budget that is too small is refused now, not at the first step
            for task in self._tasks:
                _start(self._rules, task, [])

    def _set_up(self, tokenizer: Any, request: Request, ending: Task) -> None:
        self._arguments = (tokenizer, request, ending)
        self._rules = Rules.of(request.policy, Vocabulary.of(tokenizer))
        self._tasks = request.tasks(ending)
        self._is_guided = request.is_guided
        self.reset()

    def reset(self) -> None:
        """Forgets the running generation, so that the rows of the next call are taken as new prompts."""
        ends_turn = functools.partial(_ends_turn, self._rules.vocabulary, self._tasks[0])
        super().__init__([Rows(functools.partial(_start, self._rules, task), ends_turn) for task in self._tasks])
        self._width = 0
        self._reported: set[object] = set()

    def __getstate__(self) -> tuple[Any, ...]:
        """Keeps the arguments and the prompts. The rest of a generation's state is a function of the tokens."""
        return self._arguments, [group.prompt_ids() for group in self.groups]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set_up(*state[0])
        for group, prompts in zip(self.groups, state[1], strict=True):
            if len(prompts):
                group.follow(prompts)

    def __deepcopy__(self, memo: object) -> SafeLogitsProcessor:
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())  # a copy of the tokenizer would need tables of its own
        return twin

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        width = self._width
        self._width = scores.shape[-1]
        if width and abs(width - self._width) > _WIDTH_PADDING:
            changed = f"the scores' width changed from {width} to {self._width}"
            self.reset()
            raise SafeDecodeError(f"{changed}; {OTHER_TOKENIZER}")
        adjusted = super().__call__(input_ids, scores)
        if self._is_guided:
            self._warn_of_documents(adjusted)
        return adjusted

    def follow(self, input_ids: torch.Tensor) -> list[Sequence]:
        sequences = super().follow(input_ids)
        if sequences and not sequences[0].length:  # a generation begins, perhaps for the last one's prompt again
            self._reported.clear()
        return sequences

    def note_push(self, row: int, sequence: Sequence) -> None:
        """Warns at the loop guard's first push on a value, since no later step is sure to come."""
        changes = sequence.guard_changes
        if self._is_unreported(row, "loop", changes):
            warn_of_loop(row, changes)

    def _warn_of_documents(self, scores: torch.Tensor) -> None:
        overrides = None  # reading them waits for the device
        for row, sequence in enumerate(self.sequences):
            if (last := _likely_last(sequence, scores[row])) is not None:
                overrides = (self._read_overrides or dict)() if overrides is None else overrides
                ended = sequence.fork()
                ended.accept(last, overrides.get(row))
                self._warn_of_document(row, ended)
            elif self._has_news(row, sequence):
                self._warn_of_document(row, sequence)

    def _has_news(self, row: int, sequence: Sequence) -> bool:
        """Whether the row's outcome has to be read.

        It is costly to read, and once finished changes only with a further call or a later block.
        """
        guide = sequence.guide
        calls = len(sequence.tool_calls)
        return guide is not None and guide.finished and self._is_unreported(row, "calls", calls, guide.broken)

    def _warn_of_document(self, row: int, sequence: Sequence) -> None:
        outcome = changes_of(sequence)[0]
        if self._is_unreported(row, "outcome", outcome.changes, outcome.error):
            warn_of_document(row, outcome)

    def _is_unreported(self, *event: object) -> bool:
        """Whether the event is new in this generation. From then on it counts as reported."""
        is_new = event not in self._reported
        self._reported.add(event)
        return is_new


def _likely_last(sequence: Sequence, scores: torch.Tensor) -> int | None:
    """The token with which a reply may well end here. No step would follow it, and it can still decide a value."""
    task = sequence.task
    if sequence.length + 1 == task.budget and not sequence.has_ended:
        return int(scores.argmax())
    if task.schema is None or sequence.has_ended or sequence.is_in_structure or not sequence.reader.is_answering:
        return None
    lowest = scores.max() - _WITHIN_REACH
    return next((eos for eos in task.eos_ids if eos < len(scores) and scores[eos] > lowest), None)


def _start(rules: Rules, task: Task, tokens: list[int]) -> Sequence:
    return Sequence(rules, Prompt(rules.vocabulary, unpadded(tokens, task.pad_id)), task)


def _ends_turn(vocabulary: Vocabulary, task: Task, jump: list[int]) -> bool:
    while jump and jump[-1] == task.pad_id:  # a finished row is filled with pads
        jump.pop()
    return not task.eos_ids.isdisjoint(jump) or ChatFormat.of(vocabulary).has_header(jump)
