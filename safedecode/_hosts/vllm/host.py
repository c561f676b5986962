"""The engine's part: a `Sequence` for each slot. An exception here would end the engine for every user."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from safedecode._base import Adjustment, Change, Override
from safedecode._core import Sequence, limits
from safedecode._hosts.tensors import adjust
from safedecode._schema import WorkLimit
from . import admission
from .histories import Histories, Progress, download
from .server import Server, logger


@dataclass(slots=True)
class _Occupant:
    params: Any
    work: float | None  # that its schema may still take; None if it has none
    sequence: Sequence | None = None  # until its prompt has been read
    is_reported: bool = False  # whether the log has said that the guard acts on it
    overrides: Iterable[Override | None] = ()  # of its rows at the last step
    may_have_changes: bool = False  # that are still to be logged


class _Start(NamedTuple):
    settings: tuple[object, ...]
    prompt: list[int]
    sequence: Sequence


class VllmHost:
    """vLLM never says that a request has left, so each is kept until its slot is taken again."""

    def __init__(self, server: Server, states: Any) -> None:
        self._server = server
        self._states = states
        self._histories = Histories(states)
        self._occupants: dict[int, _Occupant] = {}
        self._batch: Any = None  # the step's, if the worker has shown it: only that has the requests' ids
        self._unmasked: tuple[torch.Tensor, torch.Tensor] | None = None

    def add_request(self, slot: int, params: Any) -> bool:
        """After preemption a request comes again, with the reply so far, and its state is rebuilt from that."""
        self._forget(slot)
        try:
            if not admission.is_opted_out(params):
                work = None if params.structured_outputs is None else limits.REPLY_WORK
                self._occupants[slot] = _Occupant(params, work)
                self._histories.follow(slot)
        except Exception:
            self._give_up(slot)
        return slot in self._occupants

    def read_ahead(self, batch: Any) -> None:
        """Call this just before the forward pass is queued, and `apply` will not have to wait for the pass."""
        self._batch = batch
        try:
            self._histories.read_ahead(batch)
        except Exception:
            logger.exception("safedecode: could not read ahead, so this step waits for the forward pass")

    def read_unmasked(self, logits: torch.Tensor) -> None:
        """Call this just before vLLM's grammar masks the scores, and the values that it overrules are logged."""
        self._unmasked = logits.argmax(1, keepdim=True), logits.float().logsumexp(1, keepdim=True)

    def apply(self, logits: torch.Tensor, context: Any) -> torch.Tensor:
        try:
            step = self._histories.read(context)
        except Exception:
            logger.exception("safedecode: could not read this step's tokens, so its scores are unadjusted")
            return logits
        adjustments = self._adjustments(step, len(logits))
        try:
            self._measure_grammar(logits, step)
            _adjust_within_grammar(logits, adjustments)
        except Exception:
            logger.exception("safedecode: could not apply all of this step's adjustments")
            self._give_up_culprits(logits, step, adjustments)
        return logits

    def _adjustments(self, step: list[Progress], row_count: int) -> list[Adjustment | None]:
        adjustments: list[Adjustment | None] = [None] * row_count
        starts: list[_Start] = []
        for slot, row, tokens, drafts in step:
            try:
                occupant = self._occupants[slot]
                height = 1 + len(drafts)
                if occupant.work is None:
                    adjustments[row : row + height] = self._follow(slot, occupant, tokens, drafts, starts)
                else:
                    with WorkLimit(occupant.work) as limit:
                        adjustments[row : row + height] = self._follow(slot, occupant, tokens, drafts, starts)
                    occupant.work = min(limit.left + height * limits.WORK_EARNED_PER_ROW, limits.REPLY_WORK)
            except Exception:
                self._give_up(slot)
        return adjustments

    def _follow(
        self, slot: int, occupant: _Occupant, tokens: tuple[int, ...], drafts: Iterable[int], starts: list[_Start]
    ) -> list[Adjustment]:
        """The adjustment of each of a request's rows. Drafts may be rejected, so only a fork takes them."""
        if (sequence := occupant.sequence) is None:
            sequence = self._start(slot, tokens, starts)
        else:
            overrides = iter(occupant.overrides)
            occupant.overrides = ()
            for token in tokens:
                override = next(overrides, None)
                is_closing = sequence.guide is not None and sequence.guide.closing
                occupant.may_have_changes |= is_closing or override is not None
                sequence.accept(token, None if is_closing else override)
        if occupant.may_have_changes and sequence.guide and sequence.guide.finished:
            self._report_changes(slot, sequence.guide.outcome().changes)
        adjustments = [sequence.adjustment()]
        # A push on the row of a draft that was accepted may be over by now.
        has_looped = sequence.is_pushed or (len(tokens) > 1 and sequence.loop_number)
        if has_looped and not occupant.is_reported:
            self._report_loop(slot, sequence)
        if drafts:
            sequence = sequence.fork()
            for token in drafts:
                sequence.accept(token)
                adjustments.append(sequence.adjustment())
        return adjustments

    def _start(self, slot: int, tokens: tuple[int, ...], starts: list[_Start]) -> Sequence:
        """The replies of `n > 1` arrive as separate requests. Those of one step read their prompt once."""
        occupant = self._occupants[slot]
        length = int(self._states.prompt_len.np[slot])
        settings = self._server.settings(occupant.params)
        prompt = list(tokens[:length])
        start = next((start for start in starts if start.prompt == prompt and start.settings == settings), None)
        if start is None:
            starts.append(start := _Start(settings, prompt, self._server.start(occupant.params, prompt)))
        sequence = occupant.sequence = start.sequence.fork()
        for token in tokens[length:]:
            # What the guard did before the last of these tokens was logged before the request was preempted.
            occupant.is_reported |= sequence.is_pushed
            sequence.accept(token)
        return sequence

    def _measure_grammar(self, logits: torch.Tensor, step: list[Progress]) -> None:
        """The results are read at the next step, when the device has been waited for anyway."""
        unmasked = self._unmasked
        self._unmasked = None
        if unmasked is None or len(unmasked[0]) != len(logits):
            return
        masked = unmasked[0].where(logits.gather(1, unmasked[0]).isneginf(), -1)
        shares = (logits.float().logsumexp(1, keepdim=True) - unmasked[1]).exp()
        wait = download(torch.cat([masked, shares], 1))

        def overrides(rows: slice) -> Iterator[Override | None]:
            for token, share in wait()[rows].tolist():
                yield Override(int(token), share) if token >= 0 else None

        for slot, row, _, drafts in step:
            if (occupant := self._occupants.get(slot)) and occupant.work is not None:
                occupant.overrides = overrides(slice(row, row + len(drafts) + 1))

    def _report_changes(self, slot: int, changes: tuple[Change, ...]) -> None:
        self._occupants[slot].may_have_changes = False
        if changes and self._server.writes_log:
            listed = ", ".join(f"{change.pointer!a:.200} ({change.cause})" for change in changes)
            logger.warning("safedecode: in %s, these values are not the model's own: %.1000s", self._name(slot), listed)

    def _report_loop(self, slot: int, sequence: Sequence) -> None:
        self._occupants[slot].is_reported = True
        if self._server.writes_log:
            reader = sequence.reader
            # A pointer holds the model's own keys, which must neither break the line nor fill the log.
            place = f"JSON at {reader.document.pointer!a:.200}" if reader.document else reader.mode
            length = self._histories.lengths[slot] - self._states.prompt_len.np[slot]
            logger.warning(
                "safedecode: the loop guard acts on %s after %d tokens, in %s", self._name(slot), length, place
            )

    def _give_up_culprits(self, logits: torch.Tensor, step: list[Progress], tried: list[Adjustment | None]) -> None:
        """Rehearses each request on spare rows. The real ones may be half done, and must not be penalised twice."""
        for slot, row, _, drafts in step:
            rows = slice(row, row + len(drafts) + 1)
            try:
                _adjust_within_grammar(logits[rows].clone(), tried[rows])
            except Exception:
                self._give_up(slot)

    def _give_up(self, slot: int) -> None:
        self._forget(slot)
        logger.exception("safedecode: %s goes on with unadjusted scores", self._name(slot))

    def _forget(self, slot: int) -> None:
        self._occupants.pop(slot, None)
        self._histories.forget(slot)

    def _name(self, slot: int) -> str:
        batch = self._batch
        ids = dict(zip(batch.idx_mapping_np.tolist(), batch.req_ids, strict=True)) if batch else {}
        return f"request {ids[slot]!a:.200}" if slot in ids else f"the request in slot {slot}"


def _adjust_within_grammar(logits: torch.Tensor, adjustments: list[Adjustment | None]) -> None:
    """Here vLLM's grammar binds, and a token that it has masked must never come back.

    So the mask that closes a document is only advice, but goes first, which puts it above all other advice.
    """
    closings: list[Adjustment | None] = [None] * len(adjustments)
    for row, adjustment in enumerate(adjustments):
        if adjustment and adjustment.schema_mask is not None:
            closing = closings[row] = Adjustment()
            closing.guard_mask = adjustment.schema_mask
            adjustment.schema_mask = None
    adjust(logits, closings, in_place=True)
    adjust(logits, adjustments, in_place=True)
