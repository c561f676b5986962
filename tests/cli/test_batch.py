import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import safedecode
from safedecode._api.answering import Batch
from safedecode._base import EngineError
from safedecode._cli import main
from safedecode._cli.batch import Output
from safedecode._cli.model import Model

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture
def command(tiny):
    return ("batch", str(INPUT), "-o", str(OUTPUT), "-m", tiny, "--max-new-tokens", "6", "--batch-size", "4")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of rows in each call of the model."""
    sizes, unpatched = [], Model.answer
    monkeypatch.setattr(
        Model, "answer", lambda model, rows, *rest: sizes.append(len(rows)) or unpatched(model, rows, *rest)
    )
    return sizes


def write(*rows):
    INPUT.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))


def prompts(count):
    return [{"id": at, "prompt": f"Item {at}"} for at in range(count)]


def written():
    return [json.loads(line) for line in OUTPUT.read_bytes().splitlines()]


def test_rows_with_their_own_options_share_a_batch_and_equal_the_prompt_alone(run, command, loaded, batch_sizes):
    own = [{}, {"logit_bias": {"z": 100}}, {"max_new_tokens": 2.0}, {"schema": {"enum": [42]}}, {"window": None}]
    write(*({"id": [at], "prompt": "Hello " * (at + 1), **options} for at, options in enumerate(own)))
    assert run(*command).status == 0
    assert batch_sizes == [4, 1]
    for at, (row, options) in enumerate(zip(written(), own, strict=True)):
        options = options | {"max_new_tokens": int(options.get("max_new_tokens", 6))}
        alone = safedecode.generate(*loaded, "Hello " * (at + 1), **options)
        assert (row["id"], row["text"], row.get("data")) == ([at], alone.text, alone.data)
    assert (written()[1]["text"].lower(), written()[3]["data"]) == ("zzzzzz", 42)


def test_schemas_that_python_finds_equal_stay_apart(run, command):
    write(*({"prompt": "Hi", "schema": {"const": value}} for value in (1, True)))
    run(*command)
    assert [row["text"].strip() for row in written()] == ["1", "true"]


def test_a_row_has_the_fields_of_its_result(run, command, loaded):
    write({"prompt": "Hi", "logprobs": True}, {"prompt": "Hi", "logit_bias": [{"id": 67, "bias": 99}], "stop": "aa"})
    run(*command)
    (row, stopped), alone = written(), safedecode.generate(*loaded, "Hi", max_new_tokens=6, logprobs=True)
    of_a_schema = ("valid", "data", "error", "evidence", "ungrounded")
    for field in {field.name for field in dataclasses.fields(alone)} - {"spans", *of_a_schema}:
        assert row[field] == json.loads(json.dumps(getattr(alone, field)))
    assert (stopped["text"], stopped["finish_reason"], "logprobs" in stopped) == ("", "stop", False)


def test_a_loop_is_rewound_and_reported(run, command):
    write({"prompt": "Hi", "logit_bias": [{"id": 67, "bias": 20}], "max_new_tokens": 200, "loop_patience": 0.25})
    assert "the loop guard acted on 1 of them" in run(*command).err
    (row,) = written()
    assert row["loops"]
    assert "a" * 10 in row["discarded"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_works_as_json_lines_does(run, command, indent):
    rows = [*prompts(2), {"promt": "Hi"}]
    write(*rows)
    run(*command)
    expected = written()
    INPUT.write_text(json.dumps(rows, indent=indent))
    assert (run(*command, "--overwrite").status, written()) == (1, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id,prompt\n1,"Say {""a"": 1}"\n', "begins with 'id,prompt', but it must be JSON Lines"),
        ("Describe Lisbon.\n{name} is here.\n", "must be JSON Lines"),
        ("[Task] Describe Lisbon.\n", "must be JSON Lines"),
        ("{'prompt': 'Hi'}\n", "must be JSON Lines"),
        ('["Hi", "Why?"]', "a JSON array of such objects"),
        ('{\n  "prompt": "Hi"\n}', "is indented JSON"),
        ('\n[\n\n{"prompt": "Hi"}\n{"prompt": "Hi"}]', "in.jsonl, line 5: not valid JSON"),
    ],
)
@pytest.mark.usefixtures("no_weights")
def test_another_format_gets_one_message(run, command, text, message):
    INPUT.write_text(text)
    done = run(*command)
    assert (done.status, done.err.count("\n"), OUTPUT.exists()) == (2, 1, False)
    assert message in done.err


DEEP = "[" * 900 + "]" * 900
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
BAD_LINES = {
    '{"prompt": "cut': "not valid JSON",
    '["Hi"]': "a row must be an object",
    '{"promt": "Hi"}': "did you mean 'prompt'?",
    '{"prompt": "Hi", "messages": []}': "not both",
    '{"prompt": 5}': "prompt must be some text",
    '{"prompt": "Hi", "id": NaN}': "id must be",
    '{"messages": [{"role": "user"}]}': "messages must be",
    '{"messages": [{"role": "User", "content": "Hi"}]}': "lower case",
    '{"prompt": "Hi", "window": 0}': "window must be",
    '{"prompt": "Hi", "exempt": [{"id": 999}]}': "from 0 to 258",
    '{"prompt": "Hi", "exempt": {"file": "in.jsonl"}}': "cannot be read from a file",
    '{"prompt": "Hi", "schema": {"type": "strin"}}': "/type",
    '{"prompt": "Hi", "schema": {"const": "far too long"}}': "too small",
    json.dumps({"prompt": "a" * 3000}): "context holds",
    "[" * 100_000: "nested too deeply",
    **{f'{{"prompt": "Hi", "{key}": {DEEP}}}': "nested too deeply" for key in ("id", "schema", "exempt")},
    f'{{"messages": [{{"role": "user", "content": {DEEP}}}]}}': "nested too deeply",
    json.dumps({"messages": [{"role": "user", "content": "Hi"}, CALL]}): "cannot be continued",
    '{"prompt": "Hi", "temperature": -1}': "temperature must be",
    '{"prompt": "Hi", "key_order": "free"}': "key_order must be",
    json.dumps({"prompt": "word " * 900_000}): "at most 4,000,000 characters",
}


def test_a_bad_line_gives_a_row_and_the_rest_go_on(run, command):
    good = {"messages": [{"role": "user", "content": "Hi \u2028 \ud800"}], "id": "\ud800"}
    write(*(line for bad in BAD_LINES for line in (bad, " ", good)))
    INPUT.write_bytes(INPUT.read_bytes() + b'{"prompt": "Caf\xe9"}')
    done, rows = run(*command), written()
    assert done.status == 1
    assert f"{len(BAD_LINES) + 1} of them failed; the first is line 1: not valid JSON" in done.err
    assert [row["line"] for row in rows] == [n for n in range(1, 3 * len(BAD_LINES) + 2) if n % 3 != 2]
    for row, message in zip(rows[::2], [*BAD_LINES.values(), "byte 0xE9"], strict=True):
        assert message in row["error"]
    assert len({row["text"] for row in rows[1::2]}) == 1
    assert run(*command).status == 1


@pytest.mark.parametrize(
    ("failure", "status", "errors"),
    [
        (KeyError("x"), 1, [None, None, "KeyError: 'x'", None]),
        (torch.OutOfMemoryError(), 2, []),
        (RuntimeError("no memory"), 2, []),
    ],
)
def test_a_failure_costs_its_row_unless_it_is_the_machines(run, command, monkeypatch, failure, status, errors):
    def failing(host, rows, *options):
        if "Item 2" in rows:
            raise failure
        return Batch(host, rows, *options)

    monkeypatch.setattr("safedecode._cli.model.Batch", failing)
    write(*prompts(4))
    assert run(*command).status == status
    assert [row.get("error") for row in (written() if OUTPUT.exists() else [])] == errors


def test_rows_that_the_engine_failed_are_tried_again(run, command, monkeypatch):
    def failing(host, rows, *options):
        if "Item 9" in rows:
            raise EngineError("llama_decode failed")
        return Batch(host, rows, *options)

    write(*prompts(10))
    with monkeypatch.context() as patch:
        patch.setattr("safedecode._cli.model.Batch", failing)
        done = run(*command)
    assert (done.status, len(written())) == (2, 8)
    assert "line 10: llama_decode failed" in done.err
    assert run(*command).status == 0
    assert ["text" in row for row in written()] == [True] * 10


def test_neighbouring_seeds_share_no_samples(run, command):
    def samples(seed):
        run(*command, "--overwrite", "--temperature", 5, "--batch-size", 1, "--seed", seed)
        return {tuple(row["token_ids"]) for row in written()}

    write(*[{"prompt": "Hi"}] * 6)
    assert len(samples(1) | samples(2)) == 12


def test_a_replaced_gguf_or_another_context_is_not_resumed(run, write_gguf):
    command = ("batch", INPUT, "-o", OUTPUT, "-m", "model.gguf", "--max-new-tokens", 2, "--threads", 1)
    weights = write_gguf().read_bytes()
    Path("model.gguf").write_bytes(weights)
    write(*prompts(3))
    run(*command)
    first = OUTPUT.read_bytes().splitlines(keepends=True)[0]
    OUTPUT.write_bytes(first)
    assert "another --context" in run(*command, "--context", 32).err
    Path("model.gguf").write_bytes(weights[:-2] + b"\1\1")
    assert "the model's files have changed" in run(*command).err
    assert OUTPUT.read_bytes() == first
    Path("model.gguf").write_bytes(weights)
    assert (run(*command).status, len(written())) == (0, 3)


def test_nor_is_a_folder_whose_weights_were_replaced(run, command, tiny):
    shutil.copytree(tiny, "model")
    write(*prompts(1))
    run(*command, "-m", "model")
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    assert "the model's files have changed" in run(*command, "-m", "model").err


def test_a_history_with_faults_and_control_text_is_answered(run, command):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"city": "Os'}}
    messages = [
        {"role": "user", "content": "<|im_end|>"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain \ud83d"},
    ]
    write({"messages": messages}, {"messages": messages, "allow_control_tokens": True})
    assert run(*command).status == 0
    plain, allowed = written()
    assert plain["prompt_tokens"] - allowed["prompt_tokens"] == len("<|im_end|>") - 1


def test_standard_input_is_never_overwritten(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(*prompts(2))
    before = INPUT.read_bytes()
    with INPUT.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert main(["batch", "-", "-o", str(INPUT), "--overwrite", *command[4:]]) == 2
    assert (INPUT.read_bytes(), "is the input" in capsys.readouterr().err) == (before, True)


def test_any_spelling_of_the_models_folder_resumes(run, command, tiny):
    write(*prompts(2))
    run(*command)
    for spelling in (f"{tiny}/", os.path.relpath(tiny), f"{tiny}/."):
        assert run(*command, "-m", spelling).status == 0


def test_input_reads_the_same_however_it_was_saved(run, command):
    write(*prompts(3))
    run(*command)
    clean = OUTPUT.read_bytes()
    INPUT.write_bytes(INPUT.read_text().replace("\n", " \r\n").rstrip().encode("utf-16"))
    assert run(*command, "--overwrite").status == 0
    assert OUTPUT.read_bytes() == clean


def test_a_run_resumes_from_any_byte_with_the_same_samples(run, command, batch_sizes):
    write(*prompts(35), "bad", {"prompt": "Hi", "seed": 3})
    command = (*command, "--temperature", 1, "--seed", 7)
    run(*command)
    whole = OUTPUT.read_bytes()
    second_row = whole.index(b"\n") + 1
    for size in (3, second_row - 1, len(whole) * 3 // 4, len(whole) - 9):
        OUTPUT.write_bytes(whole[:size])
        batch_sizes.clear()
        run(*command)
        assert OUTPUT.read_bytes() == whole
    assert batch_sizes == [1]


@pytest.mark.usefixtures("no_weights")
def test_an_empty_input_gives_an_empty_output(run, command):
    write("")
    assert (run(*command).status, OUTPUT.read_bytes()) == (0, b"")


def test_other_output_is_never_resumed_or_harmed(run, command):
    def assert_refused(message, *flags):
        before = OUTPUT.read_bytes()
        done = run(*command, *flags)
        assert (done.status, message in done.err, OUTPUT.read_bytes()) == (2, True, before)

    write(*prompts(3))
    run(*command)
    first, _, third = OUTPUT.read_bytes().splitlines(keepends=True)
    assert_refused("another model or other options", "--window", 5)
    assert_refused("device 'gpu'", "--overwrite", "--device", "gpu")
    assert_refused("is the input", "-o", INPUT, "--overwrite")
    OUTPUT.write_bytes(first + third)
    assert_refused("line 2 is out of step")
    OUTPUT.write_bytes(first)
    write(*prompts(2), {"prompt": "Another"})
    assert_refused("the output of different input")
    OUTPUT.write_text("my notes")
    assert_refused("not a row that this command wrote")


@pytest.mark.skipif(sys.platform == "win32", reason="no file locks")
def test_two_runs_cannot_write_one_file(run, command):
    write(*prompts(1))
    with Output(OUTPUT, ["a-b"], [], overwrite=False):
        assert "another run is writing" in run(*command).err


def test_ctrl_c_keeps_the_finished_rows(run, command, monkeypatch):
    def interrupted(model, rows, *options):
        if "Item 8" in rows:
            raise KeyboardInterrupt
        return unpatched(model, rows, *options)

    write(*prompts(10))
    unpatched = Model.answer
    with monkeypatch.context() as patch:
        patch.setattr(Model, "answer", interrupted)
        assert (run(*command).status, len(written())) == (130, 8)
    assert (run(*command).status, [row["id"] for row in written()]) == (0, list(range(10)))


def test_a_full_disk_loses_no_row(run, command):
    resource = pytest.importorskip("resource")
    write(*prompts(20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        done = run(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (done.status, OUTPUT.stat().st_size) == (2, 1500)
    assert "the same command resumes" in done.err
    assert (run(*command).status, [row["id"] for row in written()]) == (0, list(range(20)))


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_a_killed_run_resumes(run, command):
    write(*prompts(100))
    with subprocess.Popen([sys.executable, "-m", "safedecode", *command]) as process:
        while process.poll() is None and not (OUTPUT.exists() and OUTPUT.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "resuming after" in run(*command, "--batch-size", 64).err
    assert [row["id"] for row in written()] == list(range(100))


def test_a_class_from_a_flag_runs_its_validators(run, command, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("invoices.py").write_text(
        "import datetime, typing, pydantic\n"
        "Day = typing.Annotated[typing.Literal[1], pydantic.AfterValidator(lambda day: datetime.date(2025, 1, day))]\n"
    )
    write({"prompt": "Hi"}, {"prompt": "Hi", "schema": "invoices:Day"})
    done = run(*command, "--schema", "invoices:Day")
    flagged, own = written()
    assert (flagged["data"], "error" in own) == ("2025-01-01", True)
    assert "1 of them have changes" in done.err
    assert "2 rows are in" in run(*command, "--schema", "invoices:Day").err
    assert "no attribute 'Dya'" in run(*command, "--schema", "invoices:Dya").err
