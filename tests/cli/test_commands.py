import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import safedecode
from safedecode import Policy
from safedecode._cli import generate, settings
from safedecode._policy import OPTIONS
from safedecode._report.text import visible
from tests.support import SMOLLM2

PERSON = {"type": "object", "properties": {"name": {"type": "string", "minLength": 3}}, "required": ["name"]}


@pytest.fixture
def policy_of(run, monkeypatch):
    def policy_of(*flags):
        policies = []
        monkeypatch.setattr(generate, "read_prompt", lambda _: sys.exit(0))
        read = settings.read_sources
        monkeypatch.setattr(settings, "read_sources", lambda given: policies.append(settings.merged(read(given))))
        with pytest.raises(SystemExit):
            run("generate", "Hi", "-m", "name", *flags)
        return policies[0]

    return policy_of


def test_every_option_is_a_flag_of_every_command_that_runs_a_model(run):
    shared = [*OPTIONS, *settings.GUIDE_OPTIONS, *settings.DECODING_OPTIONS, "model", "device", "dtype", "policy"]
    for command in ("generate", "compare", "explain", "batch"):
        flags = set(re.findall(r"--([a-z-]+)", run(command, "--help").out))
        assert flags >= {name.replace("_", "-") for name in shared}


def test_flags_spell_every_kind_of_value(policy_of):
    Path("words.txt").write_text("Acme\n")
    policy = policy_of(
        *("--frequency-penalty", "-0.5", "--window", "9", "--no-loop-guard", "--count-prompt", "true"),
        *("--exempt", "New York, NY", "--exempt", "@words.txt", "--exempt", "{id = 13}", "--exempt", "{"),
        *("--penalize", '{"pattern": "^a"}', "--protect", "none", "--languages", "en,de", "--languages", "ja"),
        *("--logit-bias", "a=b=-inf", "--logit-bias", "{id = 5, bias = 2}", "--stopwords", "2"),
        *("--vary", "/*/city", "--vary", "/name=A=B", "--vary", "/name=@words.txt", "--no-loop-rewind"),
        *("--modes", "json.dry_base=2", "--modes", "json.protect=key,number", "--modes", "code.loop-guard=true"),
    )
    assert policy == Policy(
        frequency_penalty=-0.5,
        window=9,
        loop_guard=False,
        count_prompt=True,
        exempt=["New York, NY", "Acme", 13, "{"],
        penalize=[re.compile("^a")],
        protect=(),
        languages=["en", "de", "ja"],
        logit_bias={"a=b": -math.inf, 5: 2},
        stopwords=["2"],
        vary={"/*/city": [], "/name": ["A=B", "Acme"]},
        loop_rewind=False,
        modes={"json": {"dry_base": 2, "protect": ["key", "number"]}, "code": {"loop_guard": True}},
    )


def test_flags_override_the_file_which_overrides_its_preset(policy_of):
    Path("p.toml").write_text('preset = "chat"\nwindow = 7\ndry_base = 2\n[modes.json]\ndry_base = 4')
    policy = policy_of("--dry-base", "3", "--policy", "p.toml", "--modes", "json.loop_guard=false")
    assert (policy.count_prompt, policy.window, policy.dry_base) == ("assistant", 7, 3)
    assert policy.modes["json"] == Policy(dry_base=4, loop_guard=False)


@pytest.mark.parametrize("decoding", [{}, {"num_beams": 2}])
def test_generate_prints_what_the_library_returns(run, tiny, loaded, decoding):
    flags = ["--num-beams", 2] if decoding else []
    done = run("generate", "-", "-m", tiny, "--max-new-tokens", 40, "--presence-penalty", 3, *flags, stdin=b"Hi\r\n")
    expected = safedecode.generate(*loaded, "Hi", max_new_tokens=40, presence_penalty=3, **decoding)
    assert (done.status, done.out.rstrip("\n")) == (0, visible(expected.text, keep="\n\t\r").rstrip("\n"))


def test_generate_writes_each_token_as_it_comes(run, tiny, monkeypatch):
    pieces = []
    monkeypatch.setattr(generate, "_write", pieces.append)
    run("generate", "Hi", "-m", tiny, "--max-new-tokens", 5, "--logit-bias", "a=100")
    assert [piece.lower() for piece in pieces if piece] == [*"aaaaa", "\n"]


def test_generate_stops_at_a_text(run, tiny):
    command = ("generate", "Hi", "-m", tiny, "--max-new-tokens", 9, "--logit-bias", "{id = 67, bias = 99}")
    assert run(*command).out == "a" * 9 + "\n"
    assert json.loads(run(*command, "--stop", "zz", "--stop", "aaa", "--json").out)["text"] == ""


def test_generate_says_when_the_guard_acted(run, tiny):
    command = ("generate", "Hi", "-m", tiny, "--max-new-tokens", 300, "--logit-bias", "{id = 67, bias = 20}")
    command += ("--loop-patience", 0.25)
    assert "the loop guard led the reply out of a loop" in run(*command, "--no-loop-rewind").err
    assert "the loop guard rewound" in run(*command).err


def test_a_huge_prompt_is_refused_unread(run):
    done = run("generate", "-", "-m", "name", stdin=b"word " * 3_000_000)
    assert (done.status, "limit of 4,000,000 characters" in done.err) == (2, True)


def test_a_reply_cannot_send_escapes_to_the_terminal(run, tiny):
    done = run("generate", "Hi", "-m", tiny, "--max-new-tokens", 2, "--logit-bias", "\x1b=100")
    assert done.out == "\\u001b\\u001b\n"


