"""What the start of a line means in CommonMark: quotes, list items, fences, headings and rules."""

import functools
import re
from typing import NamedTuple

QUOTE = 0  # a container is a quote, or a list item given by the indent of its content
MAX_CONTAINERS = 64
_LINES_KEPT = 1024  # a line comes here with its text cut to one letter, so few differ

# Every beginning of a line that more characters could still turn into another kind of line.
_UNDECIDED = re.compile(
    r"(?:[ \t>]|[-+*][ \t]|[0-9]{1,9}[.)][ \t])*+"
    r"(?:[-*_= \t]*|\+|[0-9]{1,9}[.)]?|#{1,6}[ \t]?|`+|`{3,}[^`\n]*|~+|~{3}.*)\r?"
)
_UNDECIDED_IN_FENCE = re.compile(r"[ \t>]*+(?:`+|~+)?[ \t\r]*")
_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r" {0,3}(?:[-+*]|([0-9]{1,9})[.)])(?: {1,4}(?=\S)| |(?=\n))")
_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*\n)|~{3,}) *([^\s{,]*).*\n")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *\n")
_UNDERLINE = re.compile(r" {0,3}(?:=+|-+) *\n")
_HEADING = re.compile(r" {0,3}#{1,6}[ \n]")


def is_undecided(lead: str, in_fence: bool) -> bool:
    return (_UNDECIDED_IN_FENCE if in_fence else _UNDECIDED).fullmatch(lead) is not None


@functools.lru_cache(maxsize=_LINES_KEPT)
def continue_containers(containers: tuple[int, ...], line: str) -> tuple[int, str]:
    """How many of the open containers the line stays in, and the line less their prefixes."""
    for depth, indent in enumerate(containers):
        if indent == QUOTE:
            quote = _QUOTE.match(line)
            if quote is None:
                return depth, line
            line = line[quote.end() :]
        elif line.startswith(" " * indent):
            line = line[indent:]
        elif not is_blank(line):
            return depth, line
    return len(containers), line


def _open_containers(line: str, *, in_paragraph: bool) -> tuple[tuple[int, ...], str]:
    """The containers that the line opens, and the line less their markers."""
    opened: tuple[int, ...] = ()
    while not _RULE.match(line):
        if marker := _QUOTE.match(line):
            opened += (QUOTE,)
        elif marker := _ITEM.match(line):
            is_empty = is_blank(line[marker.end() :])
            if in_paragraph and not opened and (is_empty or marker[1] not in (None, "1")):
                break
            opened += (len(marker[0].rstrip()) + 1 if is_empty else marker.end(),)
        else:
            break
        line = line[marker.end() :]
    return opened, line


class Fence(NamedTuple):
    marker: str
    language: str | None

    def is_closed_by(self, line: str) -> bool:
        marker = line.strip()
        is_alone = line.endswith("\n") and indent_of(line) < 4 and not marker.strip(self.marker[0])
        return is_alone and len(marker) >= len(self.marker)


def open_fence(line: str) -> Fence | None:
    match = _FENCE.match(line)
    return Fence(match[1], match[2] or None) if match else None


def is_blank(line: str) -> bool:
    return line.endswith("\n") and line.isspace()


class Block(NamedTuple):
    """What a line opens."""

    ends_paragraph: bool  # it is a rule, or a heading's underline
    containers: tuple[int, ...]
    rest: str  # the line less their markers
    fence: Fence | None
    is_heading: bool
    is_empty: bool
    indent: int


@functools.lru_cache(maxsize=_LINES_KEPT)
def block_of(line: str, in_paragraph: bool) -> Block:
    ends_paragraph = in_paragraph and bool(_RULE.match(line) or _UNDERLINE.match(line))
    opened, rest = _open_containers(line, in_paragraph=in_paragraph)
    is_empty = is_blank(rest) or bool(_RULE.match(rest))
    return Block(ends_paragraph, opened, rest, open_fence(rest), bool(_HEADING.match(rest)), is_empty, indent_of(rest))


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" "))
