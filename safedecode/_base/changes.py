"""What a mask kept from the model at one step, and the values that it changed in the end."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Cause = Literal["schema", "budget", "loop"]
REASONING = "reasoning"  # in place of a pointer, which would begin with a slash


class Override(NamedTuple):
    """Read off a step's scores by the host. A replay has no scores, so it is handed the same records."""

    masked: int | None = None  # the model's likeliest token, if the schema forbade it
    share: float = 1.0  # then, the probability of all that the schema allowed
    is_closing: bool = False  # the budget narrowed the mask
    over_budget: int | None = None  # the likeliest token that the schema allowed, if the budget forbade it
    wanted: str | None = None  # the whole value that the `masked` token belonged to, if the host looked ahead
    is_rewritten: bool = False  # the token spells the model's own value as the schema wants it


@dataclass(frozen=True)
class Change:
    """A value that the schema, the token budget or the loop guard decided in place of the model.

    If the model began to write `JPY` where the schema allows only `USD` and `EUR`, the reply holds one of those two,
    and `Result.changes` has `Change(pointer='/currency', cause='schema', wanted='JPY')`.
    """

    pointer: str
    """The value's JSON pointer. It is `""` for the reply or the call as a whole, and `"reasoning"` if the reasoning
    was ended for the model.
    """
    cause: Cause
    """It is "schema" if the schema forbade what the model preferred, "budget" if the tokens ran out, and "loop" if
    the guard ended a loop.
    """
    wanted: str | None = None
    """What the model preferred, if known: the whole value, or the rewound text.

    Where nothing can look ahead, as under beams, it is the value up to the first token that was refused.
    """


def pointers_of(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(change.pointer for change in changes if change.pointer != REASONING))
