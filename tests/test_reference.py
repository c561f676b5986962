"""The package describes itself: in docstrings, in the reference page that is built from them, and by its version."""

import itertools
from importlib import metadata

import pytest

import safedecode
from harness.reference import SECTIONS, reference
from safedecode._cli import main
from safedecode._core.keywords import GenerateKeywords, TransformersKeywords
from safedecode._hosts.load_keywords import LoadKeywords
from tests.support import ROOT


def test_the_reference_page_is_current():
    written = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert written == reference(), "run: python -m harness.reference > docs/reference.md"


def test_the_reference_has_every_public_name():
    listed = itertools.chain.from_iterable(SECTIONS.values())
    assert sorted(listed) == sorted(safedecode.__all__)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        ("generate", GenerateKeywords.__annotations__.keys() - TransformersKeywords.__annotations__.keys()),
        ("load", LoadKeywords.__annotations__.keys()),
    ],
)
def test_a_docstring_names_each_of_our_keywords(function, keywords):
    docstring = getattr(safedecode, function).__doc__
    assert [name for name in sorted(keywords) if f"`{name}`" not in docstring] == []


def test_the_package_and_the_command_give_the_installed_version(monkeypatch, capsys):
    monkeypatch.setattr(metadata, "version", {"safedecode": "7.1.2"}.get)
    assert safedecode.__version__ == "7.1.2"
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == "safedecode 7.1.2\n"


def test_a_checkout_that_is_not_installed_has_an_unknown_version(monkeypatch):
    def not_installed(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", not_installed)
    assert safedecode.__version__ == "0+unknown"
