"""Closing within the budget, and telling the model's data from ours."""

import json
import random

import jsonschema
import pytest

from harness.replay import choose
from safedecode import SchemaError
from safedecode._schema import WorkLimit
from safedecode._schema.follow.closing import NEVER, Endings
from safedecode._vocabulary import Vocabulary
from tests.schema.driver import ORDERS, begin, least_budget, parse_quietly, random_scores, replay, run, scripted
from tests.schema.generated import random_schema
from tests.support import ROOT, load_tokenizer, read_rows, shared_path

TOOL_CALL = ROOT / "schemas" / "tool_call.json"
WRITE = {"name": "write_file", "arguments": {"path": "a.txt", "content": "one two three " * 9, "mode": "append"}}


@pytest.mark.parametrize(("name", "seeds"), [("smollm2", range(45)), ("sentencepiece", range(45, 90))])
def test_any_schema_budget_and_scores_give_a_valid_document_or_a_warning(name, seeds):
    tokenizer, checked = load_tokenizer(name), 0
    for seed in seeds:
        rng = random.Random(seed)
        written = random_schema(rng)
        try:
            schema, warned = parse_quietly(written, ORDERS[seed % 3])
        except SchemaError as error:
            assert "unsatisfiable" in str(error), seed  # noqa: PT017
            continue
        budget = least_budget(schema, tokenizer) + rng.choice([0, 1, 2, 5, 12, 40])
        reply = run(schema, tokenizer, budget, random_scores(tokenizer, seed, punctuation=rng.choice([0, 0.01, 0.5])))
        value = json.loads(reply.text)
        if not warned:
            assert jsonschema.Draft202012Validator(written).is_valid(value), seed
            assert (reply.outcome.valid, reply.outcome.data) == (True, value), seed
            checked += 1
    assert checked > 22


def test_real_schemas_close_in_their_shortest_budget_and_a_little(tokenizer):
    for seed, row in enumerate(read_rows(shared_path("data/schemas.jsonl"))[:9]):
        schema, _ = parse_quietly(row["schema"], ORDERS[seed % 3])
        reply = run(schema, tokenizer, least_budget(schema, tokenizer) + 8, random_scores(tokenizer, seed))
        jsonschema.validate(json.loads(reply.text), row["schema"])


@pytest.mark.parametrize("path", sorted(set(ROOT.glob("schemas/*.json")) - set(ROOT.glob("schemas/policy*"))), ids=str)
def test_the_budget_that_the_error_names_is_the_least_that_does(tokenizer, path):
    budget = least_budget(path, tokenizer)
    assert run(path, tokenizer, budget, random_scores(tokenizer, 0)).outcome.valid
    with pytest.raises(SchemaError, match=f"max_new_tokens={budget}"):
        begin(path, tokenizer, budget - 1)


def test_a_cut_string_and_what_follows_it_are_forced(any_tokenizer):
    outcome = run(TOOL_CALL, any_tokenizer, 44, scripted(any_tokenizer, json.dumps(WRITE))).outcome
    assert (outcome.valid, outcome.closed) == (True, True)
    assert outcome.forced == ["/arguments/content", "/arguments/mode"]
    assert outcome.data["arguments"]["path"] == "a.txt"
    assert outcome.data["arguments"]["content"].startswith("one two three")


def differences(own, data, pointer=""):
    """The pointers at which `data` departs from what the model meant."""
    if isinstance(own, dict) and isinstance(data, dict) and own.keys() == data.keys():
        return [found for key in own for found in differences(own[key], data[key], f"{pointer}/{key}")]
    if isinstance(own, list) and isinstance(data, list):
        pairs = enumerate(zip(own, data, strict=False))
        inner = [found for index, pair in pairs for found in differences(*pair, f"{pointer}/{index}")]
        return inner + [pointer] * (len(own) != len(data))
    return [] if own == data else [pointer]


@pytest.mark.parametrize("records_overrides", [True, False])
def test_whatever_is_not_the_models_own_is_listed(tokenizer, records_overrides):
    schema = ROOT / "schemas" / "people.json"
    own = [
        {"name": 'Zoë "Z" 李', "age": 104, "job": "a\nb", "city": "Oslo"},
        {"name": "Bo", "age": None, "job": "", "city": "Rome"},
    ]
    model = scripted(tokenizer, json.dumps(own, ensure_ascii=False))
    ample = run(schema, tokenizer, 500, model)
    assert (ample.outcome.data, ample.narrowed) == (own, False)
    for budget in range(len(ample.tokens), least_budget(schema, tokenizer), -6 if records_overrides else -17):
        reply = run(schema, tokenizer, budget, model, records_overrides=records_overrides)
        assert reply.outcome.valid
        assert set(differences(own, reply.outcome.data)) <= set(reply.outcome.forced), reply.text
        if records_overrides and budget >= len(ample.tokens):
            assert (reply.tokens, reply.outcome.forced, reply.outcome.closed) == (ample.tokens, [], False)


