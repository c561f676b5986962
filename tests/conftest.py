import contextlib

import pytest
from hypothesis import HealthCheck, settings

from tests.support import load_tokenizer, tiny_llama

# Test workers run side by side, and torch processes that each use every core slow one another.
with contextlib.suppress(ImportError):
    import torch

    torch.set_num_threads(1)

settings.register_profile("ci", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
# `make fuzz`: the same properties, unseeded and for some minutes.
settings.register_profile("fuzz", settings.get_profile("ci"), derandomize=False, max_examples=10_000)
settings.load_profile("ci")


@pytest.fixture
def flat_costs(monkeypatch):
    """Every pass costs the same, so that drafts do not go by the clock."""
    from safedecode._hosts.decoding.costs import PassCosts

    note_pass = PassCosts.note_pass
    monkeypatch.setattr(PassCosts, "note_pass", lambda costs, size, seconds: note_pass(costs, size, 1.0))


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer("smollm2")


@pytest.fixture(scope="session", params=["smollm2", "multilingual", "sentencepiece"])
def any_tokenizer(request):
    return load_tokenizer(request.param)


@pytest.fixture(scope="session")
def model(tokenizer):
    return tiny_llama(tokenizer)


@pytest.fixture(scope="session")
def write_gguf(tmp_path_factory):
    pytest.importorskip("llama_cpp", reason="needs the llama extra")
    from harness.tiny_gguf import write_tiny_gguf

    return lambda **kind: write_tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", **kind)
