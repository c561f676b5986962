"""What the guard's tests share."""

from safedecode import Policy
from safedecode._chat import Prompt
from safedecode._core.sequence import Rules, Sequence, Task

SENTENCE = " The boats rocked on the grey water."
CLICK = "#. Click the button.\n"
_GO_ON = "<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n"


def start(vocabulary, prompt=_GO_ON, **task):
    """A reply with the guard alone, before its first token."""
    rules = Rules.of(Policy(repetition_penalty=1), vocabulary)
    return Sequence(
        rules, Prompt(vocabulary, vocabulary.encode(prompt)), Task(eos_ids=frozenset([vocabulary.eos_id]), **task)
    )
