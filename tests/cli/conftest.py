import io
from typing import NamedTuple

import pytest

from harness.tiny_model import save_tiny_model
from safedecode._cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    return str(folder)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        return Run(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def loaded(tiny):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a command gets as far as loading weights."""
    monkeypatch.setattr(
        "safedecode._hosts.transformers.loading.load_model", lambda *_: pytest.fail("the weights were loaded")
    )
