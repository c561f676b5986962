"""Schemas end to end: through transformers' ways of decoding, and with outlines as the host."""

import json
import re
import warnings

import jsonschema
import outlines
import pydantic
import pytest
import torch
from transformers import AutoTokenizer, LogitsProcessor, T5Config, T5ForConditionalGeneration

import safedecode
from safedecode._vocabulary import Vocabulary
from tests.schema.driver import scripted
from tests.schema.test_closing import TOOL_CALL, WRITE
from tests.support import ROOT, SMOLLM2, STRONG, load_tokenizer, real_model, tiny_llama

pytestmark = pytest.mark.filterwarnings("error::safedecode.SchemaWarning", "ignore:row . was overruled")

VERDICT = ROOT / "schemas" / "verdict.json"


class Person(pydantic.BaseModel):
    name: str
    age: int


class Script(LogitsProcessor):
    """Stands in for the model's scores: every row wants to write `reply`."""

    def __init__(self, tokenizer, reply):
        self.vocabulary, self.scores_for, self.start = Vocabulary.of(tokenizer), scripted(tokenizer, reply), None

    def __call__(self, input_ids, scores):
        self.start = self.start or input_ids.shape[1]
        texts = (self.vocabulary.join(row[self.start :]) for row in input_ids.tolist())
        return torch.stack([torch.from_numpy(self.scores_for(text)) for text in texts]) * 20


def says(model, tokenizer, reply, prompt="Go.", **options):
    return safedecode.generate(model, tokenizer, prompt, logits_processor=[Script(tokenizer, reply)], **options)


def documents(tokenizer, inputs, output):
    texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return [json.loads(text) for text in texts]


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": None},
        {"min_new_tokens": 30, "no_repeat_ngram_size": 2},
    ],
    ids=lambda way: "-".join(way) or "greedy",
)
def test_every_way_of_decoding_ends_valid_and_says_what_was_forced(model, tokenizer, way):
    drafts = way.keys() & {"assistant_model", "prompt_lookup_num_tokens"}
    way = {"assistant_model": tiny_llama(tokenizer, seed=1)} if "assistant_model" in way else way
    prompts = ['Like {"answer": "a", "confidence": "low"}.\n', "Hi.\n"][: 1 if drafts else 2]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    torch.manual_seed(0)
    with pytest.warns(safedecode.BudgetWarning) as caught:
        output = safedecode.wrap(model, tokenizer, schema=VERDICT).generate(
            **inputs, max_new_tokens=30, **STRONG, **way
        )
    for document in documents(tokenizer, inputs, output):
        jsonschema.validate(document, json.loads(VERDICT.read_text()))
    forced = [warning.message.pointers for warning in caught if warning.category is safedecode.BudgetWarning]
    assert len(forced) == len(output)
    assert all("/answer" in pointers for pointers in forced)


def test_the_processor_closes_a_document_when_told_the_budget(model, tokenizer):
    inputs = tokenizer("Who?", return_tensors="pt")
    step = safedecode.SafeLogitsProcessor(tokenizer, schema=Person, max_new_tokens=20)
    with pytest.warns(safedecode.BudgetWarning, match="/name"):
        output = model.generate(**inputs, max_new_tokens=20, logits_processor=[step])
    assert list(documents(tokenizer, inputs, output)[0]) == ["name", "age"]


@pytest.mark.parametrize(("reply", "budget", "causes"), [("1234", 9, ["schema"]), ("50", 3, [])])
def test_the_last_step_counts_where_a_model_pads_with_its_end_of_sequence(model, tokenizer, reply, budget, causes):
    options = {"schema": {"type": "integer", "maximum": 500}, "pad_token_id": tokenizer.eos_token_id}
    result = says(model, tokenizer, reply, max_new_tokens=budget, **options)
    assert (result.text, [change.cause for change in result.changes]) == (reply[:3], causes)


