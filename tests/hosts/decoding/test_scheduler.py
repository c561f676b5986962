"""Who runs when, where slots or cache are short."""

from dataclasses import replace

import pytest

from safedecode._api.answering import Batch
from tests.hosts.decoding.scripted import ScriptedModel


def steps_of(model, *requests, **options):
    """For each request of so many tokens of prompt and of reply: the passes that gave its first token and its last."""
    batch = Batch(model, ["Hi"] * len(requests), {"max_new_tokens": 500, "drafts": False, **options})
    steps = [[] for _ in requests]
    for at, (prompt_size, reply_size) in enumerate(requests):

        def note(*_, at=at):
            steps[at].append(len(model.passes))

        script = [*range(2000, 2000 + reply_size)]
        batch.jobs[at] = replace(batch.jobs[at], tokens=[1000 + at] * prompt_size, script=script, observer=note)
    batch.answer()
    return [(each[0], each[-1]) if each else None for each in steps]


def test_a_small_request_does_not_wait_behind_a_large_one_that_does_not_fit(tokenizer):
    running, large, small = steps_of(ScriptedModel(tokenizer, capacity=300), (100, 80), (250, 5), (10, 2))
    assert small == (1, 2)
    assert large[0] == running[1] + 1


def test_small_requests_do_not_keep_a_large_one_waiting(tokenizer):
    running, large, *small = steps_of(ScriptedModel(tokenizer, capacity=300), (100, 30), (280, 5), *[(20, 25)] * 12)
    assert large[0] == running[1] + 1
    assert sum(first < large[0] for first, _ in small) >= 3
    assert sum(last > large[1] for _, last in small) >= 3


def test_requests_get_slots_in_the_order_of_their_arrival(tokenizer):
    steps = steps_of(ScriptedModel(tokenizer, slots=2), *[(10, 3 + at % 4) for at in range(12)])
    firsts = [first for first, _ in steps]
    assert firsts == sorted(firsts)
    assert firsts[:3] == [1, 1, 4]


def test_replies_go_on_while_a_long_prompt_is_evaluated(tokenizer):
    long, short = steps_of(ScriptedModel(tokenizer), (3000, 1), (10, 4))
    assert (long, short) == ((6, 6), (1, 4))


@pytest.mark.parametrize("seconds", [0, 60])
def test_time_runs_out_in_the_queue_too(tokenizer, seconds):
    _, waiting = steps_of(ScriptedModel(tokenizer, slots=1), (10, 5), (10, 5), max_time=seconds)
    assert (waiting is None) == (seconds == 0)
