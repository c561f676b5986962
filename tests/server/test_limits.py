"""It stays up, and lets no one in."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import safedecode
from safedecode._base import EngineError
from safedecode._cli import main
from safedecode._server.completions.chat import ChatFields
from safedecode._server.fields import OWN_OPTIONS
from tests.hosts.llama_cpp.test_gguf import LOOPING
from tests.server.conftest import saying
from tests.server.test_protocol import HI

ENDLESS = " ".join(map(str, range(100, 999)))


def post(client, body, **keywords):
    content = body if isinstance(body, bytes) else json.dumps(HI | body)
    return httpx.post(f"{client.base_url}chat/completions", content=content, timeout=60, **keywords)


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


def test_a_refusal_names_its_field(serve, tmp_path):
    client, secret = serve(saying("Hello.")), tmp_path / "secret.json"
    secret.write_text("{}")
    refusals = [
        (b"{", "not a JSON object"),
        (b"\xff\xfe\xfd", "not a JSON object"),
        ({"stop": "\ud800"}, "surrogates"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "too deeply"),
        (b'{"temperature": NaN}', "NaN"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"mirostat": 2}, "mirostat would change"),
        ({"grammar": "root ::= x"}, "grammar would change"),
        ({"loop_guard": False}, '"safedecode"'),
        ({"schema_in_prompt": False}, '"safedecode"'),
        ({"add_generation_prompt": True, "continue_final_message": True}, "cannot both be true"),
        ({"samplers": ["temperature", "top_k"]}, "samplers must be"),
        ({"reasoning_format": "deepseek-legacy"}, "reasoning_format must be"),
        ({"prompt": "Hi"}, "prompt would change"),
        ({"response_format": {"schema": {"type": "object"}}}, "response_format.type"),
        ({"messages": [{"role": "user", "content": [None]}]}, "must be an object"),
        ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
        ({"n": 17}, "n must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"messages": []}, "messages must be"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "context holds"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"json_schema": {"enum": list(range(20_000))}}, "at most 64,000"),
        ({"json_schema": {"$ref": secret.as_uri()}}, "secret.json"),
        ({"json_schema": str(secret)}, "json_schema must be"),
        ({"safedecode": {"policy": str(secret)}}, "unknown preset"),
        ({"safedecode": {"exempt": [{"file": str(secret)}]}}, "file"),
        ({"safedecode": {"exempt": [{"pattern": "a+"}]}}, "pattern"),
        ({"safedecode": {"schema": "os:system"}}, "unknown option 'schema'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template is none"),
        (part(type="image_url", image_url={"url": f"{client.base_url}models"}), "data: URL"),
        (part(type="image", path=str(secret)), "text or image_url"),
    ]
    for body, cause in refusals:
        response = post(client, body)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
    assert post(client, b" " * (17 << 20)).status_code == 413
    assert httpx.get(f"{client.base_url}nothing").json()["error"]["message"] == "Not Found"
    assert post(client, {"seed": -1, "cache_prompt": True}).json()["choices"][0]["message"]["content"] == "Hello."


def test_no_value_of_any_field_gives_a_500(serve, write_gguf):
    client = serve(safedecode.load(write_gguf(), threads=1, context=256)[0])
    values = [-1, 0, 10**30, 1e-40, "", "\ud800", True, [], [[]], [{}], [None], {"": None}, {"type": []}, {"1": "x"}]
    places = [lambda value, name=name: {name: value} for name in (*ChatFields.__annotations__, "messages")]
    places += [lambda value, name=name: {"safedecode": {name: value}} for name in OWN_OPTIONS]
    for key in ("role", "content", "tool_calls", "tool_call_id", "name", "reasoning_content"):
        places += [
            lambda value, key=key: {"messages": [{"role": "assistant", "content": "a", key: value}, *HI["messages"]]}
        ]
    places += [
        lambda value, key=key: {"tools": [{"type": "function", "function": {"name": "f", key: value}}]}
        for key in ("name", "parameters", "description")
    ]
    with httpx.Client() as session:
        for body in (HI | {"max_tokens": 2} | place(value) for place in places for value in values):
            response = session.post(f"{client.base_url}chat/completions", content=json.dumps(body))
            assert response.status_code in (200, 400), (body, response.text)


def mutations(value, replacement):
    """Yields copies of a JSON value, each with one of its members or items replaced."""
    keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    for key in keys:
        for inner in (replacement, *mutations(value[key], replacement)):
            changed = value.copy()
            changed[key] = inner
            yield changed


SCHEMA_FORMAT = {"type": "json_schema", "schema": {"type": "null"}}
FULL_BODIES = {
    "responses": {
        "max_output_tokens": 6,
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []},
        "text": {"format": SCHEMA_FORMAT, "verbosity": "low"},
        "reasoning": {"effort": "low"},
        "include": ["a"],
    },
    "messages": {
        "max_tokens": 6,
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "safedecode:"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "a"}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "none"},
        "output_config": {"format": SCHEMA_FORMAT},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["a"],
    },
    "completions": {"max_tokens": 1, "prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "suffix": ""},
}


@pytest.mark.parametrize("route", FULL_BODIES)
def test_no_value_in_the_other_routes_gives_a_500(serve, write_gguf, route):
    client = serve(safedecode.load(write_gguf(), threads=1, context=512)[0])
    url = f"{client.base_url}{route}"
    with httpx.Client() as session:
        assert session.post(url, json=FULL_BODIES[route]).status_code == 200
        for value in (None, -1, "", "\ud800", [[]], {"type": []}):
            for body in mutations(FULL_BODIES[route], value):
                response = session.post(url, content=json.dumps(body))
                assert response.status_code in (200, 400), (body, response.text)


def test_keys_and_origins(serve):
    client, page = serve(saying("Hello."), api_key="sesame"), {"Origin": "https://example.com"}
    key = {"Authorization": "Bearer sesame"}
    statuses = [
        post(client, {}, headers=headers).status_code
        for headers in ({}, {"Authorization": "Bearer no"}, key, key | page)
    ]
    assert statuses == [401, 401, 200, 403]
    assert httpx.get(f"{client.base_url}models").status_code == 401
    assert httpx.get(str(client.base_url).replace("v1/", "health")).json() == {"status": "ok"}
    allowed = post(serve(saying("Hello."), origins=[page["Origin"]]), {}, headers=page)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, page["Origin"])


def test_another_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("SAFEDECODE_API_KEY", raising=False)
    assert main(["serve", "--model", "org/name", "--host", "0.0.0.0"]) == 2
    assert "--api-key" in capsys.readouterr().err


def test_a_full_queue_answers_at_once(serve):
    begun, released = threading.Event(), threading.Event()
    client = serve(saying(lambda _: (begun.set(), released.wait(), "Hello.")[2]), queue=1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, client, {})
        begun.wait()
        second = post(client, {})
        released.set()
    assert (first.result().status_code, second.status_code, second.json()["error"]["type"]) == (
        200,
        429,
        "rate_limit_error",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(serve, stream, caplog):
    steps, has_left = [], threading.Event()

    def reply_to(prompt):
        if len(steps) == 3:
            has_left.wait()
            time.sleep(0.5)
        return "Bye." if "Next" in prompt else ENDLESS

    client = serve(saying(reply_to, steps))
    with caplog.at_level(logging.INFO, "safedecode.server"):
        with pytest.raises((openai.APITimeoutError, httpx.ReadTimeout)):
            list(client.chat.completions.create(**HI, stream=stream, timeout=2))
        has_left.set()
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Next"}])
    assert sum("Hi" in prompt for prompt in steps) == 4
    left, answered = (record.getMessage() for record in caplog.records if record.name == "safedecode.server")
    assert "499" in left
    assert ("4 completion tokens, 0 changes" in answered, "Next" in answered or "Bye" in answered) == (True, False)


@pytest.mark.parametrize(
    ("failure", "logged"), [(EngineError("no memory slot"), "no memory slot"), (KeyError("Hi"), "KeyError in fail")]
)
def test_a_failure_is_a_500_whose_cause_is_logged_without_the_users_text(serve, caplog, failure, logged):
    def fail(prompt):
        raise failure

    response = post(serve(saying(fail)), {})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert logged in caplog.text
    assert "Hi" not in caplog.text


def test_a_client_that_stops_reading_holds_up_nobody(serve):
    client = serve(saying(lambda prompt: "Bye." if "Next" in prompt else ENDLESS))
    with client.chat.completions.create(**HI, stream=True, max_tokens=50):
        assert post(client, {"messages": [{"role": "user", "content": "Next"}]}).status_code == 200


def test_the_command_finishes_its_requests_on_sigterm(write_gguf):
    command = [sys.executable, "-m", "safedecode", "serve", "--model", write_gguf(follows=LOOPING), "--port", "0"]
    environment = {**os.environ, "SAFEDECODE_API_KEY": "sesame"}
    with subprocess.Popen(
        [*command, "--threads", "1", "--no-loop-guard"], stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            client = openai.OpenAI(base_url=server.stderr.readline().split()[-1], api_key="sesame")
            chunks = client.chat.completions.create(
                **HI, stream=True, max_tokens=2000, extra_body={"repeat_penalty": 0.9}
            )
        finally:
            server.send_signal(signal.SIGTERM)
        assert len("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == 2000
        assert "2000 completion tokens" in server.stderr.read()
    assert server.returncode == 0
