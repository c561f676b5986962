"""What `generate` takes and gives: budgets, seeds, stop texts, logprobs and endings."""

import copy
import json
import pickle
import threading

import accelerate
import pytest
import torch
from transformers import CompileConfig, GenerationConfig, MaxLengthCriteria

import safedecode
from safedecode import PolicyError, SafeDecodeError, SafeLogitsProcessor
from safedecode._vocabulary import Vocabulary
from tests.support import encode, scripted_model, tiny_llama

NOTE = {"type": "object", "properties": {"note": {"type": "string", "minLength": 3}}, "required": ["note"]}
SAMPLE = {"do_sample": True, "max_new_tokens": 12}
PROMPT = "Write a note"


def never_ends(tokenizer):
    """A bias under which only the budget ends a string."""
    return {"logit_bias": {encode(tokenizer, "ab")[0]: 50}, "loop_guard": False, "repetition_penalty": 1.0}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("checkpoint", "positions", "keywords"),
    [
        ({"max_new_tokens": 50}, 2048, {"max_new_tokens": None, "max_length": 24}),
        ({"max_length": 50}, 2048, {"max_length": 24}),
        ({"max_length": 24}, 2048, {}),
        ({}, 16, {}),
        ({}, 2048, {}),
        ({}, 2048, {"generation_config": GenerationConfig(max_length=24)}),
        ({"max_new_tokens": 16}, 2048, {"generation_config": GenerationConfig(max_length=44)}),
        ({}, 2048, {"max_new_tokens": 50, "stopping_criteria": [MaxLengthCriteria(24)]}),
        ({}, 2048, {"max_new_tokens": 16, "token_healing": True}),
    ],
)
def test_a_document_is_closed_within_the_budget_that_transformers_uses(tokenizer, checkpoint, positions, keywords):
    model, ids = tiny_llama(tokenizer), torch.tensor([encode(tokenizer, PROMPT)])
    model.generation_config.update(**checkpoint)
    model.config.max_position_embeddings = positions
    keywords = {**keywords, "tokenizer": tokenizer}
    unbound = model.generate(ids, **keywords, suppress_tokens=[tokenizer.eos_token_id])
    output = safedecode.wrap(model, tokenizer, schema=NOTE).generate(ids, **keywords, **never_ends(tokenizer))
    assert output.shape == unbound.shape
    assert "note" in json.loads(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))


def test_the_default_budget_yields_to_a_passed_length_and_to_the_context(tokenizer):
    model, way = tiny_llama(tokenizer), never_ends(tokenizer)
    result = safedecode.generate(model, tokenizer, PROMPT, generation_config=GenerationConfig(max_length=60), **way)
    assert result.prompt_tokens + len(result.token_ids) == 60
    model.config.max_position_embeddings = 50
    result = safedecode.generate(model, tokenizer, PROMPT, **way)
    assert result.prompt_tokens + len(result.token_ids) == 50


def test_usage(model, tokenizer, writes):
    messages = [{"role": "user", "content": PROMPT}]
    results = safedecode.generate(model, tokenizer, [messages, "Hi"], logits_processor=writes("A café."))
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert results[0].prompt_tokens == len(encode(tokenizer, rendered)) == results[1].prompt_tokens + 2
    assert (results[0].token_ids, results[0].logprobs) == (encode(tokenizer, "A café."), None)


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 8},
        SAMPLE | {"temperature": 0.5},
    ],
)
def test_logprobs_are_the_models_own(model, tokenizer, way):
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "schema": NOTE, "presence_penalty": 2, **way}
    result = safedecode.generate(model, tokenizer, PROMPT, logprobs=True, **options)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True).input_ids
    logprobs = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    expected = [logprobs[at, token].item() for at, token in enumerate(result.token_ids)]
    assert result.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("way", ["plain", "beams", "draft"])
