from benchmarks import structure
from tests.support import shared_path


def test_real_answers_keep_their_structure_and_their_repeats_are_penalised(tokenizer):
    shares = structure.lowered_shares(tokenizer, shared_path("."), every=3, protect=structure.ALL_BUT_WORKING)
    assert shares["structure"][0] <= 0.001 * shares["structure"][1]
    assert shares["repeat"][0] >= 0.85 * shares["repeat"][1]
