"""What all streams share: a reply's tokens, held until they can no longer be taken back."""

import abc
from collections import deque

from safedecode._base import Override
from safedecode._core import ReplyDecoder, Sequence
from safedecode._tools import ToolCall


class HeldTokens(abc.ABC):
    """A host's `Stream`. It holds a token until told to `show` it, since it may begin a stop text, or be rewound."""

    def __init__(self) -> None:
        self.shown = 0
        self._held: deque[tuple[int, Override | None]] = deque()
        self._calls_seen = 0
        self._calls_sent = 0

    @property
    def length(self) -> int:
        return self.shown + len(self._held)

    def begin(self, start: Sequence) -> None:
        self.sequence = start.fork()
        self._decoder = ReplyDecoder(start)

    def add(self, token: int, override: Override | None) -> None:
        self._held.append((token, override))

    def show(self, length: int) -> None:
        while self.shown < length and self._held and self._held[0][0] not in self.sequence.task.eos_ids:
            token, override = self._held.popleft()
            self._emit(token, self._read(token, override))

    def take_back(self, kept: int) -> None:
        while self.length > kept:
            self._held.pop()

    def rewind(self, kept: int, discarded: bytes) -> None:
        self.take_back(kept)
        self.sequence = self.sequence.rewound(kept, discarded)

    @abc.abstractmethod
    def _emit(self, token: int, text: str) -> None:
        """Hands on a token that is there to stay."""

    def _read(self, token: int, override: Override | None) -> str:
        """Accepts a token, and returns the whole characters that it adds."""
        self.sequence.accept(token, override)
        self.shown += 1
        return self._decoder.decode(token)

    def _new_calls(self) -> list[ToolCall]:
        """Returns the calls to offer, of those that have been completed since it was last asked."""
        completed = self.sequence.tool_calls[self._calls_seen :]
        offered = [call for call in completed if not self.sequence.task.withholds(call)]
        self._calls_seen += len(completed)
        self._calls_sent += len(offered)
        return offered