def test_dropped_keys_and_digits_are_listed(tokenizer):
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    assert run(schema, tokenizer, 8, scripted(tokenizer, '{"a/b":123456789}')).outcome.forced == ["/a~1b"]
    assert run(schema, tokenizer, 6, scripted(tokenizer, '{"a":1,"b":2}')).outcome.forced == [""]
    assert run({"type": "integer"}, tokenizer, 4, scripted(tokenizer, "123456")).outcome.forced == [""]
    assert run({"type": "integer"}, tokenizer, 4, scripted(tokenizer, "123")).outcome.forced == []


def test_cut_leaves_the_reply_alone_and_offers_no_data(tokenizer):
    reply = run(TOOL_CALL, tokenizer, 40, scripted(tokenizer, json.dumps(WRITE)), on_budget="cut")
    assert json.dumps(WRITE).startswith(reply.text)
    assert (reply.outcome.valid, reply.outcome.data, reply.outcome.closed) == (False, None, False)


def test_whitespace_is_bounded(any_tokenizer):
    blank, model = Vocabulary.of(any_tokenizer).ids[b"\n"], scripted(any_tokenizer, "")

    def loves_blanks(text):
        scores = model(text)
        scores[blank] = 99
        return scores

    reply = run({"const": [1]}, any_tokenizer, None, loves_blanks, steps=200)
    assert (reply.outcome.data, reply.tokens[-1]) == ([1], any_tokenizer.eos_token_id)


def test_a_used_up_enum_is_no_dead_end(tokenizer):
    schema = {"type": "array", "items": {"enum": ["a", "ab"]}, "uniqueItems": True}
    reply = run(schema, tokenizer, None, scripted(tokenizer, '["a", "ab", "a"]'), steps=60)
    assert reply.outcome.data == ["a", "ab"]


@pytest.mark.parametrize(
    ("items", "reply"), [({"const": 10}, "[10, 10]"), ({"type": "integer", "minimum": -1, "multipleOf": 5000}, "[-1]")]
)
def test_a_token_that_crosses_into_the_next_value_is_no_dead_end(any_tokenizer, items, reply):
    schema = {"type": "array", "items": items, "uniqueItems": True}
    model = scripted(any_tokenizer, reply)
    bracket = Vocabulary.of(any_tokenizer).ids[b"]"]

    def closes_after_a_few_items(text):
        scores = model(text)
        if len(text) > 20:
            scores[bracket] = 2
        return scores

    assert run(schema, any_tokenizer, 200, closes_after_a_few_items, steps=200).outcome.valid


def test_a_minus_sign_is_masked_where_no_negative_number_fits(tokenizer):
    schema = {"type": "number", "minimum": -1, "maximum": 9, "multipleOf": 2}
    assert run(schema, tokenizer, 200, scripted(tokenizer, "-1")).outcome.valid


def test_a_prefilled_document_is_continued(tokenizer):
    prefill = '{"name": "search", "arguments": {"query": "caf'
    outcome = run(TOOL_CALL, tokenizer, 9, scripted(tokenizer, 'é"}}'), prefill=prefill).outcome
    assert (outcome.data["arguments"], outcome.forced) == ({"query": "café"}, [])
    with pytest.raises(SchemaError, match="cannot come to fit"):
        begin(TOOL_CALL, tokenizer, 99, prefill='{"name": "delete')


def test_a_tokenizer_without_braces_writes_arrays_and_refuses_objects():
    tokenizer = load_tokenizer("t5")
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 2}
    assert run(schema, tokenizer, 20, random_scores(tokenizer, 0)).outcome.valid
    with pytest.raises(SchemaError, match="cannot write"):
        begin({"type": "object"}, tokenizer, 20)


def test_forks_and_replays_give_the_same_masks(tokenizer):
    vocabulary = Vocabulary.of(tokenizer)
    tokens = run(TOOL_CALL, tokenizer, 36, random_scores(tokenizer, 1, punctuation=0.01)).tokens
    guide, reader = begin(TOOL_CALL, tokenizer, 36)
    for at, token in enumerate(tokens):
        replay(guide.fork(), reader.fork(), vocabulary, [vocabulary.ids[b'"'], 10**6, 5])
        if at % 4 == 0:
            fresh = replay(*begin(TOOL_CALL, tokenizer, 36), vocabulary, tokens[:at])
            assert (fresh.allowed() == guide.allowed()).all()
        replay(guide, reader, vocabulary, [token])


