"""Each constant and rule of the judgement, taken away in turn. One that changes no figure should go."""

import argparse
import math
import re
from typing import Any, NamedTuple
from unittest import mock

from harness.loop_cases import HONEST, answers_to, lists_of
from harness.replay import read_rows
from harness.working import WORKING
from safedecode._loops import allowance, detector, evidence, prompt_counts, wording
from safedecode._loops.rules import LoopRules
from safedecode._reading import Reader

from .replies import HEADER, Reply, half, measure, tokenised

_STEP = 40  # bytes that the detector is given at a time, as the guard gives them


def _row(name: str, instead: allowance.Allowance) -> tuple[Any, str, Any]:
    row, allowance_of = getattr(allowance, name), allowance.allowance_of
    return detector, "allowance_of", lambda *turn: instead if (place := allowance_of(*turn)) is row else place


def _count(name: str, value: int = 0) -> tuple[Any, str, Any]:
    return prompt_counts.PromptCounts, name, value


REMOVALS = {
    "exact cycles": (detector, "_outlasts", lambda *_: False),
    "the worth of many tellings": (evidence, "_WORN", 1),
    "the weight of a new block": (evidence, "_NEW_BLOCK", 1),
    "the weight of a new word": (evidence, "_NEW_WORD", 1),
    "the start of one turn more": (detector, "_NEXT_TURN", 0),
    "the margin on the prompt's account": (detector, "_MARGIN", 1),
    "the row for reasoning": _row("REASONING", allowance.TEXT),
    "the row for code": _row("CODE", allowance.TEXT),
    "the row for data": _row("DATA", allowance.TEXT),
    "the row for drawings": _row("DRAWING", allowance.FILLER),
    "the row for filler": _row("FILLER", allowance.DRAWING),
    "short lines as data": (allowance, "_LABEL", 0),
    "sparse text as data": (allowance, "_SPARSE", math.inf),
    "long strings as text": (allowance, "_FIELD", 10**6),
    "new numbers": (allowance, "has_new_numbers", lambda _: False),
    "counts as nothing new": (wording, "_COUNTED_SHARE", math.inf),
    "calculations": (allowance, "_CALCULATION", 1),
    "old words in a new order": (allowance, "has_new_order", lambda _: False),
    "distinct rows": (allowance, "distinct_share", lambda _: 0),
    "moves": (allowance, "has_new_moves", lambda _: False),
    "what a number counts": (prompt_counts.PromptCounts, "is_counted_off", lambda *_: False),
    "the columns above": (detector, "columns_above", lambda *_: 0),
    "the prompt's items": _count("items"),
    "the prompt's sentences": _count("sentences"),
    "the prompt's words": _count("words"),
    "the prompt's numbers": _count("count"),
    "few numbers as a condition": (allowance, "_FILLING", math.inf),
    "the prompt's 'times'": _count("copies"),
    "the prompt's own repetition": (prompt_counts.PromptCounts, "tellings", lambda *_: 0),
    "'each' as a condition": _count("says_each", True),
    "the shortest unmarked list": (prompt_counts, "_SHORTEST_LIST", 0),
}


class Step(NamedTuple):
    token: int
    data: bytes
    reader: Reader


def steps_of(reply: Reply) -> list[Step]:
    """The reader is most of the cost, and no constant changes it, so it reads each reply once."""
    text, reader, steps, start = re.sub("[⟦⟧]", "", reply.row["reply"]), Reader(), [], 0
    for token, end in enumerate(reply.ends):
        if len(data := text[start:end].encode()) >= _STEP:
            reader.feed(data)
            steps.append(Step(token, data, reader.fork()))
            start = end
    return steps


def run(tokenizer: Any, arguments: argparse.Namespace) -> None:
    lists = [(lists_of(60)[layout], reply) for layout in ("numbered", "sentences") for reply in answers_to(60).values()]
    written = [{"id": "", "prompt": prompt, "reply": reply} for prompt, reply in [*(HONEST | WORKING).values(), *lists]]
    notice = read_rows(arguments.shared / "cases/notice.jsonl")
    sets = half(tokenizer, arguments.shared, "fit"), tokenised(tokenizer, written), tokenised(tokenizer, notice)
    steps = {id(reply): steps_of(reply) for replies in sets for reply in replies}

    def alarm(reply: Reply) -> int | None:
        judge = detector.Detector(prompt_counts.PromptCounts(reply.row["prompt"]), Reader())
        for token, data, reader in steps[id(reply)]:
            if judge.read(data, reader) and judge.judge(reader, LoopRules()):
                return token
        return None

    def figures() -> str:
        pushed, noticed = (sum(alarm(reply) is not None for reply in replies) for replies in sets[1:])
        return f"{measure(alarm, sets[0]).cells()} | {pushed} | {noticed}"

    print(f"| without | {HEADER} | written cases pushed, of {len(written)} | reported loops, of {len(notice)} |")
    print(f"| nothing | {figures()} |")
    for name, removal in REMOVALS.items():
        with mock.patch.object(*removal):
            print(f"| {name} | {figures()} |", flush=True)
