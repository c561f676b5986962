"""Cheap copies of state, for beams and drafts."""

import copy
from typing import Any, ClassVar, Self


class Forkable:
    """State whose attributes are immutable or shared, except those named in `_owned`."""

    _owned: ClassVar[tuple[str, ...]] = ()

    def fork(self) -> Self:
        twin = object.__new__(type(self))
        # `setattr` keeps CPython's compact instances, whose attributes are the fastest to read.
        for name, value in vars(self).items():
            setattr(twin, name, _duplicate(value) if name in self._owned else value)
        return twin


class Shared:
    """Tables that never change once built, so that a deep copy of whatever holds them may share them."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _duplicate(value: Any) -> Any:
    return value.fork() if hasattr(value, "fork") else copy.copy(value)
