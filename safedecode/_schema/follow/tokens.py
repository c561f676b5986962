"""Text as tokens hold it, perhaps ending halfway through a character or an escape. Tables are built on first use."""

from __future__ import annotations

import bisect
import codecs
import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np

from safedecode._base import Ids, Mask
from safedecode._chat import ChatFormat
from safedecode._reading.json_grammar import WHITESPACE
from safedecode._vocabulary import Vocabulary, character_size
from ..compile.automaton import Automaton
from ..compile.shapes import escape
from ..compile.work import spend

BLANKS = WHITESPACE.encode()

# The characters that are written as one byte, so that no token can stop halfway through one.
PLAIN = frozenset(map(chr, range(0x20, 0x7F))) - {'"', "\\"}
_HIGH = rb"[dD][89abAB]"
_WHOLE = re.compile(
    rb'(?:[^"\\]++|\\["\\/bfnrt]|\\u%s\w\w\\u\w{4}|\\u(?!%s)\w{4})*+' % (_HIGH, _HIGH),
)
_TRIES = 12  # classes of characters to try, for each automaton
_plain = re.compile(rb'[^"\\\x80-\xff]*').fullmatch

# llguidance admits such a slice of the vocabulary whole. Its own begin at ten characters, too many near `maxLength`.
_SHORT_SLICES = (2, 6)
_PLAIN_RUN = r'[^"\\\x00-\x1F\x7F]{1,%d}'
_CROSSING = re.compile(rb"[,}]|[:\[]\s*[-\d]|\{\s*\x22")
_HALF = re.compile(r"[\udc80-\udcff]+")
_PLAIN_HEAD = re.compile(r'[^"\\\x00-\x1f\x7f\udc80-\udcff]*')

_LONGEST_FILLER = 24  # bytes of the longest token that is looked for
_BYTE_WORK = 2
_KEPT_STRETCHES = 16_384


def read_string(data: bytes) -> tuple[str, bytes]:
    """The characters that are complete, and the rest: from the closing quote on, or an unfinished one.

    Raises ValueError on what no JSON string can hold.
    """
    if _plain(data):
        return data.decode(), b""
    found = _WHOLE.match(data)
    text, size = codecs.utf_8_decode(found[0] if found else b"", "strict", False)
    return json.loads(f'"{text}"') if "\\" in text else text, data[size:]


def read_plain(data: bytes) -> tuple[str, bytes]:
    text, size = codecs.utf_8_decode(data, "strict", False)
    return text, data[size:]


def completions(pending: bytes, wanted: Iterable[str], borders: Iterable[list[int]]) -> Iterator[bytes]:
    """A few ways to finish a character: as one that is `wanted`, or as one from each automaton's classes."""
    low, high = reach(pending)
    codes = [*map(ord, wanted)]
    has_wanted = bool(codes)
    if pending == b"\\":
        codes.extend(b'\n"\\\t\r\b\f')  # those that have a short escape
    codes.append(low)
    if has_wanted:
        codes.append(high)
    for edges in borders:
        start = bisect.bisect(edges, low)
        codes += edges[start : start + _TRIES]
    reachable = (code for code in dict.fromkeys(codes) if low <= code <= high)
    return filter(None, (rest_of(code, pending) for code in reachable))


@functools.lru_cache(maxsize=4096)
def rest_of(code: int, pending: bytes) -> bytes | None:
    """The bytes that make `pending` into this character, if any do."""
    if 0xD800 <= code < 0xE000:
        return None
    if pending[:1] != b"\\":
        return chr(code).encode()[len(pending) :]
    units = "".join(rf"\u{unit}" for unit in chr(code).encode("utf-16-be").hex(" ", 2).split())
    spellings = (escape(chr(code)), units.encode())
    return next((text[len(pending) :] for text in spellings if text.startswith(pending.lower())), None)


@functools.lru_cache(maxsize=4096)
def reach(pending: bytes) -> tuple[int, int]:
    """The lowest and highest code point that the unfinished character can become."""
    if pending[:1] != b"\\":
        size = character_size(pending[0])
        bits = pending[0] & 0x7F >> size
        for byte in pending[1:]:
            bits = bits << 6 | byte & 0x3F
        free = 6 * (size - len(pending))
        first = max(bits << free, (0x80, 0x800, 0x10000)[size - 2])
        last = (bits + 1 << free) - 1
        return min(first, sys.maxunicode), min(last, sys.maxunicode)
    digits = pending.replace(b"\\u", b"").replace(b"\\", b"").decode()
    if not re.match(_HIGH.decode(), digits):
        return int(digits.ljust(4, "0"), 16), int(digits.ljust(4, "f"), 16)
    low, high = (bytes.fromhex(digits + pair[len(digits) :]) for pair in ("d800dc00", "dbffdfff"))
    return ord(low.decode("utf-16-be")), ord(high.decode("utf-16-be"))


