"""Drives a `Sequence` with no tensors, which is many times quicker than a processor."""

from harness.replay import chat_text
from safedecode import Policy
from safedecode._chat import Prompt
from safedecode._rules import Rules
from safedecode._sequence import Sequence, Task
from safedecode._vocabulary import Vocabulary
from tests.support import encode


def started(tokenizer, prompt="Go on.", **options):
    vocabulary = Vocabulary.of(tokenizer)
    prompt = Prompt(vocabulary, encode(tokenizer, chat_text(tokenizer, prompt)))
    return Sequence(Rules.of(Policy(**options), vocabulary), prompt, Task(eos_ids=frozenset([vocabulary.eos_id])))


def charges(sequence):
    """What each token would lose to the additive penalties."""
    penalty = sequence.adjustment().penalty
    losses = () if penalty is None else zip(penalty.tokens.tolist(), penalty.losses.tolist(), strict=True)
    return {token: min(loss, penalty.max_loss) for token, loss in losses}


def paying(tokenizer, reply, prompt="Go on.", **options):
    """The text of each token of the reply that pays, with what it pays."""
    sequence, paid = started(tokenizer, prompt, **options), []
    for token in encode(tokenizer, reply):
        if loss := charges(sequence).get(token):
            paid.append((Vocabulary.of(tokenizer).piece(token).decode(errors="replace").strip(), round(loss, 3)))
        sequence.accept(token)
    return paid
