"""The plug-in behind `vllm serve`, on loopback, through the `openai` client."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest

from tests.support import SMOLLM2

SMALL = "--dtype bfloat16 --enforce-eager --max-model-len 256 --max-num-seqs 3 --gpu-memory-utilization 0.2"
START_SECONDS = 600
STOCK = {"safedecode": False}
REVIEW = {
    "type": "object",
    "properties": {"review": {"type": "string"}, "verdict": {"enum": ["good", "bad"]}},
    "required": ["review", "verdict"],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def client(folder):
    port = free_port()
    (folder / "policy.toml").write_text("[modes.prose]\nlogit_bias = [{text = ' time', bias = '-inf'}]\n")
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", SMOLLM2, "--host", "127.0.0.1", "--port", str(port)),
        *("--logits-processors", "safedecode.vllm:SafeLogitsProcessor"),
        *("--additional-config", json.dumps({"safedecode_policy": str(folder / "policy.toml")})),
        *(*SMALL.split(), "--kv-cache-memory-bytes", str(200 * 2**20), "-cc", '{"custom_ops": ["none"]}'),
    ]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in (text := (folder / "log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, text[-4000:]  # noqa: PT018
            time.sleep(1)
        yield client
        assert "unadjusted" not in (folder / "log").read_text()
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def next_word(client, xargs=None, prompt="Once upon a", **more):
    body = {"vllm_xargs": xargs, **more}
    return (
        client.completions.create(model=SMOLLM2, prompt=prompt, max_tokens=1, temperature=0, extra_body=body)
        .choices[0]
        .text
    )


def chat(client, text, schema, xargs, **request):
    reply = client.chat.completions.create(
        model=SMOLLM2,
        messages=[{"role": "user", "content": text}],
        response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
        extra_body={"vllm_xargs": xargs},
        **{"temperature": 0, **request},
    )
    return reply.choices


def test_the_operators_policy_holds_until_a_request_says_otherwise(client):
    assert next_word(client, STOCK) == " time"
    assert next_word(client) != " time"
    assert next_word(client, {"modes": json.dumps({"prose": {"logit_bias": {" harbour": 100}}})}) == " harbour"


def test_a_requests_own_penalty_falls_on_content_only(client):
    strong = {"repetition_penalty": 100}
    counted = {"count_prompt": True}
    content, stopword = (
        "We like cats and dogs. They like cats and",
        "The top of the hill, the end of the road, the edge of",
    )
    assert next_word(client, counted, content) == " dogs"
    assert next_word(client, counted | {"protect": ["stopword"]}, content, **strong) != " dogs"
    assert next_word(client, STOCK, stopword, **strong) != " the"
    assert next_word(client, counted, stopword, **strong) == " the"


@pytest.mark.parametrize(
    ("xargs", "cause"),
    [
        ({"frequency_penalti": 1}, "did you mean 'frequency_penalty'"),
        ({"window": 0}, "window must be a whole number"),
        ({"loop_rewind": True}, "cannot rewind"),
        ({"key_order": "any"}, "its own grammar decides the order of keys"),
        ({"exempt": json.dumps([{"pattern": "(a+)+$"}])}, "a request cannot give a pattern"),
        ({"exempt": [f"word{number}" for number in range(1000)]}, "256 entries"),
        ({"policy": "policy.toml"}, "unknown preset"),
        ({"on_budget": "close"}, "needs JSON or a regex"),
    ],
)
def test_bad_options_are_a_400_that_names_the_cause(client, xargs, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        next_word(client, xargs)


def test_a_streamed_request_is_told_the_cause_too(client):
    with pytest.raises(openai.APIError, match="window must be a whole number"):
        list(
            client.completions.create(model=SMOLLM2, prompt="Hi", stream=True, extra_body={"vllm_xargs": {"window": 0}})
        )


def test_a_document_that_stock_vllm_cuts_is_closed_when_asked(client):
    question = "Review the film Casablanca."
    with ThreadPoolExecutor() as pool:
        (stock,), (closed,) = pool.map(
            lambda xargs: chat(client, question, REVIEW, xargs, max_tokens=20), [STOCK, {"on_budget": "close"}]
        )
    assert stock.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(stock.message.content)
    assert closed.finish_reason == "stop"
    jsonschema.validate(json.loads(closed.message.content), REVIEW)


def test_a_loop_in_a_string_is_left_and_logged(client, folder):
    schema = {"type": "object", "properties": {"chant": {"type": "string"}}, "required": ["chant"]}
    schema["additionalProperties"] = False
    # This model writes "Bravo, Bravo, ..." without end. Less patience only makes the test shorter.
    (reply,) = chat(
        client, "Write a football chant.", schema, {"loop_patience": 0.3, "on_loop": "close"}, max_tokens=160
    )
    logged = [line for line in (folder / "log").read_text().splitlines() if "the loop guard acts" in line]
    print(reply.message.content, *logged, sep="\n")
    assert reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.message.content), schema)
    assert len(logged) == 1
    assert logged[0].endswith("in JSON at '/chant'")
