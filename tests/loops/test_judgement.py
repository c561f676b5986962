"""What is a loop, and what is not."""

import json
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.calling import with_template
from harness.guarding import Guarded
from harness.loop_cases import CHORUS, HONEST, LOOPING, STORY, answers_to, call, lists_of, numbered
from harness.replay import chat_text
from harness.working import WORKING
from safedecode import PolicyError
from safedecode._chat import ChatFormat
from safedecode._loops import find_loops
from safedecode._schema import Schema
from safedecode._vocabulary import Vocabulary
from tests.loops.support import CLICK, SENTENCE, start
from tests.support import ROOT, encode, read_rows, scores_after, shared_path, token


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
    assert find_loops("".join(random.Random(0).choices(moves[:7], k=400)))


def test_near_duplicates_have_one_long_limit_which_patience_scales(tokenizer):
    lines = numbered(CLICK, 599)
    assert find_loops(numbered(CLICK, 250)) == []
    assert [(lines[: span.start], span.end) for span in find_loops(lines)] == [(numbered(CLICK, 1), len(lines))]
    assert first_push(tokenizer, lines, loop_patience=0.5) / first_push(tokenizer, lines) == pytest.approx(0.5, 0.1)


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Why is this GPU 1000 times faster than a CPU?", "It has many more cores than a CPU does. " * 150),
        ("Why is this GPU 1000 times faster than a CPU?", "This GPU 1000 times faster than a CPU. " * 150),
        ("Warum ist diese GPU 1000 Mal schneller?", "Sie hat viel mehr Kerne als eine CPU. " * 150),
        ("为什么要练习1000次？", "因为熟能生巧，练习越多就越熟练。" * 150),
        ("How do I install Office 2019 on my laptop?", numbered(CLICK, 599)),
        ("How do I install it on 900 laptops?", numbered(CLICK, 599)),
        ("Tag our 5000 articles.", json.dumps(["news"] * 400)),
    ],
)
def test_a_bare_number_raises_a_limit_by_a_capped_factor(tokenizer, prompt, reply):
    assert first_push(tokenizer, reply, prompt) < 4.5 * first_push(tokenizer, reply)


@pytest.mark.parametrize("prompt", ["Convert it to decimal.", "Sometimes I need help.", "It came out in 2019."])
def test_what_only_looks_like_a_count_raises_no_limit(tokenizer, prompt):
    reply = json.dumps(["news"] * 200)
    assert first_push(tokenizer, reply, prompt) == first_push(tokenizer, reply)


TOOL_TEMPLATES = {
    "in the system turn": (
        "<|im_start|>system\nYour functions are:\n<tools>{% for t in tools or [] %}\n{{ t | tojson }}{% endfor %}"
        "\n</tools>\n\nFor each function call, return a json object.<|im_end|>\n<|im_start|>user\n"
    ),
    "in the user's turn": (
        "<|im_start|>user\nFor each call, use one of these functions.\n\n"
        "{% for t in tools or [] %}{{ t | tojson(indent=4) }}{{ '\n\n' }}{% endfor %}"
    ),
}


@pytest.mark.parametrize("template", TOOL_TEMPLATES)
def test_a_templates_text_and_its_tools_account_for_nothing(tokenizer, template):
    turns = "{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>\n<|im_start|>assistant\n"
    vocabulary = with_template(Vocabulary.of(tokenizer), TOOL_TEMPLATES[template] + turns, controls=True)
    fields = {f"field_{n}": {"type": "string", "description": "One for each of up to 500 items."} for n in range(40)}
    tools = [{"type": "function", "function": {"name": name, "parameters": {"properties": fields}}} for name in "ab"]
    reply = vocabulary.encode(call("a", tags=["news"] * 192))

    def first_push_after(request, tools):
        text = ChatFormat.of(vocabulary).render([{"role": "user", "content": request}], tools)
        sequence = start(vocabulary, text)
        return next((at for at, each in enumerate(reply) if sequence.accept(each) or sequence.is_pushed), None)

    assert first_push_after("Tag my article.", tools) == first_push_after("Tag my article.", None) < len(reply) / 2
    assert first_push_after(lists_of(192)["numbered"], tools) is None


@pytest.mark.parametrize("count", [8, 80])
@pytest.mark.parametrize(("before", "after"), [("200", "201"), ("client.get", "session.fetch"), ("    ", "\t")])
def test_text_in_the_prompt_may_be_edited(tokenizer, count, before, after):
    old = numbered(
        'def test_page_#(client):\n    reply = client.get("/")\n    assert reply.status_code == 200\n\n', count
    )
    reply = call("edit", old=old, new=old.replace(before, after))
    assert first_push(tokenizer, reply, f"Mend these tests:\n```python\n{old}```") is None
    assert first_push(tokenizer, call("edit", old=old * 8), f"Mend these tests:\n```python\n{old}```") is not None


