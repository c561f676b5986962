"""Every way of decoding, on tiny random models that repeat themselves readily."""

import copy
import threading

import pytest
import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TextIteratorStreamer,
    pipeline,
)

import safedecode
from safedecode import PolicyError, SafeDecodeError, SafeLogitsProcessor
from safedecode._core.sequence import Sequence
from tests.support import STRONG, encode, load_tokenizer, real_model, repetitive, tiny_llama

PROMPTS = ["Tell me about the garden", "A much longer prompt, which leaves the other one padded, about a boat"]
OPTIONS = {**STRONG, "no_repeat_ngram_size": 4, "dry_multiplier": 0.5, "loop_rewind": False}
LENGTH = {"max_new_tokens": 40}


@pytest.fixture(scope="module")
def model(tokenizer):
    return repetitive(tiny_llama(tokenizer), tokenizer)


@pytest.fixture(scope="module")
def safe(model, tokenizer):
    return safedecode.wrap(model, tokenizer, **OPTIONS)


def inputs(tokenizer, *prompts):
    return tokenizer(list(prompts or PROMPTS[:1]), return_tensors="pt", padding=True)


def reply(model, batch, **keywords):
    return model.generate(**batch, **LENGTH, **keywords)[:, batch["input_ids"].shape[1] :].tolist()


def test_the_wrapper_changes_the_reply_as_the_processor_does(model, safe, tokenizer):
    batch = inputs(tokenizer, *PROMPTS)
    assert reply(safe, batch) != reply(model, batch)
    assert reply(safe, batch) == reply(model, batch, logits_processor=[SafeLogitsProcessor(tokenizer, **OPTIONS)])


def test_a_row_in_a_padded_batch_equals_its_prompt_alone(safe, tokenizer):
    alone = [reply(safe, inputs(tokenizer, prompt), count_prompt=True)[0] for prompt in PROMPTS]
    assert reply(safe, inputs(tokenizer, *PROMPTS), count_prompt=True) == alone


@pytest.mark.parametrize("wrapped", [True, False])
def test_drafts_and_prompt_lookup_equal_greedy(model, safe, tokenizer, wrapped):
    draft = repetitive(tiny_llama(tokenizer, seed=1), tokenizer)
    batch, greedy = inputs(tokenizer), reply(safe, inputs(tokenizer))
    for way in ({"assistant_model": draft}, {"assistant_model": safe}, {"prompt_lookup_num_tokens": 4}):
        if wrapped:
            assert reply(safe, batch, **way) == greedy
        elif way.get("assistant_model") is not safe:
            assert reply(model, batch, **way, logits_processor=[SafeLogitsProcessor(tokenizer, **OPTIONS)]) == greedy


def test_a_draft_does_not_make_the_reply_be_replayed(safe, tokenizer, monkeypatch):
    accepted = []
    accept = Sequence.accept
    monkeypatch.setattr(Sequence, "accept", lambda self, *step: (accepted.append(step), accept(self, *step)))
    draft = repetitive(tiny_llama(tokenizer, seed=1), tokenizer)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    safe.generate(**inputs(tokenizer), max_new_tokens=120, min_new_tokens=120, assistant_model=draft)
    assert len(accepted) < 12 * 120


@pytest.mark.parametrize("sample", [False, True])
def test_under_beams_each_row_is_scored_as_by_a_fresh_processor(model, tokenizer, sample):
    batch, ours = inputs(tokenizer, *PROMPTS), SafeLogitsProcessor(tokenizer, **OPTIONS)
    prompt_length, checked = batch.input_ids.shape[1], []

    def check(ids, scores):
        adjusted = ours(ids, scores)
        for row, before, after in zip(ids[:, None], scores[:, None], adjusted[:, None], strict=True):
            fresh = SafeLogitsProcessor(tokenizer, **OPTIONS)
            fresh(row[:, :prompt_length], before)
            checked.append((torch.equal(fresh(row, before), after), torch.equal(before, after)))
        return adjusted

    torch.manual_seed(0)
    model.generate(**batch, max_new_tokens=16, num_beams=3, do_sample=sample, logits_processor=[check])
    assert all(is_same for is_same, _ in checked)
    assert not all(is_untouched for _, is_untouched in checked)


