"""The quality benchmark: its decoder is generate's, and its peers and metrics are as defined."""

import json
import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, RepetitionPenaltyLogitsProcessor

import safedecode
from benchmarks.quality import methods, peers, plan, replies, scoring, tables, tasks
from benchmarks.quality.decoding import LogitStore, Request, decode
from benchmarks.quality.figures import figures
from benchmarks.quality.methods import NO_PENALTY, Setting
from benchmarks.quality.metrics import bootstrap, count_text, wilson
from benchmarks.quality.model import Model
from benchmarks.quality.replies import Cache, Reply
from harness.looping import ends_in_loop
from tests.support import SHARED, shared_path, tiny_llama, token

SIZES = {"vocab_size": 90, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
ENDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
CONFIGS = {
    "llama": lambda: LlamaConfig(hidden_size=32, intermediate_size=32, num_key_value_heads=2, **SIZES, **ENDS),
    "gpt2": lambda: GPT2Config(n_embd=32, **SIZES, **ENDS),
}
PROMPTS = [(3, 4, 5), (9, 8), tuple(range(1, 50))]
PENALTIES = (1.0, 1.01, 1.5)


def tiny(architecture, folder):
    """The model as transformers runs it, and as the benchmark does."""
    torch.manual_seed(1)
    reference = AutoModelForCausalLM.from_config(CONFIGS[architecture]()).eval()
    reference.save_pretrained(folder)
    return reference, Model.load(str(folder))


def decoded(model, store, penalties, prompts=PROMPTS):
    requests = [
        Request(prompt, RepetitionPenaltyLogitsProcessor(penalty), 35, lambda tokens: tokens[-1] == 0)
        for prompt in prompts
        for penalty in penalties
    ]
    assert len(list(decode(requests, lambda: model, store, max_rows=6))) == len(requests)
    return [request.tokens for request in requests]


@pytest.mark.parametrize("architecture", CONFIGS)
def test_shared_rows_and_stored_logits_decode_what_generate_does(architecture, tmp_path):
    (reference, model), store = tiny(architecture, tmp_path), LogitStore(tmp_path / "logits")
    expected = [
        reference.generate(torch.tensor([p]), max_new_tokens=35, repetition_penalty=r)[0, len(p) :].tolist()
        for p in PROMPTS
        for r in PENALTIES
    ]
    assert len(set(map(tuple, expected))) > len(PROMPTS), "no row forked"
    decoded(model, store, PENALTIES[:1])
    assert decoded(model, store, PENALTIES) == expected
    assert decoded(None, store, PENALTIES[:2]) == decoded(model, store, PENALTIES[:2])


def test_a_choice_among_the_logits_that_were_not_stored_asks_the_model(tmp_path):
    (reference, model), store = tiny("llama", tmp_path), LogitStore(tmp_path / "logits")
    decoded(model, store, [1.0], [(3,)])
    logits = reference(torch.tensor([[3]])).logits[0, -1].detach()
    request = Request((3,), lambda _, scores: scores.masked_fill(logits > logits.sort().values[9], -math.inf), 1, bool)
    list(decode([request], lambda: model, store))
    assert request.tokens == [logits.argsort()[9]]


def test_sampling_follows_the_softmax_at_its_temperature():
    logits = torch.tensor([0.0, 0.5 * math.log(3)] + [-math.inf] * 38).numpy()
    requests = [Request((seed,), lambda _, scores: scores, 1, bool, temperature=0.5) for seed in range(2000)]
    assert all(request.choose(logits) for request in requests)
    assert sum(request.tokens[0] for request in requests) / 2000 == pytest.approx(0.75, abs=0.03)


def test_our_replies_are_those_of_safedecode_generate_with_its_rewinding(tokenizer, tmp_path):
    model = tiny_llama(tokenizer)
    with torch.no_grad():  # a model that says " very" whatever came before
        model.model.embed_tokens.weight[:, 0] = 50
        model.lm_head.weight[token(tokenizer, " very"), 0] = 3
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    task = tasks.Task("prose", 45, (tasks.Case(("Hi",)),))
    ours = replies.replies(str(tmp_path / "model"), [(task, [methods.DEFAULT])], tmp_path)["prose"][methods.DEFAULT]
    result = safedecode.generate(model, tokenizer, [{"role": "user", "content": "Hi"}], max_new_tokens=45)
    assert result.discarded
    assert ours[0].text == result.text


def changes(processor, ids, width=8):
    scores = torch.zeros(1, width)
    result = processor(torch.tensor([ids]), scores)[0].tolist()
    assert not scores.any(), "the caller's scores were changed"
    return {token: pytest.approx(change) for token, change in enumerate(result) if change}


def test_frequency_and_presence_count_the_reply_only():
    processor = peers.FrequencyPresence(0.5, 0.3, prompt_length=2)
    assert changes(processor, [7, 1]) == {}
    assert changes(processor, [7, 1, 1, 2, 1, 1]) == {1: -1.8, 2: -0.8}


def test_the_logprob_form_scales_seen_log_probabilities_wherever_logits_are_centred():
    probabilities = torch.tensor([[0.5, 0.3, 0.2]])
    for shift in (-7, 0, 7):
        scores = peers.LogprobPenalty(2.0)(torch.tensor([[0, 2, 0]]), probabilities.log() + shift)
        assert scores.exp()[0].tolist() == pytest.approx([0.25, 0.3, 0.04], rel=1e-5)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2, 3, 4, 2], {}),
        ([1, 2, 3, 4, 1, 2], {3: -0.8}),
        ([1, 2, 3, 4, 5, 1, 2, 3, 4], {5: -0.8 * 1.75**2}),
        ([1, 2, 3, 4, 2, 3, 5, 1, 2, 3], {4: -0.8 * 1.75, 5: -0.8}),
        ([1, 0, 2, 3, 4, 1, 0, 2, 3], {4: -0.8}),
        ([1, 2, 0, 1, 2], {}),
        ([1] * 70, {1: -0.8 * 1.75**48}),
    ],
    ids=["too short", "allowed length", "grows", "longest wins", "breaker cuts", "breaker protected", "capped"],
)
def test_dry_follows_its_formula(ids, expected):
    assert changes(peers.Dry(0.8, breakers=[0]), ids) == expected


