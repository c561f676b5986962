"""A prefill that ends at a closing quote goes on as the model's own text would."""

import numpy as np
import pytest

from safedecode._reading import Reader
from safedecode._schema import Seam
from safedecode._vocabulary import Vocabulary


def seam_after(tokenizer, text):
    vocabulary = Vocabulary.of(tokenizer)
    reader = Reader()
    reader.feed(text.encode())
    return Seam.of(vocabulary, vocabulary.encode(text), reader)


def test_the_first_token_has_the_probability_of_both_spellings(any_tokenizer):
    ids = Vocabulary.of(any_tokenizer).ids

    def logits(chances):
        scores = np.full(len(any_tokenizer), -np.inf, np.float32)
        scores[[ids[piece] for piece in chances]] = np.log(list(chances.values())) + 3
        return scores

    seam = seam_after(any_tokenizer, '{"city": "Oslo"')
    chances = np.exp(seam.scores(logits({b'",': 0.6, b'"': 0.2, b"s": 0.2}), logits({b"}": 0.9, b",": 0.1})))
    assert chances[ids[b","]] == pytest.approx((0.6 + 0.2 * 0.1) / 0.8)
    assert chances[ids[b"}"]] == pytest.approx(0.2 * 0.9 / 0.8)


@pytest.mark.parametrize("text", ['{"city": "', '{"city": "Oslo",', '{"city": "Oslo"}', 'He said "Oslo"'])
def test_other_prompts_have_none(tokenizer, text):
    assert seam_after(tokenizer, text) is None
