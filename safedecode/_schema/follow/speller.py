"""The fewest tokens that write a text."""

from __future__ import annotations

from collections.abc import Iterator

from safedecode._schema.compile.work import spend
from safedecode._schema.follow.tokens import TokenTables

_LONGEST_FILLER = 24  # bytes of the longest token that is looked for
_BYTE_WORK = 5


class Speller:
    """Spells a text in the fewest tokens. What is left after the first of them then takes one fewer.

    Endings differ at the front, so the table is built from the back and kept from one text to the next.
    """

    def __init__(self, tables: TokenTables, banned: frozenset[int] = frozenset()) -> None:
        self._ids, self._banned = tables.ids, banned
        self._text = b""
        # For the text's last n bytes: the fewest tokens, the first of those, and its size.
        self._best: list[tuple[int, int, int] | None] = [(0, 0, 0)]

    def count(self, text: bytes) -> int | None:
        """None if the vocabulary cannot write the text."""
        self._extend(text)
        best = self._best[len(text)]
        return best[0] if best else None

    def spell(self, text: bytes) -> Iterator[int]:
        self._extend(text)
        left = len(text)
        while left and (best := self._best[left]):
            yield best[1]
            left -= best[2]

    def _extend(self, text: bytes) -> None:
        if self._text.endswith(text):
            return
        shared, beyond = 0, min(len(text), len(self._text)) + 1
        while beyond - shared > 1:
            middle = (shared + beyond) // 2
            shared, beyond = (middle, beyond) if self._text.endswith(text[-middle:]) else (shared, middle)
        self._text = text
        spend(_BYTE_WORK * (len(text) - shared))
        del self._best[shared + 1 :]
        for left in range(shared + 1, len(text) + 1):
            start, best = len(text) - left, None
            for size in range(min(left, _LONGEST_FILLER), 0, -1):
                token = self._ids.get(text[start : start + size])
                if token is not None and token not in self._banned and (rest := self._best[left - size]):
                    best = best if best and best[0] <= rest[0] + 1 else (rest[0] + 1, token, size)
            self._best.append(best)
