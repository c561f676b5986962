"""Which tokens may come next in a run of calls, and which of those leave the budget enough to close it.

Inside a value the schema engine answers, and only the few tokens that could leave it are tried one by one.
Elsewhere few tokens fit at all, and a walk down the sorted vocabulary finds them. The invariant: some state's
shortest ending fits in the tokens left, and its first token is always allowed.
"""

import bisect
import functools
import itertools
import re
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Ids, Mask
from safedecode._schema.follow.closing import NEVER
from safedecode._schema.follow.tokens import BLANKS, Speller, TokenTables
from safedecode._vocabulary import Vocabulary
from .grammar import CONTROL, Blanks, Branch, Cache, End, Grammar, Milestone, Parts, Quoting, Value
from .parser import ParseState, Scanner, expand, read
from .toolset import Toolset

_BREAK = b"\xfe"  # in an ending: a value's border, which no token of the ending crosses
_LONGEST_REMEMBERED = 2048  # bytes of a value
_LAST_BYTES = {"arguments": b"}", "json": b'}]"el0123456789'}


class PieceIndex:
    """A vocabulary's tokens as calls are matched against them, by their beginnings and by what they hold."""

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
            at = bisect.bisect_right(self._sorted, prefix)
            end = self._range(prefix)[1]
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


class Choices(NamedTuple):
    tokens: Ids
    costs: NDArray[np.int64]  # the length of the shortest ending after each
    commits: Ids  # the tokens that open a call, whether or not it can go on as they do

    def within(self, tokens_left: int) -> Ids:
        return self.tokens[self.costs < tokens_left]


class _WalkNode:
    """Where a walk stands. Hundreds of tokens are whitespace, and they pass through the same few places."""

    def __init__(self, grammar: Grammar, states: list[ParseState], known: dict[Hashable, "_WalkNode"]) -> None:
        self._grammar = grammar
        self.states = states
        self._known = known
        self._afters: dict[bytes, _WalkNode | None] = {}
        self.cost: int | None = None
        self.is_committed = any(state.is_committed for state in states)
        # An unlisted key may be any word, and those are too many to walk.
        self.keys = {part: state for state in states if isinstance(part := state.parts[0], Value) and part.entries}
        firsts = [state.parts[0] for state in states if state.parts[0] not in self.keys]
        initials = b"".join(first[:1] if isinstance(first, bytes) else BLANKS for first in firsts)
        self.initials = set(initials) if all(isinstance(first, bytes | Blanks) for first in firsts) else None

    def after(self, byte: bytes) -> "_WalkNode | None":
        if byte not in self._afters:
            states = read(self._grammar, self.states, byte)
            key = tuple(map(_future, states))
            if states and key not in self._known:
                self._known[key] = _WalkNode(self._grammar, states, self._known)
            self._afters[byte] = self._known.get(key)
        return self._afters[byte]


def _future(state: ParseState) -> Hashable:
    part = state.parts[0]
    text = state.value.text if state.value else b""
    is_json = isinstance(part, Value) and part.role in _LAST_BYTES
    return state.parts, state.is_committed, text.lstrip(BLANKS) if is_json else text


