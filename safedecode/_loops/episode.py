"""The time from a loop's detection until enough new text has come, and how hard the guard pushes in it."""

from __future__ import annotations

from typing import NamedTuple

_FIRST_STRENGTH = 12.0  # in logits
_DOUBLING_BYTES = 32
_MAX_STRENGTH = 1e4  # finite in float16, so the last legal token is never lost
_WARINESS = 120  # each new byte takes 1 off, in JSON a quarter
_ECHO_WEIGHT = 4  # what each echoed byte gives back
_SHAPE_BYTES = 64  # of new text, after which a container that looped may go on


class Shape(NamedTuple):
    """What each turn of a loop does to the open JSON document."""

    item_depth: int = 0  # adds an item to the container at this depth
    nests: bool = False


class Episode(NamedTuple):
    shape: Shape
    wariness: float = _WARINESS
    overrun: int = 0  # bytes of loop and echo, past the guard's patience
    since_loop: int = 0  # bytes since a loop was last live
    relapses: int = 0

    @property
    def strength(self) -> float:
        return float(min(_FIRST_STRENGTH * 2 ** min(self.overrun / _DOUBLING_BYTES, 16), _MAX_STRENGTH))

    @staticmethod
    def in_loop(before: Episode | None, added: int, shape: Shape) -> Episode:
        if before is None:
            return Episode(shape, overrun=added)
        return Episode(shape, overrun=before.overrun + added, relapses=before.relapses + bool(before.since_loop))

    def after(self, added: int, *, is_echo: bool, depth: int) -> Episode | None:
        """The episode after some bytes that are in no loop, at this depth of JSON; None once it is over."""
        change = _ECHO_WEIGHT * added if is_echo else -added / (4 if depth else 1)
        wariness, since_loop = min(self.wariness + change, _WARINESS), self.since_loop + added
        has_left = depth < max(self.shape.item_depth, 1) or since_loop > _SHAPE_BYTES
        shape = Shape() if has_left else self.shape
        return (
            Episode(shape, wariness, self.overrun + added * is_echo, since_loop, self.relapses)
            if wariness > 0
            else None
        )