def test_the_exemption_list_protects_punctuation_and_stopwords_but_no_names(tokenizer):
    setting = Setting("exemption list", "", {"repetition_penalty": 2.0, "exempt": True})
    processor = methods.Processors(tokenizer).make(setting, (), 1)
    ids = [*tokenizer.encode('The nurse and the "Anna", 7\n'), tokenizer.eos_token_id]
    scores = processor(torch.tensor([ids]), torch.ones(1, len(tokenizer)))[0]
    assert [tokenizer.decode([token]) for token in ids if scores[token] != 1] == [" nurse", "Anna", "7"]


@pytest.mark.parametrize(
    ("text", "looping"),
    [
        ("", False),
        ("Too short to tell.", False),
        ("It was quiet." + " The boats rocked on the grey water." * 6, True),
        ("It was quiet." + " The boats rocked on the grey water." * 3, False),
        ("".join(f"Step {n}: wait for the tide. " for n in range(5, 15)), True),
        ("Done." + "\n" * 150, True),
        ("very " * 60 + "calm, until the wind came in from the west.", False),
    ],
)
def test_ends_in_loop(text, looping):
    assert ends_in_loop(text) is looping


def test_text_counts():
    counts = count_text('The cat sat on it. "The cat sat on mats!" It\'s 3.5 m\n\nEnd', stopped=False)
    assert (counts.words, counts.stopwords, counts.sentences) == (15, 5, 4)
    assert (counts.fourgrams, counts.repeated_fourgrams) == (12, 1)


def test_a_reply_that_stopped_is_not_in_a_loop():
    assert [count_text("again " * 60, stopped).loops for stopped in (False, True)] == [1, 0]


def test_intervals():
    assert wilson(0, 30) == pytest.approx((0, 0, 0.1135), abs=1e-4)
    assert wilson(15, 30) == pytest.approx((0.5, 0.3315, 0.6685), abs=1e-4)
    coins = [[n % 2] for n in range(100)]
    assert bootstrap([coins], lambda mean: mean) == pytest.approx((0.5, 0.4, 0.6), abs=0.015)
    paired = [[n, n + 1] for n in range(100)]
    assert bootstrap([paired], lambda a, b: b - a) == pytest.approx((1, 1, 1))


ANNA = [{"name": "Anna Kowalczyk", "age": 34}]
ADD = {
    "functions": [{"name": "add", "parameters": {"properties": {"x": {"type": "integer"}}, "required": ["x"]}}],
    "ground_truth": [{"add": {"x": [1], "unit": ["", "cm"]}}, {"add": {"x": [2], "unit": ["m"]}}],
}


def calls(*arguments, name="add"):
    return "\n".join(json.dumps({"name": name, "arguments": each}) for each in arguments)


