"""Keeps a model's cache from one generation to the next, so that a later turn evaluates only its new tokens."""

import contextlib
import os
from typing import Any


class PrefixCache:
    """For one row at a time."""

    def __init__(self) -> None:
        self._cache: Any = None
        self._tokens: list[int] = []

    def take(self, tokens: list[int]) -> tuple[Any, int]:
        """A cache of as many of the tokens as can be had, and their number. The last is left to evaluate."""
        cache, self._cache = self._cache, None  # a generation that fails leaves it in no known state
        count = len(os.path.commonprefix([self._tokens, tokens[:-1]]))
        if cache is None or not count:
            return None, 0
        if count < len(self._tokens):
            if not cache.is_croppable:  # a recurrent state cannot go back
                return None, 0
            with contextlib.suppress(ValueError, RuntimeError):  # nor can a window that has slid
                cache.crop(count - len(self._tokens))
        return (cache, count) if cache.get_seq_length() == count else (None, 0)

    def keep(self, cache: Any, tokens: list[int]) -> None:
        if cache is not None:
            self._cache, self._tokens = cache, tokens[: cache.get_seq_length()]
