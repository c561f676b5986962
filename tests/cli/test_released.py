"""What c960625 and ec77c91 wrote into `released/`: its flags, and batch results that stop in mid-row."""

import json
import re
import shutil
from pathlib import Path

import pytest

from safedecode import Policy
from safedecode._cli.model import Model

RELEASED = Path(__file__).parent / "released"
RUNS = {
    "plain": "--model model",
    "slash": "--model model/",
    "preset": "--model model --preset chat --system Be_brief --seed 1 --top-p 0.9",
    "file": "--model model --policy extends.toml --exempt Acme --modes json.dry_base=2 --modes code.dry_base=3 "
    "--schema true --on-budget cut",
    "ec77c91": "--model model --preset agent --stop zz --vary /a --half-life 9 --schema true --key-order any",
}


def test_every_released_command_has_its_flags(run):
    for line in (RELEASED / "flags.txt").read_text().splitlines():
        command, *flags = line.split()
        assert set(flags) <= set(re.findall(r"-[\w-]+", run(command, "--help").out))


@pytest.mark.parametrize("name", RUNS)
def test_a_released_batch_result_resumes(run, tiny, name):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    shutil.copytree(tiny, "model")
    output = Path(f"{name}.out.jsonl")
    *kept, _ = output.read_bytes().splitlines()
    done = run("batch", "in.jsonl", "-o", output, "--max-new-tokens", 4, *RUNS[name].split())
    assert "resuming after 3 of 5 rows" in done.err
    lines = output.read_bytes().splitlines()
    assert lines[:3] == kept
    for number, row in enumerate(map(json.loads, lines[3:]), 4):
        assert row["line"] == number
        assert row.keys() >= {"text", "finish_reason", "spans", "loops", "run"}
        assert row["run"] == json.loads(kept[0])["run"]
    assert number == 5


def test_a_batch_of_the_first_release_goes_on_under_its_own_default(run, tiny, monkeypatch):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    shutil.copytree(tiny, "model")
    policies, answer = [], Model.answer
    monkeypatch.setattr(
        Model, "answer", lambda *given: policies.extend(row["policy"] for row in given[3]) or answer(*given)
    )
    done = run("batch", "in.jsonl", "-o", "plain.out.jsonl", "--max-new-tokens", 4, "--model", "model")
    assert "its default goes on" in done.err
    assert Policy(frequency_penalty=0.2, presence_penalty=0.2) in policies
