"""A lazy automaton over several patterns at once, and the search for the shortest way to finish a string."""

import bisect
import functools
import heapq
import itertools
import json
import string
import sys
import threading
from collections.abc import Iterator

from .patterns import ANYTHING, Alternation, Chars, Pattern, Ranges, Repeat, Series, Tree, longest_rest
from .work import spend

START = 0
# Letters first: a run of them takes fewer tokens than a run of digits.
FILLERS = string.ascii_lowercase + string.digits + string.ascii_uppercase + "-_.:/@+ !#$%&'()*,;<=>?[]^`{|}~"
_SEARCH_LIMIT = 20_000
_MOVE_WORK = 3

# What is left to match, first item first, each with the number of times it has been repeated so far.
_Rest = tuple[tuple[Tree, int], ...]
_State = tuple[frozenset[_Rest], ...]


class Automaton:
    """Accepts the strings that match every `wanted` pattern and no `barred` one. States are ints."""

    def __init__(self, wanted: tuple[Pattern, ...], barred: tuple[Pattern, ...]) -> None:
        trees = [pattern.tree for pattern in wanted + barred]
        self._wanted = len(wanted)
        sets = {chars.ranges for tree in trees for chars in _leaves(tree)}
        # Characters from one border up to the next cannot be told apart.
        edges = {edge for ranges in sets for low, high in ranges for edge in (low, high + 1)}
        self.borders = sorted((edges | {0, 0xD800, 0xE000}) - {sys.maxunicode + 1})
        samples = [*FILLERS, *(chr(code) for code in reversed(self.borders) if not 0xD800 <= code < 0xE000)]
        samples[len(FILLERS) :] = sorted(samples[len(FILLERS) :], key=lambda c: (not c.isprintable(), c))
        spend(len(samples) * (len(sets) + 1))
        kinds: dict[tuple[bool, ...], str] = {}
        for char in samples:
            kinds.setdefault(tuple(_holds(ranges, ord(char)) for ranges in sets), char)
        self._samples = list(kinds.values())
        self.widest = max(len(json.dumps(char, ensure_ascii=False).encode()) - 2 for char in self._samples)  # in bytes
        self._states: list[_State] = []
        self._numbers: dict[_State, int] = {}
        self._moves: dict[tuple[int, int], int] = {}
        self._endings: dict[tuple[int, int], str | None] = {}
        self._growing = threading.Lock()
        self._number(tuple(_unfold([((tree, 0),)]) for tree in trees))

    def run(self, state: int, text: str) -> int:
        for char in text if self._states[START] else "":
            state = self.move(state, bisect.bisect(self.borders, ord(char)) - 1)
        return state

    def move(self, state: int, border: int) -> int:
        if (state, border) not in self._moves:
            following = (_advance(rests, self.borders[border]) for rests in self._states[state])
            self._moves[state, border] = self._number(tuple(following))
        return self._moves[state, border]

    def accepts(self, state: int) -> bool:
        return all((() in rests) == (n < self._wanted) for n, rests in enumerate(self._states[state]))

    def longest_ending(self, state: int) -> int:
        """A bound on the bytes that `ending` takes after any text from this state on. It holds for one pattern."""
        rests = (rest for rests in self._states[state] for rest in rests)
        characters = max((sum(itertools.starmap(longest_rest, rest)) for rest in rests), default=0)
        return characters * self.widest

    def ending(self, state: int, at_least: int = 0) -> str | None:
        """The shortest text of `at_least` characters or more that leads to acceptance."""
        if not self._states[START]:
            return FILLERS[0] * at_least
        if (state, at_least) not in self._endings:
            self._endings[state, at_least] = self._search(state, at_least)
        return self._endings[state, at_least]

    def endings(self, state: int, least: int, most: int | None) -> Iterator[str]:
        """Texts within those lengths that lead to acceptance, shortest first. Some come more than once."""
        frontier: list[tuple[int, int, str, str, int]] = []
        steps = [("", state)]
        order = itertools.count()
        while True:
            spend(len(steps) * _MOVE_WORK)
            for head, after in steps:
                tail = self.ending(after, max(least - len(head), 0))
                if tail is not None and (most is None or len(head + tail) <= most):
                    heapq.heappush(frontier, (len(head + tail), next(order), head, tail, after))
            if not frontier:
                return
            *_, head, tail, after = heapq.heappop(frontier)
            yield head + tail
            steps = [(head + char, self.run(after, char)) for char in dict.fromkeys([*FILLERS, *self._samples])]

    def _search(self, start: int, at_least: int) -> str | None:
        """A* that prefers the longer text among equals, so that it usually walks straight to the goal."""
        order = itertools.count()
        frontier = [(0, 0, next(order), start, "")]
        seen = {(start, 0)}
        while frontier and len(seen) < _SEARCH_LIMIT + at_least * len(self._samples):
            *_, state, text = heapq.heappop(frontier)
            if len(text) >= at_least and self.accepts(state):
                return text
            size = len(text) + 1
            spend(len(self._samples) * sum(map(len, self._states[state]), _MOVE_WORK))
            for char in self._samples:
                after = self.run(state, char)
                if (after, min(size, at_least)) not in seen and (far := self._distance(after)) is not None:
                    seen.add((after, min(size, at_least)))
                    entry = (max(size + far, at_least), -size, next(order), after, text + char)
                    heapq.heappush(frontier, entry)
        return None

    def _distance(self, state: int) -> int | None:
        """A lower bound on the characters still needed; None if the state is plainly dead."""
        wanted = self._states[state][: self._wanted]
        barred = self._states[state][self._wanted :]
        if not all(wanted) or _MATCHED in barred:
            return None
        return max((min(map(_least_left, rests)) for rests in wanted), default=0)

    def _number(self, state: _State) -> int:
        with self._growing:
            if state not in self._numbers:
                self._numbers[state] = len(self._states)
                self._states.append(state)
            return self._numbers[state]