@pytest.mark.parametrize(
    ("schema", "reply", "budget", "on_budget", "messages"),
    [
        (int, "12345", 4, "close", ["was closed"]),
        (int, "12345", 6, "close", []),
        (re.compile("red( apple)?"), "red apple pie", 9, "close", ["was overruled"]),
        (str, '"Oslo is cold"', 1, "close", ["was closed"]),
        (str, '"Oslo is cold"', 3, "cut", ["does not match"]),
    ],
)
def test_the_processor_warns_of_what_only_the_last_token_decides(tokenizer, schema, reply, budget, on_budget, messages):
    step = safedecode.SafeLogitsProcessor(tokenizer, schema=schema, max_new_tokens=budget, on_budget=on_budget)
    script, ids = Script(tokenizer, reply), tokenizer("Go.", return_tensors="pt").input_ids
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(budget):
            ids = torch.cat([ids, step(ids, script(ids, None)).argmax(1, keepdim=True)], 1)
            if ids[0, -1] == tokenizer.eos_token_id:
                break
    assert [re.match(r"row 0 (was \w+|does not match)", str(each.message))[1] for each in caught] == messages


def test_each_row_may_have_its_own_schema(model, tokenizer):
    results = safedecode.generate(model, tokenizer, ["a", "b c", "d"], schemas=[Person, bool, None], max_new_tokens=20)
    assert [type(result.data) for result in results] == [Person, bool, type(None)]
    assert [result.valid for result in results] == [True, True, None]


def test_half_a_file_never_passes_for_the_whole(model, tokenizer):
    def write(**options):
        return says(model, tokenizer, json.dumps(WRITE), schema=TOOL_CALL, policy="faithful", **options)

    whole, closed, cut = write(max_new_tokens=99), write(max_new_tokens=40), write(max_new_tokens=40, on_budget="cut")
    assert (whole.finish_reason, whole.data, whole.forced) == ("stop", WRITE, [])
    assert (closed.finish_reason, closed.valid, closed.forced[0]) == ("closed", True, "/arguments/content")
    assert (cut.finish_reason, cut.valid, cut.data) == ("length", False, None)
    with pytest.raises(safedecode.SchemaError, match="/arguments/content"):
        write(max_new_tokens=40, on_budget="raise")


def test_a_reply_that_just_fits_is_the_models_own(model, tokenizer):
    reply = '{"name": "Ann Lee", "age": 34}'
    budget = len(tokenizer.encode(reply)) + 1
    result = says(model, tokenizer, reply, schema=Person, max_new_tokens=budget, on_budget="raise")
    assert (result.text, result.finish_reason, result.data) == (reply, "stop", Person(name="Ann Lee", age=34))


def test_a_failed_check_keeps_the_text_and_warns(model, tokenizer):
    schema = {"type": "string", "not": {"const": "no"}}
    with pytest.warns(safedecode.SchemaWarning, match="not at '/not'"):
        result = says(model, tokenizer, '"no"', schema=schema)
    assert (result.text, result.valid, result.data) == ('"no"', False, None)
    inputs, script = tokenizer("Go.", return_tensors="pt"), Script(tokenizer, '"no"')
    with pytest.warns(safedecode.SchemaWarning) as caught:
        safedecode.wrap(model, tokenizer).generate(**inputs, schema=schema, logits_processor=[script], max_new_tokens=9)
    assert "does not match its schema" in str(caught[-1].message)


def test_min_new_tokens_is_met_with_whitespace(model, tokenizer):
    inputs = tokenizer("Go.", return_tensors="pt")
    output = safedecode.wrap(model, tokenizer).generate(**inputs, schema=bool, min_new_tokens=40, max_new_tokens=60)
    assert output.shape[1] - inputs.input_ids.shape[1] == 41
    assert documents(tokenizer, inputs, output) in ([True], [False])


def test_no_eos_id_can_end_the_document_early(model, tokenizer):
    eos = [*tokenizer.encode(" Lee"), tokenizer.eos_token_id]
    result = says(model, tokenizer, '{"name": "Ann Lee", "age": 3}', schema=Person, eos_token_id=eos, max_new_tokens=40)
    assert (result.data, result.finish_reason) == (Person(name="Ann Lee", age=3), "stop")


