import json
from pathlib import Path

import pytest

import safedecode
from safedecode import Result
from safedecode._report.comparison import MethodTotals, check_json


def result_of(text):
    return Result(text, safedecode.classify(text), "stop")


def test_compare_sets_ours_beside_plain_transformers(run, tiny, loaded):
    model, tokenizer = loaded
    command = ("compare", "Hi", "-m", tiny, "--max-new-tokens", 30, "--repetition-penalty", 3)
    found = json.loads(run(*command, "--json").out)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    rows = [
        model.generate(**inputs, max_new_tokens=30, repetition_penalty=r)[0, inputs["input_ids"].shape[1] :]
        for r in (1.0, 3.0)
    ]
    ours = safedecode.generate(model, tokenizer, "Hi", max_new_tokens=30, repetition_penalty=3)
    assert [reply["text"] for reply in found["replies"]] == [
        *tokenizer.batch_decode(rows, skip_special_tokens=True),
        ours.text,
    ]
    first_difference = next(at for at, pair in enumerate(zip(*rows, strict=False)) if pair[0] != pair[1])
    assert found["partings"][0] == {"between": ["no penalty", "transformers"], "token": first_difference}
    assert f"transformers parts from no penalty at token {first_difference}" in run(*command).out


def test_compare_names_the_values_that_a_schema_changed(run, tiny):
    shown = run("compare", "Hi", "-m", tiny, "--max-new-tokens", 9, "--schema", '{"const": "x"}').out
    assert shown.count("not the model's own") == 3


def test_compare_gives_all_three_the_same_seed(run, tiny):
    flags = ("--max-new-tokens", 9, "--temperature", 1, "--repetition-penalty", 1, "--json")
    assert len({reply["text"] for reply in json.loads(run("compare", "Hi", "-m", tiny, *flags).out)["replies"]}) == 1


@pytest.mark.parametrize(
    ("text", "parses"),
    [
        ("See [1] and {name}.", None),
        ('Here:\n```json\n{"a": [1, "```"]}\n```\nDone.', True),
        ('> ```json\n> {"a":\n> 1}\n> ```', True),
        ('{"a": 1}\n{"a": 2}\n', True),
        ('<tool_call>\n{"name": "f"}\n</tool_call>', True),
        ('```json\n{"a": 1,}\n```', False),
        ('```json\n{"a": NaN}\n```', False),
        ('{"a": 1, "b": "cut of', False),
        ('{"a": 1, "b": 2 "c": 3}', False),
    ],
)
def test_whether_the_json_parses(text, parses):
    assert check_json(result_of(text))[0] is parses


def test_a_file_is_answered_under_each_preset_by_itself(run, tiny, loaded):
    prompts = ["Hi", "Tell me more", "Why?"]
    Path("prompts.txt").write_text("\n\n".join(prompts))
    Path("hard.toml").write_text("presence_penalty = 9\nprotect = []")
    command = ("compare", "--prompts", "prompts.txt", "-m", tiny, "--max-new-tokens", 24, "--window", 20)
    command += ("--preset", "faithful", "--policy", "hard.toml")
    found = json.loads(run(*command, "--json").out)
    methods = {method["name"]: method for method in found["methods"]}
    assert list(methods) == ["no penalty", "transformers", "faithful", "hard.toml"]
    assert methods["hard.toml"]["options"] == {"presence_penalty": 9, "protect": [], "window": 20}
    hard = safedecode.generate(*loaded, prompts, policy=Path("hard.toml"), window=20, max_new_tokens=24)
    assert [row["replies"]["hard.toml"] for row in found["prompts"]] == [result.text for result in hard]
    changed = sum(row["replies"]["hard.toml"] != row["replies"]["no penalty"] for row in found["prompts"])
    assert methods["hard.toml"]["changed"] == changed > methods["faithful"]["changed"] == 0
    assert "hard.toml" in run(*command).out


def test_a_row_keeps_its_schema_under_every_method_and_a_bad_row_is_left_out(run, tiny):
    rows = [{"prompt": "Hi", "schema": {"const": [1]}}, {"promt": "Hi"}, {"prompt": "Hi", "logit_bias": {"z": 99}}]
    Path("in.json").write_text(json.dumps(rows))
    done = run("compare", "--prompts", "in.json", "-m", tiny, "--max-new-tokens", 8, "--json")
    found = json.loads(done.out)
    assert (done.status, [error["line"] for error in found["errors"]]) == (1, [2])
    assert {(method["replies"], method["valid_json"]) for method in found["methods"]} == {(2, 1)}
    assert [text.lower() == "z" * 8 for text in found["prompts"][1]["replies"].values()] == [False, False, True]


def test_the_replies_to_a_file_come_with_the_values_that_a_schema_changed(run, tiny):
    Path("in.json").write_text(json.dumps([{"prompt": "Hi", "schema": {"const": "x"}}, {"prompt": "Hi"}]))
    found = json.loads(run("compare", "--prompts", "in.json", "-m", tiny, "--max-new-tokens", 9, "--json").out)
    bound, free = ([{each["pointer"] for each in own} for own in row["changes"].values()] for row in found["prompts"])
    assert (bound, free) == ([{""}] * 3, [set()] * 3)


def test_a_score_counts_loops_repeats_json_and_changes():
    score, whole = MethodTotals("ours", {}), result_of('{"a": 1}')
    score.add("", result_of("a b c d a b c d"), result_of("a b c d a b c d"))
    assert (score.four_grams, score.repeated_four_grams, score.changed, score.loops) == (5, 1, 0, 0)
    score.add("", whole, whole)
    score.add("", result_of("a is 1"), whole)
    score.add("", result_of("She had a seizure. " * 80), result_of("She fell."))
    assert (score.valid_json, score.with_json, score.changed, score.loops) == (1, 2, 2, 1)


@pytest.mark.parametrize("arguments", [[], ["Hi", "--prompts", "in.jsonl"]])
def test_compare_wants_a_prompt_or_a_file(run, arguments):
    assert "either a prompt or --prompts" in run("compare", *arguments, "-m", "name").err