def test_a_narrowed_choice_is_the_models_own_only_if_the_scores_say_so(tokenizer):
    vocabulary, tokens = Vocabulary.of(tokenizer), tokenizer.encode('"one two"')
    start, reader = begin({"type": "string"}, tokenizer, len(tokens) + 1)
    guide, model = start.fork(), scripted(tokenizer, '"one two"')
    for at, token in enumerate(tokens):
        guide.accept(token, reader, choose(guide, model(vocabulary.join(tokens[:at])))[1])
    assert guide.outcome().forced == []
    assert replay(start, reader, vocabulary, tokens).outcome().forced == [""]


def test_only_following_another_grammar_builds_none_of_ours(tokenizer, monkeypatch):
    monkeypatch.setattr("safedecode._schema.follow.value._first_matcher", lambda *_: pytest.fail("a matcher was built"))
    reply = run(TOOL_CALL, tokenizer, 1, scripted(tokenizer, json.dumps(WRITE)), steps=99, masks=False, on_budget="cut")
    assert reply.outcome.data == WRITE


def test_a_masked_token_never_raises_or_empties_the_mask(tokenizer):
    guide, reader = begin(TOOL_CALL, tokenizer, 20)
    replay(guide, reader, Vocabulary.of(tokenizer), tokenizer.encode("Hello " * 30))
    assert guide.allowed().nonzero()[0].tolist() == [tokenizer.eos_token_id]
    assert (guide.outcome().valid, guide.outcome().data) == (False, None)


def test_fixed_tells_what_the_schema_decides_from_free_text(tokenizer):
    def fixed(prefill):
        return begin(ROOT / "schemas" / "ticket_triage.json", tokenizer, None, prefill=prefill)[0].fixed

    assert fixed('{"sum')
    assert not fixed('{"summary": "It')
    assert fixed('{"summary": "It", "category": "')


def test_beside_another_grammar_it_masks_only_to_close(tokenizer):
    model = scripted(tokenizer, "<think>hm</think>" + json.dumps(WRITE))
    assert begin(TOOL_CALL, tokenizer, 44, masks=False)[0].allowed() is None
    guide, reader = begin(TOOL_CALL, tokenizer, 60, masks=False)
    replay(guide, reader, Vocabulary.of(tokenizer), tokenizer.encode('<think>hm</think>{"name": "wr'))
    assert guide.fixed
    assert run(TOOL_CALL, tokenizer, 200, model, masks=False).outcome.data == WRITE


def test_a_document_nested_too_deeply_to_check_is_not_valid(tokenizer):
    reply = run({"items": {"$ref": "#"}}, tokenizer, None, scripted(tokenizer, "[" * 600 + "]" * 600), steps=1300)
    assert (reply.outcome.valid, reply.outcome.error) == (False, "the document is nested too deeply to be checked")


COUNTED = [
    {"pattern": r"^[\w .,'-]{20,400}$"},
    {"pattern": "^[^<>]{30,2000}$"},
    {"pattern": "^[а-я ]{4,90}$"},
    {"pattern": "^([a-z]+ ?){3,60}$", "minLength": 12},
    {"minLength": 25},
]


@pytest.mark.parametrize("string", COUNTED, ids=str)
def test_tokens_that_are_taken_to_fit_without_being_tried_do_fit(tokenizer, string, monkeypatch):
    schema = {"type": "array", "items": {"type": "string", **string}, "minItems": 1}

    def masks():
        guide, reader = begin(schema, tokenizer, 40)
        scores = scripted(tokenizer, '["' + "so it goes " * 30)
        vocabulary = Vocabulary.of(tokenizer)
        text = b""
        for _ in range(39):
            yield guide.allowed().tobytes()
            token, _ = choose(guide, scores(text))
            text += vocabulary.piece(token)
            replay(guide, reader, vocabulary, [token])

    quick = list(masks())
    monkeypatch.setattr(Endings, "_most_cost_inside", lambda *_: NEVER)
    assert quick == list(masks())


def test_a_counted_pattern_under_a_short_budget_does_not_sort_the_vocabulary_at_every_step(tokenizer):
    model = scripted(tokenizer, '"' + "so it goes " * 30)
    with WorkLimit(300_000):
        assert run({"type": "string", **COUNTED[0]}, tokenizer, 70, model).outcome.valid
