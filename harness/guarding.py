"""Runs a known reply past the loop guard alone, with no model and no tensors."""

from collections.abc import Iterator
from typing import Any

from harness.replay import chat_text
from safedecode import Policy
from safedecode._base.adjustment import Adjustment, LoopPenalty
from safedecode._chat import Prompt
from safedecode._core.sequence import Rules
from safedecode._loops import Guard
from safedecode._vocabulary import Vocabulary


def loss_to(penalty: LoopPenalty, token: int) -> float:
    return float(next(iter(penalty.amounts[penalty.tokens == token]), penalty.rest))


class Guarded:
    """A guard and its reader, at the start of a reply. A prompt is a user's turn or a list of messages.

    `deadline` is the budget of a host that cannot rewind.
    """

    def __init__(self, tokenizer: Any, prompt: Any = "Go on.", deadline: int | None = None, **options: Any) -> None:
        self.vocabulary = vocabulary = Vocabulary.of(tokenizer)
        self.eos_ids = frozenset([tokenizer.eos_token_id])
        if not isinstance(prompt, str):
            prompt = "\n".join(turn["content"] for turn in prompt if turn["role"] != "assistant")
        parsed = Prompt(vocabulary, vocabulary.encode(chat_text(tokenizer, prompt)))
        self.reader = parsed.reader()
        self.guard = Guard(Rules.of(Policy(**options), vocabulary).guard, parsed, self.reader, 0, deadline)

    def accept(self, token: int) -> None:
        piece = self.vocabulary.piece(token)
        self.reader.feed(piece, token)
        self.guard.accept(piece, self.reader)

    def adjustment(self) -> Adjustment:
        adjustment = Adjustment()
        self.guard.push(adjustment, self.reader, self.eos_ids)
        return adjustment

    def loss(self, token: int) -> float:
        """What the token would lose if it came next."""
        adjustment = self.adjustment()
        if adjustment.guard_mask is not None and not adjustment.guard_mask[token]:
            return float("inf")
        return 0.0 if adjustment.loop_penalty is None else loss_to(adjustment.loop_penalty, token)

    def lowered(self, tokens: list[int]) -> Iterator[int]:
        """Accepts the tokens, pushing in place, and yields the index of each that is lowered."""
        for index, token in enumerate(tokens):
            if self.guard.loops and self.loss(token):
                yield index
            self.accept(token)