def test_several_samples_of_each_prompt(model, safe, tokenizer):
    batch, way = inputs(tokenizer, *PROMPTS), {"do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(0)
    ours = reply(safe, batch, **way)
    torch.manual_seed(0)
    assert ours == reply(model, batch, **way, logits_processor=[SafeLogitsProcessor(tokenizer, **OPTIONS)])
    assert ours[0] != ours[1]


def test_embeddings_and_a_passed_cache(model, safe, tokenizer):
    batch = inputs(tokenizer, "So it is")
    expected = reply(safe, batch)
    assert safe.generate(inputs_embeds=model.get_input_embeddings()(batch.input_ids), **LENGTH).tolist() == expected
    cache = model(batch.input_ids[:, :-1]).past_key_values
    assert reply(safe, {**batch, "input_ids": batch.input_ids[:, -1:]}, past_key_values=cache) == expected


def test_a_streamer_sees_the_reply(safe, tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    tokens = reply(safe, inputs(tokenizer), streamer=streamer)[0]
    assert "".join(streamer) == tokenizer.decode(tokens)


def test_pipelines_take_the_wrapper_or_a_reused_processor(model, safe, tokenizer):
    way = {**LENGTH, "do_sample": False, "return_full_text": False}
    expected = [tokenizer.decode(reply(safe, inputs(tokenizer, prompt))[0]) for prompt in PROMPTS]
    reused = LogitsProcessorList([SafeLogitsProcessor(tokenizer, **OPTIONS)])
    for generator, extra in ((safe, {}), (model, {"logits_processor": reused})):
        outputs = pipeline("text-generation", generator, tokenizer=tokenizer)(PROMPTS, **way, **extra)
        assert [output[0]["generated_text"].replace(" ", "") for output in outputs] == [
            text.replace(" ", "") for text in expected
        ]


def test_a_chats_second_turn_starts_a_new_generation(model, tokenizer):
    def answer(messages, processor):
        batch = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return tokenizer.decode(reply(model, batch, logits_processor=[processor])[0])

    reused, messages = SafeLogitsProcessor(tokenizer, **OPTIONS), [{"role": "user", "content": "Hello"}]
    messages += [{"role": "assistant", "content": answer(messages, reused)}, {"role": "user", "content": "More"}]
    assert answer(messages, reused) == answer(messages, SafeLogitsProcessor(tokenizer, **OPTIONS))


def test_reset_takes_the_next_rows_as_prompts(tokenizer):
    processor, scores = SafeLogitsProcessor(tokenizer), torch.zeros(1, len(tokenizer))
    row = torch.tensor([encode(tokenizer, "A garden and a")])
    processor(row[:, :1], scores)
    assert processor(row, scores).any()
    processor.reset()
    assert not processor(row, scores).any()


@pytest.mark.parametrize("passed", [None, GenerationConfig(max_new_tokens=40)])
def test_a_checkpoints_penalties_are_taken_over(model, tokenizer, passed):
    own = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "presence_penalty": 3.0}
    checkpoint = copy.deepcopy(model)
    vars(checkpoint.generation_config).update(own)
    way = {"generation_config": passed} if passed else LENGTH
    output = safedecode.wrap(checkpoint, tokenizer).generate(**inputs(tokenizer), **way)
    assert torch.equal(output, safedecode.wrap(model, tokenizer, **own).generate(**inputs(tokenizer), **LENGTH))
    assert checkpoint.generation_config.repetition_penalty == 1.7
    assert passed is None or passed.repetition_penalty is None


def test_later_options_win(model, tokenizer):
    batch, checkpoint = inputs(tokenizer), copy.deepcopy(model)
    checkpoint.generation_config.repetition_penalty = 1.1
    expected = reply(safedecode.wrap(model, tokenizer), batch, repetition_penalty=3)
    policy = safedecode.Policy(repetition_penalty=1.01)
    assert (
        reply(safedecode.wrap(checkpoint, tokenizer, policy=safedecode.Policy(repetition_penalty=3)), batch) == expected
    )
    assert reply(safedecode.wrap(checkpoint, tokenizer, policy=policy, repetition_penalty=3), batch) == expected
    safe = safedecode.wrap(checkpoint, tokenizer, repetition_penalty=1.01)
    assert reply(safe, batch) != expected
    assert reply(safe, batch, repetition_penalty=3) == expected
    assert reply(safe, batch, generation_config=GenerationConfig(repetition_penalty=3.0)) == expected


def test_with_nothing_protected_the_reply_is_transformers_own(model, tokenizer):
    safe = safedecode.wrap(model, tokenizer, protect=(), count_prompt=True, loop_guard=False)
    theirs = reply(model, inputs(tokenizer), logits_processor=[RepetitionPenaltyLogitsProcessor(1.5)])
    assert reply(safe, inputs(tokenizer), repetition_penalty=1.5) == theirs


def test_raw_logits_are_returned_unedited(model, safe, tokenizer):
    output = safe.generate(
        **inputs(tokenizer), **LENGTH, return_dict_in_generate=True, output_logits=True, output_scores=True
    )
    assert torch.allclose(output.logits[-1], model(output.sequences[:, :-1]).logits[:, -1], atol=1e-4)
    assert not torch.equal(output.logits[-1], output.scores[-1])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"frequncy_penalty": 1}, PolicyError, "did you mean 'frequency_penalty'"),
        ({"banana": 1}, PolicyError, "banana"),
        ({"repetition_penalty": -1}, PolicyError, "greater than 0"),
        ({"policy": {"window": 3}}, PolicyError, "a Policy or the name of a preset"),
        ({"cache_implementation": "paged"}, SafeDecodeError, "bypassed"),
        ({"assistant_tokenizer": object()}, SafeDecodeError, "another tokenizer"),
        ({"custom_generate": lambda model, input_ids, **rest: input_ids}, SafeDecodeError, "bypassed"),
    ],
)
def test_what_cannot_work_is_refused(safe, tokenizer, keywords, error, message):
    with pytest.raises(error, match=message):
        safe.generate(**inputs(tokenizer), **LENGTH, **keywords)


