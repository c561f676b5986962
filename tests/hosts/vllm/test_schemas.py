"""Structured outputs, which vLLM's grammar masks and the plug-in only follows or closes."""

import copy
import json

import jsonschema
import numpy as np
import pytest
import torch

from harness.vllm_engine import Engine, Params, StructuredOutputs
from safedecode import SchemaError
from safedecode._core import limits
from safedecode._core.sequence import Sequence
from safedecode._hosts.vllm.admission import admit
from safedecode._schema.compile.work import spend
from tests.hosts.vllm.samples import PROSE, REVIEW, closing
from tests.support import STRONG, token


@pytest.mark.parametrize(
    ("constraint", "reply"),
    [
        (StructuredOutputs(REVIEW), '{"review": "It is truly a long good film, all in all", "verdict": "a truly'),
        (
            StructuredOutputs(json.dumps(REVIEW)),
            '{"review": "It is a good film, all in all", "verdict": "a truly bad film", "tag": "so',
        ),
        (StructuredOutputs(regex="(very )+good"), "very good very good film"),
        (StructuredOutputs(choice=["very good, very good", "bad"]), "very good, very"),
        (StructuredOutputs(grammar='root ::= "very good, very good" | "\\"bad\\""'), "very good, very"),
    ],
)
def test_what_the_grammar_fixes_is_protected_and_nothing_is_masked(served, scores, constraint, reply):
    assert not torch.equal(served(Params(**STRONG), reply), scores[0])
    assert torch.equal(served(Params(**STRONG, structured_outputs=constraint, max_tokens=32), reply), scores[0])


def test_free_text_under_a_schema_is_penalised_as_in_the_transformers_host(served, expected, scores):
    reply = '{"review": "' + PROSE
    ours, theirs = (
        served(Params(**STRONG, structured_outputs=StructuredOutputs(REVIEW)), reply),
        expected(reply, **STRONG, schema=REVIEW),
    )
    legal = theirs.isfinite()
    assert torch.equal(ours[legal], theirs[legal])
    assert not torch.equal(ours[legal], scores[0, legal])


@pytest.mark.parametrize("budget", [24, 31, 48])
def test_closing_ends_a_document_and_the_reply_within_max_tokens(tokenizer, prompt, budget):
    import llguidance.hf

    grammar = llguidance.LLMatcher(
        llguidance.hf.from_tokenizer(tokenizer), json.dumps({"grammars": [{"json_schema": REVIEW}]})
    )
    engine, reply, params = Engine(tokenizer), [], closing(REVIEW, max_tokens=budget)
    params.structured_outputs._backend = "guidance"
    engine.add(0, params)
    torch.manual_seed(budget)
    while tokenizer.eos_token_id not in reply:
        legal = np.unpackbits(
            np.frombuffer(grammar.compute_bitmask(), np.uint8), count=len(tokenizer), bitorder="little"
        )
        masked = torch.randn(1, len(tokenizer)).masked_fill(torch.from_numpy(legal == 0), -torch.inf)
        reply.append(int(engine.apply(masked, (0, prompt, reply)).argmax()))
        assert grammar.consume_token(reply[-1])
        assert len(reply) <= budget
    jsonschema.validate(json.loads(tokenizer.decode(reply[:-1])), REVIEW)


@pytest.mark.parametrize(
    ("params", "reply"),
    [
        (closing({"type": "string"}, max_tokens=5), '"one two three'),
        (Params(extra_args={"logit_bias": '{" ha": -Infinity}'}), "So"),
        (Params(extra_args={"no_repeat_ngram_size": 1}), "So ha so"),
        (Params(extra_args={"on_loop": "close"}), '{"a": [' + "1, 1, " * 90 + "1"),
    ],
    ids=["closing", "bias", "n-gram", "guard"],
)
def test_the_grammars_last_token_is_left_and_no_other_comes_back(served, tokenizer, scores, params, reply):
    only = token(tokenizer, " ha")
    assert served(copy.deepcopy(params), reply, max_length=1024)[only] == -torch.inf
    masked = torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor([only]), 1)
    assert served(params, reply, scores=masked, max_length=1024).isfinite().nonzero().flatten().tolist() == [only]


