import logging

import pytest
import torch

from harness.vllm_engine import Engine
from tests.hosts.vllm.samples import PROMPT, PROSE
from tests.hosts.vllm.steps import transformers_scores


@pytest.fixture
def prompt(tokenizer):
    return tokenizer.encode(PROMPT)


@pytest.fixture
def scores(tokenizer):
    return torch.randn(1, len(tokenizer), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def served(tokenizer, prompt, scores):
    """The adjusted scores after a reply so far, on an engine of its own."""

    def serve(params, reply=PROSE, prompt=prompt, scores=scores, **settings):
        engine = Engine(tokenizer, **settings)
        engine.add(0, params)
        return engine.apply(scores, (0, prompt, tokenizer.encode(reply)))[0]

    return serve


@pytest.fixture
def expected(tokenizer, prompt, scores):
    return lambda reply=PROSE, **options: transformers_scores(
        tokenizer, options, prompt, tokenizer.encode(reply), scores[0]
    )


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog
