"""A user's script under mypy and pyright: what is right passes, and each line marked `# wrong` is an error."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
from typing import Any, assert_type

from pydantic import BaseModel

import safedecode
from safedecode import Event, Policy, Result


class Order(BaseModel):
    count: int


def weather(city: str) -> str:
    return city


async def use(model: Any, tokenizer: Any, prompts: list[str], messages: list[dict[str, str]]) -> None:
    result = safedecode.generate(model, tokenizer, "Hi", schema=Order, seed=1, logprobs=True, stop=["x"], top_p=0.9)
    assert_type(result, Result[Order])
    assert_type(result.data, Order | None)
    assert_type(safedecode.generate(model, tokenizer, messages, schema=list[Order]).data, list[Order] | None)
    assert_type(safedecode.generate(model, tokenizer, prompts, schema=Order), list[Result[Order]])
    assert_type(safedecode.generate(model, tokenizer, [messages, messages])[0].text, str)
    assert_type(safedecode.generate(model, tokenizer, "Hi", schema={"type": "null"}, policy="chat").text, str)
    assert_type(await safedecode.agenerate(model, tokenizer, "Hi", schema=Order), Result[Order])
    for event in safedecode.stream(model, tokenizer, "Hi", schema=Order):
        assert_type(event, Event[Order])
    async for later in safedecode.astream(model, tokenizer, "Hi", schema=Order, key_order="any"):
        assert_type(later.result, Result[Order] | None)
    safedecode.generate(model, tokenizer, messages, tools=[weather, Order], tool_choice="required")
    safedecode.wrap(model, tokenizer, Policy(exempt=["a", 1]), schema=Order, vary=["/*/city"], half_life=64)
    safedecode.SafeLogitsProcessor(tokenizer, "json", max_new_tokens=9, logit_bias={"a": -1.0})

    safedecode.genrate(model, tokenizer, "Hi")  # wrong
    safedecode.generate(model, tokenizer, "Hi", on_budget="clsoe")  # wrong
    safedecode.generate(model, tokenizer, "Hi", frequncy_penalty=1)  # wrong
    safedecode.stream(model, tokenizer, "Hi", loop_guard="no")  # wrong
    safedecode.wrap(model, tokenizer, loop_exit="open")  # wrong
    safedecode.SafeLogitsProcessor(tokenizer, window="long")  # wrong
    safedecode.explain(model, tokenizer, "Hi", key_order="none")  # wrong
    Policy(repetition_form="logits")  # wrong
    print(result.data and result.data.cuont)  # wrong
"""
WRONG = {number for number, line in enumerate(SCRIPT.split("\n"), 1) if line.endswith("# wrong")}
CHECKERS = {
    "mypy": ["mypy"],  # with the options of `make lint`, whose cache saves it a minute
    "pyright": ["pyright", "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_type_checker_finds_the_mistakes_and_no_others(checker, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    report = subprocess.run(
        [sys.executable, "-m", *CHECKERS[checker], str(script)], cwd=ROOT, capture_output=True, text=True
    )
    errors = {int(line) for line in re.findall(r"script\.py:(\d+)(?::\d+ -|:) error", report.stdout)}
    assert errors == WRONG, report.stdout + report.stderr
