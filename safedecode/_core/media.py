"""What a processor makes of a prompt's pictures and sounds: named tensors, some with an entry for each token."""

from collections.abc import Mapping
from typing import Any


def is_per_token(value: Any, length: int) -> bool:
    """Whether an input has an entry for each token of a prompt of this length, as `token_type_ids` has."""
    shape = getattr(value, "shape", ())
    return shape[:2] == (1, length) and not value.is_floating_point()


def at_positions(media: Mapping[str, Any], length: int, positions: list[int]) -> dict[str, Any]:
    """Returns the inputs for a prompt that is made of these positions of the original one."""
    return {name: value[:, positions] if is_per_token(value, length) else value for name, value in media.items()}
