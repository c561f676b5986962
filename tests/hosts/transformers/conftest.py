import pytest

from safedecode._vocabulary import Vocabulary


@pytest.fixture
def forwards(model):
    """The number of rows in each forward pass."""
    sizes = []
    with model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output.logits))):
        yield sizes


@pytest.fixture
def writes(tokenizer):
    """A processor that makes any model write `reply` and end, whatever its prompt."""
    vocabulary = Vocabulary.of(tokenizer)

    def processor_for(reply):
        tokens, width = [*vocabulary.spell(reply), tokenizer.eos_token_id], []

        def write(ids, scores):
            width.append(ids.shape[1])
            scores = scores.clone()
            scores[:, tokens[min(ids.shape[1] - width[0], len(tokens) - 1)]] += 100
            return scores

        write.stateless = True
        return [write]

    return processor_for