def test_a_seed_repeats_a_sample(run, tiny):
    texts = [run("generate", "Hi", "-m", tiny, "--max-new-tokens", 9, "--top-p", 1, "--seed", n).out for n in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_generate_under_a_schema_says_what_was_forced(run, tiny):
    Path("s.json").write_text(json.dumps(PERSON), encoding="utf-16")
    command = ("generate", "Hi", "-m", tiny, "--schema", "s.json", "--max-new-tokens", 20, "--logit-bias", "a=100")
    closed = run(*command)
    assert (closed.status, list(json.loads(closed.out))) == (0, ["name"])
    assert re.search(r"not the model's own: .*./name. \(budget", closed.err)
    assert json.loads(run(*command, "--json").out)["data"] == json.loads(closed.out)
    assert run(*command, "--on-budget", "cut").status == 1
    assert run(*command, "--on-budget", "raise")[:2] == (2, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--frequency-penality", "1"], "--frequency-penalty"),
        (["--window", "many"], "--window"),
        (["--repetition-penalty", "nan"], "repetition_penalty must be"),
        (["--temperature", "-1"], "temperature must be"),
        (["--top-p", "0.9", "--no-do-sample"], "top_p is for sampling"),
        (["--max-new-tokens", "0"], "max_new_tokens must be"),
        (["--policy", "none.toml"], "cannot read none.toml"),
        (["--preset", "chatt"], "did you mean 'chat'"),
        (["--exempt", "13"], "13 is ambiguous"),
        (["--exempt", "{id = 999}"], "must be from 0 to 258"),
        (["--logit-bias", "delve"], "takes TEXT=BIAS"),
        (["--modes", "json"], "json.frequency_penalty=0.2"),
        (["--schema", "none.json"], "cannot read none.json"),
        (["--schema", '{"type": }'], "--schema, line 1: not valid JSON"),
        (["--schema", '{"type": "strin"}'], "/type"),
        (["--schema", json.dumps(PERSON), "--max-new-tokens", "3"], "too small"),
        (["--key-order", "free"], "key_order must be 'required', 'schema' or 'any'"),
        (["--tools", "[{"], "--tools, line 1: not valid JSON"),
        (["--stop", ""], "stop must be some text"),
        (["--logprobs"], "no effect without --json"),
        (["--vary", "city"], "must be a JSON pointer"),
        (["--on-budget", "shut"], "on_budget must be"),
        (["--device", "gpu"], "the device 'gpu' cannot be used"),
        (["--dtype", "int3"], "--dtype"),
        (["--model", "./none"], "neither a folder nor a name"),
        (["--model", "."], "no config.json"),
        (["--html", "none/page.html"], "there is no folder none"),
        (["--reply-file", "none.txt"], "cannot read none.txt"),
        (["--system", "a" * 3000], "context holds 2,048"),
        (["--system", "ab" * 10_000], "the prompt has 20,004 characters, but the model's context holds 2,048"),
    ],
    ids=lambda value: " ".join(value)[:30] if isinstance(value, list) else "",
)
@pytest.mark.usefixtures("no_weights")
def test_a_mistake_is_one_line_before_the_weights_load(run, tiny, flags, message):
    done = run("explain", "Hi", "--model", tiny, *flags)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


def test_a_model_that_cannot_be_fetched_is_one_line(run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    done = run("generate", "Hi", "--model", "nobody/nothing")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "'nobody/nothing': it is not in the local cache, and the Hub cannot be reached" in done.err


def test_explain_gives_text_json_and_a_page(run, tiny):
    command = ("explain", "Hi", "-m", tiny, "--reply", "zip zip", "--frequency-penalty", 0.5, "--protect", "none")
    done = run(*command, "--html", "page.html")
    assert (done.status, "lost 0.50" in done.out, "\x1b" in done.out) == (0, True, False)
    assert 'id="reply"' in Path("page.html").read_text()
    tokens = json.loads(run(*command, "--json", "--logit-bias", "p=-inf").out)["tokens"]
    assert [token["paid"] for token in tokens[4:]] == [pytest.approx(0.5), pytest.approx(0.5), "inf"]


MIXED = 'Café [bold]x[/] \x1b[2J\n\n```python\nprint(1)\n```\n{"a": 1}'


def test_classify_reads_a_file_or_standard_input(run):
    Path("a.md").write_bytes(MIXED.replace("\n", "\r\n").encode("utf-16"))
    spans = json.loads(run("classify", "a.md", "--json").out)
    assert spans == json.loads(run("classify", "--json", stdin=MIXED.encode()).out)
    expected = [(span.mode, span.start, span.end) for span in safedecode.classify(MIXED)]
    assert [(span["mode"], span["start"], span["end"]) for span in spans] == expected
    assert "".join(span["text"] for span in spans) == MIXED
    assert "Café [bold]x[/] \\u001b[2J" in run("classify", "a.md").out
    assert "standard input, line 2: byte 0xFF" in run("classify", stdin=b"a\n\xff").err


@pytest.mark.parametrize("arguments", [["classify"], ["--help"], ["generate", "Hi", "-m", "x", "--window", "0"]])
def test_what_needs_no_model_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "safedecode", *arguments]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(command, input="Café".encode(), capture_output=True, env=environment)
    imported = set(re.findall(r"\| +(\w+)", done.stderr.decode()))
    assert "safedecode" in imported
    assert not imported & {"torch", "transformers"}
    assert b"Traceback" not in done.stderr


@pytest.mark.real_model
def test_generate_with_a_real_model(run):
    done = run("generate", "What is the capital of France?", "--model", SMOLLM2, "--max-new-tokens", 12)
    assert (done.status, "Paris" in done.out) == (0, True)