def test_a_seed_repeats_a_sample_and_leaves_torchs_state_alone(model, tokenizer, way):
    way = {"beams": {"num_beams": 2}, "draft": {"assistant_model": tiny_llama(tokenizer, seed=1)}}.get(way, {})
    state = torch.get_rng_state()
    samples = [safedecode.generate(model, tokenizer, PROMPT, seed=seed, **SAMPLE, **way).text for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_seed_holds_while_other_threads_sample(model, tokenizer):
    torch.manual_seed(1)
    expected, texts = safedecode.generate(model, tokenizer, PROMPT, **SAMPLE).text, {}

    def sample(number):
        texts[number] = safedecode.generate(model, tokenizer, PROMPT, seed=1 if number else None, **SAMPLE).text

    threads = [threading.Thread(target=sample, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert texts[1] == texts[2] == expected != texts[0]


@pytest.mark.parametrize("way", [{}, {"num_beams": 2}])
@pytest.mark.parametrize(
    ("stop", "text"), [("\n\n", "One é."), (["three", "wo"], "One é.\n\nT"), ("é", "One "), ("One", "")]
)
def test_a_stop_text_ends_the_reply_and_is_left_out(model, tokenizer, writes, stop, text, way):
    reply = "One é.\n\nTwo, three" + " and on" * 9
    result = safedecode.generate(model, tokenizer, "One\n\nTwo", logits_processor=writes(reply), stop=stop, **way)
    assert (result.text, result.finish_reason) == (text, "stop")


@pytest.mark.parametrize("way", [{}, {"num_beams": 2}])
def test_a_stop_text_stops_the_model(model, tokenizer, writes, forwards, way):
    safedecode.generate(model, tokenizer, PROMPT, logits_processor=writes("One.\n\n" * 30), stop="\n\n", **way)
    assert len(forwards) < 12


def test_a_reply_that_was_cut_does_not_say_stop(model, tokenizer, writes):
    def ending(reply, **options):
        return safedecode.generate(model, tokenizer, PROMPT, logits_processor=writes(reply), **options).finish_reason

    def at_four(ids, scores):
        return tokenizer.decode(ids[0]).endswith("four")

    call = '<tool_call>\n{"name": "count", "arguments": {"to": "four"}}\n</tool_call>'
    assert ending("One, two", max_time=0) == "length"
    assert ending("One, two", max_time=600) == "stop"
    assert ending(call, stopping_criteria=[at_four]) == "length"
    assert ending(call, max_new_tokens=9) == "length"
    assert ending("Three, four, five", stopping_criteria=[at_four]) == "stop"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"key_order": "any"}, "without a schema"),
        ({"seed": "one"}, "seed must be a whole number"),
        ({"stop": ["", "x"]}, "stop must be"),
        ({"logprobs": 5}, "logprobs must be"),
        ({"max_new_token": 5}, "did you mean 'max_new_tokens'"),
        ({"sed": 5}, "did you mean 'seed'"),
    ],
)
def test_a_keyword_with_no_effect_is_an_error(model, tokenizer, keywords, message):
    with pytest.raises(PolicyError, match=message):
        safedecode.generate(model, tokenizer, PROMPT, **keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_scores": True}, "output_scores has no effect.*logprobs=True"),
        ({"return_dict_in_generate": True}, "return_dict_in_generate has no effect"),
        ({"temperature": 0.7}, "without do_sample=True"),
        ({"top_p": 0.5}, "without do_sample=True"),
        ({"length_penalty": 2.0}, "without num_beams"),
    ],
)
def test_an_idle_keyword_that_the_first_release_took_only_warns(model, tokenizer, keywords, message):
    with pytest.warns(UserWarning, match=message):
        result = safedecode.generate(model, tokenizer, PROMPT, max_new_tokens=4, **keywords)
    assert result == safedecode.generate(model, tokenizer, PROMPT, max_new_tokens=4)


def test_what_needs_a_result_or_the_prompt_is_refused_where_only_ids_pass(model, tokenizer):
    safe, ids = safedecode.wrap(model, tokenizer, schema=NOTE), torch.tensor([[5]])
    with pytest.raises(PolicyError, match="logprobs needs a Result"):
        safe.generate(ids, logprobs=True)
    with pytest.raises(PolicyError, match="builds the prompt"):
        safe.generate(ids, schema_in_prompt=True)
    with pytest.raises(PolicyError, match="builds the prompt"):
        SafeLogitsProcessor(tokenizer, schema=NOTE, schema_in_prompt=True)


