import os

import pytest

if not os.environ.get("VLLM_CPU_SHIM"):
    pytest.skip("the real vLLM engine has an environment of its own: `make test-vllm`", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="rewrite recorded.jsonl, which the fast tests replay")
    parser.addoption("--schemas", type=int, default=30, help="how many of the 300 real schemas to close")
