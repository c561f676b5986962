"""Recorded replies, and how any detector of loops does on them."""

import bisect
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from harness.guarding import Guarded
from harness.replay import read_rows
from safedecode import find_loops

VERBATIM_KINDS = ("exact_cycle", "recycled")


class Reply(NamedTuple):
    row: dict[str, Any]
    tokens: list[int]
    ends: list[int]  # of each token, in characters

    def token_at(self, character: int) -> int:
        return bisect.bisect_right(self.ends, character)


Alarm = Callable[[Reply], int | None]  # the index of the first token that it acts on


class Half(NamedTuple):
    """The even rows of each file are the `fit` half, and the odd ones the `report` half."""

    honest: list[Reply]
    working: list[Reply]
    looping: list[Reply]

    @classmethod
    def read(cls, tokenizer: Any, shared: Path, name: str) -> "Half":
        files = (read_rows(shared / "data" / f"{file}.jsonl") for file in cls._fields)
        return cls(*(tokenised(tokenizer, rows[name == "report" :: 2]) for rows in files))


def tokenised(tokenizer: Any, rows: list[dict[str, Any]]) -> list[Reply]:
    texts = [re.sub("[⟦⟧]", "", row["reply"]) for row in rows]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    pairs = zip(rows, encoded.input_ids, encoded.offset_mapping, strict=True)
    return [Reply(row, tokens, [end for _, end in offsets]) for row, tokens, offsets in pairs]


def guard(tokenizer: Any, **options: Any) -> Alarm:
    """The guard alone, with no budget. Its alarm is where it would first rewind or push."""

    def alarm(reply: Reply) -> int | None:
        guarded = Guarded(tokenizer, reply.row["prompt"], **options)
        for at, token in enumerate(reply.tokens):
            if guarded.guard.loops:
                return at
            guarded.accept(token)
        return None

    return alarm


def loops_at_budget(reply: Reply, share: float = 1) -> bool:
    """Whether it has a loop, if the budget had ended it after this share of its characters."""
    text = reply.row["reply"]
    return bool(find_loops(text[: int(share * len(text))], reply.row["prompt"], truncated=True))


def share_of(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.0%})"


HEADER = "honest flagged | working flagged | verbatim loops noticed | all loops noticed | delay on exact cycles"


def measure(alarm: Alarm, half: Half) -> tuple[str, list[str]]:
    """The cells under `HEADER`, and the ids of the right answers that were flagged."""
    honest, working = ([each.row["id"] for each in file if alarm(each) is not None] for file in half[:2])
    # An alarm before the onset has a delay of 0, as looser repetition often comes first.
    delays = [
        (reply.row["kind"], math.inf if at is None else max(at - reply.token_at(reply.row["onset"]), 0))
        for reply, at in zip(half.looping, map(alarm, half.looping), strict=True)
    ]
    verbatim = share_of([delay < math.inf for kind, delay in delays if kind in VERBATIM_KINDS])
    noticed = share_of([delay < math.inf for _, delay in delays])
    median = statistics.median(delay for kind, delay in delays if kind == "exact_cycle")
    return f"{len(honest)} | {len(working)} | {verbatim} | {noticed} | {median:.0f}", honest + working
