"""A vocabulary's tokens as calls are matched against them, with two ways to look them up."""

import bisect
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from safedecode._tools.parts import CONTROL
from safedecode._vocabulary import Vocabulary

Ids = NDArray[np.intp]


class PieceIndex:
    def __init__(self, vocabulary: Vocabulary) -> None:
        special = vocabulary.special
        self.pieces = [
            CONTROL + piece + CONTROL if token in special else piece.replace(CONTROL, b"\xfe")
            for token, piece in enumerate(vocabulary.pieces)
        ]
        order = sorted((token for token, piece in enumerate(self.pieces) if piece), key=self.pieces.__getitem__)
        self._order = np.array(order, np.intp)
        self._sorted = [self.pieces[token] for token in order]
        sizes = np.array([len(piece) for piece in self.pieces])
        self._starts = np.cumsum(sizes) - sizes
        self._bytes = np.frombuffer(b"".join(self.pieces), np.uint8)
        self._owners = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        self._next: dict[bytes, bytes] = {}
        self._holding: dict[bytes, Ids] = {}

    def piece(self, token: int) -> bytes:
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def starting(self, prefix: bytes) -> Ids:
        return self._order[slice(*self._range(prefix))]

    def equal(self, text: bytes) -> list[int]:
        found = slice(bisect.bisect_left(self._sorted, text), bisect.bisect_right(self._sorted, text))
        return list(self._order[found])

    def next_bytes(self, prefix: bytes, among: set[int] | None) -> list[bytes]:
        """Each byte with which some token goes on from the prefix."""
        if prefix not in self._next:
            found = []
            at, end = bisect.bisect_right(self._sorted, prefix), self._range(prefix)[1]
            while at < end:
                found.append(self._sorted[at][len(prefix)])
                at = self._range(self._sorted[at][: len(prefix) + 1])[1]
            self._next[prefix] = bytes(found)
        return [bytes([byte]) for byte in self._next[prefix] if among is None or byte in among]

    def holding(self, text: bytes) -> Ids:
        if text not in self._holding:
            self._holding[text] = np.flatnonzero([text in piece for piece in self.pieces])
        return self._holding[text]

    def cuts(self, before: bytes | None, after: bytes) -> Iterator[tuple[int, int]]:
        """Each token, and offset in it, where one of the bytes `before` (or any) is followed by one of `after`."""
        is_cut = np.isin(self._bytes[1:], list(after)) & (self._owners[1:] == self._owners[:-1])
        places = np.flatnonzero(is_cut) + 1
        places = places if before is None else places[np.isin(self._bytes[places - 1], list(before))]
        tokens = self._owners[places]
        return zip(tokens.tolist(), (places - self._starts[tokens]).tolist(), strict=True)

    def _range(self, prefix: bytes) -> tuple[int, int]:
        # No piece has three 0xFF running, so that sorts after everything with this prefix.
        return bisect.bisect_left(self._sorted, prefix), bisect.bisect_left(self._sorted, prefix + CONTROL * 3)
