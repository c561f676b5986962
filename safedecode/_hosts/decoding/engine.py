"""What the decoding loop asks of an engine: logits, a cache that it can cut and copy, and a sampler."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from safedecode._hosts.scores import Scores
from .settings import Sampling

# How far back a slot can go without a checkpoint: to any token, to a recent one, or not at all.
Memory = Literal["full", "windowed", "recurrent"]
Sampler = Callable[[Scores], int]


class Chunk(NamedTuple):
    """Tokens to evaluate in a slot that holds `start` tokens. Logits are wanted for the last `outputs` of them."""

    slot: int
    start: int
    tokens: list[int]
    outputs: int


class Engine(Protocol):
    """Only one thread calls it at a time."""

    slots: int
    capacity: int  # tokens that the running replies may hold together
    idle_capacity: int  # tokens in all slots, above which those of finished replies are dropped
    pass_size: int  # tokens in one pass; a longer prompt takes several, between which other replies go on
    width: int  # the tokens that it knows
    memory: Memory

    def evaluate(self, chunks: Sequence[Chunk]) -> list[Sequence[Scores]]:
        """Runs one pass, and returns each chunk's logits. The caller may change them, until the next pass."""

    def keep(self, slot: int, count: int) -> bool:
        """Drops all but the slot's first tokens. False if it cannot go on from there; with a count of 0 it can."""

    def copy(self, source: int, slot: int, count: int) -> None:
        """Fills an empty slot from another. No more than `count` of its tokens will be kept."""

    def save(self, slot: int) -> Any:
        """Returns the part of the slot's state that `keep` cannot bring back."""

    def restore(self, slot: int, state: Any) -> bool:
        """Puts a saved state back, after which `keep` is called with its length. False if that failed."""

    def sampler(self, sampling: Sampling, seed: int | None) -> Sampler:
        """Returns the engine's usual sampler. It must draw once a token, so that drafts leave a seeded reply alone."""
