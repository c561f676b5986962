import pickle
import random
import tracemalloc

import pytest

from tests.penalties.support import losses_of, started
from tests.support import encode

TEXT = 'The old boat left the quiet bay, and the old gull left. It is {"a": "old bay"} die Stadt und die Bay\n- boat\n'
OPTIONS = [
    {},
    {"frequency_penalty": 1.0, "dry_multiplier": 1.0, "window": 40},
    {"frequency_penalty": 1.0, "half_life": 9.0, "exempt": {"old boat": 0.5}},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_forks_that_share_tables_penalise_as_a_replay_does(tokenizer, options):
    rng, pool = random.Random(0), encode(tokenizer, TEXT) * 4 + list(range(1000, 1200))
    rows = [([], started(tokenizer, loop_guard=False, **options))]
    for _ in range(260):
        rows = [(tokens.copy(), sequence.fork()) for tokens, sequence in rng.choices(rows, k=2)] + rows[:1]
        for tokens, sequence in rows:
            tokens.append(rng.choice(pool))
            sequence.accept(tokens[-1])
            losses_of(sequence)
    for tokens, sequence in rows:
        replay = started(tokenizer, loop_guard=False, **options)
        for token in tokens:
            replay.accept(token)
        for token in encode(tokenizer, TEXT):
            assert losses_of(sequence) == pytest.approx(losses_of(replay))
            sequence.accept(token)
            replay.accept(token)


def test_what_is_penalised_is_what_each_role_says(tokenizer):
    """The penalty is cached and goes by arrays; the role is worked out afresh."""
    sequence, rng = started(tokenizer, "The old boat left the bay.", frequency_penalty=1.0), random.Random(1)
    words = encode(tokenizer, TEXT)
    for token in words * 2 + rng.choices(words, k=300):
        counted = {each: sequence.penalties.count(each) for each in words if sequence.role(each) == "content"}
        assert losses_of(sequence) == {each: count for each, count in counted.items() if count}
        sequence.accept(token)


def test_a_fork_does_not_grow_with_the_reply_and_pickles(tokenizer):
    sequence, sizes = started(tokenizer, loop_guard=False), []
    for tokens in (range(1000, 1400), range(2000, 8000)):
        for token in tokens:
            sequence.accept(token)
        tracemalloc.start()
        twin = sequence.penalties.fork()
        sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] < 1.5 * sizes[0]
    assert pickle.loads(pickle.dumps(twin)).count(2000) == twin.count(2000)