def test_the_schema_waits_for_reasoning_to_end(tokenizer, prompt):
    thinker = copy.deepcopy(tokenizer)
    thinker.add_tokens(["<think>", "</think>"])
    engine, scores = Engine(thinker), torch.zeros(1, len(thinker))

    def allowed(params, reply):
        engine.add(0, params)
        return engine.apply(scores, (0, prompt, thinker.encode(reply)))[0].isfinite()

    assert allowed(closing({"type": "string"}, max_tokens=64), "<think>So").all()
    late = '<think>So</think>"' + "one two three four five six seven eight nine ten " * 2 + "end"
    closers = allowed(closing({"type": "string"}, max_tokens=len(thinker.encode(late)) + 2), late)
    assert closers[token(thinker, '"')]
    assert not closers[token(thinker, " of")]
    hurried = allowed(Params(max_tokens=12, extra_args={"answer_tokens": 10}), "<think>So")
    assert hurried.sum() == 1


def test_a_budget_that_no_document_fits_is_logged_and_left_to_cut_the_reply(served, log):
    assert served(closing(REVIEW, max_tokens=4), "{").isfinite().all()
    assert "too small for this schema" in log.text


@pytest.mark.parametrize("schema", [{"$schema": "http://json-schema.org/draft-03/schema#"}, {"title": "a" * 64_000}])
def test_a_schema_that_only_vllm_can_read_costs_only_the_role(served, expected, log, schema):
    params = Params(**STRONG, structured_outputs=StructuredOutputs(schema))
    assert torch.equal(served(params), expected(**STRONG))
    assert "without the schema role" in log.text


def test_a_pattern_that_would_backtrack_for_ever_does_not(served, log):
    ruinous, bait = "^(a+)+$", "a" * 64 + "!"
    schema = {"properties": {bait: {"enum": [bait], "pattern": ruinous}}, "patternProperties": {ruinous: {}}}
    assert served(Params(structured_outputs=StructuredOutputs(schema)), "{").isfinite().all()
    assert served(closing({"type": "string", "pattern": ruinous}, max_tokens=3), '"a').isinf().any()
    assert not log.text


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (closing({"description": "a" * 64_000}), "at most 64,000 characters"),
        (closing(None, regex="a" * 257), "at most 256 characters"),
        (closing(None, regex="(?<x>a)"), "cannot read the regex"),
        (closing("pyproject.toml"), "not JSON"),
        (closing({"type": "string", "minLength": 5000}), "at most 2,000 bytes"),
        (closing({"$ref": "other.json"}), "never fetched"),
    ],
)
def test_schemas_past_the_limits_are_refused(params, cause):
    with pytest.raises(SchemaError, match=cause):
        admit(params)


def test_a_schema_that_takes_too_much_work_is_refused_closing_and_served_without(served, expected, log, monkeypatch):
    monkeypatch.setattr(limits, "PREPARATION_WORK", 100)
    schema = REVIEW | {"title": "never seen, and so not cached"}
    with pytest.raises(SchemaError, match="too much work"):
        admit(closing(schema))
    assert torch.equal(served(Params(**STRONG, structured_outputs=StructuredOutputs(schema))), expected(**STRONG))
    assert "too much work" in log.text


@pytest.mark.parametrize(("cost", "steps"), [(limits.WORK_EARNED_PER_ROW, 12), (limits.REPLY_WORK // 4, 4)])
def test_a_reply_that_spends_more_than_it_earns_is_given_up(tokenizer, prompt, scores, log, monkeypatch, cost, steps):
    engine, reply = Engine(tokenizer), tokenizer.encode('{"review": "' + PROSE)
    engine.add(0, Params(structured_outputs=StructuredOutputs(REVIEW), extra_args={"logit_bias": {" rose": 1}}))
    engine.apply(scores, (0, prompt, reply[:4]))
    engine.host._occupants[0].work = limits.REPLY_WORK
    monkeypatch.setattr(Sequence, "accept", lambda *_: spend(cost))
    adjusted = [not torch.equal(engine.apply(scores, (0, prompt, reply[:end])), scores) for end in range(5, 17)]
    assert adjusted == [True] * steps + [False] * (12 - steps)
    assert ("too much work" in log.text) == (steps < 12)
