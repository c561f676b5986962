import re

import pytest
import torch

from safedecode._hosts.tensors import adjust
from tests.penalties.support import started
from tests.support import ROOT, load_tokenizer, loss, read_rows

KEEP = [row for name in ("keep", "keep_more", "keep_own") for row in read_rows(ROOT / f"tests/cases/{name}.jsonl")]
HARSH = {"repetition_penalty": 5, "frequency_penalty": 9, "no_repeat_ngram_size": 2, "dry_multiplier": 3}


@pytest.mark.parametrize("case", KEEP, ids=lambda case: case["id"])
def test_what_has_to_repeat_is_kept(any_tokenizer, case):
    reply = re.sub("[⟦⟧]", "", case["reply"])
    marks = [
        (mark.start() - 2 * n, mark.end() - 2 * n - 2) for n, mark in enumerate(re.finditer("(?s)⟦.*?⟧", case["reply"]))
    ]
    encoded = any_tokenizer(reply, add_special_tokens=False, return_offsets_mapping=True)
    sequence, lowered = started(any_tokenizer, case["prompt"], **HARSH), {}
    for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
        if any(first <= start and end <= last for first, last in marks):
            lowered[start, reply[start:end]] = is_lowered(sequence.adjustment(), token, len(any_tokenizer))
        sequence.accept(token)
    assert lowered
    assert [place for place in lowered if lowered[place]] == []


def is_lowered(adjustment, token, width):
    if adjustment.is_only_penalty:
        return adjustment.penalty is not None and token in adjustment.penalty.tokens
    return bool(adjust(torch.ones(1, width), [adjustment])[0][0, token] < 1)


GARDEN = "A garden grew. "


@pytest.mark.parametrize(
    ("reply", "then"),
    [
        (GARDEN + "We like the", " garden"),
        (GARDEN + '{"text": "a quiet', " garden"),
        (GARDEN + "\n```python\nx = 1  # the", " garden"),
        (GARDEN + '\n```python\ndef f():\n    """Water the', " garden"),
        (GARDEN + "\n```js\n/* the", " garden"),
        (GARDEN + "\n```sql\nSELECT 1 -- the", " garden"),
        (GARDEN + "See [1] and {name}, or `x`, for the", " garden"),
        (GARDEN + "It costs $5 and the", " garden"),
        (GARDEN + "\n```\nx\n```\nSo the", " garden"),
        (GARDEN + "<b>The", " garden"),
        (GARDEN + "\n| a | the big old", " garden"),
    ],
)
def test_content_is_penalised_in_every_mode(any_tokenizer, reply, then):
    assert loss(any_tokenizer, reply, then) == 1


@pytest.mark.parametrize(
    ("role", "reply", "then", "prompt"),
    [
        ("special", "<|im_start|> a", "<|im_start|>", ""),
        ("syntax", "Well, well", ",", ""),
        ("syntax", "<a href=x> <a", " href", ""),
        ("stopword", "In the sun and", " the", ""),
        ("key", '{"big garden": 1, "small', " garden", ""),
        ("key", "- id: 1\n  garden: 2\n- id: 3\n ", " garden", ""),
        ("number", "In 7 or ", "7", ""),
        ("number", "We had three and", " three", ""),
        ("code", "```py\nx = garden +", " garden", ""),
        ("code", '```py\nx = "a garden" + "my', " garden", ""),
        ("code", "```diff\n+ # a garden\n+ # my", " garden", ""),
        ("code", '<tool_call>{"a": "a garden, my', " garden", ""),
        ("word_piece", "See example.org/garden or example.org/", "garden", ""),
        ("name", "We saw Paris, and", " Paris", "Tell me about Paris."),
        ("name", "Take metformin, since", " metformin", "Is metformin safe?"),
        ("name", "The road is a", " road", 'Replace "river" with "road".'),
        ("copy", "A garden. It says: we walk in the", " garden", "Quote this: we walk in the garden"),
        ("copy", 'A garden. {"place": "old', " garden", "It is an old garden"),
        ("copy", 'A garden. {"place": "caf\\u00e9', " garden", "It is a café garden"),
        ("copy", "Open config.yaml, then", " config", "What is in config.yaml?"),
        ("label", '["rose garden", "rose', " garden", ""),
        ("label", "Lyon, France\nNice, France\nLille,", " France", ""),
        ("label", "| a | rose garden |\n| b | rose", " garden", ""),
        ("working", "A garden has 3 + 4 = 7 beds, and each", " garden", ""),
    ],
)
def test_each_role_protects_only_while_it_is_listed(tokenizer, role, reply, then, prompt):
    assert loss(tokenizer, reply, then, prompt) == 0
    assert loss(tokenizer, reply, then, prompt, protect=[role]) == 0
    assert loss(tokenizer, reply, then, prompt, protect=[]) > 0


