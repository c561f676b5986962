"""The guard's judgement on a finished text."""

import re

from safedecode._loops.detector import Detector, Loop
from safedecode._loops.evidence import BLOCK, Evidence
from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.rules import LoopRules
from safedecode._reading import Mode, Reader, Span

_STEP = re.compile(rb"(?s).{1,%d}" % BLOCK)


def find_loops(text: str, prompt: str = "") -> list[Span]:
    """The loops in a finished text, as the loop guard judges them. It needs no model, tokenizer or torch.

    Each span runs from the first needless copy to where the loop was left, in characters of `text`. `prompt` is what
    the model was told, which may account for repetition: a list to label, or a count.
    """
    for name, value in (("text", text), ("prompt", prompt)):
        if not isinstance(value, str):
            raise TypeError(f"find_loops takes a str as its {name}, got {type(value).__name__}")
    data, reader = text.encode(errors="replace"), Reader()
    detector = Detector(PromptCounts(prompt), reader)
    found: list[tuple[Mode, int, int]] = []
    loop: Loop | None = None
    for step in _STEP.findall(data):
        reader.feed(step)
        is_due = detector.read(step, reader)
        evidence = detector.evidence
        if loop and not _goes_on(loop, evidence):
            loop = None
            evidence.forgive()
        elif loop:
            found[-1] = (*found[-1][:2], evidence.read)
        elif is_due and (loop := detector.judge(reader, LoopRules())):
            mode, start = reader.mode, min(loop.start, evidence.read)
            while found and start <= found[-1][2]:  # the same loop, come back
                mode, start = found[-1][0], min(start, found.pop()[1])
            found.append((mode, start, evidence.read))
    if loop and (not loop.period or detector.evidence.is_in_cycle()):
        found[-1] = (*found[-1][:2], len(data))
    return _in_characters(found, data)


def _goes_on(loop: Loop, evidence: Evidence) -> bool:
    return evidence.period == loop.period if loop.period else evidence.is_stale


def _in_characters(found: list[tuple[Mode, int, int]], data: bytes) -> list[Span]:
    spans, offset, characters = [], 0, 0
    for mode, start, end in found:
        first = characters + len(data[offset:start].decode())
        offset, characters = end, first + len(data[start:end].decode())
        spans.append(Span(mode, first, characters))
    return spans
