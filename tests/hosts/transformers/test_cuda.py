"""What touches the device in a whole call: rewinding, seeds, logprobs, closing and streams."""

import pytest
import torch

import safedecode
from harness.architectures import tiny_architecture
from safedecode._hosts.transformers.sharing_engine import SharingEngine
from tests.hosts.transformers.test_engines import assert_gives_plain_logits
from tests.hosts.transformers.test_rewinding import CLEAN, WAY, Looper
from tests.support import tiny_llama

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NOTE = {"type": "object", "properties": {"note": {"type": "string", "minLength": 3}}, "required": ["note"]}


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def model(tokenizer, request):
    return tiny_llama(tokenizer).to("cuda", request.param)


def test_a_loop_is_rewound_on_cuda(model, tokenizer):
    results = safedecode.generate(model, tokenizer, ["Be calm.", "Go on."], logits_processor=[Looper(tokenizer)], **WAY)
    assert [(result.text, bool(result.discarded)) for result in results] == [(CLEAN, False), (CLEAN, True)]


def test_a_seeded_document_streams_as_it_generates_on_cuda(model, tokenizer):
    way = {"schema": NOTE, "max_new_tokens": 20, "do_sample": True, "logprobs": True, "stop": "@@@", "drafts": False}
    state, result = torch.cuda.get_rng_state(), safedecode.generate(model, tokenizer, "Hi", seed=1, **way)
    assert result.valid
    assert len(result.logprobs) == len(result.token_ids)
    assert list(safedecode.stream(model, tokenizer, "Hi", seed=1, **way))[-1].result == result
    assert safedecode.generate(model, tokenizer, "Hi", seed=2, **way).text != result.text
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_rows_share_a_pass_on_cuda(name):
    assert_gives_plain_logits(SharingEngine(tiny_architecture(name).to("cuda")), tiny_architecture(name))
