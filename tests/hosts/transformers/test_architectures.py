"""Tiny random instances of many architectures, and models that wrap other models."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import safedecode
from safedecode._core.sequence import Sequence
from tests.support import encode, load_tokenizer, repetitive, tiny_llama, token

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = {**SMALL, "num_key_value_heads": 1, "head_dim": 8}
TWO_STACKS = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
TWO_STACKS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
DECODERS = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "mistral": GROUPED,
    "phi": SMALL | {"hidden_size": 32},
    "phi3": SMALL,
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "gpt_neox": SMALL,
    "mixtral": GROUPED | {"num_local_experts": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
}
ENCODER_DECODERS = {
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "bart": TWO_STACKS | {"forced_eos_token_id": None},
}
WORDS = (" rose", " water", " stone")


def tastes(tokenizer):
    """Whatever the weights, the model likes " rose" best, then " water", then " stone", then ","."""

    def prefer(ids, scores):
        scores = torch.full_like(scores, -50)
        scores[:, [token(tokenizer, word) for word in (*WORDS, ",")]] = torch.tensor([4.0, 3.0, 2.0, 1.0])
        return scores

    return prefer


def assert_content_is_penalised(model, tokenizer, inputs, *, is_faithful=False, **way):
    def ending(**options):
        processors = transformers.LogitsProcessorList([tastes(tokenizer)])
        output = model.generate(**inputs, max_new_tokens=6, logits_processor=processors, **way, **options)
        return {tokenizer.decode(row[-6:], clean_up_tokenization_spaces=False).strip() for row in output}

    assert ending(presence_penalty=9) == {"rose water stone,,,"}
    assert (ending() == {"rose rose rose rose rose rose"}) == is_faithful


def special_ids(tokenizer):
    ids = {"bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {**ids, "vocab_size": len(tokenizer) + 24}


def batch(tokenizer):
    return tokenizer(["So it is", "And so it is"], return_tensors="pt", padding=True)


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(tokenizer, name):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **DECODERS[name], **special_ids(tokenizer)))
    assert_content_is_penalised(safedecode.wrap(model.eval(), tokenizer), tokenizer, batch(tokenizer))


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_encoder_decoders_are_faithful_and_take_the_prompt_from_the_encoder(tokenizer, name):
    config = AutoConfig.for_model(name, **ENCODER_DECODERS[name], **special_ids(tokenizer), decoder_start_token_id=1)
    safe = safedecode.wrap(AutoModelForSeq2SeqLM.from_config(config).eval(), tokenizer)
    assert_content_is_penalised(safe, tokenizer, batch(tokenizer), is_faithful=True)
    inputs = tokenizer(["So it is", "The rose.txt"], return_tensors="pt", padding=True)
    for way in ({}, {"num_beams": 2}):
        output = safe.generate(
            **inputs, max_new_tokens=3, logits_processor=[tastes(tokenizer)], presence_penalty=9, **way
        )
        assert [row.count(token(tokenizer, " rose")) for row in output.tolist()] == [1, 3]


def test_whisper(tokenizer):
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None, "decoder_start_token_id": 1}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**TWO_STACKS, **special_ids(tokenizer), **sizes)
    )
    safe, audio = safedecode.wrap(model.eval(), tokenizer), torch.randn(2, 8, 20)
    assert_content_is_penalised(safe, tokenizer, {"input_features": audio}, is_faithful=True)
    assert torch.equal(safe.generate(audio, max_new_tokens=4), model.generate(audio, max_new_tokens=4))


def test_a_vision_language_model_with_its_processor(tokenizer):
    from PIL import Image

    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = transformers.LlavaProcessor(
        images, tokenizer, patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**GROUPED, **special_ids(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    safe = safedecode.wrap(transformers.LlavaForConditionalGeneration(config).eval(), processor)
    inputs = processor(images=Image.new("RGB", (8, 8)), text="<image> So it is", return_tensors="pt")
    assert_content_is_penalised(safe, tokenizer, inputs, is_faithful=True)


@pytest.mark.parametrize("wrapped_inside", [False, True])
def test_a_peft_adapter(tokenizer, wrapped_inside):
    base = safedecode.wrap(tiny_llama(tokenizer), tokenizer) if wrapped_inside else tiny_llama(tokenizer)
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    assert_content_is_penalised(safedecode.wrap(adapted, tokenizer), tokenizer, batch(tokenizer))


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_with_a_static_cache(tokenizer, whole):
    model = tiny_llama(tokenizer)
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    assert_content_is_penalised(
        safedecode.wrap(model, tokenizer), tokenizer, batch(tokenizer), cache_implementation="static"
    )


def test_wrapping_twice_penalises_once_and_merges_the_options(tokenizer):
    model, way = repetitive(tiny_llama(tokenizer), tokenizer), {**batch(tokenizer), "max_new_tokens": 20}
    twice = safedecode.wrap(safedecode.wrap(model, tokenizer, frequency_penalty=0.5), tokenizer, window=9)
    once = safedecode.wrap(model, tokenizer, frequency_penalty=0.5, window=9)
    scored = {"return_dict_in_generate": True, "output_scores": True}
    assert torch.equal(twice.generate(**way, **scored).scores[-1], once.generate(**way, **scored).scores[-1])


def test_the_wrapped_model_is_a_model(tokenizer, tmp_path):
    model = tiny_llama(tokenizer)
    safe = safedecode.wrap(model, tokenizer)
    assert type(safe) is type(model)
    assert safe.lm_head.weight is model.lm_head.weight
    safe.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)
    assert safe.train().training
    assert not safe.eval().training
    assert safe.to(torch.bfloat16) is safe
    for usable in (safe, copy.deepcopy(safe)):
        assert_content_is_penalised(usable, tokenizer, batch(tokenizer))
    with pytest.raises(safedecode.SafeDecodeError, match="can generate, got str"):
        safedecode.wrap("gpt2", tokenizer)
    with pytest.raises(safedecode.SafeDecodeError, match="tokenizer or processor, got str"):
        safedecode.wrap(model, "gpt2")


def test_the_callers_objects_are_never_changed(tokenizer):
    model, inputs = tiny_llama(tokenizer), batch(tokenizer)
    model.generation_config.repetition_penalty = 1.2

    def state():
        tensors = [tensor.tolist() for tensor in inputs.values()]
        settings = model.config.to_dict(), model.generation_config.to_dict(), tokenizer.backend_tokenizer.to_str()
        return set(vars(model)), tensors, settings, tokenizer.padding_side, torch.get_default_dtype()

    before = state()
    safedecode.wrap(model, tokenizer, exempt=["a rose"]).generate(**inputs, max_new_tokens=5)
    safedecode.generate(model, tokenizer, ["Hi", "Hello there"], max_new_tokens=9, schema={"type": "boolean"})
    assert state() == before


def test_generations_leave_nothing_behind(tokenizer):
    def live_sequences():
        gc.collect()
        return sum(type(found) is Sequence for found in gc.get_objects())

    own, before = copy.deepcopy(tokenizer), live_sequences()
    safe = safedecode.wrap(tiny_llama(own), own)
    for number in range(20):
        safe.generate(torch.tensor([encode(own, f"Prompt {number}")]), max_new_tokens=3)
    assert live_sequences() <= before
    tables = weakref.ref(safedecode._vocabulary.Vocabulary.of(own))
    del safe, own
    gc.collect()
    gc.collect()
    assert tables() is None


@pytest.mark.real_model
def test_flan_t5_translates_as_it_does_unwrapped():
    tokenizer, model = load_tokenizer("t5"), AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    prompts = ["translate English to German: The house is big, and the house is old.", "Is the sky blue?"]
    plain = [model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)[0] for prompt in prompts]
    results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=30)
    assert [result.text for result in results] == tokenizer.batch_decode(plain, skip_special_tokens=True)
    assert results[0].text.split().count("Haus") == 2
    assert safedecode.generate(model, tokenizer, prompts[0], presence_penalty=20).text.split().count("Haus") == 1