def test_whatever_the_models_own_generate_takes_passes_through(tokenizer):
    model, seen = tiny_llama(tokenizer), []
    plain = model.generate

    def generate(ids, language=None, seed=None, **keywords):
        seen.append((language, seed))
        return plain(ids, **keywords), "audio"

    model.generate = generate
    safe = safedecode.wrap(model, tokenizer)
    assert safe.generate(torch.tensor([[5]]), language="de", seed="its own", max_new_tokens=2)[1] == "audio"
    assert seen == [("de", "its own")]


def test_a_description_reaches_the_model_only_when_asked(model, tokenizer):
    schema, prompts = {"type": "boolean", "description": "Is it größer?"}, []

    def spy(ids, scores):
        prompts.append(tokenizer.decode(ids[0]))
        return scores

    for asked in (False, True):
        prompts.clear()
        way = {"schema": schema, "schema_in_prompt": asked, "max_new_tokens": 4}
        assert safedecode.generate(model, tokenizer, PROMPT, logits_processor=[spy], **way).valid
        assert ("Is it größer?" in prompts[0].partition(PROMPT)[2]) == asked


def test_a_huge_prompt_is_refused_before_it_is_tokenised(model, tokenizer):
    with pytest.raises(SafeDecodeError, match="at most 4,000,000 characters"):
        safedecode.generate(model, tokenizer, "word " * 3_000_000)


def test_a_last_turn_that_cannot_be_continued_is_refused(model, tokenizer):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    with pytest.raises(SafeDecodeError, match="cannot be continued"):
        safedecode.generate(model, tokenizer, [{"role": "user", "content": "Hi"}, call])


@pytest.mark.filterwarnings("ignore::safedecode.BudgetWarning")
def test_a_dispatched_model_stays_wrapped_when_it_is_cast(tokenizer):
    model = accelerate.dispatch_model(tiny_llama(tokenizer), {"": "cpu"}, force_hooks=True)
    safe = safedecode.wrap(safedecode.wrap(model, tokenizer), tokenizer, schema={"type": "null"})
    assert safe.to(torch.float64) is safe
    assert "null" in tokenizer.decode(safe.generate(torch.tensor([[5]]), max_new_tokens=4)[0])


def test_a_model_on_disk(tokenizer, tmp_path):
    expected = safedecode.generate(tiny_llama(tokenizer), tokenizer, PROMPT, max_new_tokens=4)
    offloaded = accelerate.disk_offload(tiny_llama(tokenizer), tmp_path, torch.device("cpu"))
    assert offloaded.device.type == "meta"
    assert safedecode.generate(offloaded, tokenizer, PROMPT, max_new_tokens=4) == expected


@pytest.mark.filterwarnings("ignore::safedecode.SchemaWarning")
def test_pickling(model, tokenizer):
    ids, scores = torch.tensor([encode(tokenizer, 'Say: {"note": "A garden and a')]), torch.zeros(1, len(tokenizer))
    processor, safe = SafeLogitsProcessor(tokenizer, schema=NOTE), safedecode.wrap(model, tokenizer, schema=NOTE)
    processor(ids[:, :2], scores)
    expected = safe.generate(ids, max_new_tokens=9, on_budget="cut", schema_scope="block")
    same_processor, same_model = pickle.loads(pickle.dumps((processor, safe)))
    assert torch.equal(same_processor(ids, scores), processor(ids, scores))
    assert torch.equal(same_model.generate(ids, max_new_tokens=9, on_budget="cut", schema_scope="block"), expected)
    result = safedecode.generate(model, tokenizer, PROMPT, max_new_tokens=3)
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result