@pytest.mark.parametrize(
    ("scorer", "text", "expected", "score"),
    [
        (scoring.extraction, f"Here:\n```json\n{json.dumps(ANNA)}\n```", ANNA, (True, 1)),
        (scoring.extraction, '[{"name": "Anna Kowalczewski", "age": 34}]', ANNA, (True, 0)),
        (scoring.extraction, json.dumps(ANNA)[:-1], ANNA, (False, 0)),
        (scoring.mixed, f"Here is the one you wanted.\n```json\n{json.dumps(ANNA)}\n```", ANNA, (True, 1)),
        (scoring.mixed, f"```json\n{json.dumps(ANNA)}\n```", ANNA, (False, 0)),
        (scoring.last_number, "2 * 6 = 12, so 88.00 dollars.", 88, (True, 1)),
        (scoring.last_number, "88 less 12 is 76.", 88, (True, 0)),
        (scoring.cities, json.dumps([{"city": c, "status": "active"} for c in "aabbccddeeff"]), None, (True, 6)),
        (scoring.copied, "Sure: one, two three four", "one two three four.", (True, 1)),
        (scoring.copied, "won two three four", "one two three four.", (True, 0)),
        (scoring.tool_calls, calls({"x": 2, "unit": "M"}, {"x": 1}), ADD, (True, 1)),
        (scoring.tool_calls, calls({"x": 1}, {"x": 1}), ADD, (True, 0.5)),
        (scoring.tool_calls, calls({"x": 1}, {"x": 2}, {"x": 3}, {"x": 4}), ADD, (True, 0.25)),
        (scoring.tool_calls, calls({"x": "one"}), ADD, (False, 0)),
        (scoring.tool_calls, calls({"x": 1}, name="sum"), ADD, (False, 0)),
        (scoring.code, "```python\ndef f():\n    return 1\n```\nDone (", {"entry_point": "f"}, (True, 1)),
        (scoring.code, "```python\ndef f():\n    return (1", {"entry_point": "f"}, (False, 0)),
        (
            scoring.code,
            '```python\ndef f():\n    "Doc."\n    # Your code\n```',
            {"entry_point": "f"},
            (False, 0),
        ),
    ],
)
def test_scoring(scorer, text, expected, score):
    assert scorer(text, expected) == score


def test_code_agrees_whatever_its_comments_but_not_whatever_its_names():
    plain, commented, renamed = (
        scoring.function_body(f"def f(a, b):\n    return {rest}", "f") for rest in ("a", "a  # first", "b")
    )
    assert plain == commented != renamed


def test_harm_is_the_net_share_of_right_answers_lost():
    task = tasks.Task("copy", 1, (tasks.Case((), expected="a b c"),) * 6, scoring.copied)
    right, wrong, peer = Reply("a b c", True, 3), Reply("no", True, 1), Setting("peer", "")
    by_setting = {NO_PENALTY: [right] * 4 + [wrong] * 2, peer: [wrong] * 2 + [right] * 3 + [wrong]}
    result = figures(dict.fromkeys(plan.STRUCTURED, task), dict.fromkeys(plan.STRUCTURED, by_setting))["peer"]
    assert result["structured"]["harm"].low < result["structured"]["harm"].value == pytest.approx(0.25)
    assert (result["structured"]["lost"], result["structured"]["gained"], result["edit"]["lost"]) == (12, 6, 2)


def test_people_share_surnames_jobs_and_cities_and_the_prompt_names_them():
    case = tasks._people(random.Random(0))
    columns = zip(*((p["name"].split()[1], p["job"], p["city"]) for p in case.expected), strict=True)
    assert [len(set(column)) for column in columns] == [2, 2, 2]
    assert all(str(value) in case.turns[0] for person in case.expected for value in person.values())


def test_no_reported_prompt_is_tuned_on():
    shared_path("data/tools.jsonl")
    everything = tasks.all_tasks(SHARED).values()
    tuned, reported = (
        {(case.turns, case.prefill) for task in everything for case in task.part(part).cases}
        for part in ("tune", "report")
    )
    assert tuned
    assert reported
    assert not tuned & reported


def test_the_cache_survives_a_write_cut_short(tmp_path):
    path, reply = tmp_path / "replies.jsonl", Reply("text", True, 1)
    Cache(path).add("a", reply)
    path.write_text(path.read_text() + '\n["b", "te')
    Cache(path).add("c", reply)
    assert Cache(path).replies == {"a": reply, "c": reply}


def test_filling_the_page_replaces_one_block_and_refuses_an_unknown_one():
    page = "<!-- a -->\nold\n<!-- end -->\nText\n<!-- b -->\n<!-- end -->\n"
    assert tables.fill(page, {"a": r"\1"}) == page.replace("old", r"\1")
    with pytest.raises(ValueError, match="<!-- c -->"):
        tables.fill(page, {"c": ""})
