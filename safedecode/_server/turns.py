"""The queue of the requests that cannot share a model's passes."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

_CHECK_SECONDS = 0.1


class Turns:
    """Lets requests run one at a time, in the order of their arrival. A lock would let later ones overtake."""

    def __init__(self) -> None:
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taken(self, check: Callable[[], None]) -> Iterator[None]:
        """Waits for a turn. `check` is called meanwhile, and may raise to give up."""
        ticket = object()
        try:
            with self._changed:
                self._waiting.append(ticket)
                while self._waiting[0] is not ticket:
                    self._changed.wait(_CHECK_SECONDS)
                    check()
            check()
            yield
        finally:
            with self._changed:
                self._waiting.remove(ticket)
                self._changed.notify_all()
