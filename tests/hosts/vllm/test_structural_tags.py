"""Constraints that come as a structural tag. engine/test_back_ends.py has those that vLLM's own parsers make."""

import json

import pytest
import torch

from harness.replay import chat_text
from harness.vllm_engine import Engine, Params, StructuredOutputs
from safedecode import SchemaError
from safedecode._hosts.vllm.admission import admit
from safedecode._hosts.vllm.schemas import Constraint, constraint_of
from tests.chat.families import tokenizer_of
from tests.hosts.vllm.samples import PROSE, REVIEW, closing
from tests.support import STRONG

ANY_TEXT = {"type": "any_text"}
JSON = {"type": "json_schema", "json_schema": REVIEW}
VERDICT = '{"review": "It is truly a long good film, all in all", "verdict": "a truly'


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def either(*elements):
    return {"type": "or", "elements": elements}


def series(*elements):
    return {"type": "sequence", "elements": elements}


def text(value):
    return {"type": "const_string", "value": value}


def gpt_oss(answer):
    analysis = series(tag("<|channel|>analysis<|message|>", ANY_TEXT, "<|end|>"), text("<|start|>assistant"))
    finals = (tag(f"<|channel|>final{kind}<|message|>", answer, ["<|end|>", ""]) for kind in (" json", ""))
    return series({"type": "optional", "content": analysis}, either(*finals))


def triggered(*schemas):
    contents = ({"type": "json_schema", "json_schema": schema} for schema in schemas)
    tags = [{"begin": f"<f{at}>", "content": content, "end": "</f>"} for at, content in enumerate(contents)]
    return {"type": "triggered_tags", "triggers": ["<f"], "tags": tags}


def outputs(tree):
    spec = tree if "structures" in tree else {"type": "structural_tag", "format": tree}
    return StructuredOutputs(structural_tag=json.dumps(spec))


@pytest.mark.parametrize(
    ("tree", "constraint"),
    [
        (JSON, Constraint(REVIEW)),
        (gpt_oss(JSON), Constraint(REVIEW)),
        (series(tag("<think>", ANY_TEXT, "</think>"), JSON), Constraint(REVIEW)),
        (gpt_oss({"type": "regex", "pattern": "a+"}), Constraint(regex="a+", is_fixed=True)),
        (gpt_oss(either(text("yes"), text("no"))), Constraint(is_fixed=True)),
        (series(text("Code: "), {"type": "regex", "pattern": "a+"}), Constraint(is_fixed=True)),
        (gpt_oss(ANY_TEXT), Constraint()),
        (either(text("no"), {"grammar": "root ::= [a-z]*"}), Constraint()),
        (series(text("So: "), ANY_TEXT), Constraint()),
        (tag("<call>", JSON | {"style": "qwen_xml"}, "</call>"), Constraint()),
    ],
)
def test_what_a_tag_binds(tree, constraint):
    assert constraint_of(outputs(tree)) == constraint


WITH_REFERENCE = {"$defs": {"review": REVIEW}, "$ref": "#/$defs/review"}


@pytest.mark.parametrize(
    ("tree", "opening"),
    [
        (JSON, ""),
        (series(text("Answer:\n"), JSON), "Answer:\n"),
        (triggered({"required": ["x"], "additionalProperties": {"type": "null"}}, WITH_REFERENCE), "I see.\n<f1>"),
        ({"structures": [{"begin": "<f>", "schema": REVIEW, "end": "</f>"}], "triggers": ["<f"]}, "I see. <f>"),
    ],
    ids=["alone", "after text", "one of two", "the older spelling"],
)
def test_what_its_schemas_fix_is_protected_and_the_rest_is_penalised(served, scores, tree, opening, log):
    def is_penalised(reply, tagged=True):
        adjusted = served(Params(**STRONG, structured_outputs=outputs(tree) if tagged else None), opening + reply)
        assert adjusted.isfinite().all()
        return not torch.equal(adjusted, scores[0])

    assert is_penalised(VERDICT, tagged=False)
    assert not is_penalised(VERDICT)
    assert is_penalised('{"review": "' + PROSE)
    assert not log.text


def test_json_that_is_the_whole_answer_can_be_closed_and_other_json_is_a_400(served):
    def closing_under(tree):
        return Params(structured_outputs=outputs(tree), max_tokens=38, extra_args={"on_budget": "close"})

    reply = '{"review": "' + PROSE
    closed = served(closing_under(JSON), reply)
    assert torch.equal(closed, served(closing(REVIEW, max_tokens=38), reply))
    assert closed.isinf().any()
    admit(closing_under(gpt_oss(JSON)))
    with pytest.raises(SchemaError, match="cannot end tool calls"):
        admit(closing_under(either(triggered(REVIEW), JSON)))


@pytest.mark.parametrize("header", ["final json", "final <|constrain|>json"])
def test_for_gpt_oss_the_schema_binds_after_reasoning_and_its_header(header, log):
    tokenizer = tokenizer_of("gpt-oss")
    prompt = tokenizer.encode(chat_text(tokenizer, "Review it."))
    engine, scores = Engine(tokenizer), torch.ones(1, len(tokenizer))
    opening = f"<|channel|>analysis<|message|>A truly good one.<|end|><|start|>assistant<|channel|>{header}<|message|>"
    room = len(tokenizer.encode('","verdict":"a truly bad film","tag":"a"}')) + 1

    def after(answer, outputs=None, **xargs):
        reply = tokenizer.encode(opening + answer)
        xargs |= {"protect": ["schema", "special"]}
        engine.add(0, Params(**STRONG, max_tokens=len(reply) + room, structured_outputs=outputs, extra_args=xargs))
        return engine.apply(scores, (0, prompt, reply))

    tagged = outputs(gpt_oss(JSON))
    assert not torch.equal(after(VERDICT), scores)
    assert torch.equal(after(VERDICT, tagged), scores)
    assert after('{"review": "Fine', tagged).isfinite().all()
    assert after('{"review": "Fine', tagged, on_budget="close").isinf().any()
    assert not log.text
