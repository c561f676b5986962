"""Stand-ins for the few objects that vLLM hands a processor, so that tests and benchmarks need no vLLM.

A *step* is plain data, as the tests of the real engine record it:

    added     [slot, request] for each `add_request` since the last step
    requests  [slot, prompt length, prefill length, bound on its length, committed tokens], in batch order
    rows      [slot, offset among its request's rows, position, token fed]
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch

from safedecode._hosts.tensors import upload
from safedecode._hosts.vllm.admission import admit
from safedecode._hosts.vllm.host import VllmHost
from safedecode._hosts.vllm.server import Server


@dataclass
class StructuredOutputs:
    json: object = None
    regex: str | None = None
    choice: list | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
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
    structured_outputs: StructuredOutputs | None = None
    extra_args: dict | None = None


def config(max_length=512, settings=None, checkpoint=None, rank=0, **model):
    defaults = {"is_encoder_decoder": False, "hf_config": None, "get_diff_sampling_param": lambda: checkpoint or {}}
    return SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=max_length, **(defaults | model)),
        parallel_config=SimpleNamespace(rank=rank, tensor_parallel_size=rank + 1, enable_batch_sharded_sampling=False),
        additional_config=settings or {},
    )


class Engine:
    """Calls the host as vLLM does."""

    def __init__(self, tokenizer, slots=4, max_length=512, device="cpu", **settings):
        self.tokenizer, self.device = tokenizer, torch.device(device)
        self.states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=torch.zeros(slots, max_length, dtype=torch.int32, device=device)),
            prompt_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
            prefill_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
        )
        self.host = VllmHost(Server(config(max_length, **settings), tokenizer), self.states)

    def add(self, slot, params):
        admit(params)
        params.eos_token_id = self.tokenizer.eos_token_id
        return self.host.add_request(slot, params)

    def write(self, slot, prompt_length, prefill_length, tokens):
        self.states.prompt_len.np[slot], self.states.prefill_len.np[slot] = prompt_length, prefill_length
        self.states.all_token_ids.gpu[slot, : len(tokens)] = upload(np.array(tokens, np.int32), self.device)

    def context(self, step):
        """Brings the engine's buffers up to a step, and returns its layout."""
        for slot, prompt_length, prefill_length, _, tokens in step["requests"]:
            self.write(slot, prompt_length, prefill_length, tokens)
        slots, _, _, bounds, _ = zip(*step["requests"], strict=True)
        return context_of(slots, bounds, *torch.tensor(step["rows"], device=self.device).T)

    def apply(self, scores, *replies):
        """One step on a copy of `scores`, for (slot, prompt, reply so far) in batch order."""
        return self.host.apply(scores.clone(), self.context(plain_step(replies)))


def context_of(slots, bounds, row_slots, offsets, positions, inputs):
    """vLLM's `LogitsContext`."""
    return SimpleNamespace(
        idx_mapping_np=np.array(slots, np.int32),
        seq_lens_upper_bound_np=np.array(bounds, np.int32),
        expanded_idx_mapping=row_slots.int(),
        expanded_local_pos=offsets.int(),
        pos=positions,
        input_ids=inputs.int(),
    )


def batch_of(context):
    """vLLM's `InputBatch`: the same step, as the model runner has it before the forward pass."""
    return SimpleNamespace(
        req_ids=[f"chat-{slot}" for slot in context.idx_mapping_np],
        idx_mapping_np=context.idx_mapping_np,
        seq_lens_cpu_upper_bound=torch.from_numpy(context.seq_lens_upper_bound_np),
        expanded_local_pos=context.expanded_local_pos,
        logits_indices=torch.arange(len(context.pos), device=context.pos.device),
        positions=context.pos,
        input_ids=context.input_ids,
    )


def plain_step(replies):
    histories = [(slot, len(prompt), [*prompt, *reply]) for slot, prompt, reply in replies]
    return {
        "requests": [[slot, length, length, len(tokens), tokens] for slot, length, tokens in histories],
        "rows": [[slot, 0, len(tokens) - 1, tokens[-1]] for slot, _, tokens in histories],
    }
