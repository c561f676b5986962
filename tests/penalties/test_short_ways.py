"""The short ways for common tokens and rows give what the long ways do, bit for bit."""

import re

import pytest
import torch

from harness.replay import STRONG
from safedecode._hosts.scores import adjust
from safedecode._penalties.roles import RoleTracker
from safedecode._reading import Zone
from tests.penalties.support import charges, started
from tests.support import ROOT, encode, read_rows, shared_path

CASES = [row for name in ("keep", "keep_more", "keep_own") for row in read_rows(ROOT / f"tests/cases/{name}.jsonl")]
POLICIES = {
    "default": {},
    "strong": STRONG,
    "window": {**STRONG, "window": 16, "repetition_form": "logprob"},
    "phrases": {"no_repeat_ngram_size": 3, "modes": {"code": {"logit_bias": {"def": 1}}}},
    "only a bias": {"repetition_penalty": 1.0, "modes": {"json": {"logit_bias": {"name": 1}}}},
}


def steps(tokenizer, case, **options):
    sequence = started(tokenizer, case["prompt"], **options)
    for token in encode(tokenizer, re.sub("[⟦⟧]", "", case["reply"]))[:400]:
        sequence.accept(token)
        yield sequence


@pytest.mark.parametrize("policy", POLICIES)
def test_a_tally_is_the_adjustment(tokenizer, policy):
    scores, tallies = torch.randn(1, len(tokenizer)), 0
    for case in CASES[::6]:
        for sequence in steps(tokenizer, case, **POLICIES[policy]):
            if tally := sequence.tally():
                tallies += 1
                assert torch.equal(adjust(scores, [tally]), adjust(scores, [sequence.adjustment()])), case["id"]
    assert tallies > 100


@pytest.mark.parametrize("source", ["cases", "real replies"])
def test_running_on_through_text_is_reading_the_token_in_full(any_tokenizer, monkeypatch, source):
    cases = CASES if source == "cases" else read_rows(shared_path("data/honest.jsonl"))[::12]

    def all_charges():
        return [[charges(sequence) for sequence in steps(any_tokenizer, case, **STRONG)] for case in cases]

    short = all_charges()
    runs_on = RoleTracker.runs_on  # in code it passes words over on purpose
    monkeypatch.setattr(RoleTracker, "runs_on", lambda self, reader: reader.zone != Zone.TEXT and runs_on(self, reader))
    assert [case["id"] for case, one, other in zip(cases, short, all_charges(), strict=True) if one != other] == []
