"""A wheel, a git URL and the light install, each installed outside the checkout, are whole."""

import csv
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT, python_blocks

PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def installed(requirement, folder):
    """Where it lies, and the keywords that run a command against it alone."""
    site = folder / "site"
    run([*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement])
    return site, {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}}


@pytest.mark.real_model
def test_a_wheel_has_every_file_and_runs_the_readme(tmp_path):
    run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT])
    site, outside = installed(next(tmp_path.glob("*.whl")), tmp_path)
    assert files_in(site / "safedecode") == files_in(ROOT / "safedecode")
    script = (
        next(block for block in python_blocks(ROOT / "README.md") if "wrap(" in block) + "\nprint(safedecode.__file__)"
    )
    *reply, origin = run([sys.executable, "-c", script], **outside).splitlines()
    assert "Norway" in reply[0].partition("Bergen")[2]
    assert origin.startswith(str(site))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_gives_the_command(tmp_path):
    site, outside = installed(f"git+{ROOT.as_uri()}", tmp_path)
    assert '"mode": "json"' in run([site / "bin/safedecode", "classify", "--json"], input='{"a": 1}', **outside)


def test_the_light_requirements_are_the_projects_less_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    light = [each for each in project["dependencies"] if not each.startswith(("torch", "transformers", "outlines"))]
    listed = [line for line in (ROOT / "requirements-gguf.txt").read_text().splitlines() if not line.startswith("#")]
    assert listed == [*light, *extras["llama"], *extras["serve"]]


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """The environment that the manual's light install makes, but with the llama.cpp that is already built."""
    llama_cpp = pytest.importorskip("llama_cpp", reason="needs the llama extra")
    folder = tmp_path_factory.mktemp("light")
    (folder / "pinned.txt").write_text(f"llama-cpp-python=={llama_cpp.__version__}")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
    environment["CMAKE_ARGS"] = "-DLLAMA_BUILD=OFF"
    environment.setdefault("LLAMA_CPP_LIB_PATH", str(Path(llama_cpp.__file__).with_name("lib")))
    run([sys.executable, "-m", "venv", folder / "venv"])

    manual = (ROOT / "docs/gguf.md").read_text(encoding="utf-8")
    commands = re.search(r"## A light install.*?```sh\n(.*?)```", manual, re.DOTALL)[1]
    for command in commands.splitlines():
        run([*command.split(), "--constraint", folder / "pinned.txt"], cwd=ROOT, env=environment)
    return {"cwd": folder, "env": environment}


def test_the_light_install_is_small_and_runs_a_gguf(light, write_gguf):
    folder = light["cwd"]
    files = [path for path in (folder / "venv/lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 300e6

    (folder / "in.csv").write_text("text\nPaid on 12/25/2024.\n")
    (folder / "schema.json").write_text(
        '{"type": "object", "properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}'
    )
    flags = ["--prompt", "{text}", "--source", "text", "--schema", "schema.json", "--locale", "en_US"]
    run(["safedecode", "batch", "in.csv", "-o", "out.csv", "--model", write_gguf(), *flags], **light)
    with (folder / "out.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", row["day"])

    script = "import pydoc, safedecode, safedecode._server; print(pydoc.render_doc(safedecode))"
    assert "generate" in run(["python", "-c", script], **light)
    (folder / "config.json").write_text("{}")
    refused = subprocess.run(["safedecode", "generate", "Hi", "--model", folder], capture_output=True, **light)
    assert b"torch is not installed, so only a GGUF can be run" in refused.stderr
