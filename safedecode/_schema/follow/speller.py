"""The fewest tokens that write a text."""

from __future__ import annotations

from collections.abc import Iterator

from safedecode._schema.compile.work import spend
from safedecode._schema.follow.tokens import TokenTables

_LONGEST_FILLER = 24  # bytes of the longest token that is looked for
_BYTE_WORK = 2
_KEPT_STRETCHES = 16_384


class Speller:
    """Spells a text in the fewest tokens. What is left after the first of them then takes one fewer.

    Endings differ at the front, so the table is built from the back and kept from one text to the next.
    """

    def __init__(self, tables: TokenTables, banned: frozenset[int] = frozenset()) -> None:
        self._ids, self._banned = tables.ids, banned
        # Where keys may come in any order, endings also differ in the middle, and the same stretches come again.
        self._stretches: dict[bytes, list[tuple[int, int]]] = {}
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
            stretch = text[start : start + _LONGEST_FILLER]
            for size, token in self._stretches.get(stretch) or self._first_tokens(stretch):
                if (rest := self._best[left - size]) and not (best and best[0] <= rest[0] + 1):
                    best = (rest[0] + 1, token, size)
            self._best.append(best)

    def _first_tokens(self, text: bytes) -> list[tuple[int, int]]:
        """The size and id of each token that the text begins with, longest first."""
        found = ((size, self._ids.get(text[:size])) for size in range(len(text), 0, -1))
        tokens = [(size, token) for size, token in found if token is not None and token not in self._banned]
        if len(self._stretches) >= _KEPT_STRETCHES:
            self._stretches.clear()
        self._stretches[text] = tokens
        return tokens