@pytest.mark.parametrize("gap", ["\n", "\n\n", " "])
@pytest.mark.parametrize(
    ("source", "translation"),
    [
        ("Der Regen fällt auf unser Dach,\nich liege bis zum Morgen wach.", CHORUS[:61]),
        ("雨落在屋顶上，我一夜未眠。", "Дождь стучит по нашей крыше,\nя не сплю до самого утра."),
    ],
)
def test_a_source_that_repeats_may_be_translated(source, translation, gap):
    prompt = "Translate:\n\n" + (source + gap) * 6
    assert find_loops((translation + gap) * 6, prompt) == []
    assert find_loops((translation + gap) * 6, "Translate:\n\n" + source)
    assert find_loops((translation + gap) * 20, prompt)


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
    vocabulary = Vocabulary.of(tokenizer)

    def loops_under(array):
        schema = Schema.parse({"$defs": {"rows": array}, "$ref": "#/$defs/rows"})
        sequence = start(vocabulary, schema=schema, masks=False)
        for each in vocabulary.encode(answers_to(300)[form]):
            sequence.accept(each)
        return sequence.loop_number

    assert loops_under({"type": "array", "minItems": 300}) == 0 < loops_under({"type": "array"})


@pytest.mark.parametrize("name", LOOPING)
def test_a_loop_is_pushed_in_time(any_tokenizer, tokenizer, name):
    """The limits are in SmolLM2's tokens, since one tokenizer may need three times another's for the same text."""
    prompt, reply, most_tokens = LOOPING[name]
    pushed_at = first_push(any_tokenizer, reply, prompt)
    assert pushed_at is not None
    written = any_tokenizer.decode(encode(any_tokenizer, reply)[:pushed_at])
    assert len(encode(tokenizer, written)) < most_tokens


def test_nine_in_ten_of_the_reported_loops_are_found_by_the_budget():
    cases = read_rows(ROOT / "tests/cases/notice.jsonl")
    missed = [case["id"] for case in cases if not find_loops(case["reply"], case["prompt"], truncated=True)]
    assert len(missed) <= len(cases) / 10, missed


def test_a_truncated_text_is_judged_strictly_and_only_at_its_end():
    lines = numbered(CLICK, 40)
    assert find_loops(lines) == find_loops(lines + STORY, truncated=True) == []
    assert [(span.start, span.end) for span in find_loops(lines, truncated=True)] == [(len(CLICK), len(lines))]
    assert find_loops(SENTENCE * 20, truncated=True) == find_loops(SENTENCE * 20)


@pytest.mark.parametrize(
    "name", ["readings", "readings as csv", "readings as yaml", "a crowd", "ids", "true and false"]
)
def test_records_that_were_cut_are_no_loop(name):
    prompt, reply = HONEST[name]
    assert find_loops(reply[: len(reply) * 2 // 3], prompt, truncated=True) == []


@pytest.mark.parametrize("name", ["keep", "keep_more"])
def test_nothing_that_must_be_kept_is_pushed(any_tokenizer, name):
    for case in read_rows(ROOT / f"tests/cases/{name}.jsonl"):
        assert first_push(any_tokenizer, re.sub("[⟦⟧]", "", case["reply"]), case["prompt"]) is None, case["id"]


def test_real_replies_that_were_graded_right_pass():
    rows = [row for row in read_rows(shared_path("data/honest.jsonl")) if row.get("graded_right")]
    assert len(rows) > 20
    assert [row["id"] for row in rows if find_loops(row["reply"], row["prompt"])] == []


def test_most_real_working_passes():
    rows = read_rows(shared_path("data/working.jsonl"))
    assert sum(bool(find_loops(row["reply"], row["prompt"])) for row in rows) <= 15


def test_tokenisation_does_not_hide_a_loop(tokenizer):
    ways = [encode(tokenizer, " garden"), encode(tokenizer, " gar") + encode(tokenizer, "den")]
    reply = [token for way in random.Random(0).choices(ways, k=60) for token in way]
    assert list(Guarded(tokenizer).lowered(reply))


def test_find_loops_takes_a_patience():
    rows = json.dumps([{"seat": "free", "price": 10}] * 40)
    assert find_loops(rows)
    assert find_loops(rows, loop_patience=3) == []
    with pytest.raises(PolicyError, match="loop_patience must be a number greater than 0"):
        find_loops(rows, loop_patience=0)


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
    text = numbered("#. positive\n", 600)
    assert find_loops(text)
    assert find_loops(text, lists_of(600)["numbered"]) == find_loops("") == find_loops(CHORUS + "\ud800") == []
    with pytest.raises(TypeError, match="a str as its prompt, got list"):
        find_loops(text, [{"role": "user", "content": "Go on."}])
    with pytest.raises(TypeError, match="a bool as its truncated, got str"):
        find_loops(text, truncated="stop")


def test_find_loops_needs_no_torch():
    program = f"import sys, safedecode; print(len(safedecode.find_loops({json.dumps(SENTENCE * 9)})), *sys.modules)"
    found, *modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert found == "1"
    assert not {"torch", "transformers", "tokenizers"} & set(modules)


@pytest.mark.parametrize("padding", range(0, 20, 3))
def test_a_loop_in_another_script_is_one_span_of_whole_characters(padding):
    rng = random.Random(0)
    text = "!" * padding + "".join(
        f"Пробуем {rng.randrange(99)} и {rng.randrange(99)}: нет, не подходит.\n" for _ in range(450)
    )
    (span,) = find_loops(text)
    assert span.start < span.end == len(text)