class Masker:
    """Its tables are only a cache, so every reply with the same tools shares it, from any thread."""

    def __init__(self, vocabulary: Vocabulary, toolset: Toolset, eos_ids: frozenset[int]) -> None:
        self.grammar = Grammar(toolset, vocabulary, eos_ids)
        self.index = vocabulary.table(PieceIndex)
        self._tables = tables = vocabulary.table(TokenTables)
        self.eos = tables.mask_of(eos_ids)
        self.blank = tables.single_blank
        self._speller = Speller(tables, eos_ids)
        self._controls = np.array(sorted(vocabulary.special), np.intp)
        self._cache = Cache()
        self._recent = Cache()
        self._lock = threading.RLock()

    def cost(self, states: Iterable[ParseState]) -> int:
        """The fewest tokens in which one of the states can end."""
        with self._lock:
            return min(map(self._cost, states), default=NEVER)

    def masks(self, states: Sequence[ParseState], tokens_left: int) -> tuple[Mask, Mask]:
        """The tokens that some state can take, and those of them after which one can end within the budget."""
        valid = np.zeros(len(self.index.pieces), np.bool_)
        fitting = valid.copy()
        groups = [self.choices(states)]
        for state in states:
            if state.value and isinstance(part := state.parts[0], Value):
                with self._lock:
                    inside, fits = self._inside(state, part, tokens_left)
                    groups.append(self._leaving(state, part, inside))
                valid |= inside
                fitting |= fits
        for group in groups:
            valid[group.tokens] = True
            fitting[group.within(tokens_left)] = True
        if not fitting.any() and tokens_left < (least := self.cost(states)) < NEVER:
            return self.masks(states, least)  # a beam has taken a masked token: head for the nearest ending
        return valid, fitting

    def text_masks(
        self, scanner: Scanner, answers: Mask | None, tokens_left: int | None
    ) -> tuple[Mask | None, Mask | None]:
        """The same outside a call, where `answers` guides the text. With no `tokens_left`, no call may be opened."""
        openers, ample = self._openers
        is_ample = tokens_left is not None and tokens_left > ample
        groups = [] if is_ample or self.grammar.opened not in scanner.openings() else [openers]
        groups += [self.choices(scanner.states)] if scanner.states else []
        leading = [state for state in scanner.states if state.is_leading and answers is not None]
        ways_in = self.choices(leading) if leading else None

        def within(limit: int) -> Mask | None:
            banned = [np.setdiff1d(group.commits, group.within(limit)) for group in groups if len(group.commits)]
            if not (ways_in or any(map(len, banned))):
                return answers
            mask = np.ones(self._tables.size, np.bool_) if answers is None else answers.copy()
            for tokens in banned:
                mask[tokens] = False
            if ways_in:
                mask[ways_in.within(limit)] = True
            return mask

        fitting = within(tokens_left or 0)
        is_tight = tokens_left is not None and any((group.costs >= tokens_left).any() for group in groups)
        return within(NEVER) if is_tight else fitting, fitting

    def choices(self, states: Sequence[ParseState]) -> Choices:
        """What the states that are outside a value can take."""
        bare = tuple(ParseState(state.parts, state.is_committed) for state in states if state.value is None)
        with self._lock:
            return self._cache.get_or_build(bare, lambda: self._walk(_WalkNode(self.grammar, list(bare), {})))

    @functools.cached_property
    def _openers(self) -> tuple[Choices, int]:
        """The tokens that hold a whole marker, and the budget beyond which none of them needs masking."""
        grammar = self.grammar
        first, second = grammar.opened[1:3]
        is_whole = second is Milestone.COMMIT or grammar.is_harmony
        holders = self.index.holding(cast("bytes", first)).tolist() if is_whole else []
        starts = {token: Scanner(grammar).opened_by(self.index.pieces[token]) for token in holders}
        choices = self._with_costs((token, self.cost(states)) for token, states in starts.items())
        ample = int(choices.costs.max(initial=0)) if len(choices.tokens) == len(holders) else NEVER
        return choices._replace(commits=np.array(holders, np.intp)), ample

    def _walk(self, start: "_WalkNode") -> Choices:
        pairs: list[tuple[int, int]] = []
        commits = [np.empty(0, np.intp)]
        pending = [(b"", start)]
        while pending:
            prefix, before = pending.pop()
            for byte in self.index.next_bytes(prefix, before.initials):
                if after := before.after(byte):
                    pending.append((prefix + byte, after))
                    for token in self.index.equal(prefix + byte):
                        after.cost = self.cost(after.states) if after.cost is None else after.cost
                        pairs.append((token, after.cost))
                    for key, state in after.keys.items():
                        if state.value and not state.value.text:
                            pairs += zip(self._keys_after(prefix + byte, key), itertools.repeat(self._cost(state)))
                    if after.is_committed and not before.is_committed:
                        commits.append(self.index.starting(prefix + byte))
        return self._with_costs(pairs)._replace(commits=np.concatenate(commits))

    def _keys_after(self, prefix: bytes, key: Value) -> list[int]:
        """The tokens that go on from the prefix with the beginning of an unlisted key."""
        pattern = re.compile(key.binding.schema.json_schema)
        pieces = self.index.pieces
        rests = ((token, pieces[token][len(prefix) :]) for token in self.index.starting(prefix).tolist())
        texts = ((token, rest.decode(errors="replace")) for token, rest in rests)
        return [token for token, text in texts if pattern.fullmatch(text) and "\ufffd" not in text]

    def _with_costs(self, pairs: Iterable[tuple[int, int]]) -> Choices:
        usable = [(token, cost) for token, cost in pairs if cost < NEVER and token not in self.grammar.eos_ids]
        tokens, costs = np.array(usable, np.int64).reshape(-1, 2).T
        return Choices(tokens, costs, tokens[:0])

    def _inside(self, state: ParseState, part: Value, tokens_left: int) -> tuple[Mask, Mask]:
        assert state.value
        value = state.value.fork()
        valid = fitting = value.schema_mask()
        if tokens_left < NEVER:
            value.limit(tokens_left - self._cost_after(state, part))
            fitting = value.allowed()
            if value.is_near_budget and self._cost(state) > tokens_left:
                fitting = np.zeros_like(valid)
        valid = valid.copy()
        fitting = fitting.copy()
        valid[self._controls] = fitting[self._controls] = False
        if quoting := part.quoting:
            stopped = self._cache.get_or_build((quoting, state.tail), lambda: self._stopped(quoting, state.tail))
            valid[stopped] = fitting[stopped] = False
            if quoting.escapes and value.is_near_budget:  # a backslash may need one more token after it
                fitting[self.index.holding(b"\\")] = False
        return valid, fitting

    def _stopped(self, quoting: Quoting, tail: bytes) -> Ids:
        """The tokens that a raw string cannot take after this tail."""
        suspects = np.unique(np.concatenate([self.index.holding(stop[-1:]) for stop in quoting.stops]))
        return suspects[[quoting.advance(tail, self.index.pieces[token]) is None for token in suspects.tolist()]]

    def _leaving(self, state: ParseState, part: Value, inside: Mask) -> Choices:
        """The tokens that end the value and go on past it, and the markers, which it may also mention."""

        def try_each() -> Choices:
            tokens, firsts = self._cache.get_or_build(state.parts, lambda: self._crossing(part, state.parts[1:]))
            suspects = tokens[~inside[tokens] & ((firsts < 0) | inside[firsts])].tolist()
            if part.may_mention and state.value and not state.value.fixed:
                suspects += self.grammar.markers.values()
            afters = ((token, read(self.grammar, [state], self.index.pieces[token])) for token in suspects)
            return self._with_costs((token, self.cost(after)) for token, after in afters)

        # Hundreds of tokens hold a quote, and in free text the answer for them is the same from step to step.
        assert state.value
        if part.quoting and not state.value.fixed and state.value.complete:
            return self._cache.get_or_build((state.parts, state.tail, np.count_nonzero(inside)), try_each)
        if len(state.value.text) > _LONGEST_REMEMBERED:
            return try_each()
        # A step is asked about three times: for its draft, for its token, and when the reply is replayed.
        return self._recent.get_or_build((state.parts, state.is_committed, state.tail, state.value.text), try_each)

    def _crossing(self, part: Value, rest: Parts) -> tuple[Ids, Ids]:
        """The tokens whose end could follow the value, and for each the token of its first byte alone, or -1."""
        grammar = self.grammar
        pieces = self.index.pieces
        ways = [rest, (part.padding, *rest)] if part.padding else [rest]
        states = [state for way in ways for state in expand(grammar, ParseState(way))]
        initials = bytes(byte for byte in range(CONTROL[0]) if read(grammar, states, bytes([byte])))
        last = _LAST_BYTES.get(part.role)
        cuts = self._cache.get_or_build((last, initials), lambda: list(self.index.cuts(last, initials)))
        # JSON takes the whitespace after it as its own.
        ends = {end for token, cut in cuts if (end := pieces[token][cut:]).strip(BLANKS) or not last}
        ends = {end for end in ends if read(grammar, states, end)}
        tokens = sorted({token for token, cut in cuts if pieces[token][cut:] in ends})
        firsts = [grammar.vocabulary.ids.get(pieces[token][:1], -1) for token in tokens]
        return np.array(tokens, np.intp), np.array(firsts, np.intp)

    def _cost(self, state: ParseState) -> int:
        if state.value is None or not isinstance(part := state.parts[0], Value):
            first, *rest = state.parts  # how much more whitespace may come has no bearing on the ending
            return self._count(self._ending((first.usual, *rest) if isinstance(first, Blanks) else state.parts))
        ending = state.value.shortest_ending()
        return NEVER if ending is None else max(len(ending), state.tail == b"\\") + self._cost_after(state, part)

    def _cost_after(self, state: ParseState, part: Value) -> int:
        # An unlisted key that turns out to be taken needs one more letter.
        spare = 1 if part.role == "key" else 0
        return self._count(part.padding + self._ending(state.parts[1:])) + spare

    def _ending(self, parts: Parts) -> bytes:
        return self._cache.get_or_build(("ending", parts), lambda: self._shortest(parts))

    def _shortest(self, parts: Parts) -> bytes:
        text = b""
        for index, part in enumerate(parts):
            if isinstance(part, Branch):
                endings = (self._ending(way + parts[index + 1 :]) for way in self.grammar.shortest_ways(part))
                return text + min(endings, key=self._count)
            if isinstance(part, bytes | Blanks):
                text += part if isinstance(part, bytes) else part.usual
            elif isinstance(part, Value):
                text += _BREAK + part.binding.schema.shortest + _BREAK + part.padding
            elif part is End.REASONING:
                text += _BREAK
        return text

    def _count(self, ending: bytes) -> int:
        def count() -> int:
            stretches = ending.split(CONTROL)
            if len(stretches) % 2 == 0:  # it begins in the middle of a control token's name, as no token ends
                return NEVER
            sizes = [self._speller.count(text) for plain in stretches[::2] for text in plain.split(_BREAK)]
            return NEVER if None in sizes else sum(filter(None, sizes)) + len(stretches) // 2

        return self._cache.get_or_build(ending, count)
