"""Tables over the vocabulary for masking and closing, each built on first use."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from safedecode._schema.compile.automaton import Automaton
from safedecode._schema.follow.cursor import BLANKS
from safedecode._schema.follow.escapes import read_string
from safedecode._vocabulary import Vocabulary

Mask = NDArray[np.bool_]
Ids = NDArray[np.intp]

_LONGEST_FILLER = 24
_CROSSING = re.compile(rb"[,}]|[:\[]\s*[-\d]")
_PLAIN_HEAD = re.compile(r'[^"\\\x00-\x1f\x7f\udc80-\udcff]*')


class TokenTables:
    def __init__(self, vocabulary: Vocabulary) -> None:
        special = vocabulary.special
        self.pieces = [b"" if token in special else piece for token, piece in enumerate(vocabulary.pieces)]
        self.ids = vocabulary.ids
        self.size = len(self.pieces)
        self._within: dict[int, Mask] = {}

    @cached_property
    def engine(self) -> Any:
        """llguidance's view. Past the vocabulary come its own end token, and every byte, for prefilled text."""
        tokens = [*self.pieces, b"<end>", *(bytes([byte]) for byte in range(256))]
        view = _EngineView(tokens=tokens, eos_token_id=self.size, bos_token_id=None, special_token_ids=[self.size])
        slices = llguidance.LLTokenizer.json_slices()
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(view), slices=slices)

    def raw(self, data: bytes) -> list[int]:
        return [self.size + 1 + byte for byte in data]

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(self.size, np.bool_)
        mask[[token for token in tokens if 0 <= token < self.size]] = True
        return mask

    @cached_property
    def _leading_blanks(self) -> Ids:
        return np.array([len(piece) - len(piece.lstrip(BLANKS)) for piece in self.pieces])

    def within_blanks(self, most: int) -> Mask:
        """The tokens that begin with at most that much whitespace."""
        most = min(max(most, 0), 128)
        if most not in self._within:
            self._within[most] = self._leading_blanks <= most
        return self._within[most]

    @cached_property
    def by_first_mark(self) -> dict[bytes, list[int]]:
        """Tokens by their first byte that is not whitespace; b"" for those that are all whitespace."""
        groups: dict[bytes, list[int]] = {b"": []}
        for token, piece in enumerate(self.pieces):
            if piece:
                groups.setdefault(piece.lstrip(BLANKS)[:1], []).append(token)
        return groups

    @cached_property
    def single_blank(self) -> Mask:
        return self.mask_of(self.ids[blank] for blank in (b" ", b"\n") if blank in self.ids)

    @cached_property
    def quoting(self) -> list[int]:
        return [token for token, piece in enumerate(self.pieces) if b'"' in piece]

    @cached_property
    def by_string_end(self) -> dict[str | bytes, list[int]]:
        """Tokens by any text that they may hold just before a closing quote."""
        groups: dict[str | bytes, list[int]] = {}
        for token in self.quoting:
            piece = self.pieces[token]
            for start in (0, *(quote.end() for quote in re.finditer(b'"', piece))):
                with contextlib.suppress(ValueError):
                    text, rest = read_string(piece[start:])
                    if rest[:1] == b'"':
                        groups.setdefault(text, []).append(token)
        return groups

    @cached_property
    def crossing(self) -> Ids:
        """Tokens that may add a key to an object, close one, or reach into a number."""
        return np.flatnonzero([bool(_CROSSING.search(piece)) for piece in self.pieces])

    @cached_property
    def crossing_after_string(self) -> Ids:
        return np.intersect1d(self.crossing, np.array(self.quoting, np.intp))

    @cached_property
    def split(self) -> SplitTokens:
        return SplitTokens(self.pieces)


Tokens = TokenTables


def build_schema_tables(vocabulary: Vocabulary) -> None:
    """Builds every table now, so that no step has to: some take half a second."""
    tables = vocabulary.table(TokenTables)
    for name, attribute in vars(TokenTables).items():
        if isinstance(attribute, cached_property):
            getattr(tables, name)


class _EngineView(SimpleNamespace):
    def __call__(self, data: bytes) -> list[int]:
        # llguidance tokenises only to fast-forward, which our grammars turn off.
        return [self.eos_token_id + 1 + byte for byte in data]


class SplitTokens:
    """Each token as a head of plain characters, which only lengthen a string, and a tail of anything else."""

    def __init__(self, pieces: list[bytes]) -> None:
        texts = [piece.decode(errors="surrogateescape") for piece in pieces]
        heads = [found[0] if (found := _PLAIN_HEAD.match(text)) else "" for text in texts]
        numbers: dict[str, int] = {}
        tails = (text[len(head) :] for text, head in zip(texts, heads, strict=True))
        self.tails = np.array([numbers.setdefault(tail, len(numbers)) for tail in tails])
        self.lengths = np.array([len(head) for head in heads])
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._codes = np.frombuffer("".join(heads).encode("utf-32-le"), np.uint32)
        self._by_head: dict[str, list[int]] = {}
        for token, head in enumerate(heads):
            self._by_head.setdefault(head, []).append(token)

    def on_the_way_to(self, texts: Iterable[str]) -> list[int]:
        """The tokens whose head is a beginning of one of the texts."""
        longest = int(self.lengths.max())
        heads = {text[:size] for text in texts for size in range(min(len(text), longest) + 1)}
        return [token for head in heads for token in self._by_head.get(head, ())]

    def states_after(self, automaton: Automaton, state: int, tokens: Ids) -> Ids:
        """Walks the heads of all the tokens through the automaton together, a character at a time."""
        states = np.full(len(tokens), state)
        borders, width = np.array(automaton.borders), len(automaton.borders)
        active, offset = np.flatnonzero(self.lengths[tokens]), 0
        while len(active):
            codes = self._codes[self._starts[tokens[active]] + offset]
            moves = states[active] * width + np.searchsorted(borders, codes, "right") - 1
            distinct, inverse = np.unique(moves, return_inverse=True)
            states[active] = np.array([automaton.move(*divmod(m, width)) for m in distinct.tolist()])[inverse]
            offset += 1
            active = active[self.lengths[tokens[active]] > offset]
        return states


class Speller:
    """Spells a text in the fewest tokens. What is left after the first of them then takes one fewer.

    Endings differ at the front, so the table is built from the back and kept from one text to the next.
    """

    def __init__(self, tokens: TokenTables, banned: frozenset[int] = frozenset()) -> None:
        self._ids, self._banned = tokens.ids, banned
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
        del self._best[shared + 1 :]
        for left in range(shared + 1, len(text) + 1):
            start, best = len(text) - left, None
            for size in range(min(left, _LONGEST_FILLER), 0, -1):
                token = self._ids.get(text[start : start + size])
                if token is not None and token not in self._banned and (rest := self._best[left - size]):
                    best = best if best and best[0] <= rest[0] + 1 else (rest[0] + 1, token, size)
            self._best.append(best)