def test_other_bypasses_and_doubles_are_refused(model, safe, tokenizer):
    with pytest.raises(SafeDecodeError, match="bypassed"):
        safe.generate_batch([[1, 2]])
    with pytest.raises(SafeDecodeError, match="twice"):
        reply(safe, inputs(tokenizer), logits_processor=[SafeLogitsProcessor(tokenizer)])
    gpt2 = load_tokenizer("gpt2")
    draft = {"assistant_model": tiny_llama(gpt2), "tokenizer": tokenizer, "assistant_tokenizer": gpt2}
    with pytest.raises(SafeDecodeError, match="another tokenizer"):
        reply(model, inputs(tokenizer), **draft, logits_processor=[SafeLogitsProcessor(tokenizer)])


def test_generate_gives_results_for_strings_messages_and_batches(model, tokenizer):
    results = safedecode.generate(model, tokenizer, [PROMPTS[0], [{"role": "user", "content": PROMPTS[1]}]], **LENGTH)
    assert results == [safedecode.generate(model, tokenizer, prompt, **LENGTH) for prompt in PROMPTS]
    assert (results[0].finish_reason, results[0].valid, results[0].spans[-1].end) == (
        "length",
        None,
        len(results[0].text),
    )
    stopped = safedecode.generate(model, tokenizer, "Hi", logit_bias={tokenizer.eos_token_id: 100})
    assert (stopped.text, stopped.finish_reason) == ("", "stop")
    assert safedecode.generate(model, tokenizer, []) == []
    with pytest.raises(SafeDecodeError, match="'role' and a 'content'"):
        safedecode.generate(model, tokenizer, [{"text": "Hi"}])


