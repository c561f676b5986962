"""Makes a `Decoding` of each of a call's jobs."""

from collections.abc import Callable

from safedecode._chat import Prompt
from safedecode._core import Job, Rules, Sequence, Task
from safedecode._core.host import check_prompt_length
from safedecode._policy import merge
from safedecode._schema import WorkLimit
from safedecode._vocabulary import Vocabulary
from .decoding import Decoding
from .drafts import Drafter, Habits
from .engine import Sampler
from .settings import LoopSettings, Sampling, seed_of_row


def start_decodings(
    jobs: list[Job],
    vocabulary: Vocabulary,
    settings: LoopSettings,
    new_sampler: Callable[[Sampling, int | None], Sampler],
    habits: Habits | None,
) -> list[Decoding]:
    """With no `habits` to go by, they draft nothing."""
    decodings = []
    for row, job in enumerate(jobs):
        check_prompt_length(len(job.tokens), settings.context_length)
        with WorkLimit(job.step_work):
            start = job.start or _first_sequence(job, vocabulary, settings)
        sampler = None
        if settings.sampling:
            sampler = new_sampler(settings.sampling, seed_of_row(settings.run.seed, row))
        drafter = None
        if habits and settings.drafts:
            drafter = Drafter(start, job.tokens, habits)
        decodings.append(Decoding(job, start, settings, sampler, drafter))
    return decodings


def _first_sequence(job: Job, vocabulary: Vocabulary, settings: LoopSettings) -> Sequence:
    budget = settings.max_new_tokens
    if settings.context_length:  # the context's end is a budget too
        budget = min(budget, settings.context_length - len(job.tokens))
    rules = Rules.of(merge(settings.policy, job.request.policy), vocabulary)
    ending = Task(
        eos_ids=settings.eos_ids,
        budget=budget,
        min_tokens=settings.min_new_tokens,
        stop=settings.run.stop,
        rewinds=rules.rewinds and not job.stream,
    )
    (task,) = job.request.tasks(ending)
    return Sequence(rules, Prompt(vocabulary, job.tokens), task)
