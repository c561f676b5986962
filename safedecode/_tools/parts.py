"""The parts that a run of calls is made of. They are immutable, so a tuple of them says where a reply stands.

Text is matched as bytes. A control token is its name between two 0xFF bytes, which UTF-8 never has, so that
ordinary tokens cannot spell one.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Literal

from safedecode._schema import Binding
from safedecode._tools.definitions import Tool

CONTROL = b"\xff"
BLANKS = b" \t\r\n"

Role = Literal["arguments", "json", "string", "key", "id"]


@dataclass(frozen=True, slots=True)
class Blanks:
    """Up to `most` bytes of whitespace. `usual` is the template's, for which the budget keeps room."""

    usual: bytes = b""
    most: int = 24  # enough for a new line of indented JSON


@dataclass(frozen=True, slots=True, eq=False)
class Alternatives:
    """Where several ways read the same text, the first counts."""

    ways: tuple[Parts, ...]


@dataclass(frozen=True, slots=True)
class Value:
    """Text that a schema binds. A raw string cannot hold its `closer`, and may have `padding` before that."""

    binding: Binding
    role: Role
    closer: bytes = b""
    padding: bytes = b""


@dataclass(frozen=True, slots=True)
class Key:
    """The key of the next parameter has been read."""

    name: str


@dataclass(frozen=True, slots=True)
class Word:
    """A value has been read in Python's spelling, as many templates write `True`; this is its JSON."""

    json: bytes


@dataclass(frozen=True, slots=True)
class Parameters:
    """The parameters still to come."""

    tool: Tool
    written: frozenset[str] = frozenset()


class Milestone(enum.Enum):
    COMMIT = enum.auto()  # what has been read can no longer be talk
    ARGUMENTS_END = enum.auto()
    CALL_END = enum.auto()
    MORE = enum.auto()  # another call of a list, or the closer


class End(enum.Enum):
    """The last part. It takes what is left of the token that reached it."""

    ANY = enum.auto()
    BLANKS = enum.auto()
    REASONING = enum.auto()  # the model has begun to reason instead, and still owes the parts after this one


# Bytes stand for themselves, and a tool for the fact that its name has been read.
Part = bytes | Blanks | Alternatives | Value | Key | Word | Parameters | Milestone | End | Tool
Parts = tuple[Part, ...]
