"""Mends the seam of a prefill that ends at a closing quote.

A model writes `",` as one token. It has seen a lone `"` only where the object ends, so after a prompt that ends in
one, it drops its remaining keys. The prompt's text is as well spelt by the longer token, so the first token of the
reply takes the probability of both spellings:

    P(`,`) = P(`"`) × P(`,` after `"`)  +  P(`",`)
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from safedecode._base import Ids
from safedecode._reading import Reader
from safedecode._vocabulary import Vocabulary


class Seam(NamedTuple):
    last: int  # the prompt's last token
    joined: Ids  # the tokens that begin with its bytes
    rests: Ids  # for each of those, the first token of what it adds

    @classmethod
    def of(cls, vocabulary: Vocabulary, prompt: Sequence[int], reader: Reader) -> Self | None:
        """The seam of a prompt that ends at a closing quote of an open document, or else None.

        The reader stands at the prompt's end.
        """
        document = reader.open_document
        if document is None or document.state.in_string or len(prompt) < 2:
            return None
        if not vocabulary.piece(prompt[-1]).endswith(b'"'):
            return None
        joined, rests = vocabulary.table(_longer_tokens, prompt[-1])
        return cls(prompt[-1], joined, rests) if len(joined) else None

    def scores(self, before: NDArray[np.float32], after: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the log-probabilities of the reply's first token, given the logits on each side of `last`."""
        scores = before[self.last] + after - np.logaddexp.reduce(after)
        is_known = (self.joined < len(before)) & (self.rests < len(after))  # a model may be narrower than its tokenizer
        np.logaddexp.at(scores, self.rests[is_known], before[self.joined[is_known]])
        return np.asarray(scores - np.logaddexp.reduce(scores), np.float32)


def _longer_tokens(vocabulary: Vocabulary, last: int) -> tuple[Ids, Ids]:
    own = vocabulary.piece(last)
    joined = []
    rests = []
    for piece, token in vocabulary.ids.items():
        rest = piece[len(own) :] if piece.startswith(own) else b""
        heads = (rest[:size] for size in range(len(rest), 0, -1))
        if head := next(filter(vocabulary.ids.__contains__, heads), None):
            joined.append(token)
            rests.append(vocabulary.ids[head])
    return np.array(joined, np.int64), np.array(rests, np.int64)
