"""What a request may ask of the vLLM plug-in, and what is a 400."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

from harness.vllm_engine import Engine, Params
from safedecode import Policy, PolicyError
from safedecode._core import limits
from safedecode._hosts.vllm.admission import admit
from tests.hosts.vllm.samples import PROSE
from tests.support import STRONG, token


def test_a_request_with_no_options_gets_the_default_policy(served, expected, scores):
    assert torch.equal(served(Params()), expected())
    assert not torch.equal(expected(), scores[0])


def test_penalties_are_taken_over_once_and_given_back(tokenizer):
    theirs = {"other_plugin": 1}
    params = Params(**STRONG, extra_args=theirs)
    admit(params)
    assert (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) == (1, 0, 0)
    assert theirs == {"other_plugin": 1}
    once = copy.deepcopy(params)
    admit(params)
    assert params == once
    params.extra_args["safedecode"], params.presence_penalty = 0, 0.1
    admit(params)
    assert params == Params(**STRONG | {"presence_penalty": 0.1}, extra_args={"other_plugin": 1, "safedecode": 0})


def test_penalties_that_vllm_still_applies_are_not_applied_again(tokenizer, prompt, scores):
    engine = Engine(tokenizer)
    engine.host.add_request(0, Params(**STRONG))
    assert torch.equal(engine.apply(scores, (0, prompt, tokenizer.encode(PROSE))), scores)


def test_the_checkpoint_then_the_operator_then_the_request_decide(served, expected, tmp_path):
    (tmp_path / "policy.toml").write_text("repetition_penalty = 1.2\nfrequency_penalty = 0.7\n")
    server = {
        "settings": {"safedecode_policy": str(tmp_path / "policy.toml")},
        "checkpoint": {"repetition_penalty": 1.05},
    }
    operators = expected(repetition_penalty=1.2, frequency_penalty=0.7)
    assert torch.equal(served(Params(), **server), operators)
    assert torch.equal(served(Params(repetition_penalty=1.05), **server), operators)
    assert torch.equal(
        served(Params(frequency_penalty=0.1), **server), expected(repetition_penalty=1.2, frequency_penalty=0.1)
    )
    both = Params(frequency_penalty=0.1, extra_args={"frequency_penalty": 0})
    assert torch.equal(served(both, **server), expected(repetition_penalty=1.2))
    filled = served(Params(repetition_penalty=1.05), checkpoint=server["checkpoint"])
    assert torch.equal(filled, expected(repetition_penalty=1.05))
    assert torch.equal(served(Params(), settings={"safedecode_policy": "code"}), expected(policy="code"))


@pytest.mark.parametrize(
    ("xargs", "options"),
    [
        ({"count_prompt": 1, "protect": [], "safedecode": 1}, {"count_prompt": True, "protect": []}),
        ({"policy": "creative", "window": 6}, {"policy": "creative", "window": 6}),
        ({"exempt": ["roses", "water"]}, {"exempt": ["roses", "water"]}),
        ({"exempt": '{"roses": 0.5}'}, {"exempt": {"roses": 0.5}}),
        ({"modes": '{"prose": {"presence_penalty": 3}}'}, {"modes": {"prose": {"presence_penalty": 3}}}),
        ({"logit_bias": {" tulips": 2}}, {"logit_bias": {" tulips": 2}}),
        ({"presence_penalty": 3, "loop_rewind": 0, "loop_guard": 0}, {"presence_penalty": 3}),
    ],
)
def test_options_arrive_as_vllm_xargs_carries_them(served, expected, xargs, options):
    adjusted = served(Params(extra_args=STRONG | xargs | {"kv_transfer_params": {"other": object()}}))
    assert torch.equal(adjusted, expected(**STRONG | options))
    assert not torch.equal(adjusted, expected(**STRONG))


def test_a_source_to_be_faithful_to_turns_the_default_penalty_off(served, scores, prompt):
    pictured = {"hf_config": SimpleNamespace(image_token_id=7)}
    assert torch.equal(served(Params(), prompt=[7, *prompt], **pictured), scores[0])
    assert not torch.equal(served(Params(), **pictured), scores[0])
    assert torch.equal(served(Params(), is_encoder_decoder=True), scores[0])


def test_only_the_end_of_a_long_prompt_is_counted(served, tokenizer, scores, monkeypatch):
    monkeypatch.setattr(limits, "COUNTED_PROMPT_TOKENS", 4)
    prompt = tokenizer.encode("A cat sat on a mat, and a dog on a")
    lowered = served(Params(extra_args={"count_prompt": 1}), reply="", prompt=prompt) < scores[0]
    assert lowered.nonzero().flatten().tolist() == [token(tokenizer, " dog")]


def test_an_entry_that_matches_no_token_is_logged_and_the_rest_hold(served, expected, log):
    xargs = {"exempt": [{"id": 10**6}, "roses"], "modes": {"prose": {"logit_bias": {"\x04": 1, " tulips": 2}}}}
    holding = {"exempt": ["roses"], "modes": {"prose": {"logit_bias": {" tulips": 2}}}}
    assert torch.equal(served(Params(**STRONG, extra_args=xargs)), expected(**STRONG, **holding))
    assert "a token id in exempt must be from 0 to 49151" in log.text


@pytest.mark.parametrize(
    ("xargs", "cause"),
    [
        ({"frequency_penalti": 1}, "did you mean 'frequency_penalty'"),
        ({"safedecode_window": 1}, "unknown option 'safedecode_window'"),
        ({"safedecode": '{"window": 3}'}, "safedecode must be true or false"),
        ({"safedecode_penalties": [1]}, "not for a request to set"),
        ({"loop_guard": 2}, "loop_guard must be"),
        ({"modes": "{oops"}, "modes is not valid JSON"),
        ({"modes": "[" * 5000}, "modes is not valid JSON"),
        ({"policy": "policy.toml"}, "unknown preset"),
        ({"preset": "chat"}, "names a preset with 'policy'"),
        ({"policy": Policy()}, "plain data"),
        ({"schema": "schemas/order.json"}, "schema is no option in vLLM"),
        ({"loop_rewind": 1}, "cannot rewind"),
        ({"on_loop": "stop"}, "on_loop must be"),
        ({"key_order": "any"}, "key_order is no option in vLLM: its own grammar decides"),
        ({"tools": "[]"}, "tools is no option in vLLM: give it in the request itself"),
        ({"tool_choice": "auto"}, "give it in the request itself"),
        ({"parallel_tool_calls": 0}, "give it in the request itself"),
        ({"schema_in_prompt": 1}, "the prompt is built before"),
        ({"on_budget": "raise"}, "on_budget must be 'cut' or 'close'"),
        ({"on_budget": "close"}, "needs JSON or a regex"),
        ({"exempt": '[{"pattern": "(a+)+$"}]'}, "a request cannot give a pattern"),
        ({"modes": '{"json": {"penalize": [{"pattern": "a"}]}}'}, "a request cannot give a pattern"),
        ({"exempt": [f"a{n}" for n in range(200)], "stopwords": [f"b{n}" for n in range(57)]}, "256 entries in all"),
        ({"exempt": ["a" * 101]}, "at most 100 characters"),
        ({"exempt": ["a" * 100] * 200}, "at most 16,000 characters"),
        (dict.fromkeys(map(str, range(101)), 1), "at most 100 keys"),
    ],
)
def test_bad_options_are_refused_and_the_request_is_left_as_it_was(xargs, cause):
    params = Params(**STRONG, extra_args=xargs)
    with pytest.raises(ValueError, match=cause):
        admit(params)
    assert params == Params(**STRONG, extra_args=xargs)


def test_a_request_cannot_name_a_file(tmp_path):
    (path := tmp_path / "words.txt").write_text("garden\n")
    for value in (str(path), json.dumps({"file": str(path)}), json.dumps([{"file": str(path)}])):
        with pytest.raises(PolicyError):
            admit(Params(extra_args={"stopwords": value}))


@pytest.mark.parametrize(
    ("xargs", "options"),
    [
        ({"half_life": 8}, {"half_life": 8}),
        ({"max_penalty": 0.25}, {"max_penalty": 0.25}),
        ({"vary": ["/*/city"]}, {"vary": ["/*/city"]}),
        ({"vary": '{"/*/city": ["Oslo"]}'}, {"vary": {"/*/city": ["Oslo"]}}),
    ],
)
def test_fading_bounds_and_varied_values_work_as_in_the_transformers_host(served, expected, xargs, options):
    reply = '[{"city": "Paris"}, {"city": "Paris' if "vary" in options else PROSE
    adjusted = served(Params(**STRONG, extra_args=xargs), reply)
    assert torch.equal(adjusted, expected(reply, **STRONG, **options))
    assert not torch.equal(adjusted, expected(reply, **STRONG))
