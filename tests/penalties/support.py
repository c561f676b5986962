"""Drives a `Sequence` with no tensors, which is many times quicker than a processor."""

from harness.replay import chat_text
from safedecode import Policy
from safedecode._chat import Prompt
from safedecode._core.sequence import Rules, Sequence, Task
from safedecode._vocabulary import Vocabulary
from tests.support import encode


def started(tokenizer, prompt="Go on.", **options):
    """`prompt` is a user's turn, or messages that alternate between user and assistant."""
    vocabulary = Vocabulary.of(tokenizer)
    turns = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    text = "".join(chat_text(tokenizer, turns[at]) + "".join(turns[at + 1 : at + 2]) for at in range(0, len(turns), 2))
    prompt = Prompt(vocabulary, encode(tokenizer, text))
    return Sequence(Rules.of(Policy(**options), vocabulary), prompt, Task(eos_ids=frozenset([vocabulary.eos_id])))


def losses_of(sequence):
    """What each token would lose to the additive penalties."""
    penalty = sequence.adjustment().penalty
    losses = () if penalty is None else zip(penalty.tokens.tolist(), penalty.losses.tolist(), strict=True)
    return {token: min(loss, penalty.max_loss) for token, loss in losses}


def penalised(tokenizer, reply, prompt="Go on.", **options):
    """The text of each token of the reply that is penalised, with its loss."""
    sequence, found = started(tokenizer, prompt, **options), []
    for token in encode(tokenizer, reply):
        if loss := losses_of(sequence).get(token):
            found.append((Vocabulary.of(tokenizer).piece(token).decode(errors="replace").strip(), round(loss, 3)))
        sequence.accept(token)
    return found
