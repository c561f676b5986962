"""Which tokens may come next in a run of calls, and which of those leave room to close it.

Inside a value the schema engine answers, and only the few tokens that could leave it are tried one by one.
Elsewhere few tokens fit at all, and a walk down the sorted vocabulary finds them. The invariant: some thread's
shortest ending fits in the room, and its first token is always allowed.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from safedecode._base.adjustment import Mask
from safedecode._base.forking import Shared
from safedecode._schema import Speller, TokenTables
from safedecode._tools.grammar import Grammar
from safedecode._tools.parts import BLANKS, CONTROL, Alternatives, Blanks, End, Milestone, Parameters, Parts, Value
from safedecode._tools.pieces import Ids, PieceIndex
from safedecode._tools.threads import Thread, read, settle

T = TypeVar("T")

NEVER = 1 << 30
_KEPT = 4096  # entries, of a few hundred bytes each
_BREAK = b"\xfe"  # in an ending: a value's border, which no token of the ending crosses
_LAST_BYTES = {"arguments": b"}", "json": b"}]el0123456789"}


class Choices(NamedTuple):
    tokens: Ids
    costs: NDArray[np.int64]  # the length of the shortest ending after each
    commits: Ids  # the tokens that open a call, whether or not it can go on as they do


class _WalkState:
    """Where a walk stands. Hundreds of tokens are whitespace, and they pass through the same few places."""

    def __init__(self, grammar: Grammar, threads: list[Thread], known: dict[Hashable, "_WalkState"]) -> None:
        self._grammar, self.threads, self._known = grammar, threads, known
        self._afters: dict[bytes, _WalkState | None] = {}
        self.cost: int | None = None
        self.is_committed = any(thread.is_committed for thread in threads)
        firsts = [thread.parts[0] for thread in threads]
        initials = b"".join(first[:1] if isinstance(first, bytes) else BLANKS for first in firsts)
        self.initials = set(initials) if all(isinstance(first, bytes | Blanks) for first in firsts) else None

    def after(self, byte: bytes) -> "_WalkState | None":
        if byte not in self._afters:
            threads = read(self._grammar, self.threads, byte)
            key = tuple(map(_future, threads))
            if threads and key not in self._known:
                self._known[key] = _WalkState(self._grammar, threads, self._known)
            self._afters[byte] = self._known.get(key)
        return self._afters[byte]


def _future(thread: Thread) -> Hashable:
    part, text = thread.parts[0], thread.value.text if thread.value else b""
    is_json = isinstance(part, Value) and part.role in _LAST_BYTES
    return thread.parts, thread.is_committed, text.lstrip(BLANKS) if is_json else text


class Masker(Shared):
    """Its tables are only a cache, so every reply with the same tools shares it, from any thread."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.index = grammar.vocabulary.table(PieceIndex)
        self._speller = Speller(grammar.vocabulary.table(TokenTables), grammar.eos_ids)
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        return Masker, (self.grammar,)

    def cost(self, threads: Iterable[Thread]) -> int:
        """The fewest tokens in which one of the threads can end."""
        with self._lock:
            return min(map(self._cost, threads), default=NEVER)

    def masks(self, threads: Sequence[Thread], room: int) -> tuple[Mask, Mask]:
        """The tokens that some thread can take, and those of them after which one can end within `room` in all."""
        valid = np.zeros(len(self.index.pieces), np.bool_)
        fitting = valid.copy()
        groups = [self.choices(threads)]
        for thread in threads:
            if thread.value and isinstance(part := thread.parts[0], Value):
                with self._lock:
                    inside, fits = self._inside(thread, part, room)
                    groups.append(self._leaving(thread, part, inside))
                valid |= inside
                fitting |= fits
        for tokens, costs, _ in groups:
            valid[tokens] = True
            fitting[tokens[costs < room]] = True
        if not fitting.any() and room < (least := self.cost(threads)) < NEVER:
            return self.masks(threads, least)  # a beam has taken a masked token: head for the nearest ending
        return valid, fitting

    def choices(self, threads: Sequence[Thread]) -> Choices:
        """What the threads that are outside a value can take."""
        bare = tuple(Thread(thread.parts, thread.is_committed) for thread in threads if thread.value is None)
        with self._lock:
            return self._cached(bare, lambda: self._walk(_WalkState(self.grammar, list(bare), {})))

    def _walk(self, start: "_WalkState") -> Choices:
        priced: list[tuple[int, int]] = []
        commits = [np.empty(0, np.intp)]
        pending = [(b"", start)]
        while pending:
            prefix, before = pending.pop()
            for byte in self.index.next_bytes(prefix, before.initials):
                if after := before.after(byte):
                    pending.append((prefix + byte, after))
                    for token in self.index.equal(prefix + byte):
                        after.cost = self.cost(after.threads) if after.cost is None else after.cost
                        priced.append((token, after.cost))
                    if after.is_committed and not before.is_committed:
                        commits.append(self.index.starting(prefix + byte))
        return self.priced(priced)._replace(commits=np.concatenate(commits))

    def priced(self, priced: Iterable[tuple[int, int]]) -> Choices:
        usable = [(token, cost) for token, cost in priced if cost < NEVER and token not in self.grammar.eos_ids]
        tokens, costs = np.array(usable, np.int64).reshape(-1, 2).T
        return Choices(tokens, costs, tokens[:0])

    def _inside(self, thread: Thread, part: Value, room: int) -> tuple[Mask, Mask]:
        assert thread.value
        value = thread.value.fork()
        valid = fitting = value.schema_mask()
        if room < NEVER:
            value.limit(room - self._cost_after(thread, part))
            fitting = value.allowed()
            if value.is_near_budget and self._cost(thread) > room:
                fitting = np.zeros_like(valid)
        if part.closer and CONTROL not in part.closer:
            begun = (size for size in range(1, len(part.closer)) if thread.tail.endswith(part.closer[:size]))
            closing = [self.index.holding(part.closer), *(self.index.starting(part.closer[size:]) for size in begun)]
            valid, fitting = valid.copy(), fitting.copy()
            valid[np.concatenate(closing)] = fitting[np.concatenate(closing)] = False
        return valid, fitting

    def _leaving(self, thread: Thread, part: Value, inside: Mask) -> Choices:
        """The tokens that end the value and go on past it."""
        tokens, firsts = self._cached(thread.parts, lambda: self._crossing(part, thread.parts[1:]))
        suspects = tokens[~inside[tokens] & ((firsts < 0) | inside[firsts] | bool(part.closer and thread.tail))]
        afters = ((token, read(self.grammar, [thread], self.index.pieces[token])) for token in suspects.tolist())
        return self.priced((token, self.cost(after)) for token, after in afters)

    def _crossing(self, part: Value, rest: Parts) -> tuple[Ids, Ids]:
        """The tokens whose end could follow the value, and for each the token of its first byte alone, or -1."""
        grammar, pieces = self.grammar, self.index.pieces
        ways = [rest, (part.padding, *rest)] if part.padding else [rest]
        threads = [thread for way in ways for thread in settle(grammar, Thread(way))]
        initials = bytes(byte for byte in range(CONTROL[0]) if read(grammar, threads, bytes([byte])))
        last = _LAST_BYTES.get(part.role)
        cuts = self._cached((last, initials), lambda: list(self.index.cuts(last, initials)))
        # JSON takes the whitespace after it as its own.
        ends = {end for token, cut in cuts if (end := pieces[token][cut:]).strip(BLANKS) or not last}
        ends = {end for end in ends if read(grammar, threads, end)}
        tokens = sorted({token for token, cut in cuts if pieces[token][cut:] in ends})
        firsts = [grammar.vocabulary.ids.get(pieces[token][:1], -1) for token in tokens]
        return np.array(tokens, np.intp), np.array(firsts, np.intp)

    def _cost(self, thread: Thread) -> int:
        if thread.value is None or not isinstance(part := thread.parts[0], Value):
            first, *rest = thread.parts  # how much more whitespace may come has no bearing on the ending
            return self._count(self._ending((first.usual, *rest) if isinstance(first, Blanks) else thread.parts))
        ending = thread.value.shortest_ending()
        return NEVER if ending is None else len(ending) + self._cost_after(thread, part)

    def _cost_after(self, thread: Thread, part: Value) -> int:
        # An unlisted key that turns out to be taken needs one more letter.
        return self._count(part.padding + self._ending(thread.parts[1:])) + (part.role == "key")

    def _ending(self, parts: Parts) -> bytes:
        return self._cached(("ending", parts), lambda: self._shortest(parts))

    def _shortest(self, parts: Parts) -> bytes:
        text = b""
        for index, part in enumerate(parts):
            if isinstance(part, Alternatives | Parameters) or part is Milestone.MORE:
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

        return self._cached(ending, count)

    def _cached(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._cache:
            if len(self._cache) >= _KEPT:
                self._cache.clear()
            self._cache[key] = value = build()
            return value
        return self._cache[key]  # type: ignore[no-any-return]
