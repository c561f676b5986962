"""A source as a page shows it: cut into runs, each with the values that it grounds."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .text import visible

_CONTEXT = 600  # characters that are shown on each side of a place


class SourceRun(NamedTuple):
    text: str
    pointers: tuple[str, ...] = ()  # of the values that stand here
    ended: tuple[str, ...] = ()  # those of them that end here
    is_left_out: bool = False  # the text only says how much


def source_runs(source: str, evidence: Mapping[str, tuple[int, int]]) -> Iterator[SourceRun]:
    """Cuts the source wherever a place begins or ends, since places may overlap."""
    beginning = defaultdict(list)
    for pointer, (start, _) in evidence.items():
        beginning[start].append(pointer)
    cuts = sorted({0, len(source), *itertools.chain.from_iterable(evidence.values())})
    pointers: list[str] = []
    for start, end in itertools.pairwise(cuts):
        pointers = [pointer for pointer in pointers if evidence[pointer][1] > start] + beginning[start]
        if pointers:
            ended = [pointer for pointer in pointers if evidence[pointer][1] == end]
            yield SourceRun(visible(source[start:end]), tuple(map(_label, pointers)), tuple(map(_label, ended)))
        else:
            yield from _unmarked(source[start:end])


def _label(pointer: str) -> str:
    return visible(pointer, keep="") or '""'


def _unmarked(text: str) -> Iterator[SourceRun]:
    """Leaves out the middle of a long run, so that a book's few places can be found."""
    hidden = len(text) - 2 * _CONTEXT
    if hidden <= _CONTEXT:
        yield SourceRun(visible(text))
        return
    yield SourceRun(visible(text[:_CONTEXT]))
    yield SourceRun(f"{hidden:,} characters", is_left_out=True)
    yield SourceRun(visible(text[-_CONTEXT:]))
