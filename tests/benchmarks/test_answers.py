"""The benchmark of right answers: its scoring, the limits on a model's program, and its decoder."""

import pytest

import safedecode
from benchmarks.answers.execution import runs_to_its_end
from benchmarks.answers.figures import compare
from benchmarks.answers.tasks import load_task, score_function, score_number
from benchmarks.quality.methods import NO_PENALTY, OURS, Setting
from benchmarks.quality.tasks import Case, Task
from tests.support import SHARED, shared_path


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 3 + 4 = 7. She has $1,250.00.", 1250),
        ("It is 9-4", 4),
        ("The change is -12 degrees.", -12),
        ("$\\boxed{1{,}200}$ in 3 days", 1200),
    ],
)
def test_the_answer_is_the_boxed_number_or_the_last(text, number):
    assert score_number(text, number).right
    assert not score_number(text, 3).right


@pytest.mark.parametrize(
    "program",
    ["assert False", "while True: pass", "bytearray(2**30)", "raise SystemExit(0)", "input()", "def f(:"],
)
def test_a_program_that_does_not_reach_its_end_fails(program):
    assert not runs_to_its_end(program, seconds=1)


def test_a_program_writes_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runs_to_its_end("open('left.txt', 'w').close()")
    assert list(tmp_path.iterdir()) == []


def test_a_function_is_right_if_its_tests_pass():
    shared_path("data/humaneval.jsonl")
    for case in load_task("humaneval", SHARED, "tune").cases[:3]:
        solution = case.expected["canonical_solution"]
        assert score_function(f"{case.prefill}\n{solution}```", case.expected).right
        assert not score_function(f"{case.prefill}\n    return None\n```", case.expected).right


def test_answers_are_compared_prompt_by_prompt():
    right, lost, gained, change = compare([True, False, False, True], [True, True, True, False])
    assert (right, lost, gained, change.value) == (2, 2, 1, -0.25)
    assert compare([True, False] * 9, [True, False] * 9).change == (0, 0, 0)


def test_its_replies_are_those_of_generate_and_are_kept(write_gguf, tmp_path, monkeypatch):
    path = write_gguf()
    from benchmarks.answers import replies

    prompts = ["Tell me about a boat.", "Go on."]
    task = Task("tiny", 24, tuple(Case((prompt,)) for prompt in prompts))
    strong = Setting(OURS, "strong", {"presence_penalty": 9, "protect": [], "loop_guard": False})
    found = replies.Replier(path, tmp_path).replies(task, [NO_PENALTY, strong])

    model, tokenizer = safedecode.load(path, threads=1)
    results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=24, **strong.options)
    assert [reply.text for reply in found[strong]] == [tokenizer.decode(result.token_ids) for result in results]
    assert found[strong] != found[NO_PENALTY]

    monkeypatch.setattr(replies, "LlamaModel", None)
    assert replies.Replier(path, tmp_path).replies(task, [NO_PENALTY, strong]) == found
