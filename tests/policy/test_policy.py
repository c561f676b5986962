import dataclasses
import math
import pickle
import re
import subprocess
import sys

import pytest

import safedecode
from safedecode import Policy, PolicyError
from safedecode._policy import merge
from safedecode._policy.presets import PRESETS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty must be a number greater than 0.*got 0"),
        ({"repetition_penalty": math.nan}, "repetition_penalty .*got nan"),
        ({"frequency_penalty": math.inf}, "frequency_penalty must be a number from .* got inf"),
        ({"presence_penalty": "0.5"}, "presence_penalty .*got '0.5'"),
        ({"presence_penalty": True}, "presence_penalty .*got True"),
        ({"frequncy_penalty": 1}, "'frequncy_penalty'; did you mean 'frequency_penalty'"),
        ({"window": 0}, "window must be a whole number from 1 up, got 0"),
        ({"window": 16**5000}, "window .*got a huge number"),
        ({"window": 2.5}, "window .*got 2.5"),
        ({"count_prompt": 1}, "count_prompt must be one of False, True, 'assistant', got 1"),
        ({"protect": ["stopwords"]}, "protect: unknown role 'stopwords'; did you mean 'stopword'"),
        ({"languages": ["klingon"]}, "unknown language 'klingon'; choose from en, de"),
        ({"exempt": "Acme"}, "exempt must be a list"),
        ({"exempt": [""]}, "each entry of exempt"),
        ({"exempt": [-1]}, "a token id in exempt .*got -1"),
        ({"exempt": {"Acme": 2}}, r"exempt\['Acme'\] must be a number from 0 to 1, got 2"),
        ({"exempt": ["a"] * 100_001}, "at most 100,000 entries"),
        ({"penalize": {"a": 1}}, "only exempt takes weights"),
        ({"logit_bias": {1: math.inf}}, r"logit_bias\[1\] .*-inf to ban, got inf"),
        ({"mode": "yaml"}, "mode must be one of 'auto', 'prose', 'code', 'json', got 'yaml'"),
        ({"modes": {"jsno": {}}}, "unknown mode 'jsno'; did you mean 'json'"),
        ({"modes": {"json": {"window": 5}}}, r"modes\['json'\]: window holds for a whole reply"),
        ({"modes": {"code": {"dry_base": 0}}}, r"modes\['code'\]: dry_base must be"),
        ({"loop_patience": -1}, "loop_patience must be a number greater than 0"),
    ],
)
def test_a_bad_option_names_itself_its_range_and_its_value(options, message):
    with pytest.raises(PolicyError, match=message):
        Policy(**options)


def test_errors_are_value_errors_too():
    assert issubclass(PolicyError, ValueError)
    assert issubclass(safedecode.SchemaError, ValueError)


def test_a_policy_is_a_frozen_value():
    words = ["Acme"]
    policy = Policy(exempt=words, logit_bias={re.compile("a"): 1}, modes={"json": {"presence_penalty": 1}})
    words.append("Other")
    assert policy.exempt == ("Acme",)
    assert {pickle.loads(pickle.dumps(policy))} == {policy}
    assert dataclasses.replace(policy, window=3).window == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.window = 3


def test_policies_merge_field_by_field():
    first = Policy(
        window=9, frequency_penalty=1, modes={"json": {"presence_penalty": 1}, "code": {"loop_guard": False}}
    )
    merged = merge(first, None, Policy(frequency_penalty=0, modes={"json": {"dry_base": 2}}))
    sections = {"json": {"presence_penalty": 1, "dry_base": 2}, "code": {"loop_guard": False}}
    assert merged == Policy(window=9, frequency_penalty=0, modes=sections)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("chat", 1.1, 1.2), ("summary", 1.1, 1.2), ("creative", 1, 1.15), ("technical", 1.15, 1.3), ("code", 1, 1.1)],
)
def test_presets_follow_common_advice(name, low, high):
    assert low <= (Policy.preset(name).repetition_penalty or 1) <= high


def test_presets_are_known_by_name():
    assert set(PRESETS) == {"chat", "creative", "technical", "summary", "code", "json", "faithful"}
    with pytest.raises(PolicyError, match="did you mean 'creative'"):
        Policy.preset("creativ")


def test_importing_and_classifying_load_no_torch():
    script = "import safedecode, sys; safedecode.classify('a'); safedecode.Policy(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
