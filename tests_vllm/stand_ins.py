"""The few objects that vLLM hands a processor, for the fast tests and the benchmark. Needs no vLLM.

A *step* is plain data, as `test_in_process.py` records it from the real engine:

    added     [slot, request] for each `add_request` since the last step
    requests  [slot, prompt length, prefill length, bound on its length, committed tokens], in batch order
    rows      [slot, offset among its request's rows, position, token fed]
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import safedecode
from safedecode._hosts.vllm.admission import admit
from safedecode._hosts.vllm.host import Host
from safedecode._hosts.vllm.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDING = Path(__file__).with_name("recorded.jsonl")


@dataclass
class Constraint:
    json: object = None
    regex: str | None = None
    choice: list | None = None
    grammar: str | None = None
    json_object: bool | None = None
    _backend: str = "xgrammar"


@dataclass
class Params:
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    max_tokens: int | None = None
    min_tokens: int = 0
    eos_token_id: int | None = None
    stop_token_ids: list = field(default_factory=list)
    structured_outputs: Constraint | None = None
    extra_args: dict | None = None


def config(max_length=512, settings=None, checkpoint=None, **model):
    defaults = {"is_encoder_decoder": False, "hf_config": None, "get_diff_sampling_param": lambda: checkpoint or {}}
    model_config = SimpleNamespace(max_model_len=max_length, **(defaults | model))
    return SimpleNamespace(model_config=model_config, additional_config=settings or {})


class Engine:
    """Calls the host as vLLM does."""

    def __init__(self, tokenizer, slots=4, max_length=512, device="cpu", **settings):
        self.tokenizer, self.device = tokenizer, device
        self.states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=torch.zeros(slots, max_length, dtype=torch.int32, device=device)),
            prompt_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
            prefill_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
        )
        self.host = Host(Server(config(max_length, **settings), tokenizer), self.states)

    def add(self, slot, params):
        admit(params, self.tokenizer)
        params.eos_token_id = self.tokenizer.eos_token_id
        return self.host.add_request(slot, params)

    def context(self, step):
        """Brings the engine's buffers up to a step, and returns its layout."""
        for slot, prompt_length, prefill_length, _, tokens in step["requests"]:
            self.states.prompt_len.np[slot], self.states.prefill_len.np[slot] = prompt_length, prefill_length
            self.states.all_token_ids.gpu[slot, : len(tokens)] = torch.as_tensor(tokens)
        slots, offsets, positions, fed = torch.tensor(step["rows"], device=self.device).T
        return SimpleNamespace(
            idx_mapping_np=np.array([request[0] for request in step["requests"]], np.int32),
            seq_lens_upper_bound_np=np.array([request[3] for request in step["requests"]], np.int32),
            expanded_idx_mapping=slots.int(),
            expanded_local_pos=offsets.int(),
            pos=positions,
            input_ids=fed.int(),
        )

    def apply(self, scores, *replies):
        """One step on a copy of `scores`, for (slot, prompt, reply so far) in batch order."""
        return self.host.apply(scores.clone(), self.context(plain_step(replies)))


def plain_step(replies):
    histories = [(slot, len(prompt), [*prompt, *reply]) for slot, prompt, reply in replies]
    return {
        "requests": [[slot, length, length, len(tokens), tokens] for slot, length, tokens in histories],
        "rows": [[slot, 0, len(tokens) - 1, tokens[-1]] for slot, _, tokens in histories],
    }


def row_histories(step):
    """For each row its slot, prompt and reply, drafts included. None for a row that is never sampled from."""
    requests = {slot: rest for slot, *rest in step["requests"]}
    for row, (slot, offset, position, _) in enumerate(step["rows"]):
        prompt_length, prefill_length, _, tokens = requests[slot]
        drafts = [fed for *_, fed in step["rows"][row - offset + 1 : row + 1]]
        is_sampled = position + 1 >= prefill_length and all(draft >= 0 for draft in drafts)
        yield (slot, tokens[:prompt_length], tokens[prompt_length:] + drafts) if is_sampled else None


def transformers_scores(tokenizer, options, prompt, reply, scores):
    """What the transformers host makes of one row."""
    processor = safedecode.SafeLogitsProcessor(tokenizer, **options)
    processor(torch.tensor([prompt]), scores[None])
    for length in range(1, len(reply)):
        processor.follow(torch.tensor([prompt + reply[:length]]), scores[None])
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


HABITS = {"recycled slot", "mixed batch", "chunked prefill", "preemption", "accepted draft", "rejected draft"}
