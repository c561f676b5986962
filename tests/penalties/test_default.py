import pytest

from safedecode._policy.policy import PRESETS
from tests.penalties.support import penalised
from tests.support import read_rows, scores_after, shared_path, token

PHRASE = "We sat in the garden. Then we sat in the"


def lost(tokenizer, reply, prompt="Go on.", **options):
    return round(1 - scores_after(tokenizer, reply, prompt, **options)[token(tokenizer, " garden")].item(), 3)


def test_a_word_loses_a_little_however_often_it_comes_and_a_phrase_loses_more(tokenizer):
    assert lost(tokenizer, "A garden, my garden, her garden, your garden or our") == 1
    assert lost(tokenizer, PHRASE) == lost(tokenizer, PHRASE, policy="agent") == 2.9


@pytest.mark.parametrize(
    "reply",
    [
        "We sat in the garden. At 5 we sat in the",
        '{"text": "' + PHRASE,
        "```python\n# " + PHRASE,
        "| a | b |\n| c | " + PHRASE,
    ],
    ids=["step", "json", "comment", "table"],
)
def test_it_is_lighter_where_repeating_may_be_right_and_a_set_penalty_is_not(tokenizer, reply):
    assert lost(tokenizer, reply) == 0.25
    assert lost(tokenizer, reply, presence_penalty=1, dry_multiplier=1, dry_base=1) == 2


@pytest.mark.parametrize(("tokens", "expected"), [(None, 0.25), (5, 0.25), (4, 2.9), (0, 2.9)])
def test_the_lighter_penalty_after_a_number_lasts_as_many_tokens_as_its_option_says(tokenizer, tokens, expected):
    assert lost(tokenizer, "We sat in the garden. At 5 we sat in the", light_after_number=tokens) == expected


def test_a_term_of_the_prompt_is_not_penalised(tokenizer):
    reply = "A garden or my garden or her garden. " + PHRASE
    assert lost(tokenizer, reply, "One garden is wet, so which garden is dry?") == 0
    assert lost(tokenizer, reply, "Describe some garden.") == 2.9


def test_a_piece_of_writing_has_no_steps_and_no_terms(tokenizer):
    assert lost(tokenizer, "We sat in the garden. At 5 we sat in the", "Write a story.") == 2.9
    assert lost(tokenizer, "A garden or my garden. " + PHRASE, "One garden is wet. Write that garden a poem.") == 2.9


def test_it_is_light_in_working_that_is_not_protected(tokenizer):
    assert lost(tokenizer, "<think>" + PHRASE) == 0
    assert lost(tokenizer, "<think>" + PHRASE, protect=["special", "syntax", "stopword"]) == 0.25


def test_a_penalty_that_is_set_replaces_it_whole_and_a_limit_only_adjusts_it(tokenizer):
    assert lost(tokenizer, PHRASE, presence_penalty=0) == lost(tokenizer, PHRASE, policy="faithful") == 0
    assert lost(tokenizer, PHRASE, frequency_penalty=7) == 7
    assert lost(tokenizer, PHRASE, dry_multiplier=4) == 4 * 1.75
    assert lost(tokenizer, PHRASE, max_penalty=1.5) == 1.5
    assert lost(tokenizer, PHRASE, window=3) == 0


def test_no_token_of_a_long_loop_free_reply_loses_more_than_three(tokenizer):
    rows = [row for row in read_rows(shared_path("data/honest.jsonl")) if row["pick"] == "repetitive"][::25]
    assert 2 < max(loss for row in rows for _, loss in penalised(tokenizer, row["reply"], row["prompt"])) <= 3


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_grows_without_bound(tokenizer, preset):
    assert lost(tokenizer, "We sat in the garden. " * 60 + "We sat in the", policy=preset, loop_guard=False) <= 5
