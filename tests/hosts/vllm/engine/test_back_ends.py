"""The host behind each of vLLM's own grammar back ends, with random scores for a model and no engine."""

import json
from collections import Counter
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from vllm.config import StructuredOutputsConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.harmony import _adjust_output_format
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag
from vllm.v1.structured_output.backend_guidance import GuidanceBackend
from vllm.v1.structured_output.backend_outlines import OutlinesBackend
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend, has_xgrammar_unsupported_json_features

from harness.vllm_engine import Engine, Params, StructuredOutputs
from safedecode import SchemaError
from safedecode._hosts.vllm.schemas import Constraint, constraint_of
from tests.support import SMOLLM2, read_rows, shared_path

BACK_ENDS = {"xgrammar": XgrammarBackend, "guidance": GuidanceBackend, "outlines": OutlinesBackend}
SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
        "marks": {"type": "array", "items": {"type": "integer"}, "minItems": 2},
        "mood": {"enum": ["calm", "very very cross"]},
        "a_long_optional_note": {"type": "string"},
    },
    "required": ["title", "code", "marks", "mood"],
}


@pytest.fixture(scope="module")
def tokenizer():
    return get_cached_tokenizer(AutoTokenizer.from_pretrained(SMOLLM2))


def make_back_end(name, tokenizer):
    config = SimpleNamespace(
        structured_outputs_config=StructuredOutputsConfig(), speculative_config=None, model_config=None
    )
    return BACK_ENDS[name](config, tokenizer, len(tokenizer))


@pytest.fixture(scope="module", params=BACK_ENDS)
def back_end(request, tokenizer):
    return request.param, make_back_end(request.param, tokenizer)


def compile_grammar(compiler, schema):
    return compiler.compile_grammar(StructuredOutputOptions.JSON, json.dumps(schema))


def write(tokenizer, back_end, schema, budget, xargs, *, seed=0, favourite=None):
    """A greedy reply. At every step the grammar's mask must stand, and leave a token."""
    name, compiler = back_end
    grammar = compile_grammar(compiler, schema)
    engine, bitmask = Engine(tokenizer), torch.zeros(1, -(-len(tokenizer) // 32), dtype=torch.int32)
    engine.add(
        0, Params(structured_outputs=StructuredOutputs(schema, _backend=name), max_tokens=budget, extra_args=xargs)
    )
    prompt, reply, random = tokenizer.encode("Answer in JSON.\n"), [], torch.Generator().manual_seed(seed)
    while len(reply) < budget and tokenizer.eos_token_id not in reply:
        grammar.fill_bitmask(bitmask, 0)
        legal = np.unpackbits(bitmask.numpy().view(np.uint8), count=len(tokenizer), bitorder="little")
        scores = torch.randn(1, len(tokenizer), generator=random)
        if favourite:
            scores[0, tokenizer.encode(favourite)] = 50
        scores[0, legal == 0] = -torch.inf
        adjusted = engine.apply(scores, (0, prompt, reply))
        assert adjusted.isfinite().any()
        assert not (adjusted.isfinite() & scores.isinf()).any()
        reply.append(int(adjusted.argmax()))
        assert grammar.accept_tokens("request", reply[-1:])
    return reply


@pytest.mark.parametrize("budget", [32, 41])
def test_closing_ends_a_valid_document_in_time(tokenizer, back_end, budget):
    *document, last = write(tokenizer, back_end, SCHEMA, budget, {"on_budget": "close"}, seed=budget)
    assert last == tokenizer.eos_token_id
    jsonschema.validate(json.loads(tokenizer.decode(document)), SCHEMA)


@pytest.mark.parametrize(
    "schema", [{"type": "string"}, {"type": "string", "pattern": "^( ha){60}$"}], ids=["free", "no way out"]
)
def test_the_guard_leaves_a_loop_only_where_the_grammar_can(tokenizer, back_end, schema):
    wrapped = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    hostile = {"no_repeat_ngram_size": 2 if "pattern" in schema else 0, "loop_exit": "close", "loop_patience": 0.5}
    hostile["on_loop"] = "close"
    *document, last = write(tokenizer, back_end, wrapped, 400, hostile, favourite=" ha")
    assert last == tokenizer.eos_token_id
    jsonschema.validate(json.loads(tokenizer.decode(document)), wrapped)


@pytest.mark.filterwarnings("ignore::safedecode.SchemaWarning")
@pytest.mark.parametrize("name", ["xgrammar", "guidance"])
def test_nearly_all_real_schemas_are_closed(tokenizer, name, request):
    compiler, outcomes = make_back_end(name, tokenizer), Counter()
    for seed, row in enumerate(read_rows(shared_path("data/schemas.jsonl"))[: request.config.getoption("schemas")]):
        schema = row["schema"]
        if name == "xgrammar" and has_xgrammar_unsupported_json_features(schema):
            continue
        try:
            compile_grammar(compiler, schema)
        except (ValueError, RuntimeError):
            continue
        try:
            reply = write(tokenizer, (name, compiler), schema, 96, {"on_budget": "close"}, seed=seed)
            outcomes["stop" if reply[-1] == tokenizer.eos_token_id else "length"] += 1
        except SchemaError:
            outcomes["refused"] += 1
    print(name, dict(outcomes))
    assert outcomes["stop"] >= 0.9 * (outcomes["stop"] + outcomes["length"])
    assert outcomes["refused"] <= 0.15 * outcomes.total()


def chat_request(**fields):
    return ChatCompletionRequest(model="any", messages=[{"role": "user", "content": "Hi"}], **fields)


@pytest.mark.parametrize(
    ("given", "constraint"),
    [
        ({"json": SCHEMA}, Constraint(SCHEMA)),
        ({"json_object": True}, Constraint({"type": "object"})),
        ({"regex": "a+"}, Constraint(regex="a+", is_fixed=True)),
        ({"choice": ["yes", "no"]}, Constraint(is_fixed=True)),
    ],
)
def test_what_vllm_makes_of_a_constraint_for_gpt_oss_is_understood(given, constraint):
    outputs = _adjust_output_format(chat_request(structured_outputs=given)).structured_outputs
    assert outputs.structural_tag
    assert constraint_of(outputs) == constraint


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("family", ["hermes", "llama", "harmony", "kimi", "deepseek_v3_1"])
def test_what_vllm_makes_of_strict_tools_is_understood(family, tool_choice):
    tool = {"type": "function", "function": {"name": "rate", "strict": True, "parameters": SCHEMA}}
    tag = get_model_structural_tag(family, chat_request(tools=[tool]).tools, tool_choice, reasoning=False)
    constraint = constraint_of(StructuredOutputs(structural_tag=json.dumps(tag.model_dump())))
    assert constraint.is_embedded
    assert [schema["properties"] for schema in constraint.schema["anyOf"]] == [SCHEMA["properties"]]
