import copy
import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

from harness.vllm_engine import Engine, config
from safedecode import PolicyError, SafeDecodeError
from safedecode._hosts.vllm.server import Server, check_version
from tests.hosts.vllm.samples import REVIEW, closing


def test_no_table_is_left_for_the_first_loop_or_schema_to_build(tokenizer, prompt, scores):
    fresh = copy.deepcopy(tokenizer)
    engine = Engine(fresh)
    tables = engine.host._server.vocabulary._tables
    built = set(tables)
    engine.host.add_request(0, closing(REVIEW, max_tokens=220))
    assert engine.apply(scores, (0, prompt, tokenizer.encode('{"review": "' + "ha " * 200))).isinf().any()
    assert {table.__name__ for table in tables.keys() - built} <= {"_first_matcher", "most_growth"}  # its own


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"safedecode_policy": "missing.toml"}, "missing.toml"),
        ({"safedecode_policy": 3}, "path of a policy file"),
        ({"safedecode": "policy.toml"}, "safedecode_policy"),
    ],
)
def test_a_bad_server_policy_stops_the_start(tokenizer, settings, cause):
    with pytest.raises(PolicyError, match=cause):
        Server(config(settings=settings), tokenizer)


def test_what_is_not_supported_stops_the_start(tokenizer, monkeypatch):
    for version in ("0.35.0", "0.35.2rc1+cpu", "0.36.0"):
        check_version(version)
    for version in ("0.33.1", "0.37.0", "0.350.0", "1.0.35", "dev"):
        with pytest.raises(SafeDecodeError, match=f"needs vLLM 0.35.x or 0.36.x, but {version} is installed"):
            check_version(version)
    with pytest.raises(SafeDecodeError, match="needs a transformers tokenizer"):
        Server(config(), None)
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(SafeDecodeError, match="Rust front end"):
        Server(config(), tokenizer)


def test_importing_the_plug_in_names_a_missing_or_unsupported_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModuleNotFoundError, match="install the vllm extra"):
        importlib.import_module("safedecode.vllm")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.20.1"))
    with pytest.raises(SafeDecodeError, match=r"0\.20\.1 is installed"):
        importlib.import_module("safedecode.vllm")


def test_installing_safedecode_registers_nothing_with_vllm():
    assert not any(
        point.group.startswith("vllm") for point in importlib.metadata.distribution("safedecode").entry_points
    )
