import dataclasses
import math
import pickle
import re
import subprocess
import sys
from fractions import Fraction
from typing import get_type_hints

import numpy as np
import pytest

import safedecode
from safedecode import Policy, PolicyError
from safedecode._policy import OPTIONS, merge
from safedecode._policy.policy import PRESETS, PolicyKeywords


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
        ({"count_prompt": 1}, "count_prompt must be False, True or 'assistant', got 1"),
        ({"protect": ["stopwords"]}, r"protect\[0\]: unknown role 'stopwords'; did you mean 'stopword'"),
        ({"languages": ["klingon"]}, "unknown language 'klingon'; choose from .*de, .*en"),
        ({"exempt": "Acme"}, "exempt must be a list"),
        ({"exempt": [""]}, r"exempt\[0\] must be .* text of 1 to 1000 characters, got ''"),
        ({"exempt": [-1]}, r"exempt\[0\] must be a token id from 0 up.*got -1"),
        ({"exempt": {"Acme": 2}}, "exempt.Acme must be a number from 0 to 1, got 2"),
        ({"exempt": ["a"] * 100_001}, "at most 100,000 entries"),
        ({"penalize": {"a": 1}}, "only exempt takes weights"),
        ({"logit_bias": {1: math.inf}}, r"logit_bias\[1\] .*-inf to ban, got inf"),
        ({"mode": "yaml"}, "mode must be 'auto', 'prose', 'code' or 'json', got 'yaml'"),
        ({"modes": {"jsno": {}}}, "unknown mode 'jsno'; did you mean 'json'"),
        ({"modes": {"json": {"window": 5}}}, "modes.json.window holds for a whole reply"),
        ({"modes": {"code": {"dry_base": 0}}}, "modes.code.dry_base must be"),
        ({"loop_guard": 1}, "loop_guard must be True or False, got 1"),
        ({"logit_bias": {-1: 2}}, "each key of logit_bias must be a token id"),
        ({"penalize": [re.compile(b"a")]}, r"penalize\[0\] must be"),
        ({"vary": ["city"]}, r"vary\[0\] must be a JSON pointer such as '/\*/city', got 'city'"),
        ({"vary": {"/city": "Paris"}}, r"vary\['/city'\] must be a list of values, got 'Paris'"),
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


def test_numbers_and_collections_of_any_kind_are_taken():
    policy = Policy(
        window=np.int64(3), dry_base=2, half_life=Fraction(1, 2), max_penalty=np.float32(1), exempt=np.array([4, 5])
    )
    assert repr(policy) == "Policy(dry_base=2.0, half_life=0.5, max_penalty=1.0, window=3, exempt=(4, 5))"
    assert (
        Policy(stopwords={"b", "a"}) == Policy(stopwords=(word for word in "ab")) == Policy(stopwords={"a": 1, "b": 2})
    )


@pytest.mark.parametrize("option", ["logit_bias", "exempt"])
def test_weights_differ_from_their_reverse_since_the_later_entry_wins(option):
    weights = {"apple": 0.2, " Apple": 0.7}
    one, reverse = Policy(**{option: weights}), Policy(**{option: dict(reversed(weights.items()))})
    assert one != reverse
    assert len({one, reverse, Policy(**{option: weights})}) == 2
    assert getattr(reverse, option) == weights


def test_the_order_of_sections_plays_no_part():
    assert Policy(modes={"json": {}, "code": {}}) == Policy(modes={"code": {}, "json": {}})


def test_the_typed_keywords_are_the_fields():
    assert get_type_hints(PolicyKeywords) == get_type_hints(Policy)


def test_help_explains_each_option():
    text = " ".join(Policy.__doc__.split())
    assert [name for name, option in OPTIONS.items() if f"{name} {option['help']}" not in text] == []
    assert [name for name in PRESETS if f"`{name}`" not in Policy.preset.__doc__] == []


def test_policies_merge_field_by_field():
    first = Policy(
        window=9, frequency_penalty=1, modes={"json": {"presence_penalty": 1}, "code": {"loop_guard": False}}
    )
    merged = merge(first, None, Policy(frequency_penalty=0, modes={"json": {"dry_base": 2}}))
    sections = {"json": {"presence_penalty": 1, "dry_base": 2}, "code": {"loop_guard": False}}
    assert merged == Policy(window=9, frequency_penalty=0, modes=sections)


def test_presets_are_known_by_name():
    assert set(PRESETS) == {"chat", "creative", "technical", "summary", "code", "json", "agent", "faithful"}
    with pytest.raises(PolicyError, match="did you mean 'creative'"):
        Policy.preset("creativ")


def test_importing_and_classifying_load_no_torch():
    script = "import safedecode, sys; safedecode.classify('a'); safedecode.Policy(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
