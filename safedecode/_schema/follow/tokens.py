"""Tables over the vocabulary for masking and closing, each built on first use."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np

from safedecode._base.adjustment import Ids, Mask
from safedecode._schema.compile.automaton import Automaton
from safedecode._schema.compile.work import spend
from safedecode._schema.follow.cursor import BLANKS
from safedecode._schema.follow.escapes import read_string
from safedecode._vocabulary import Vocabulary

# llguidance admits such a slice of the vocabulary whole. Its own begin at ten characters, too many near `maxLength`.
_SHORT_SLICES = (2, 6)
_PLAIN_RUN = r'[^"\\\x00-\x1F\x7F]{1,%d}'
_CROSSING = re.compile(rb"[,}]|[:\[]\s*[-\d]|\{\s*\x22")
_HALF = re.compile(r"[\udc80-\udcff]+")
_PLAIN_HEAD = re.compile(r'[^"\\\x00-\x1f\x7f\udc80-\udcff]*')


class TokenTables:
    def __init__(self, vocabulary: Vocabulary) -> None:
        special = vocabulary.special
        self.pieces = [b"" if token in special else piece for token, piece in enumerate(vocabulary.pieces)]
        self.ids = vocabulary.ids
        self.size = len(self.pieces)

    @cached_property
    def engine(self) -> Any:
        """llguidance's view. Past the vocabulary come its own end token, and every byte, for prefilled text."""
        tokens = [*self.pieces, b"<end>", *(bytes([byte]) for byte in range(256))]
        view = _EngineView(tokens=tokens, eos_token_id=self.size, bos_token_id=None, special_token_ids=[self.size])
        slices = [*llguidance.LLTokenizer.json_slices(), *(_PLAIN_RUN % size for size in _SHORT_SLICES)]
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(view), slices=slices)

    def raw(self, data: bytes) -> list[int]:
        return [self.size + 1 + byte for byte in data]

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(self.size, np.bool_)
        mask[[token for token in tokens if 0 <= token < self.size]] = True
        return mask

    @cached_property
    def _by_leading_blanks(self) -> list[Ids]:
        counts = np.array([len(piece) - len(piece.lstrip(BLANKS)) for piece in self.pieces])
        spaced = np.flatnonzero(counts > 1)
        return [np.flatnonzero(counts), *(spaced[counts[spaced] > most] for most in range(1, counts.max() + 1))]

    def with_more_blanks(self, most: int) -> Ids:
        """The tokens that begin with more than that much whitespace."""
        table = self._by_leading_blanks
        return table[min(max(most, 0), len(table) - 1)]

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
    def non_digits(self) -> Mask:
        return np.array([not piece.isdigit() for piece in self.pieces])

    @cached_property
    def kinds_outside_strings(self) -> Ids:
        """Equal for tokens that differ only in the length of their whitespace."""
        firsts: dict[bytes, int] = {}
        kinds = (piece if b'"' in piece else b" ".join((b"x%sx" % piece).split()) for piece in self.pieces)
        return np.array([firsts.setdefault(kind, token) for token, kind in enumerate(kinds)])

    @cached_property
    def _quoting(self) -> list[int]:
        return [token for token, piece in enumerate(self.pieces) if b'"' in piece]

    @cached_property
    def by_last_text(self) -> dict[str | bytes, list[int]]:
        """The tokens that end an open string, by what they add to it first."""
        return self._by_string(first=True, closed=True)

    @cached_property
    def by_inner_string(self) -> dict[str | bytes, list[int]]:
        return self._by_string(first=False, closed=True)

    @cached_property
    def by_opened_string(self) -> dict[str | bytes, list[int]]:
        """Each beginning of a key is a key too."""
        groups = self._by_string(first=False, closed=False)
        return {text[:size]: [] for text in groups for size in range(len(text))} | groups

    def _by_string(self, *, first: bool, closed: bool) -> dict[str | bytes, list[int]]:
        """Tokens by the text from their `first` byte, or else from any quote, up to a quote or else to their end."""
        groups: dict[str | bytes, list[int]] = {}
        for token in self._quoting:
            piece = self.pieces[token]
            for start in [0] if first else [quote.end() for quote in re.finditer(b'"', piece)]:
                with contextlib.suppress(ValueError):
                    text, rest = read_string(piece[start:])
                    if rest.startswith(b'"') == closed:
                        groups.setdefault(text, []).append(token)
        return groups

    @cached_property
    def crossing(self) -> Ids:
        """Tokens that may add a key to an object, close one, or reach into a number."""
        return np.flatnonzero([bool(_CROSSING.search(piece)) for piece in self.pieces])

    @cached_property
    def crossing_after_string(self) -> Ids:
        return np.intersect1d(self.crossing, np.array(self._quoting, np.intp))

    @cached_property
    def split(self) -> SplitTokens:
        return SplitTokens(self.pieces)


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
        self.are_plain = self.tails == numbers.get("")
        self.are_halves = np.array([bool(_HALF.fullmatch(tail)) for tail in numbers])[self.tails]
        self._longest = int(self.lengths.max())
        self.by_head: dict[str, list[int]] = {}  # a token with escapes also stands under all the text that it holds
        self.unfinished: dict[str, list[int]] = {}  # those that stop in a character, by the text before it
        for token, head in enumerate(heads):
            self.by_head.setdefault(head, []).append(token)
            if len(head) < len(texts[token]):
                with contextlib.suppress(ValueError):
                    text, rest = read_string(pieces[token])
                    self.by_head.setdefault(text, []).extend([token] * (text != head))
                    self.unfinished.setdefault(text, []).extend([token] * (rest[:1] not in b'"'))

    def on_the_way_to(self, texts: Iterable[str]) -> list[int]:
        """The tokens whose head is a beginning of one of the texts."""
        heads = {text[:size] for text in texts for size in range(min(len(text), self._longest) + 1)}
        spend(len(heads))
        return [token for head in heads for token in self.by_head.get(head, ())]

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
            spend(len(distinct))
            active = active[self.lengths[tokens[active]] > offset]
        return states