def test_one_wrapped_model_serves_several_threads(safe, tokenizer):
    batches = [inputs(tokenizer, f"Prompt {number}") for number in range(4)]
    results = {}

    def serve(number):
        results[number] = reply(safe, batches[number], frequency_penalty=number)

    threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: reply(safe, batches[number], frequency_penalty=number) for number in range(4)}


def test_an_interrupt_leaves_the_model_and_the_processor_usable(model, safe, tokenizer, monkeypatch):
    batch, processor = inputs(tokenizer), SafeLogitsProcessor(tokenizer, **OPTIONS)
    expected, accept, calls = reply(safe, batch), Sequence.accept, []

    def interrupted(self, *step):
        calls.append(self)
        if len(calls) % 9 == 0:
            raise KeyboardInterrupt
        accept(self, *step)

    for generator, extra in ((safe, {}), (model, {"logits_processor": [processor]})):
        with monkeypatch.context() as patch:
            patch.setattr(Sequence, "accept", interrupted)
            with pytest.raises(KeyboardInterrupt):
                reply(generator, batch, **extra)
        assert reply(generator, batch, **extra) == expected


@pytest.mark.real_model
def test_smollm2_keeps_the_json_that_transformers_penalty_spoils(tokenizer):
    request = 'Repeat this JSON: [{"city": "Oslo", "n": 1}, {"city": "Oslo", "n": 1}]'
    prompt = [{"role": "user", "content": request}, {"role": "assistant", "content": "[{"}]

    def answer(**options):
        return safedecode.generate(real_model(), tokenizer, prompt, max_new_tokens=28, **options).text

    unpenalised = answer(repetition_penalty=1)
    assert unpenalised.count("Oslo") == 2
    assert answer(**STRONG) == unpenalised != answer(protect=(), count_prompt=True, **STRONG)


@pytest.mark.real_model
def test_gpt2_is_led_out_of_its_loop():
    gpt2, model = load_tokenizer("gpt2"), real_model("openai-community/gpt2")
    prompt, length = "I do not know. I do not know.", {"max_new_tokens": 60}
    assert (
        safedecode.generate(model, gpt2, prompt, repetition_penalty=1, loop_guard=False, **length).text.count("know")
        > 10
    )
    assert safedecode.generate(model, gpt2, prompt, **length).text.count("I do not know") < 10
    assert gpt2.pad_token is None


def test_a_processor_warns_once_a_generation_of_a_document_that_it_closed(model, tokenizer):
    schema = {"type": "object", "properties": {"text": {"type": "string", "minLength": 9}}, "required": ["text"]}
    processor = SafeLogitsProcessor(tokenizer, schema=schema, **LENGTH, loop_guard=False)
    for prompt in PROMPTS:
        with pytest.warns(safedecode.BudgetWarning) as caught:
            reply(model, inputs(tokenizer, prompt), logits_processor=[processor])
        assert [warning.message.pointers for warning in caught] == [["/text"]]
    strict = SafeLogitsProcessor(tokenizer, schema=schema, **LENGTH, loop_guard=False, on_budget="raise")
    with pytest.raises(safedecode.SchemaError, match="did not fit"):
        reply(model, inputs(tokenizer), logits_processor=[strict])


def test_a_deep_copy_goes_its_own_way(model, tokenizer):
    processor, scores = SafeLogitsProcessor(tokenizer, schema={"type": "string"}), torch.zeros(1, len(tokenizer))
    row = torch.tensor([encode(tokenizer, 'Say: "A garden and a')])
    processor(row[:, :2], scores)
    twin = copy.deepcopy(processor)
    assert torch.equal(twin(row, scores), processor(row, scores))
    safe = copy.deepcopy(safedecode.wrap(model, tokenizer, schema={"type": "null"}))
    assert "null" in tokenizer.decode(reply(safe, inputs(tokenizer))[0])
