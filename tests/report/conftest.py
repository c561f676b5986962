import pytest
import torch

from tests.support import tiny_llama


@pytest.fixture(scope="session")
def scripted(tokenizer):
    """Makes a model that follows each token of a text with the next (score 10), or else with " maybe" (9.5)."""
    model, following = tiny_llama(tokenizer), {}
    (runner_up,) = tokenizer.encode(" maybe")

    def score(module, arguments, keywords, output):
        output.logits = torch.zeros_like(output.logits)
        output.logits[:, -1, runner_up] = 9.5
        for row, token in enumerate(keywords["input_ids"][:, -1].tolist()):
            output.logits[row, -1, following.get(token, following[None])] = 10

    def script(text):
        tokens = tokenizer.encode(text)
        following.clear()
        following.update(zip([None, *tokens], tokens, strict=False))
        return model

    model.register_forward_hook(score, with_kwargs=True)
    return script
