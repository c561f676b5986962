"""A schema in normal form: a node is a union of shapes, and a shape is one kind of JSON value.

Every applicator (`allOf`, `oneOf`, `$ref`, `if` and the rest) has been multiplied out, so the grammar and the
closing search see only these five shapes.
"""

from __future__ import annotations

import heapq
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple

from safedecode._schema.compile.automaton import START, Automaton, automaton_for
from safedecode._schema.compile.patterns import Pattern, longest_way_out

Scalar = str | int | float | bool | None
# What a container already holds: a string as itself, any other scalar as its spelling.
Taken = Collection[str | bytes]

KeyOrder = Literal["required", "schema", "any"]

MAX_SHORTEST = 100_000


class Gap(NamedTuple):
    """A keyword that decoding does not fully enforce."""

    pointer: str
    keyword: str


class Node:
    """`shortest` is the shortest JSON text that fits one of the shapes; None if nothing does."""

    def __init__(self) -> None:
        self.shapes: tuple[Shape, ...] = ()
        self.shortest: bytes | None = None
        self.container: bytes | None = None  # the shortest array or object


@dataclass(frozen=True, eq=False, kw_only=True)
class _Shape:
    gaps: frozenset[Gap] = frozenset()


@dataclass(frozen=True, eq=False)
class Choice(_Shape):
    values: tuple[Scalar, ...]

    @cached_property
    def strings(self) -> dict[str, None]:
        """The strings among the values, shortest first."""
        return dict.fromkeys(sorted((value for value in self.values if isinstance(value, str)), key=len))

    @cached_property
    def words(self) -> dict[bytes, None]:
        """The spellings of the other values, shortest first."""
        return dict.fromkeys(sorted((spell(v) for v in self.values if not isinstance(v, str)), key=len))

    @cached_property
    def by_initial(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {"": list(self.strings)}
        for value in filter(None, self.strings):
            groups.setdefault(value[0], []).append(value)
        return groups

    def starting_with(self, text: str) -> list[str]:
        return [value for value in self.by_initial.get(text[:1], ()) if value.startswith(text)]


@dataclass(frozen=True, eq=False)
class Text(_Shape):
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()
    barred: tuple[Pattern, ...] = ()

    @cached_property
    def automaton(self) -> Automaton:
        return automaton_for(self.patterns, self.barred)

    @cached_property
    def endless(self) -> bool:
        """Any beginning can go on in countless ways, so avoiding a repeat never leads to a dead end."""
        return self.most is None and not self.patterns and not self.barred

    @cached_property
    def way_out(self) -> int:
        """A bound on the characters that its patterns can demand."""
        return sum(longest_way_out(pattern.tree) for pattern in self.patterns)

    def holds(self, length: int) -> bool:
        return self.least <= length and (self.most is None or length <= self.most)

    def admits(self, text: str) -> bool:
        return self.holds(len(text)) and self.automaton.accepts(self.automaton.run(START, text))

    def finish(self, state: int, length: int, text: str = "", taken: Taken = ()) -> str | None:
        """The fewest characters that complete `text` to a string that is not `taken`."""
        frontier: list[tuple[int, int, str, str, int]] = []
        steps, order = [("", state)], 0
        while self.least <= MAX_SHORTEST:
            for head, after in steps:
                tail = self.automaton.ending(after, max(self.least - length - len(head), 0))
                if tail is not None and self.holds(length + len(head + tail)):
                    order += 1
                    heapq.heappush(frontier, (len(head + tail), order, head, tail, after))
            if not frontier:
                break
            *_, head, tail, after = heapq.heappop(frontier)
            if text + head + tail not in taken:
                return head + tail
            steps = [(head + char, self.automaton.run(after, char)) for char in self.automaton.alphabet()]
        return None


@dataclass(frozen=True, eq=False)
class Number(_Shape):
    """A bound is a value and whether that value itself is excluded."""

    integer: bool = False
    low: tuple[Fraction, bool] | None = None
    high: tuple[Fraction, bool] | None = None
    step: Fraction | None = None

    def holds(self, number: float) -> bool:
        if not (self.integer or self.low or self.high or self.step):
            return True
        value = number if isinstance(number, int) else exactly(number)
        return (
            (not self.integer or value % 1 == 0)
            and (self.low is None or (value > self.low[0] if self.low[1] else value >= self.low[0]))
            and (self.high is None or (value < self.high[0] if self.high[1] else value <= self.high[0]))
            and (self.step is None or value % self.step == 0)
        )


@dataclass(frozen=True, eq=False)
class Array(_Shape):
    rest: Node
    prefix: tuple[Node, ...] = ()
    least: int = 0
    most: int | None = None
    unique: Gap | None = None

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class Object(_Shape):
    """`other` is for keys that are neither listed nor match a pattern; `names` is what keys must fit."""

    other: Node
    listed: tuple[tuple[str, Node], ...] = ()
    patterns: tuple[tuple[Pattern, Node], ...] = ()
    required: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    names: tuple[Node, ...] = ()
    # Where `patternProperties` and `propertyNames` stand, in case they turn out not to be enforceable.
    origins: frozenset[Gap] = field(default=frozenset(), compare=False)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, (name, _) in enumerate(self.listed)}

    @cached_property
    def needed(self) -> list[int]:
        """The positions of the required keys, in order. All are listed once the schema is rewritten."""
        return sorted(self.positions[name] for name in self.required)

    @cached_property
    def unlisted(self) -> tuple[tuple[Text, Node], ...]:
        """The kinds of key that may follow the listed ones, each with its value."""
        patterns = tuple(pattern for pattern, _ in self.patterns)
        kinds = [(Text(patterns=(pattern,)), node) for pattern, node in self.patterns]
        return (*kinds, (Text(barred=patterns), self.other))

    @cached_property
    def counted(self) -> bool:
        return self.most is not None or self.least > len(self.required)


Shape = Choice | Text | Number | Array | Object


@dataclass(frozen=True)
class Graph:
    """`nodes` begins with the root, and holds only nodes that some value fits."""

    nodes: list[Node]
    anything: Node
    gaps: list[Gap]


def exactly(number: float) -> Fraction:
    """The number as it is written, rather than as it is stored: 0.1 is a tenth."""
    return Fraction(repr(number))


def escape(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f").encode(errors="replace")


def spell(value: Scalar) -> bytes:
    """The one spelling of a scalar that the grammar takes in an `enum`. Equal values are spelt alike."""
    if isinstance(value, str):
        return b'"%s"' % escape(value)
    if isinstance(value, float):
        return (str(int(exactly(value))) if value.is_integer() else format(Decimal(repr(value)), "f")).encode()
    return json.dumps(value).encode()