@pytest.mark.parametrize(
    ("schema", "start", "rest", "data"),
    [
        (Person, '{"name": "Zo', 'ë", "age": 7}', Person(name="Zoë", age=7)),
        (str, '"Zo', 'ë"', "Zoë"),
        (float, "1.", "5", 1.5),
        (list[int], "1.", "[5]", [5]),
    ],
)
def test_a_prefilled_start_is_part_of_the_data(model, tokenizer, schema, start, rest, data):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": start}]
    result = says(model, tokenizer, rest, messages, schema=schema)
    assert (result.data, result.changes) == (data, ())


def test_reasoning_is_ended_in_time_for_a_block(model, tokenizer):
    options = {"schema": Person, "schema_scope": "block", "max_new_tokens": 60, "answer_tokens": 36}
    result = says(model, tokenizer, "<think>" + " ".join(map(str, range(99))), num_beams=2, **options)
    assert re.match(r"<think>0 1 2 .*</think>\s+```json\n", result.text, re.DOTALL)
    assert isinstance(result.data, Person)
    assert [span.mode for span in result.spans][:2] == ["prose", "json"]


def test_what_the_schema_fixes_is_never_penalised_but_free_text_is(tokenizer):
    def lowered(item, word):
        step = safedecode.SafeLogitsProcessor(tokenizer, schema={"items": item}, protect=["schema"], **STRONG)
        ids = torch.tensor([tokenizer.encode(f'\n["{word}", "{word}", "')])
        step(ids[:, :1], torch.ones(1, len(tokenizer)))
        return step(ids, torch.ones(1, len(tokenizer)))[0, tokenizer.encode(word)[0]] < 1

    assert not lowered({"enum": ["red", "green"]}, "red")
    assert not lowered({"type": "string", "pattern": "^[a-z]+$"}, "red")
    assert lowered({"type": "string"}, "red")


def test_an_encoder_decoder_keeps_to_a_schema():
    tokenizer = load_tokenizer("t5")
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes)).eval()
    choice = outlines.types.Choice(["positive", "negative"])
    labelled, listed = safedecode.generate(model, tokenizer, ["a", "b"], schemas=[choice, list[str]], max_new_tokens=16)
    assert labelled.text == labelled.data in choice.items
    assert listed.data == json.loads(listed.text)


@pytest.mark.parametrize("backend", ["outlines_core", "llguidance"])
def test_outlines_as_a_host_gets_content_only_penalties(model, tokenizer, backend):
    class Pair(pydantic.BaseModel):
        first: Person
        second: Person

    reply = '{"first": {"name": "Lee", "age": 11}, "second": {"name": "Lee", "age": 11}}'

    def through_outlines(host, **options):
        tokens = tokenizer.encode(reply)
        ahead = iter([*tokens, tokenizer.eos_token_id] * 2)

        def prefer_the_reply(module, inputs, logits):
            return torch.full_like(logits, 5.0).index_fill(-1, torch.tensor([next(ahead)]), 6.0)

        with model.lm_head.register_forward_hook(prefer_the_reply), torch.compiler.set_stance("force_eager"):
            # outlines changes the tokenizer that it is given.
            generate = outlines.from_transformers(host, AutoTokenizer.from_pretrained(SMOLLM2))
            return generate("Who?", Pair, backend=backend, max_new_tokens=len(tokens) + 1, **options)

    assert through_outlines(safedecode.wrap(model, tokenizer), **STRONG) == reply
    assert through_outlines(model, repetition_penalty=1.3) != reply


@pytest.mark.real_model
def test_a_real_model_fills_a_class_under_strong_penalties(tokenizer):
    prompt = "Ann Lee is 34. Give her name and age as JSON."
    result = safedecode.generate(real_model(), tokenizer, prompt, schema=Person, max_new_tokens=32, **STRONG)
    assert (result.data, result.finish_reason) == (Person(name="Ann Lee", age=34), "stop")
