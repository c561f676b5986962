"""The model's own log-probabilities of a prompt's tokens, which evaluations of multiple choice compare."""

from collections.abc import Callable

from safedecode._base import SafeDecodeError
from safedecode._chat import Prompt
from safedecode._core import DecodeOptions, Host, Job, Logprob, Rules, Sequence, Task, request_of
from safedecode._policy import Policy
from safedecode._vocabulary import Vocabulary


def score_prompts(
    host: Host, prompts: list[list[int]], top_count: int, after_token: Callable[[], None] | None
) -> list[list[Logprob]]:
    """Scores all but the first token of each prompt, by having the model write them as a reply to that one."""
    vocabulary = Vocabulary.of(host.tokenizer)
    rules = Rules.of(Policy(repetition_penalty=1.0, loop_guard=False), vocabulary)
    jobs = []
    for first, *rest in prompts:
        # No token ends it, since a prompt may hold several documents or turns.
        start = Sequence(rules, Prompt(vocabulary, [first]), Task(eos_ids=frozenset(), budget=len(rest)))
        jobs.append(Job([first], request_of({}), script=rest, start=start))
    options = DecodeOptions(max_new_tokens=max(map(len, prompts)), logprobs=True, top_logprobs=top_count)
    scores = [reply.logprobs or [] for reply in host.decode(jobs, options, after_token)]
    if any(len(own) != len(prompt) - 1 for own, prompt in zip(scores, prompts, strict=True)):
        raise SafeDecodeError("echo with logprobs cannot be honoured with this model, which did not score every token")
    return scores
