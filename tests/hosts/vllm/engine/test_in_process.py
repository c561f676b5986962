"""The plug-in in a real `LLM` that is short of everything, so that it shows all its habits."""

import json
import os
from unittest import mock

import jsonschema
import pytest
import torch
from transformers import AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from harness.replay import STRONG
from safedecode._core.sequence import Sequence
from safedecode._hosts.vllm import histories, server
from safedecode.vllm import SafeLogitsProcessor
from tests.hosts.vllm.steps import HABITS, RECORDING, habits, row_histories, transformers_scores
from tests.support import SMOLLM2

REPETITIVE = "The dog saw the cat. The dog saw the bird. The dog saw the cat. The dog saw the bird. The dog"
MORE = {"exempt": ["bird"], "protect": ["stopword"], "dry_multiplier": 0.5, "half_life": 16, "max_penalty": 1}
# For each request: what vLLM is given, and the same as keywords of the transformers host (None: opted out).
REQUESTS = {
    "native": (
        {"frequency_penalty": 0.3, "repetition_penalty": 1.05, "extra_args": {"protect": []}},
        {"frequency_penalty": 0.3, "repetition_penalty": 1.05, "protect": []},
    ),
    "default": ({}, {}),
    "options": (
        {"presence_penalty": 0.4, "extra_args": {"count_prompt": 1, **MORE}},
        {"presence_penalty": 0.4, "count_prompt": True, **MORE},
    ),
    "stock": ({"frequency_penalty": 0.2, "extra_args": {"safedecode": 0}}, None),
}


class Watched(SafeLogitsProcessor):
    """Notes every step, with the scores before and after. `extra_args["case"]` names a request.

    The worker reads ahead for this processor, but not for its twin, which is given a copy of the same scores.
    """

    steps, scores, added, faults = [], [], [], []

    def add_request(self, req_idx, sampling_params):
        self.added.append([req_idx, (sampling_params.extra_args or {}).get("case")])
        self.twin.add_request(req_idx, sampling_params)
        return super().add_request(req_idx, sampling_params)

    def __init__(self, vllm_config, req_states):
        super().__init__(vllm_config, req_states)
        self.states, self.twin = req_states, SafeLogitsProcessor(vllm_config, req_states)

    def apply(self, logits, ctx):
        states, before = self.states, logits.clone()
        requests = [
            [
                slot,
                int(states.prompt_len.np[slot]),
                int(states.prefill_len.np[slot]),
                bound,
                states.all_token_ids.gpu[slot, : states.total_len.gpu[slot]].tolist(),
            ]
            for slot, bound in zip(ctx.idx_mapping_np.tolist(), ctx.seq_lens_upper_bound_np.tolist(), strict=False)
        ]
        rows = torch.stack([ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.pos, ctx.input_ids], 1).tolist()
        self.steps.append({"added": self.added[:], "requests": requests, "rows": rows})
        self.added.clear()
        with mock.patch.object(histories, "download", wraps=histories.download) as download:
            logits = super().apply(logits, ctx)
        if download.called:
            self.faults.append("it waited for the forward pass")
        if not torch.equal(logits.view(torch.int32), self.twin.apply(before.clone(), ctx).view(torch.int32)):
            self.faults.append("reading ahead changed the scores")
        self.scores.append((before, logits.clone()))
        return logits


@pytest.fixture(scope="module")
def engine():
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    yield LLM(
        SMOLLM2,
        logits_processors=[Watched],
        worker_cls="safedecode.vllm.SafeWorker",
        speculative_config={"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 2},
        max_num_seqs=3,
        max_num_batched_tokens=24,
        max_model_len=96,
        block_size=32,
        num_gpu_blocks_override=5,
        enable_prefix_caching=False,
        dtype="bfloat16",
        enforce_eager=True,
        kv_cache_memory_bytes=200 * 2**20,
        gpu_memory_utilization=0.2,
        compilation_config={"custom_ops": ["none"]},
    )
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]


@pytest.fixture
def llm(engine):
    for notes in (Watched.steps, Watched.scores, Watched.added, Watched.faults):
        notes.clear()
    yield engine
    assert not Watched.faults


def params(case, **more):
    given = REQUESTS[case][0]
    return SamplingParams(
        **{"temperature": 0, **given, **more, "extra_args": {**given.get("extra_args", {}), "case": case}}
    )


