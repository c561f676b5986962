import math
import random
import re

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from safedecode import PolicyError, SafeLogitsProcessor
from tests.support import encode, loss, scores_after, token

PLAIN = {"protect": (), "count_prompt": True, "loop_guard": False}


def plain(tokenizer, row, scores, **options):
    return SafeLogitsProcessor(tokenizer, **PLAIN, **options)(torch.tensor([row]), torch.tensor([scores]))[0].tolist()


def test_textbook_arithmetic(tokenizer):
    assert plain(tokenizer, [0], [1.8, 1.2, 0.4, 0.2], repetition_penalty=2) == pytest.approx([0.9, 1.2, 0.4, 0.2])
    assert plain(tokenizer, [0], [-1.0, 1.0], repetition_penalty=2) == [-2.0, 1.0]
    assert plain(tokenizer, [0, 0, 0], [2.0, 2.0], frequency_penalty=0.5, presence_penalty=0.3) == pytest.approx(
        [0.2, 2]
    )
    assert plain(tokenizer, [0, 0], [4.0, 4.0], repetition_penalty=2, frequency_penalty=0.5) == [1.0, 4.0]
    assert plain(tokenizer, [0], [1.0, 1.0], repetition_penalty=0.5, presence_penalty=-1) == [3.0, 1.0]
    halves = plain(tokenizer, [0], [0.0, 0.0], repetition_penalty=3, repetition_form="logprob")
    assert halves == pytest.approx([2 * math.log(0.5), 0])


@pytest.mark.parametrize(
    "options", [{"frequency_penalty": 0.5}, {"repetition_penalty": 1.5, "repetition_form": "logprob"}]
)
def test_a_constant_added_to_all_logits_changes_nothing(tokenizer, options):
    scores = torch.randn(1, len(tokenizer), generator=torch.Generator().manual_seed(0))
    low, high = (scores_after(tokenizer, "A garden, a boat, a", scores=scores + shift, **options) for shift in (-7, 9))
    assert not torch.equal(low, scores[0] - 7)
    assert torch.allclose(low.log_softmax(0), high.log_softmax(0), atol=1e-5)


@pytest.mark.parametrize("form", ["logit", "logprob"])
@pytest.mark.parametrize("strength", [0.5, 2])
def test_minus_infinity_stays(tokenizer, form, strength):
    options = {"repetition_penalty": strength, "repetition_form": form, "exempt": {0: 0.5}, "logit_bias": {1: 3}}
    assert plain(tokenizer, [0, 1], [-math.inf, -math.inf, 1.0], **options) == [-math.inf, -math.inf, 1.0]


def random_rows(tokenizer, seed):
    rng = random.Random(seed)
    pool = [*rng.sample(range(20, len(tokenizer)), 6), *encode(tokenizer, "</think>\n```")]
    prompt = tokenizer.convert_tokens_to_ids(["<|im_start|>", "user", "<|im_end|>"])
    return torch.tensor([prompt + rng.choices(pool, k=80) for _ in range(3)])


@pytest.mark.parametrize(
    ("options", "theirs"),
    [({"repetition_penalty": 1.3}, RepetitionPenaltyLogitsProcessor(1.3))]
    + [({"repetition_penalty": 1, "no_repeat_ngram_size": n}, NoRepeatNGramLogitsProcessor(n)) for n in (1, 2, 3, 4)],
)
def test_with_nothing_protected_it_equals_transformers(tokenizer, options, theirs):
    rows, ours = random_rows(tokenizer, 0), SafeLogitsProcessor(tokenizer, **PLAIN, **options)
    for length in range(10, rows.shape[1]):
        scores = torch.randn(3, len(tokenizer))
        assert torch.equal(ours(rows[:, :length], scores), theirs(rows[:, :length], scores))


@pytest.mark.parametrize("window", [None, 9])
def test_dry_follows_its_formula(tokenizer, window):
    row = random.Random(1).choices([100, 101, 102], k=60)
    options = {
        "repetition_penalty": 1,
        "dry_multiplier": 0.8,
        "dry_base": 1.5,
        "dry_allowed_length": 2,
        "window": window,
    }
    ours = SafeLogitsProcessor(tokenizer, **PLAIN, **options)
    for length in range(1, len(row)):
        seen, expected = row[:length][-(window or length) :], torch.zeros(103)
        for at in range(1, len(seen)):
            repeat = max(n for n in range(at + 1) if seen[at - n : at] == seen[len(seen) - n :])
            if repeat >= 2:
                expected[seen[at]] = min(expected[seen[at]], -0.8 * 1.5 ** (repeat - 2))
        assert torch.allclose(ours(torch.tensor([row[:length]]), torch.zeros(1, 103))[0], expected)


def test_phrase_penalties_land_on_content_only(tokenizer):
    reply = "We sat in the quiet garden. We sat in the quiet"
    assert loss(tokenizer, reply, " garden", repetition_penalty=1, no_repeat_ngram_size=3) == math.inf
    assert loss(tokenizer, reply, " garden", repetition_penalty=1, no_repeat_ngram_size=3, window=6) == 0
    assert loss(tokenizer, reply, " garden", repetition_penalty=1, dry_multiplier=1, dry_base=2) == 4
    assert loss(tokenizer, reply[:-10], " the", repetition_penalty=1, no_repeat_ngram_size=3, dry_multiplier=1) == 0


def test_a_ban_never_empties_a_row(tokenizer):
    scores = [1.0, -math.inf, 2.0]
    assert plain(tokenizer, [0, 2], scores, repetition_penalty=1, no_repeat_ngram_size=1) == scores
    assert plain(tokenizer, [1], scores, repetition_penalty=1, logit_bias={0: -math.inf, 2: -math.inf}) == scores


