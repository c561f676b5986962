"""Cheap copies of state, for beams and drafts."""

import copy
from typing import ClassVar, Self


class Forkable:
    """State whose attributes are immutable or shared, except those named in `_owned`.

    Subclasses declare `__slots__`. A server visits hundreds of replies in turn, each from cold memory, and compact
    objects save it an eighth of its time.
    """

    __slots__ = ()
    _owned: ClassVar[tuple[str, ...]] = ()
    _copied: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._copied += vars(cls)["__slots__"]

    def fork(self) -> Self:
        twin = object.__new__(type(self))
        for name in self._copied:
            setattr(twin, name, getattr(self, name))
        for name in self._owned:
            if (part := getattr(self, name)) is not None:
                setattr(twin, name, part.fork() if isinstance(part, Forkable) else copy.copy(part))
        return twin