def test_every_row_equals_the_transformers_host_under_all_the_engines_habits(llm, request):
    batch = [params(case, max_tokens=14) for case in ("native", "options", "stock")]
    batch.append(params("default", max_tokens=14, n=2, temperature=0.8, seed=1))
    llm.generate([REPETITIVE] * len(batch), batch, use_tqdm=False)

    tokenizer, cases, adjusted = AutoTokenizer.from_pretrained(SMOLLM2), {}, set()
    for step, (before, after) in zip(Watched.steps, Watched.scores, strict=True):
        cases.update(step["added"])
        for row, history in enumerate(row_histories(step)):
            expected = before[row]
            if history and (options := REQUESTS[cases[history[0]]][1]) is not None:
                expected = transformers_scores(tokenizer, options, *history[1:], before[row])
            assert torch.equal(after[row], expected)
            adjusted |= set() if torch.equal(after[row], before[row]) else {cases[history[0]]}
    assert adjusted >= {"native", "options"}
    assert habits(Watched.steps) == HABITS
    if request.config.getoption("record"):
        lines = [{case: {"params": given, "options": same} for case, (given, same) in REQUESTS.items()}, *Watched.steps]
        RECORDING.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def test_penalties_are_applied_once_however_often_the_same_params_come(llm):
    def first_step(sampling):
        Watched.scores.clear()
        llm.generate("cat dog cat dog cat", sampling, use_tqdm=False)
        return Watched.scores[0]

    raw, _ = first_step(SamplingParams(max_tokens=1, temperature=0))
    reused = SamplingParams(max_tokens=1, temperature=0, **STRONG, extra_args={"count_prompt": True})
    (before, after), (before_again, after_again) = first_step(reused), first_step(reused)
    assert torch.equal(before, raw), "vLLM's own penalties ran too"
    assert torch.equal(before_again, raw)
    assert not torch.equal(after, raw)
    assert torch.equal(after_again, after)

    reused.extra_args["safedecode"] = False
    stock, untouched = first_step(reused)
    assert not torch.equal(stock, raw), "opting out gives vLLM its penalties back"
    assert torch.equal(untouched, stock)


def test_a_document_is_closed_within_max_tokens_under_speculative_decoding(llm):
    schema = {
        "type": "object",
        "properties": {"story": {"type": "string"}, "mood": {"enum": ["happy", "sad"]}},
        "required": ["story", "mood"],
    }
    sampling = SamplingParams(
        temperature=0,
        max_tokens=16,
        structured_outputs=StructuredOutputsParams(json=schema),
        extra_args={"on_budget": "close"},
    )
    reply = llm.generate("A long story about a dog, as JSON:\n", sampling, use_tqdm=False)[0].outputs[0]
    jsonschema.validate(json.loads(reply.text), schema)
    assert reply.finish_reason == "stop"


def test_a_value_that_the_grammar_overruled_is_logged(llm):
    schema = {"type": "object", "properties": {"city": {"enum": ["Zzq"]}}, "required": ["city"]}
    sampling = SamplingParams(temperature=0, max_tokens=16, structured_outputs=StructuredOutputsParams(json=schema))
    with mock.patch.object(server.logger, "warning") as warning:
        llm.generate('Rome: {"city": "Rome"}\nOslo: {"city": "Oslo"}\nParis:', sampling, use_tqdm=False)
    (line,) = (call.args[0] % call.args[1:] for call in warning.call_args_list)
    assert line.endswith("these values are not the model's own: '/city' (schema)")


def test_a_failing_row_leaves_the_engine_and_its_neighbour_alone(llm, monkeypatch):
    adjustment = Sequence.adjustment

    def failing(sequence):
        if sequence.rules.policy.window == 13:
            raise RuntimeError("a bug")
        return adjustment(sequence)

    monkeypatch.setattr(Sequence, "adjustment", failing)
    forced = {"logit_bias": {" harbour": 100}}
    batch = [SamplingParams(max_tokens=2, temperature=0, extra_args=forced | more) for more in ({"window": 13}, {})]
    failed, neighbour = (output.outputs[0] for output in llm.generate(["Once upon a"] * 2, batch, use_tqdm=False))
    assert failed.text.startswith(" time")
    assert neighbour.text == " harbour harbour"


def test_bad_options_are_refused_before_the_engine(llm):
    with pytest.raises(VLLMValidationError, match="cannot rewind"):
        llm.generate("Hello", SamplingParams(extra_args={"loop_rewind": True}), use_tqdm=False)
    assert not Watched.added
