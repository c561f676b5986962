"""safedecode as `safedecode.generate` runs it, with rewinding, for a decoder that is not transformers'."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from safedecode import Policy
from safedecode._chat import Prompt
from safedecode._core.sequence import Rules, Sequence, Task
from safedecode._hosts.tensors import adjust
from safedecode._vocabulary import Vocabulary


class Rewinding:
    """A logits processor for one reply, which `accept` tells of each token."""

    def __init__(
        self, tokenizer: Any, policy: Policy, prompt: tuple[int, ...], budget: int, eos_ids: Iterable[int]
    ) -> None:
        self._vocabulary = vocabulary = Vocabulary.of(tokenizer)
        task = Task(eos_ids=frozenset(eos_ids), budget=budget, rewinds=True)
        self._start = Sequence(Rules.of(policy, vocabulary), Prompt(vocabulary, prompt), task)
        self._sequence = self._start.fork()

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        return adjust(scores, [self._sequence.adjustment()])[0]

    def accept(self, tokens: list[int]) -> None:
        """Take in the last of the reply's tokens, and delete those of a loop. A reply is rewound once."""
        sequence = self._sequence
        sequence.accept(tokens[-1])
        if sequence.discarded or sequence.has_ended or not sequence.rules.rewinds:
            return
        kept = sequence.rewind_point(out_of_budget=len(tokens) == sequence.task.budget)
        if kept is not None:
            self._sequence = self._start.rewound(kept, self._vocabulary.join(tokens[kept:]))
            del tokens[kept:]
            for token in tokens:
                self._sequence.accept(token)
