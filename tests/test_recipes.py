"""Each recipe of "With your tools", against the real package."""

import json

import pytest
from fastapi.testclient import TestClient

from tests.support import ROOT, python_blocks, real_model

pytestmark = pytest.mark.real_model
BLOCKS = python_blocks(ROOT / "docs" / "with-your-tools.md")


@pytest.fixture
def run(tokenizer):
    """Runs the recipes that import these packages. The first has names that some others use."""

    def run(*packages):
        names = {"model": real_model(), "tokenizer": tokenizer, "__name__": "recipe"}
        for package in packages:
            exec(next(block for block in BLOCKS if package in block), names)
        return names

    return run


def test_fastapi(run):
    response = TestClient(run("fastapi")["app"]).get("/city", params={"question": "Name the capital of Norway."})
    lines = [json.loads(line) for line in response.iter_lines()]
    assert lines[-1]["valid"]
    assert lines[-1]["partial"]["name"] == "Oslo"
    assert {"name": "Oslo"} in [line["partial"] for line in lines]


def test_langchain(run):
    names = run("fastapi", "langchain")
    assert isinstance(names["capital"], names["City"])


def test_a_picture(run):
    assert "red" in run("fastapi", "SmolVLM")["colour"].lower()


def test_whisper(run):
    names = run("fastapi", "Whisper")
    processor, features = names["processor"], names["features"]
    german = names["whisper"].generate(features, language="de", return_dict_in_generate=True, max_new_tokens=2)
    assert "<|de|>" in processor.tokenizer.convert_ids_to_tokens(german.sequences[0].tolist())
    assert len(names["transcript"]) < 100


def test_datasets(run):
    assert [type(value) for value in run("datasets")["labelled"]["positive"]] == [bool, bool]
