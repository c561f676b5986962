"""A schema in normal form: a node is a union of shapes, and a shape is one kind of JSON value.

Every applicator (`allOf`, `oneOf`, `$ref`, `if` and the rest) has been multiplied out, so the grammar and the
closing search see only these five shapes.
"""

from __future__ import annotations

import bisect
import json
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self

from .automaton import START, Automaton, automaton_for
from .patterns import Pattern, longest_rest

# What a container already holds: a string as itself, any other scalar as its spelling.
Used = Collection[str | bytes]

KeyOrder = Literal["required", "schema", "any"]

MAX_SHORTEST = 100_000
KEY_BITS = 64  # of the parameter of one of llguidance's rules
_LONG_STRING = 40
_AFTER_ALL = chr(sys.maxunicode) * 2

Constant = str | int | float | bool | None


class SchemaGap(NamedTuple):
    """A keyword that decoding does not fully enforce."""

    pointer: str
    keyword: str


class Node:
    """`shortest` is the shortest JSON text that fits one of the shapes; None if nothing does."""

    def __init__(self) -> None:
        self.shapes: tuple[Shape, ...] = ()
        self.shortest: bytes | None = None
        self.container: bytes | None = None  # the shortest array or object

    @cached_property
    def is_free(self) -> bool:
        return any(shape.is_free for shape in self.shapes)


class Evaluated(NamedTuple):
    """What `unevaluatedProperties` and `unevaluatedItems` leave alone. It is noted only within their reach."""

    keys: frozenset[str] = frozenset()
    prefix: int = 0
    contained: tuple[Node, ...] = ()  # and any item that fits one of these
    everything: bool = False

    def plus(self, other: Evaluated) -> Evaluated:
        if self.everything or other.everything:
            return Evaluated(everything=True)
        contained = tuple(dict.fromkeys(self.contained + other.contained))
        return Evaluated(self.keys | other.keys, max(self.prefix, other.prefix), contained)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Shape:
    gaps: frozenset[SchemaGap] = frozenset()
    evaluated: Evaluated = Evaluated()  # noqa: RUF009

    @cached_property
    def is_free(self) -> bool:
        """Whether such a value is the model's to word, and so counts as content."""
        return isinstance(self, NumberShape) or (isinstance(self, StringShape) and not self.patterns)

    @property
    def children(self) -> list[Node]:
        return []

    def has_value(self, value: Constant) -> bool:
        return False

    def with_gaps(self, gaps: Iterable[SchemaGap]) -> Self:
        gaps = self.gaps.union(gaps)
        return self if gaps == self.gaps else replace(self, gaps=gaps)


@dataclass(frozen=True, eq=False)
class EnumShape(_Shape):
    values: tuple[Constant, ...]
    endless: ClassVar[bool] = False

    @cached_property
    def strings(self) -> dict[str, None]:
        """The strings among the values, shortest first."""
        return dict.fromkeys(sorted((value for value in self.values if isinstance(value, str)), key=len))

    @cached_property
    def words(self) -> dict[bytes, None]:
        """The spellings of the other values, shortest first."""
        return dict.fromkeys(sorted((spell(v) for v in self.values if not isinstance(v, str)), key=len))

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.strings)

    def has_value(self, value: Constant) -> bool:
        return value in self.strings if isinstance(value, str) else spell(value) in self.words

    def starting_with(self, text: str, last: str = "") -> list[str]:
        """The strings that start with `text`, or with anything from there up to `last` if that is given."""
        first = bisect.bisect_left(self._sorted, text)
        return self._sorted[first : bisect.bisect(self._sorted, (last or text) + _AFTER_ALL, first)]

    def has_fresh(self, text: str, used: Used) -> bool:
        values = self.starting_with(text)
        return len(values) > len(used) or any(value not in used for value in values)

    def finish(self, text: str, used: Used = ()) -> str | None:
        """The fewest characters that complete `text` to a string that is not `used`."""
        values = sorted(self.starting_with(text), key=len) if text else self.strings
        return next((value[len(text) :] for value in values if value not in used), None)


@dataclass(frozen=True, eq=False)
class StringShape(_Shape):
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()
    barred: tuple[Pattern, ...] = ()

    @cached_property
    def automaton(self) -> Automaton:
        return automaton_for(self.patterns, self.barred)

    @cached_property
    def is_scarce(self) -> bool:
        """Whether one container could use up all such strings. Patterns that match a long one match many."""
        return self.most == 0 or self.automaton.ending(START, _LONG_STRING) is None

    @cached_property
    def longest_rest(self) -> int:
        """A bound on the characters that its patterns can demand."""
        return sum(longest_rest(pattern.tree) for pattern in self.patterns)

    @cached_property
    def endless(self) -> bool:
        """Whether any beginning can go on in countless ways, so that avoiding a repeat never leads to a dead end."""
        return self.most is None and not self.patterns and not self.barred

    def holds(self, length: int) -> bool:
        return self.least <= length and (self.most is None or length <= self.most)

    def has_value(self, value: Constant) -> bool:
        return isinstance(value, str) and self.holds(len(value)) and all(p.matches(value) for p in self.patterns)

    def ends_at(self, state: int, length: int) -> bool:
        return self.holds(length) and ((self.is_free and not self.barred) or self.automaton.accepts(state))

    def admits(self, text: str) -> bool:
        return self.ends_at(self.automaton.run(START, text), len(text))

    def has_fresh(self, text: str, used: Used) -> bool:
        """Whether a string that is not `used` begins with the text."""
        if self.is_free and not self.barred and (self.most is None or len(text) < self.most):
            return True
        state = self.automaton.run(START, text)
        longer = self.automaton.ending(state, 1)  # which nearly always settles it
        if longer and self.holds(len(text + longer)) and text + longer not in used:
            return True
        return self.finish(state, len(text), text, used) is not None

    def finish(self, state: int, length: int, text: str = "", used: Used = ()) -> str | None:
        """The fewest characters that complete `text` to a string that is not `used`."""
        if self.least > MAX_SHORTEST:
            return None
        rests = self.automaton.endings(state, self.least - length, None if self.most is None else self.most - length)
        return next((rest for rest in rests if text + rest not in used), None)


