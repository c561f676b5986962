"""Measures of open-ended text, and intervals."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from harness.looping import ends_in_loop
from .words import STOPWORDS

RESAMPLES = 2000
Z_95 = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class TextCounts(NamedTuple):
    """Counts add up over replies, so that a short reply weighs less than a long one."""

    replies: int
    loops: int
    words: int
    stopwords: int
    sentences: int
    fourgrams: int
    repeated_fourgrams: int


def count_text(text: str, stopped: bool) -> TextCounts:
    words = _words(text)
    fourgrams = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    sentences = re.split(r"[.!?]+[\"”')]*(?:\s|$)|\n", text)
    return TextCounts(
        replies=1,
        loops=int(not stopped and ends_in_loop(text)),
        words=len(words),
        stopwords=sum(word in STOPWORDS for word in words),
        sentences=sum(bool(_words(sentence)) for sentence in sentences),
        fourgrams=len(fourgrams),
        repeated_fourgrams=len(fourgrams) - len(set(fourgrams)),
    )


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+(?:['’][^\W_]+)*", text.lower())


def wilson(hits: int, total: int) -> Estimate:
    """A share with its 95% Wilson interval, which has a width even when there are no hits."""
    centre = hits + Z_95**2 / 2
    spread = Z_95 * math.sqrt(hits * (total - hits) / total + Z_95**2 / 4)
    low, high = ((centre + sign * spread) / (total + Z_95**2) for sign in (-1, 1))
    return Estimate(hits / total, min(max(low, 0.0), hits / total), max(high, hits / total))


def bootstrap(groups: Sequence[Sequence[Sequence[float]]], statistic: Callable[..., np.ndarray]) -> Estimate:
    """A statistic of column means, with a 95% interval from resampling the rows of each group.

    A row holds all that was measured on one prompt, so comparisons stay paired. `statistic` gets one argument
    a column: its mean in each group, averaged over the groups.
    """
    rng = np.random.default_rng(0)
    tables = [np.asarray(group, dtype=float) for group in groups]
    means = np.mean([table.mean(0) for table in tables], axis=0)
    draws = np.mean([t[rng.integers(len(t), size=(RESAMPLES, len(t)))].mean(1) for t in tables], axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, resampled = float(statistic(*means)), statistic(*draws.T)
    finite = resampled[np.isfinite(resampled)]
    low, high = np.percentile(finite, [2.5, 97.5]) if finite.size else (value, value)
    return Estimate(value, min(float(low), value), max(float(high), value))
