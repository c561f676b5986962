import pytest
import torch

from tests.support import load_tokenizer, tiny_llama

# Test workers run side by side, and torch processes that each use every core slow one another.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return load_tokenizer("smollm2")


@pytest.fixture(scope="session", params=["smollm2", "qwen", "mistral"])
def any_tokenizer(request):
    return load_tokenizer(request.param)


@pytest.fixture(scope="session")
def model(tokenizer):
    return tiny_llama(tokenizer)