def test_only_occurrences_in_the_window_count(tokenizer):
    reply = "A garden and a garden and a"
    assert [loss(tokenizer, reply, " garden", window=size) for size in (2, 3, 5, 6)] == [0, 1, 1, 2]
    assert loss(tokenizer, reply, " garden", window=2, presence_penalty=1) == 0


def test_pads_never_count(tokenizer):
    pad = tokenizer.pad_token_id
    processor = SafeLogitsProcessor(tokenizer, **PLAIN, presence_penalty=1)
    processor(torch.tensor([[pad, pad, 100]]), torch.zeros(1, 200))
    scores = processor(torch.tensor([[pad, pad, 100, pad]]), torch.zeros(1, 200))[0]
    assert (scores[pad], scores[100]) == (0, -1)


def test_exempt_by_id_word_pattern_and_weight(any_tokenizer):
    reply, garden = "A garden, a Garden, a boat and a", token(any_tokenizer, " garden")
    for entry in (garden, "garden", "GARDEN", " garden", re.compile("^gard")):
        assert loss(any_tokenizer, reply, " garden", exempt=[entry]) == 0
        assert loss(any_tokenizer, reply, " boat", exempt=[entry]) == 1
    assert loss(any_tokenizer, reply, " Garden", exempt=["garden"]) == 0
    assert loss(any_tokenizer, reply, " garden", exempt={"garden": 0.75}) == 0.25
    assert loss(any_tokenizer, reply, " garden", exempt={"garden": 0.5}, repetition_penalty=2) == 0.25


def test_an_exempt_phrase_protects_its_later_words_only_in_the_phrase(any_tokenizer):
    reply = "A garden is not a rose garden, or a"
    assert loss(any_tokenizer, reply, " rose", exempt=["rose garden"]) == 0
    assert loss(any_tokenizer, reply + " rose", " garden", exempt=["rose garden"]) == 0
    assert loss(any_tokenizer, reply, " garden", exempt=["rose garden"]) == 1


def test_penalize_overrides_protect_but_not_exempt(tokenizer):
    reply = "It is very good, and very"
    for entry in ("very", token(tokenizer, " very"), re.compile("very")):
        assert loss(tokenizer, reply, " very", penalize=[entry]) == 2
    assert loss(tokenizer, reply, " very", penalize=["very"], exempt=["very"]) == 0
    assert loss(tokenizer, "Out of the sun, in the shade of", " the", penalize=["of the"]) == 1
    assert loss(tokenizer, "Out of the sun, in", " the", penalize=["of the"]) == 0


def test_logit_bias(tokenizer):
    assert loss(tokenizer, "", " the", logit_bias={token(tokenizer, " the"): 2}) == -2
    assert loss(tokenizer, "A garden", " garden", logit_bias={"garden": 3}) == 1 - 3
    raised = (scores_after(tokenizer, "", logit_bias={"garden": 1}) != 1).nonzero()
    assert {text.strip().lower() for text in tokenizer.batch_decode(raised)} == {"garden"}
    assert loss(tokenizer, "", "The", logit_bias={"the": -math.inf}) == math.inf
    banned = {"rose garden": -math.inf}
    assert [loss(tokenizer, reply, " garden", logit_bias=banned) for reply in ("A rose", "A tea")] == [math.inf, 0]
    assert loss(tokenizer, "A", " rose", logit_bias=banned) == 0


@pytest.mark.parametrize("option", ["exempt", "penalize"])
@pytest.mark.parametrize(
    ("entry", "message"),
    [(re.compile("no such token"), "no such token"), (10**6, "from 0 to 49151, got 1000000"), ("\x04", r"\\x04")],
)
def test_an_entry_that_matches_no_token_is_named(tokenizer, option, entry, message):
    with pytest.raises(PolicyError, match=f"{option}.*{message}"):
        SafeLogitsProcessor(tokenizer, **{option: [entry]})


def test_no_call_depends_on_an_earlier_one(tokenizer):
    biases = [("apple", -5), (" Apple", 3)]
    assert [loss(tokenizer, "", " Apple", logit_bias=dict(order)) for order in (biases, biases[::-1])] == [-3, 5]


def test_a_count_fades_by_half_in_a_half_life(tokenizer):
    def lost(reply, **options):
        return loss(tokenizer, reply, " garden", half_life=4, **options)

    later = " garden and then to the"
    assert lost("A garden garden") == pytest.approx(1 + 0.5**0.25)
    assert lost("A" + later) == pytest.approx(0.5)
    assert lost("A" + later * 2) == pytest.approx(0.5 + 0.5**2.25)
    assert lost("A" + later * 2, window=6) == pytest.approx(0.5)
    assert lost("A" + later, presence_penalty=3) == pytest.approx(1.5)
    assert lost("A" + later, repetition_penalty=2) == pytest.approx(0.25)
    assert lost("A garden garden", presence_penalty=3) == pytest.approx(3)


def test_max_penalty_bounds_the_sum_of_the_penalties_and_nothing_else(tokenizer):
    reply = "We sat in the quiet garden. " * 2 + "We sat in the quiet"
    every = {"repetition_penalty": 2, "frequency_penalty": 1, "presence_penalty": 1, "dry_multiplier": 1, "dry_base": 2}
    assert loss(tokenizer, reply, " garden", **every) > 100
    assert loss(tokenizer, reply, " garden", **every, max_penalty=4) == 4
    assert loss(tokenizer, reply, " garden", frequency_penalty=1, max_penalty=4) == 2
    assert loss(tokenizer, reply, " garden", **every, max_penalty=4, logit_bias={"garden": -1}) == 5
    assert loss(tokenizer, reply, " garden", **every, max_penalty=4, no_repeat_ngram_size=2) == math.inf