def test_a_document_that_a_stop_text_cuts_does_not_say_stop(model, tokenizer, writes):
    way = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id, "max_new_tokens": 30}
    cut, long = writes('{"note": "one, two"}')[0], writes("A reply that is a good deal longer than the other.")[0]

    def both(ids, scores):
        return torch.cat([cut(ids, scores)[:1], long(ids, scores)[1:]])

    for stop in ({"stop": ","}, {"stop_strings": [","]}):
        results = safedecode.generate(model, tokenizer, [PROMPT] * 2, logits_processor=[both], **way, **stop)
        assert [result.finish_reason for result in results] == ["length", "stop"]
    way = {"schema": {"type": "string"}, "stop": ",", "logits_processor": writes('"one, two"')}
    assert safedecode.generate(model, tokenizer, PROMPT, **way).finish_reason == "length"


@pytest.mark.parametrize(("stop", "text", "ending"), [("]", '["a"', "length"), ("\n", '["a"]', "stop")])
def test_a_document_is_judged_without_a_stop_text_inside_its_last_token(model, tokenizer, writes, stop, text, ending):
    way = {"schema": {"type": "array"}, "stop": stop, "logits_processor": writes('["a"]\n')}
    result = safedecode.generate(model, tokenizer, PROMPT, **way)
    assert (result.text, result.valid, result.finish_reason) == (text, ending == "stop", ending)


def test_an_ending_that_transformers_forces_at_the_budget_does_not_say_stop(model, tokenizer, writes):
    way = {"forced_eos_token_id": tokenizer.eos_token_id, "max_new_tokens": 4}
    endings = [
        safedecode.generate(model, tokenizer, PROMPT, logits_processor=writes(reply), **way).finish_reason
        for reply in ("One two three four five", "One")
    ]
    assert endings == ["length", "stop"]


THOUGHT = "<think>\nFirst this.\n\nThen that, and so to the next thing, and to one more.\n</think>\n\n"


@pytest.mark.parametrize(("stop", "text"), [("\n\n", THOUGHT + "Yes."), ("</think>", THOUGHT.partition("</")[0])])
def test_a_stop_text_applies_to_the_answer(model, tokenizer, writes, stop, text):
    events = list(
        safedecode.stream(model, tokenizer, PROMPT, logits_processor=writes(THOUGHT + "Yes.\n\nNo."), stop=stop)
    )
    assert "".join(event.text for event in events) == events[-1].result.text == text


@pytest.mark.parametrize("limit", [{"max_reasoning_tokens": 6}, {"answer_tokens": 22}])
def test_a_model_that_thinks_without_end_still_answers(tokenizer, limit):
    vocabulary = Vocabulary.of(tokenizer)

    def think(ids, scores):
        written = tokenizer.decode(ids[0]).rpartition("assistant\n")[2]
        rest = "Yes.<|im_end|>" if "</think>" in written else "<think>" + " ".join(map(str, range(99)))
        scores[0, vocabulary.spell(rest.removeprefix(written.rpartition("</think>")[2].lstrip()))[0]] += 100
        return scores

    result = safedecode.generate(scripted_model(tokenizer, think), tokenizer, PROMPT, max_new_tokens=30, **limit)
    assert (result.message["content"], result.finish_reason, result.forced) == ("Yes.", "stop", [])
    assert result.changes == (safedecode.Change("reasoning", "budget"),)
    assert "0 1 2 3 4 5".startswith(result.reasoning)


def test_a_preset_by_name(model, tokenizer):
    named, given = (
        safedecode.generate(model, tokenizer, PROMPT, **SAMPLE, seed=1, **{name: "creative"})
        for name in ("preset", "policy")
    )
    assert named == given
    with pytest.raises(PolicyError, match="did you mean 'creative'"):
        safedecode.wrap(model, tokenizer, preset="creativ")


def test_a_static_cache_is_compiled_once_and_gives_logprobs(tokenizer):
    model, graphs = tiny_llama(tokenizer), []
    config = CompileConfig(
        fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward, mode=None
    )
    config._compile_all_devices = True
    way = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 3, "logprobs": True}
    for words in (40, 30, 20, 10, 5):
        result = safedecode.generate(model, tokenizer, "word " * words, **way)
    assert len(graphs) == 1
    plain = safedecode.generate(model, tokenizer, "word " * 5, max_new_tokens=3, logprobs=True)
    assert result.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
