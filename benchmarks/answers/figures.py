"""What is measured on the replies, and the tables that show it."""

from typing import NamedTuple

import numpy as np

from benchmarks.quality.methods import NO_PENALTY, Setting
from benchmarks.quality.metrics import Estimate, TextCounts, bootstrap, count_text
from benchmarks.quality.replies import Reply
from benchmarks.quality.tables import markdown
from benchmarks.quality.tasks import Task

Replies = dict[Setting, list[Reply]]


class Comparison(NamedTuple):
    """One method's answers against those with no penalty, prompt by prompt."""

    right: int
    lost: int
    gained: int
    change: Estimate  # in the share that is right


def compare(right: list[bool], baseline: list[bool]) -> Comparison:
    changes = [int(now) - int(before) for now, before in zip(right, baseline, strict=True)]
    rows = [[change] for change in changes]
    return Comparison(sum(right), changes.count(-1), changes.count(1), bootstrap([rows], lambda mean: mean))


def answers_table(task: Task, replies: Replies) -> str:
    baseline = _right(task, replies[NO_PENALTY])
    rows = []
    for setting, own in replies.items():
        right, lost, gained, change = compare(_right(task, own), baseline)
        unchanged = sum(one.text == other.text for one, other in zip(own, replies[NO_PENALTY], strict=True))
        interval = f"{100 * change.value:+z.0f} ({100 * change.low:+z.0f} to {100 * change.high:+z.0f})"
        rows.append([setting.name, str(right), str(lost), str(gained), interval, str(unchanged)])
    return markdown(["method", f"right, of {len(baseline)}", "lost", "gained", "change, in points", "same text"], rows)


def repetition_table(task: Task, replies: Replies) -> str:
    rows = []
    for setting, own in replies.items():
        counts = TextCounts(*np.sum([count_text(reply.text, reply.stopped) for reply in own], axis=0))
        rows.append([setting.name, f"{counts.repeated_fourgrams / counts.fourgrams:.1%}", str(counts.loops)])
    return markdown(["method", "repeated 4-grams", f"end in a loop, of {len(task.cases)}"], rows)


def _right(task: Task, replies: list[Reply]) -> list[bool]:
    pairs = zip(task.cases, replies, strict=True)
    return [bool(task.scorer(case.prefill + reply.text, case.expected).right) for case, reply in pairs]
