"""A wheel and a git URL, each installed outside the checkout, are whole."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, SMOLLM2, python_blocks

PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.real_model
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_readme_and_the_command(source, tmp_path):
    if source == "wheel":
        run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT])
        requirement = next(tmp_path.glob("*.whl"))
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    run([*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement])
    if source == "wheel":
        assert files_in(site / "safedecode") == files_in(ROOT / "safedecode")

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}}
    script = python_blocks(ROOT / "README.md")[0] + "\nprint(safedecode.__file__)"
    *reply, origin = run([sys.executable, "-c", script], **outside).splitlines()
    assert reply
    assert origin.startswith(str(site))
    assert run(
        [site / "bin/safedecode", "generate", "Hi", "--model", SMOLLM2, "--max-new-tokens", "4"], **outside
    ).strip()
