"""Recorded replies, and the figures of anything that raises an alarm on them."""

import bisect
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from harness.guarding import Guarded
from harness.replay import read_rows

SOON = 1024  # tokens after the onset


class Reply(NamedTuple):
    row: dict[str, Any]
    tokens: list[int]
    ends: list[int]  # of each token, in characters

    def token_at(self, character: int) -> int:
        return bisect.bisect_right(self.ends, character)


Alarm = Callable[[Reply], int | None]  # the index of the first token that it acts on


class Figures(NamedTuple):
    honest: int
    pushed: list[str]
    pushed_right: int  # of those, how many their source graded right
    delays: list[float]  # infinite where a loop is never noticed
    exact_delays: list[float]

    def share_within(self, tokens: float) -> float:
        return sum(delay <= tokens and delay < math.inf for delay in self.delays) / len(self.delays)

    def cells(self) -> str:
        medians = (statistics.median(self.delays), statistics.median(self.exact_delays))
        delays = " | ".join("never" if delay == math.inf else f"{delay:.0f}" for delay in medians)
        shares = f"{self.share_within(math.inf):.0%} | {self.share_within(SOON):.0%}"
        return f"{len(self.pushed)} | {self.pushed_right} | {shares} | {delays}"


HEADER = f"honest pushed | graded right | noticed | within {SOON:,} | median delay | of exact cycles"


def tokenised(tokenizer: Any, rows: list[dict[str, Any]]) -> list[Reply]:
    texts = [re.sub("[⟦⟧]", "", row["reply"]) for row in rows]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    pairs = zip(rows, encoded.input_ids, encoded.offset_mapping, strict=True)
    return [Reply(row, tokens, [end for _, end in offsets]) for row, tokens, offsets in pairs]


def half(tokenizer: Any, shared: Path, name: str) -> list[Reply]:
    """The even rows of each file are the `fit` half, and the odd ones the `report` half."""
    files = (read_rows(shared / "data" / file) for file in ("honest.jsonl", "looping.jsonl"))
    return tokenised(tokenizer, [row for rows in files for row in rows[name == "report" :: 2]])


def guard(tokenizer: Any, **options: Any) -> Alarm:
    """The guard alone, pushing in place. Its alarm is the first token of the reply that it lowers."""
    return lambda reply: next(Guarded(tokenizer, reply.row["prompt"], **options).lowered(reply.tokens), None)


def measure(alarm: Alarm, replies: list[Reply]) -> Figures:
    """An alarm before the onset has a delay of 0, as looser repetition often comes first."""
    honest = [reply for reply in replies if "onset" not in reply.row]
    pushed = [reply.row for reply in honest if alarm(reply) is not None]
    delays = [
        (math.inf if (at := alarm(reply)) is None else max(at - reply.token_at(reply.row["onset"]), 0), reply.row)
        for reply in replies
        if "onset" in reply.row
    ]
    return Figures(
        len(honest),
        [row["id"] for row in pushed],
        sum(bool(row.get("graded_right")) for row in pushed),
        [delay for delay, _ in delays],
        [delay for delay, row in delays if row.get("kind") == "exact_cycle"],
    )