@dataclass(frozen=True, eq=False)
class NumberShape(_Shape):
    """A bound is a value and whether that value itself is excluded."""

    integer: bool = False
    low: tuple[Fraction, bool] | None = None
    high: tuple[Fraction, bool] | None = None
    step: Fraction | None = None
    decimal: bool = False  # every digit of it counts

    def has_value(self, value: Constant) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool) and self.holds(value)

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
class ArrayShape(_Shape):
    rest: Node
    prefix: tuple[Node, ...] = ()
    least: int = 0
    most: int | None = None
    unique: SchemaGap | None = None

    @property
    def children(self) -> list[Node]:
        return [*self.prefix, self.rest]

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class ObjectShape(_Shape):
    """`other` is for keys that are neither listed nor match a pattern; `names` is what keys must fit."""

    other: Node
    listed: tuple[tuple[str, Node], ...] = ()
    patterns: tuple[tuple[Pattern, Node], ...] = ()
    required: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    names: tuple[Node, ...] = ()
    # Where `patternProperties` and `propertyNames` stand, in case they turn out not to be enforceable.
    origins: frozenset[SchemaGap] = field(default=frozenset(), compare=False)
    order: KeyOrder = "schema"

    @property
    def children(self) -> list[Node]:
        return [*(node for _, node in self.listed + self.patterns), self.other]

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, (name, _) in enumerate(self.listed)}

    @cached_property
    def needed(self) -> list[int]:
        """The positions of the required keys, in order. All are listed once the schema is rewritten."""
        return sorted(self.positions[name] for name in self.required)

    @cached_property
    def unlisted(self) -> tuple[tuple[StringShape, Node], ...]:
        """The kinds of key that are not listed, each with its value."""
        patterns = tuple(pattern for pattern, _ in self.patterns)
        kinds = [(StringShape(patterns=(pattern,)), node) for pattern, node in self.patterns]
        return (*kinds, (StringShape(barred=patterns), self.other))

    @cached_property
    def needed_bits(self) -> int:
        return sum(1 << position for position in self.needed)

    @cached_property
    def usable(self) -> list[int]:
        """The positions of the keys that can have a value. It is not to be asked before the graph has settled."""
        return [position for position, (_, node) in enumerate(self.listed) if node.shortest]

    @cached_property
    def keys(self) -> EnumShape:
        return EnumShape(tuple(self.positions))

    @cached_property
    def is_wide(self) -> bool:
        """Whether it has more keys than the grammar can keep track of. The cursor sees to the rest."""
        counter = max(len(self.needed).bit_length(), 1) - len(self.needed) if self.order == "required" else 0
        return self.order != "schema" and counter + len(self.listed) > KEY_BITS

    @cached_property
    def key_texts(self) -> list[bytes]:
        return [spell(name) + b":" for name, _ in self.listed]

    @cached_property
    def counted(self) -> bool:
        return self.most is not None or self.least > len(self.required)

    def value_of(self, key: str) -> Node | None:
        if key in self.positions:
            return self.listed[self.positions[key]][1]
        return next((node for keys, node in self.unlisted if keys.admits(key)), None)

    def next_keys(self, written: int) -> int:
        """The keys that may come next. Both are sets of bits, by position; the last bit stands for unlisted keys."""
        unlisted = 1 << len(self.listed)
        missing = self.needed_bits & ~written
        due = missing & -missing or unlisted
        if self.order == "schema":
            return (2 * due - 1) & -(1 << written.bit_length()) | due
        free = (unlisted - 1) & ~written
        return free | unlisted if self.order == "any" else free & ~missing | due


Shape = EnumShape | StringShape | NumberShape | ArrayShape | ObjectShape


def exactly(number: float) -> Fraction:
    """The number as it is written, rather than as it is stored: 0.1 is a tenth."""
    return Fraction(repr(number))


def escape(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f").encode(errors="replace")


def spell(value: Constant) -> bytes:
    """The shortest spelling of a scalar. Equal values are spelt alike."""
    if isinstance(value, str):
        return b'"%s"' % escape(value)
    if isinstance(value, float):
        return (str(int(exactly(value))) if value.is_integer() else format(Decimal(repr(value)), "f")).encode()
    return json.dumps(value).encode()
