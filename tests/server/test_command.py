"""`safedecode serve` itself: its default sampling, and how it stops."""

import os
import signal
import subprocess
import sys
import time

import gguf
import openai
import pytest

from safedecode._cli import serve
from safedecode._server.completions.chat import ChatTranslator
from tests.hosts.llama_cpp.test_gguf import LOOPING
from tests.server.test_protocol import HI

LLAMA_SERVER = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@pytest.fixture
def sampling_of(monkeypatch):
    """Gives the sampler's settings for a request, on a server that the command made from some flags."""

    class Made(Exception):
        pass

    def stop_at(served, **_):
        raise Made(served)

    monkeypatch.setattr("safedecode._server.app.make_app", stop_at)

    def sampling_of(model, *flags, **fields):
        with pytest.raises(Made) as made:
            serve.serve(port=0, model=str(model), **dict(flags))
        decoding = ChatTranslator(HI | fields, made.value.args[0]).submission.order.decoding
        return decoding.settled(model_samples=False).keywords

    return sampling_of


def test_a_request_then_the_flags_then_the_file_then_llama_server_decide(sampling_of, write_gguf, monkeypatch):
    plain = write_gguf()
    greedy = ("temperature", 0.0)
    assert sampling_of(plain) == LLAMA_SERVER
    assert sampling_of(plain, greedy) == sampling_of(plain, temperature=0) == {"do_sample": False}
    assert sampling_of(plain, greedy, temperature=1.2) == LLAMA_SERVER | {"temperature": 1.2}
    assert sampling_of(plain, greedy, top_k=5) == LLAMA_SERVER | {"top_k": 5}

    write_header = gguf.GGUFWriter.write_header_to_file

    def with_sampling(writer):
        writer.add_float32("general.sampling.temp", 0.5)
        writer.add_int32("general.sampling.top_k", 20)
        write_header(writer)

    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", with_sampling)
    assert sampling_of(write_gguf(), ("top_k", 7)) == LLAMA_SERVER | {"temperature": 0.5, "top_k": 7}


def test_a_checkpoint_that_asks_for_samples_keeps_its_own_settings(sampling_of, model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    assert sampling_of(tmp_path) == {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 1, "min_p": 0}


def test_a_second_ctrl_c_leaves_at_once_with_one_line(write_gguf):
    command = [sys.executable, "-m", "safedecode", "serve", "--model", write_gguf(follows=LOOPING), "--port", "0"]
    environment = {**os.environ, "SAFEDECODE_API_KEY": ""}
    flags = ["--threads", "1", "--no-loop-guard", "--slots", "1"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            client = openai.OpenAI(base_url=server.stderr.readline().split()[-1], api_key="none")
            with client.chat.completions.create(**HI, stream=True, n=16, extra_body={"min_tokens": 2000}):
                server.send_signal(signal.SIGINT)
                time.sleep(0.3)
                assert server.poll() is None
                server.send_signal(signal.SIGINT)
                assert server.wait(10) == 130
        finally:
            server.kill()
        (line,) = server.stderr.read().splitlines()
    assert "the requests that were running are dropped" in line
