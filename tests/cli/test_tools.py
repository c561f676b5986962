import json
import shutil
from pathlib import Path

import pytest

from tests.tools.templates import BOUND


def tool(name):
    parameters = {"type": "object", "properties": {"level": {"enum": [1, 2]}}, "required": ["level"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters | {"additionalProperties": False}}}


@pytest.fixture
def flags(run, tiny):
    shutil.copytree(tiny, "model")
    Path("model/chat_template.jinja").write_text(BOUND["hermes"])
    Path("tools.json").write_text(json.dumps([tool("dim"), tool("heat")]))
    choice = ("--tool-choice", "heat", "--no-parallel-tool-calls", "--keep-changed-calls")
    return ("-m", "model", "--max-new-tokens", 90, "--tools", "tools.json", *choice)


def test_generate_calls_the_chosen_tool(run, flags):
    (call,) = json.loads(run("generate", "Hi", *flags, "--json").out)["tool_calls"]
    assert (call["name"], call["arguments"]["level"] in (1, 2)) == ("heat", True)


def test_a_row_may_bring_its_own_tools_or_lift_the_flags(run, flags):
    own = [{}, {"tool_choice": "dim"}, {"tools": [tool("own")], "tool_choice": "required"}, {"tools": None}]
    own += [{"tool_choice": "dimm"}]
    Path("in.json").write_text(json.dumps([{"prompt": "Hi", **options} for options in own]))
    run("batch", "in.json", "-o", "out.jsonl", *flags)
    *rows, wrong = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    assert [[call["name"] for call in row["tool_calls"]] for row in rows] == [["heat"], ["dim"], ["own"], []]
    assert rows[0]["message"]["tool_calls"][0]["function"]["name"] == "heat"
    assert "dimm" in wrong["error"]


def test_a_choice_among_no_tools_holds_for_those_of_the_rows(run, flags):
    Path("in.json").write_text(json.dumps({"prompt": "Hi", "tools": [tool("own")]}))
    run("batch", "in.json", "-o", "out.jsonl", *flags[:4], "--tool-choice", "required", "--keep-changed-calls")
    assert json.loads(Path("out.jsonl").read_bytes())["tool_calls"][0]["name"] == "own"


def test_the_commands_withhold_a_changed_call(run, flags):
    flags = (*flags, "--no-keep-changed-calls")
    generated = run("generate", "Hi", *flags, "--json")
    assert "a call of heat is withheld" in generated.err
    Path("in.json").write_text(json.dumps([{"prompt": "Hi"}, {"prompt": "Hi", "keep_changed_calls": True}]))
    assert "1 of them have a changed call" in run("batch", "in.json", "-o", "out.jsonl", *flags).err
    withheld, kept = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    for row in (json.loads(generated.out), withheld):
        assert row["withheld_tool_calls"] == kept["tool_calls"] != []
        assert row["tool_calls"] == []
        assert "tool_calls" not in row["message"]


@pytest.mark.usefixtures("no_weights")
def test_a_template_with_no_tools_is_refused_before_the_weights_load(run, tiny, flags):
    done = run("generate", "Hi", *flags, "-m", tiny)
    assert (done.status, "template" in done.err) == (2, True)


def test_key_order_and_the_schema_in_the_prompt_reach_a_row(run, tiny):
    asked = {"prompt": "Hi", "schema": {"const": 1}}
    rows = [asked, asked | {"schema_in_prompt": True, "key_order": "any"}]
    Path("in.json").write_text(json.dumps(rows))
    assert run("batch", "in.json", "-o", "out.jsonl", "-m", tiny, "--max-new-tokens", 4).status == 0
    plain, shown = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    assert shown["prompt_tokens"] > plain["prompt_tokens"] + len('{"const":1}')
