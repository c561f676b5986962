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

from harness.looping import ends_in_loop
from tests_vllm.stand_ins import MODEL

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
def client(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    (folder / "policy.toml").write_text("[modes.prose]\nlogit_bias = [{text = ' time', bias = '-inf'}]\n")
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)),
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
        client.completions.create(model=MODEL, prompt=prompt, max_tokens=1, temperature=0, extra_body=body)
        .choices[0]
        .text
    )


def chat(client, text, schema, xargs, **request):
    reply = client.chat.completions.create(
        model=MODEL,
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
        ({"exempt": json.dumps([{"id": 10**6}])}, "a token id in exempt must be from 0 to 49151"),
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
        list(client.completions.create(model=MODEL, prompt="Hi", stream=True, extra_body={"vllm_xargs": {"window": 0}}))


def test_a_budget_that_no_document_fits_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="too small for this schema"):
        chat(client, "Hi", REVIEW, {"on_budget": "close"}, max_tokens=4)


def test_a_document_that_stock_vllm_cuts_is_closed_when_asked(client):
    question = "Review the film Casablanca."
    (stock,) = chat(client, question, REVIEW, STOCK, max_tokens=28)
    (closed,) = chat(client, question, REVIEW, {"on_budget": "close"}, max_tokens=28)
    assert stock.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(stock.message.content)
    assert closed.finish_reason == "stop"
    jsonschema.validate(json.loads(closed.message.content), REVIEW)


def test_a_loop_in_a_string_is_left_with_no_change_to_the_request(client):
    schema = {"type": "object", "properties": {"chant": {"type": "string"}}, "required": ["chant"]}
    schema["additionalProperties"] = False
    with ThreadPoolExecutor() as pool:
        (stock,), (ours,) = pool.map(
            lambda xargs: chat(client, "Write a football chant.", schema, xargs, max_tokens=100), [STOCK, None]
        )
    print(stock.message.content, ours.message.content, sep="\n")
    assert stock.finish_reason == "length"
    assert ends_in_loop(stock.message.content)
    assert ours.finish_reason == "stop"
    jsonschema.validate(json.loads(ours.message.content), schema)
