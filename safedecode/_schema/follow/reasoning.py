"""How a model may open a block of reasoning where its document would otherwise begin."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from safedecode._reading import Reader
from safedecode._reading.markers import KNOWN_REASONING, THINK, trimmed
from safedecode._vocabulary import Vocabulary

_TELLING = 3  # bytes. `<th` can only be meant for `<think>`, where `<` may begin any tag.


class WayToReason(NamedTuple):
    tokens: tuple[int, ...]  # the first is the model's choice, and the rest then follow
    cost: int  # the tokens that must be left for it, and for the document after it


def ways_to_reason(
    reader: Reader, vocabulary: Vocabulary, source: str, reserve: Callable[[Reader], int]
) -> dict[int, WayToReason]:
    """Returns each way by its first token. `reserve` gives the tokens that must be left when free text ends.

    There is none once the model has reasoned or the template has written an empty block, nor where a header chooses.
    """
    if reader.answers or reader.layout.format.content_opener:
        return {}
    ways: dict[int, WayToReason] = {}
    for tokens in _openers(reader, vocabulary, source):
        inside = reader.fork()
        for count, token in enumerate(tokens, 1):
            inside.feed(vocabulary.piece(token), token)
            if inside.part == "reasoning":
                ways.setdefault(tokens[0], WayToReason(tokens[:count], count + reserve(inside)))
                break
    return ways


def _openers(reader: Reader, vocabulary: Vocabulary, source: str) -> Iterator[tuple[int, ...]]:
    """Yields the tokens of the model's own opener. One that has none may have been asked for another, or taught one."""
    if own := reader.layout.format.reasoning_opener:
        yield from vocabulary.table(_spellings, own)
        return
    for family in KNOWN_REASONING:
        if not family.content_opener and trimmed(family.reasoning_opener) in source:
            yield from vocabulary.table(_spellings, family.reasoning_opener)
    for tokens in vocabulary.table(_spellings, THINK.reasoning_opener):
        if len(vocabulary.piece(tokens[0]).strip()) >= _TELLING:
            yield tokens


def _spellings(vocabulary: Vocabulary, opener: str) -> list[tuple[int, ...]]:
    """Returns the opener's tokens, and those that it has after a space or a line break, which may join its first."""
    texts = [opener, *(lead + opener.lstrip() for lead in ("", " ", "\n"))]
    spellings = (vocabulary.spell(text) for text in texts)
    return [tuple(tokens) for tokens in spellings if tokens and vocabulary.piece(tokens[0]).strip()]
