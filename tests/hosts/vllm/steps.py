"""Judges steps of the real engine, live or recorded. harness/vllm_engine.py describes a step."""

import json
from pathlib import Path

import torch

import safedecode

RECORDING = Path(__file__).with_name("recorded.jsonl")
HABITS = {"recycled slot", "mixed batch", "chunked prefill", "preemption", "accepted draft", "rejected draft"}


def row_histories(step):
    """For each row its slot, prompt and reply, drafts included. None for a row that is never sampled from."""
    requests = {slot: rest for slot, *rest in step["requests"]}
    for row, (slot, offset, position, _) in enumerate(step["rows"]):
        prompt_length, prefill_length, _, tokens = requests[slot]
        drafts = [fed for *_, fed in step["rows"][row - offset + 1 : row + 1]]
        is_placeholder = any(draft < 0 for draft in drafts) or (offset and position - offset < prefill_length)
        is_sampled = position + 1 >= prefill_length and not is_placeholder
        yield (slot, tokens[:prompt_length], tokens[prompt_length:] + drafts) if is_sampled else None


def transformers_scores(tokenizer, options, prompt, reply, scores):
    """What the transformers host makes of one row."""
    processor = safedecode.SafeLogitsProcessor(tokenizer, **options)
    processor(torch.tensor([prompt]), scores[None])
    for length in range(1, len(reply)):
        processor.follow(torch.tensor([prompt + reply[:length]]))
    return processor(torch.tensor([prompt + reply]), scores[None])[0]


def read_recording():
    return [json.loads(line) for line in RECORDING.read_text(encoding="utf-8").splitlines()]


def habits(steps):
    """Which of the engine's habits these steps show."""
    found, used, last_drafts = set(), set(), {}
    for step in steps:
        added = {slot for slot, _ in step["added"]}
        found |= {"recycled slot"} if added & used else set()
        found |= {"mixed batch"} if len(step["requests"]) > 1 else set()
        found |= {"chunked prefill"} if None in row_histories(step) else set()
        used |= added
        for slot, prompt_length, prefill_length, _, tokens in step["requests"]:
            found |= {"preemption"} if prefill_length > prompt_length else set()
            start, drafts = last_drafts.pop(slot, (0, []))
            if drafts and slot not in added:
                found.add("accepted draft" if tokens[start] == drafts[0] else "rejected draft")
            last_drafts[slot] = len(tokens), [fed for own, offset, _, fed in step["rows"] if own == slot and offset]
    return found
