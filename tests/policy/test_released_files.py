"""The files in `released/` were written by `Policy.save` of version 0.1.0, and must always open whole."""

import math
import re
from pathlib import Path

import pytest

from safedecode import Policy


@pytest.mark.parametrize("extension", ["toml", "json", "yaml"])
def test_a_released_policy_file_opens_whole(extension):
    assert Policy.load(Path(__file__).parent / f"released/every_option.{extension}") == Policy(
        repetition_penalty=1.2,
        frequency_penalty=-0.5,
        presence_penalty=0,
        repetition_form="logprob",
        no_repeat_ngram_size=3,
        dry_multiplier=0.8,
        dry_base=2,
        dry_allowed_length=3,
        window=64,
        count_prompt="assistant",
        exempt={"13": 0.5, 13: 1, re.compile("a.b", re.I | re.S): 0.25, "no": 0},
        penalize=["null", "null", 7, "1e3", " - x: y\x85"],
        protect=(),
        languages=["de", "ja"],
        stopwords=["on", "2024"],
        logit_bias={"delve": -math.inf, 5: 2},
        mode="prose",
        modes={"code": {"exempt": {}}, "json": {}},
        loop_guard=False,
        loop_patience=2,
        loop_exit="close",
    )
