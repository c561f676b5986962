"""Cheap copies of state, for beams and drafts."""

import copy
from typing import ClassVar, Self


class Forkable:
    """State whose attributes are immutable or shared, except those named in `_owned`."""

    _owned: ClassVar[tuple[str, ...]] = ()

    def fork(self) -> Self:
        twin, state = object.__new__(type(self)), self.__dict__.copy()
        for name in self._owned:
            if (part := state[name]) is not None:
                state[name] = part.fork() if hasattr(part, "fork") else copy.copy(part)
        twin.__dict__ = state
        return twin


class Shared:
    """Tables that never change once built, so that a deep copy of whatever holds them may share them."""

    def __deepcopy__(self, memo: object) -> Self:
        return self
