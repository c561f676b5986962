"""The seam: what the ways in ask of an engine."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Override
from safedecode._base.errors import PromptTooLongError
from safedecode._chat import Prompt
from safedecode._vocabulary import Vocabulary
from .decode_options import DecodeOptions
from .reply import Reply
from .request import Request, token_ids
from .sequence import Rules, Sequence, Task

Keywords = Mapping[str, Any]
# Is shown each step: the sequence, the token that it accepted last, and the scores before and after the adjustment.
Observer = Callable[[Sequence, int | None, NDArray[np.float32], NDArray[np.float32]], None]


class Stream(Protocol):
    """Takes a reply's tokens as they come. It must not block: other replies may share the step."""

    shown: int  # tokens that can no longer be rewound

    @property
    def length(self) -> int: ...
    def begin(self, start: Sequence) -> None: ...
    def add(self, token: int, override: Override | None) -> None: ...
    def show(self, length: int) -> None: ...
    def take_back(self, kept: int) -> None: ...
    def rewind(self, kept: int, discarded: bytes) -> None: ...


@dataclass(frozen=True)
class Job:
    """One prompt to answer."""

    tokens: list[int]
    request: Request
    media: Keywords = field(default_factory=dict)  # what a processor made of the prompt's pictures and sounds
    source: str | None = None  # the text in which the reply's values are to be found
    stream: Stream | None = None
    observer: Observer | None = None
    script: list[int] | None = None  # the reply is not chosen, but is these tokens
    start: Sequence | None = None  # with a script, that of the reply which it is taken from
    step_work: float = math.inf  # the most that a step's masks may take, where other callers wait for it


class Host(Protocol):
    tokenizer: Any

    @property
    def context_length(self) -> int | None:
        """None if there is no known limit."""

    @property
    def own_sampling(self) -> dict[str, Any]:
        """What the checkpoint says of sampling, as keywords."""

    def eos_ids(self, options: DecodeOptions) -> frozenset[int]: ...

    def request(self, options: DecodeOptions) -> Request:
        """The model's defaults, given the engine's own keywords."""

    def shares_passes(self, jobs: list[Job], options: DecodeOptions) -> bool:
        """Whether these jobs would join those of other callers in one batch."""

    def decode(self, jobs: list[Job], options: DecodeOptions, after_token: Callable[[], None] | None) -> list[Reply]:
        """Answers the jobs as one batch. `after_token` runs in the caller's thread, and may wait or raise."""


def check_prompt_length(length: int, context_length: int | None) -> None:
    if context_length and length >= context_length:
        raise PromptTooLongError(length, context_length)


def check_request(request: Request, vocabulary: Vocabulary, prompt: list[int], budget: int) -> None:
    """Raises what a host would at a reply's start: an entry that matches no token, or a budget that is too small."""
    ending = Task(eos_ids=token_ids("eos_token_id", vocabulary.eos_id), budget=budget)
    for task in request.tasks(ending):
        Sequence(Rules.of(request.policy, vocabulary), Prompt(vocabulary, prompt), task)


def rewind_point(sequence: Sequence, stream: Stream | None) -> int | None:
    """For a host that can rewind, after each token: how many to keep. A reply is rewound only once."""
    if sequence.is_over or sequence.discarded or not sequence.rules.rewinds:
        return None
    return sequence.rewind_point(
        out_of_budget=sequence.length == sequence.task.budget, floor=stream.shown if stream else 0
    )
