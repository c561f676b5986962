"""The engine's part: a `Sequence` for each slot. An exception here would end the engine for every user."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safedecode._adjustment import Adjustment
from safedecode._hosts.scores import adjust
from safedecode._hosts.vllm import options
from safedecode._hosts.vllm.histories import Progress, read_step
from safedecode._hosts.vllm.limits import Allowance
from safedecode._hosts.vllm.server import Server, logger
from safedecode._sequence import Sequence


@dataclass(slots=True)
class _Occupant:
    params: Any
    sequence: Sequence | None = None  # until its prompt has been read
    seen: int = 0  # how many of its committed tokens, the prompt's included
    allowance: Allowance = field(default_factory=Allowance)


class _Start(NamedTuple):
    terms: tuple[object, ...]
    prompt: list[int]
    sequence: Sequence


class Host:
    """vLLM never says that a request has left, so each is kept until its slot is taken again."""

    def __init__(self, server: Server, states: Any) -> None:
        self._server = server
        self._states = states
        self._occupants: dict[int, _Occupant] = {}

    def add_request(self, slot: int, params: Any) -> bool:
        """After preemption a request comes again, with the reply so far, and its state is rebuilt from that."""
        self._occupants.pop(slot, None)
        try:
            if not options.is_opted_out(params):
                self._occupants[slot] = _Occupant(params)
        except Exception:
            self._give_up(slot)
        return slot in self._occupants

    def apply(self, logits: torch.Tensor, context: Any) -> torch.Tensor:
        try:
            seen = {slot: occupant.seen for slot, occupant in self._occupants.items()}
            step = read_step(self._states, context, seen)
        except Exception:
            logger.exception("safedecode: could not read this step's tokens, so its scores are unadjusted")
            return logits
        adjustments: list[Adjustment | None] = [None] * len(logits)
        starts: list[_Start] = []
        for progress in step:
            try:
                own = self._follow(progress, starts)
                adjustments[progress.row : progress.row + len(own)] = own
            except Exception:
                self._give_up(progress.slot)
        try:
            _adjust_within_grammar(logits, adjustments)
        except Exception:
            logger.exception("safedecode: could not apply all of this step's adjustments")
            self._give_up_culprits(logits, step, adjustments)
        return logits

    def _follow(self, progress: Progress, starts: list[_Start]) -> list[Adjustment]:
        """The adjustment of each of a request's rows. Drafts may be rejected, so only a fork takes them."""
        occupant, tokens = self._occupants[progress.slot], progress.committed
        occupant.seen += len(tokens)
        if occupant.sequence is None:
            length = int(self._states.prompt_len.np[progress.slot])
            occupant.sequence = self._start(occupant.params, tokens[:length], starts)
            tokens = tokens[length:]
        sequence, allowance = occupant.sequence, occupant.allowance
        allowance.resume()
        for token in tokens:
            sequence.accept(token)
            allowance.pay()
        adjustments = [sequence.adjustment()]
        allowance.pay(tokens=0)
        if progress.drafts:
            sequence = sequence.fork()
            for token in progress.drafts:
                sequence.accept(token)
                adjustments.append(sequence.adjustment())
                allowance.pay()
        return adjustments

    def _start(self, params: Any, prompt: list[int], starts: list[_Start]) -> Sequence:
        """The replies of `n > 1` arrive as separate requests. Those of one step read their prompt once."""
        terms = self._server.terms(params)
        for start in starts:
            if start.prompt == prompt and start.terms == terms:
                return start.sequence.fork()
        sequence = self._server.start(params, prompt)
        starts.append(_Start(terms, prompt, sequence.fork()))
        return sequence

    def _give_up_culprits(self, logits: torch.Tensor, step: list[Progress], tried: list[Adjustment | None]) -> None:
        """Rehearses each request on spare rows. The real ones may be half done, and must not pay twice."""
        for slot, row, _, drafts in step:
            rows = slice(row, row + len(drafts) + 1)
            try:
                _adjust_within_grammar(logits[rows].clone(), tried[rows])
            except Exception:
                self._give_up(slot)

    def _give_up(self, slot: int) -> None:
        self._occupants.pop(slot, None)
        logger.exception("safedecode: the request in slot %d goes on with unadjusted scores", slot)


def _adjust_within_grammar(logits: torch.Tensor, adjustments: list[Adjustment | None]) -> None:
    """Here vLLM's grammar is the law, and a token that it has masked must never come back.

    So the mask that closes a document is only advice, but goes first, which puts it above all other advice.
    """
    for row, adjustment in enumerate(adjustments):
        if adjustment is not None and adjustment.schema_mask is not None:
            closing = Adjustment()
            closing.guard_mask, adjustment.schema_mask = adjustment.schema_mask, None
            adjust(logits[row : row + 1], [closing], in_place=True)
    adjust(logits, adjustments, in_place=True)