class TokenTables:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.markers = _mentionable_markers(vocabulary)
        textless = vocabulary.special.difference(self.markers)
        self.pieces = [b"" if token in textless else piece for token, piece in enumerate(vocabulary.pieces)]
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
        """The engine's one-byte tokens that spell `data`."""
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
        """A number for each token, equal for tokens that differ only in the length of their whitespace."""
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
        """The tokens that hold a whole string, by its text."""
        return self._by_string(first=False, closed=True)

    @cached_property
    def by_opened_string(self) -> dict[str | bytes, list[int]]:
        """The tokens that open a string and leave it open, by its text so far. Each beginning of a key is a key too."""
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


def _mentionable_markers(vocabulary: Vocabulary) -> list[int]:
    """The control tokens that a string may hold as text, such as `</think>`. None of them ends a turn."""
    chat = ChatFormat.of(vocabulary)
    markers = []
    for token in sorted(vocabulary.special - chat.silent - {vocabulary.eos_id, vocabulary.pad_id}):
        name = vocabulary.pieces[token].decode(errors="replace")
        marker = chat.reply.marker_at_end(chat.reply.marked(name))
        if _PLAIN_HEAD.fullmatch(name) and not (marker and marker.kind == "turn end"):
            markers.append(token)
    return markers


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
        heads = [found[0] if found else "" for found in map(_PLAIN_HEAD.match, texts)]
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
                    with_head = self.by_head.setdefault(text, [])
                    if text != head:
                        with_head.append(token)
                    unfinished = self.unfinished.setdefault(text, [])
                    if rest[:1] not in b'"':
                        unfinished.append(token)

    def on_the_way_to(self, texts: Iterable[str]) -> list[int]:
        """The tokens whose head is a beginning of one of the texts."""
        heads = {text[:size] for text in texts for size in range(min(len(text), self._longest) + 1)}
        spend(len(heads))
        return [token for head in heads for token in self.by_head.get(head, ())]

    def states_after(self, automaton: Automaton, state: int, tokens: Ids) -> Ids:
        """Walks the heads of all the tokens through the automaton together, a character at a time."""
        states = np.full(len(tokens), state)
        borders = np.array(automaton.borders)
        width = len(automaton.borders)
        active = np.flatnonzero(self.lengths[tokens])
        offset = 0
        while len(active):
            codes = self._codes[self._starts[tokens[active]] + offset]
            moves = states[active] * width + np.searchsorted(borders, codes, "right") - 1
            distinct, inverse = np.unique(moves, return_inverse=True)
            states[active] = np.array([automaton.move(*divmod(m, width)) for m in distinct.tolist()])[inverse]
            offset += 1
            spend(len(distinct))
            active = active[self.lengths[tokens[active]] > offset]
        return states


class Speller:
    """Spells a text in the fewest tokens. What is left after the first of them then takes one fewer.

    Endings differ at the front, so the table is built from the back and kept from one text to the next.
    """

    def __init__(self, tables: TokenTables, banned: frozenset[int] = frozenset()) -> None:
        self._ids = tables.ids
        self._banned = banned
        # Where keys may come in any order, endings also differ in the middle, and the same stretches come again.
        self._stretches: dict[bytes, list[tuple[int, int]]] = {}
        self._text = b""
        # For the text's last n bytes: the fewest tokens, the first of those, and its size.
        self._best: list[tuple[int, int, int] | None] = [(0, 0, 0)]

    def count(self, text: bytes) -> int | None:
        """The fewest tokens that spell the text, or None if the vocabulary cannot write it."""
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
        """Fills the table for this text, keeping the rows for the end that it shares with the last one."""
        if self._text.endswith(text):
            return
        shared = 0
        beyond = min(len(text), len(self._text)) + 1
        while beyond - shared > 1:
            middle = (shared + beyond) // 2
            if self._text.endswith(text[-middle:]):
                shared = middle
            else:
                beyond = middle
        self._text = text
        spend(_BYTE_WORK * (len(text) - shared))
        del self._best[shared + 1 :]
        for left in range(shared + 1, len(text) + 1):
            start = len(text) - left
            best = None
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
