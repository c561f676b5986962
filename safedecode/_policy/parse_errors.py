"""Faults in a file's syntax, and how they are told to the user."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from safedecode._base import PolicyError, SafeDecodeError
from .checks import quote

_LONGEST_CAUSE = 200  # a parser's message may quote the file


class ParseError(SafeDecodeError):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause[:_LONGEST_CAUSE])
        self.line = line


@contextlib.contextmanager
def faults_in(source: str | os.PathLike[str], text: str = "") -> Iterator[None]:
    """Put a file's name before any fault inside, and the line where its parser gave one."""
    try:
        yield
    except SafeDecodeError as error:
        if not (line := getattr(error, "line", None)):
            raise PolicyError(f"{source}: {error}") from None
        # Quoted, the line shows a stray no-break space or tab for what it is.
        excerpt = "".join(text.split("\n")[line - 1 : line]).strip(" ")
        raise PolicyError(f"{source}, line {line}: {error}" + (f", in {quote(excerpt)}" if excerpt else "")) from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a table of the pairs, and refuses a key that is given twice."""
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ParseError(f"the key {quote(key)} is given twice")
    return table
