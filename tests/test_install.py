"""A wheel and a git URL, each installed outside the checkout, are whole."""

import os
import subprocess
import sys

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