def test_a_common_word_of_the_prompt_is_penalised_in_prose(tokenizer):
    assert loss(tokenizer, "A garden is a", " garden", "Write about a garden.") == 1


def test_a_capital_makes_no_name_in_german():
    multilingual = load_tokenizer("multilingual")
    assert loss(multilingual, "Das Haus ist ein", " Haus", "Beschreibe mir ein Haus und die Stadt.") == 1


def test_a_long_value_is_no_label(tokenizer):
    sentence = "quiet old rose garden near river"
    assert loss(tokenizer, f'["{sentence}", "quiet old', " rose") == 1


def test_unsettled_text_is_not_counted_later(tokenizer):
    assert loss(tokenizer, "A stray ` garden garden\n\nNow the", " garden") == 0


def test_counts_start_afresh_after_reasoning(tokenizer):
    protect = ["special", "syntax", "stopword"]
    assert loss(tokenizer, "<think>A garden or a", " garden", protect=protect) == 1
    assert loss(tokenizer, "<think>A garden or a garden.</think>A garden, a", " garden", protect=protect) == 1


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n```python\nx =", False),
        ('<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[{"a', False),
        ("import os\n\n\ndef water(plants):\n    x =", False),
        ("Some words.\n\n" * 2000 + "```c\n" + "int a;\n\n" * 2000 + "int", False),
        ('<|im_start|>user\n```\nWhat is {"a<|im_end|>\n<|im_start|>assistant\n', True),
        ("[INST] ```python\nx = [/INST]", True),
        ("User: ```python\nx =\nAssistant:", True),
        ("```\nx\n```\n" * 2000 + "It is", True),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_the_starting_mode_comes_from_the_open_end_alone(tokenizer, prompt, expected):
    assert loss(tokenizer, " garden or", " garden", prompt, chat=False) == expected


def test_a_fixed_mode_never_switches(tokenizer):
    assert loss(tokenizer, "```\nx = garden +", " garden", mode="prose") == 1
    assert loss(tokenizer, "We like the garden and the", " garden", mode="code") == 0
    assert loss(tokenizer, '"a garden or a', " garden", mode="json") == 1


def test_modes_override_the_policy_for_strings_and_comments(tokenizer):
    options = {"frequency_penalty": 1.0, "modes": {"json": {"frequency_penalty": 0.25}, "code": {"exempt": ["garden"]}}}
    assert loss(tokenizer, GARDEN + "The", " garden", **options) == 1
    assert loss(tokenizer, GARDEN + '{"a": "the', " garden", **options) == 0.25
    assert loss(tokenizer, GARDEN + "\n```py\n# the", " garden", **options) == 0


def test_own_turns_count_when_asked_and_shelter_no_catchphrase(tokenizer):
    turns = [("user", "A garden?"), ("assistant", "What a splendiferous idea, my friend."), ("user", "More.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def lost(then, **options):
        return loss(
            tokenizer,
            "What a splendiferous idea, my" if then == " friend" else "A",
            then,
            prompt,
            chat=False,
            **options,
        )

    assert (lost(" friend"), lost(" garden")) == (0, 0)
    assert (lost(" friend", count_prompt="assistant"), lost(" garden", count_prompt="assistant")) == (1, 0)
    assert (lost(" friend", count_prompt=True), lost(" garden", count_prompt=True)) == (1, 1)
    assert lost(" splendiferous", policy="chat") > 0
    assert lost(" splendiferous", policy="creative") > 0
