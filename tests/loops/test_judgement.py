"""What is a loop, and what is not."""

import json
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.guarding import Guarded
from harness.loop_cases import CHORUS, HONEST, LOOPING, STORY, answers_to, lists_of, numbered
from harness.replay import chat_text
from harness.working import WORKING
from safedecode._loops import find_loops
from tests.support import ROOT, encode, read_rows, scores_after, shared_path, token

SENTENCE = " The boats rocked on the grey water."


def first_push(tokenizer, reply, prompt="Go on.", **options):
    return next(Guarded(tokenizer, prompt, **options).lowered(encode(tokenizer, reply)), None)


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_passes(tokenizer, name):
    prompt, reply = HONEST[name]
    assert first_push(tokenizer, reply, prompt) is None


@pytest.mark.parametrize("name", WORKING)
def test_long_working_passes(tokenizer, name):
    prompt, reply = WORKING[name]
    assert first_push(tokenizer, reply, prompt) is None


def test_moves_that_go_round_are_a_loop():
    moves = WORKING["hanoi"][1].splitlines(keepends=True)
    assert find_loops("".join(moves[:20] + moves[20:31] * 12))
    assert find_loops("".join(random.Random(0).choices(moves[:7], k=127)))
    assert find_loops("".join(f"00:{at:02}:10 --> 00:{at:02}:50\nThank you so much.\n" for at in range(60)))


@pytest.mark.parametrize(
    ("prompt", "turn"),
    [
        ("Plan my next 40 weeks.", "In week # you should rest well, drink water and go for a gentle walk.\n"),
        ("40주 계획을 세워 주세요.", "#주: 충분히 쉬고 물을 많이 마시며 가벼운 산책을 꾸준히 하는 것이 좋습니다.\n"),
    ],
)
def test_a_number_in_the_prompt_accounts_for_what_it_counts(prompt, turn):
    assert find_loops(numbered(turn, 40), prompt) == []
    assert find_loops(numbered(turn, 60), prompt)
    assert find_loops(numbered(turn, 40), "Plan something for 40 people.")


def test_a_fair_copy_of_long_code_passes_and_so_does_the_text_after_it():
    code = "```python\n" + Path(textwrap.__file__).read_text()[:7000] + "\n```\n\n"
    assert find_loops(f"Here is the code:\n\n{code}Here is the code in full:\n\n{code}That is the code in full. ") == []


@pytest.mark.parametrize("layout", lists_of(1))
@pytest.mark.parametrize("form", answers_to(1))
def test_one_answer_for_each_item_passes(layout, form):
    count = 200 if layout == "numbered" else 60
    assert find_loops(answers_to(count)[form], lists_of(count)[layout]) == []


@pytest.mark.parametrize("form", ["array", "equal rows", "numbered rows"])
def test_a_schema_accounts_for_its_min_items(tokenizer, form):
    reply, array = answers_to(200)[form], {"type": "array", "minItems": 200}
    assert first_push(tokenizer, reply, json_schema={"$defs": {"rows": array}, "$ref": "#/$defs/rows"}) is None
    assert first_push(tokenizer, reply, json_schema={"type": "array"}) is not None


@pytest.mark.parametrize("name", LOOPING)
def test_a_loop_is_pushed_in_time(any_tokenizer, name):
    prompt, reply, most_tokens = LOOPING[name]
    assert first_push(any_tokenizer, reply, prompt) < most_tokens


def test_nine_in_ten_of_the_reported_loops_are_noticed(tokenizer):
    cases = read_rows(ROOT / "tests/cases/notice.jsonl")
    missed = [case["id"] for case in cases if first_push(tokenizer, case["reply"], case["prompt"]) is None]
    assert len(missed) <= len(cases) / 10, missed


@pytest.mark.parametrize("name", ["keep", "keep_more"])
def test_nothing_that_must_be_kept_is_pushed(any_tokenizer, name):
    for case in read_rows(shared_path(f"cases/{name}.jsonl")):
        assert first_push(any_tokenizer, re.sub("[⟦⟧]", "", case["reply"]), case["prompt"]) is None, case["id"]


def test_real_replies_that_were_graded_right_pass():
    rows = [row for row in read_rows(shared_path("data/honest.jsonl")) if row.get("graded_right")]
    assert len(rows) > 20
    assert [row["id"] for row in rows if find_loops(row["reply"], row["prompt"])] == []


def test_tokenisation_does_not_hide_a_loop(tokenizer):
    ways = [encode(tokenizer, " garden"), encode(tokenizer, " gar") + encode(tokenizer, "den")]
    reply = [token for way in random.Random(0).choices(ways, k=60) for token in way]
    assert list(Guarded(tokenizer).lowered(reply))


def test_patience_exemptions_and_the_switch(tokenizer):
    reply = " Hare Krishna," * 60
    assert first_push(tokenizer, reply, loop_patience=0.5) < first_push(tokenizer, reply)
    assert first_push(tokenizer, reply, loop_patience=4) is None
    assert first_push(tokenizer, reply * 5, exempt=["hare krishna"]) is None
    assert first_push(tokenizer, reply, exempt=["Krishna"])
    assert first_push(tokenizer, reply, modes={"prose": {"loop_guard": False}}) is None


def test_the_models_own_turns_account_for_nothing_and_a_prefilled_loop_counts(tokenizer):
    loop = " I am so sorry." * 20
    opening = chat_text(tokenizer, "Stop.")
    turns = f"{opening}{loop}<|im_end|>\n{opening}"
    for reply, prompt in ((loop, turns), ("", turns + loop)):
        assert scores_after(tokenizer, reply, prompt, chat=False, repetition_penalty=1)[token(tokenizer, " I")] < 0


def test_find_loops_gives_each_loop_from_its_first_needless_copy():
    first, second = "Größe 🙂." + SENTENCE, "\n" + STORY + '\n\n["海", "船"'
    text = first + SENTENCE * 9 + second + ', "船"' * 200
    prose, data = find_loops(text)
    assert (prose.mode, prose.start) == ("prose", len(first))
    assert 0 <= text.index(second) - prose.end < len(SENTENCE)
    assert (data.mode, data.start, data.end) == ("json", text.index(second) + len(second), len(text))


def test_find_loops_heeds_the_prompt_and_checks_its_input():
    text = numbered("#. positive\n", 400)
    assert find_loops(text)
    assert find_loops(text, lists_of(400)["numbered"]) == find_loops("") == find_loops(CHORUS + "\ud800") == []
    with pytest.raises(TypeError, match="a str as its prompt, got list"):
        find_loops(text, [{"role": "user", "content": "Go on."}])


def test_find_loops_needs_no_torch():
    program = f"import sys, safedecode; print(len(safedecode.find_loops({json.dumps(SENTENCE * 9)})), *sys.modules)"
    found, *modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert found == "1"
    assert not {"torch", "transformers", "tokenizers"} & set(modules)