automaton_for = functools.lru_cache(maxsize=256)(Automaton)


def _advance(rests: frozenset[_Rest], code: int) -> frozenset[_Rest]:
    spend(len(rests))
    return _unfold([rest[1:] for rest in rests if rest and _starts_with(rest, code)])


_FOREVER: _Rest = ((ANYTHING, 0),)
_MATCHED: frozenset[_Rest] = frozenset({(), ((ANYTHING.item, 0), *_FOREVER)})


def _unfold(pending: list[_Rest]) -> frozenset[_Rest]:
    """Follow every empty move, until each rest is finished or begins with a set of characters."""
    seen: set[_Rest] = set()
    while pending:
        rest = pending.pop()
        spend(_MOVE_WORK + len(rest))
        if rest == _FOREVER:
            return _MATCHED
        if rest not in seen and not _idles(rest, seen):
            seen.add(rest)
            pending += _empty_moves(rest)
    return frozenset(rest for rest in seen if not rest or isinstance(rest[0][0], Chars))


def _idles(rest: _Rest, seen: set[_Rest]) -> bool:
    """Whether a rest opens no new way, as one more iteration of a repeat that can match nothing: (a?){1000}."""
    tree, count = rest[0] if rest else (None, 0)
    return isinstance(tree, Repeat) and not _least(tree.item, 0) and ((tree, count - 1), *rest[1:]) in seen


def _empty_moves(rest: _Rest) -> Iterator[_Rest]:
    tree, count = rest[0] if rest else (None, 0)
    if isinstance(tree, Series):
        yield (*((item, 0) for item in tree.items), *rest[1:])
    elif isinstance(tree, Alternation):
        yield from (((item, 0), *rest[1:]) for item in tree.items)
    elif isinstance(tree, Repeat):
        if count >= tree.least or not _least(tree.item, 0):
            yield rest[1:]
        if tree.most is None or count < tree.most:
            again = min(count + 1, tree.least) if tree.most is None else count + 1
            yield ((tree.item, 0), (tree, again), *rest[1:])


def _starts_with(rest: _Rest, code: int) -> bool:
    first = rest[0][0]
    return isinstance(first, Chars) and _holds(first.ranges, code)


def _holds(ranges: Ranges, code: int) -> bool:
    index = bisect.bisect(ranges, (code, sys.maxunicode))
    return index > 0 and ranges[index - 1][1] >= code


def _least_left(rest: _Rest) -> int:
    return sum(_least(tree, count) for tree, count in rest)


@functools.lru_cache(maxsize=16384)
def _least(tree: Tree, count: int) -> int:
    if isinstance(tree, Chars):
        return 1
    if isinstance(tree, Repeat):
        return max(tree.least - count, 0) * _least(tree.item, 0)
    lengths = [_least(item, 0) for item in tree.items]
    return sum(lengths) if isinstance(tree, Series) else min(lengths)


def _leaves(tree: Tree) -> Iterator[Chars]:
    if isinstance(tree, Chars):
        yield tree
    else:
        for item in (tree.item,) if isinstance(tree, Repeat) else tree.items:
            yield from _leaves(item)
