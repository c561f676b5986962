"""A reply never depends on earlier requests, and no token is evaluated twice: on each kind of model of both engines."""

import gc
import random
import weakref

import pytest
import torch
from transformers import AutoTokenizer

import safedecode
from harness.architectures import tiny_architecture
from harness.tiny_model import save_tiny_model
from safedecode._hosts.decoding.cache import SlotCache
from safedecode._hosts.transformers.schedulers import note_loaded

KINDS = {
    "gguf, dense": {},
    "gguf, windowed": {"window": 24},
    "gguf, hybrid": {"hybrid": True},
    "transformers, dense": "llama",
    "transformers, windowed": "gemma3_text",
    "transformers, windowed, one row a pass": "gemma2",
    "transformers, hybrid": "lfm2",
}
SHORT = {"max_new_tokens": 6, "min_new_tokens": 6}
IN_THE_LOOP = {"max_reasoning_tokens": 99}  # on some models, a batch of free text would go to `generate`


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(params=KINDS)
def load(request, byte_tokenizer):
    """Loads the same model afresh each time."""
    kind = KINDS[request.param]
    if isinstance(kind, dict):
        path = request.getfixturevalue("write_gguf")(**kind)
        return lambda: safedecode.load(path, threads=1, context=2048)

    def load():
        model = tiny_architecture(kind, max_position_embeddings=2048, vocab_size=len(byte_tokenizer))
        note_loaded(model)
        return model, byte_tokenizer

    return load


@pytest.fixture
def evaluated(monkeypatch):
    """The number of tokens in each pass."""
    sizes = []
    evaluate = SlotCache.evaluate

    def counting(cache, chunks, queries):
        sizes.append(sum(len(chunk.tokens) for chunk in chunks))
        return evaluate(cache, chunks, queries)

    monkeypatch.setattr(SlotCache, "evaluate", counting)
    return sizes


def text(rng, size):
    return "".join(rng.choices("abcdefghij klmnop ", k=size))


def chat(system, *turns):
    roles = ["user", "assistant"] * len(turns)
    spoken = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return [{"role": "system", "content": system}, *spoken]


def tokens_of(loaded, messages):
    return safedecode.generate(*loaded, messages, max_new_tokens=1).prompt_tokens


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_requests_gives_what_each_gives_alone(load, seed):
    rng = random.Random(seed)
    systems = [text(rng, 5), text(rng, 90)]
    conversations = [[rng.choice(systems), text(rng, rng.choice([2, 30, 400]))] for _ in range(4)]
    used = load()
    for _ in range(8):
        picked = rng.choices(conversations, k=rng.choice([1, 1, 3]))
        for turns in picked:
            # It goes on, or asks something else in place of its last question.
            turns[-1:] = rng.choice([[turns[-1], text(rng, 8), text(rng, 9)], [text(rng, rng.choice([3, 200]))]])
        prompts = [chat(*turns) for turns in picked]
        way = {"schema": rng.choice([None, list[bool]]), "max_new_tokens": 12, "logprobs": True}
        for prompt, result in zip(prompts, safedecode.generate(*used, prompts, **way), strict=True):
            # Near ties may fall either way, so it is the scores that are compared.
            alone = safedecode.explain(*load(), prompt, result.token_ids, drafts=False, logprobs=True).result
            assert result.logprobs == pytest.approx(alone.logprobs, abs=0.05)


def test_a_chat_evaluates_each_turn_once(load, evaluated):
    rng = random.Random(0)
    loaded = load()
    turns = [text(rng, 40), text(rng, 50)]
    for _ in range(8):
        result = safedecode.generate(*loaded, chat(*turns), drafts=False, **SHORT)
        turns += [text(rng, 6), text(rng, 120)]
    assert sum(evaluated) <= 1.2 * result.prompt_tokens


@pytest.mark.parametrize("together", [True, False])
def test_a_system_prompt_is_evaluated_once(load, evaluated, together):
    rng = random.Random(0)
    system = text(rng, 700)
    prompts = [chat(system, text(rng, rng.choice([5, 60]))) for _ in range(8)]
    loaded = load()
    batches = [prompts] if together else [[prompt] for prompt in prompts]
    way = {"drafts": False, **SHORT, **IN_THE_LOOP}
    results = [result for batch in batches for result in safedecode.generate(*loaded, batch, **way)]
    needed = len(system) + sum(result.prompt_tokens - len(system) + len(result.token_ids) for result in results)
    assert 0.8 * needed < sum(evaluated) <= 1.2 * needed


def test_samples_share_their_prompt_and_no_seed(load, evaluated):
    loaded = load()
    way = {"do_sample": True, "temperature": 3.0, "drafts": False, "max_new_tokens": 9, **IN_THE_LOOP}
    first = safedecode.generate(*loaded, [text(random.Random(0), 300)] * 4, seed=1, **way)
    assert sum(evaluated) <= 1.2 * (first[0].prompt_tokens + 4 * 9)
    second = safedecode.generate(*loaded, [text(random.Random(0), 300)] * 4, seed=2, **way)
    assert len({result.text for result in first + second}) == 8


@pytest.mark.usefixtures("flat_costs")
def test_drafts_leave_a_seeded_reply_alone(load, evaluated):
    schema = {"properties": {"a_long_key_of_many_bytes": {"enum": ["some", "other"]}}, "type": "object"}
    way = {
        "schema": {
            "type": "array",
            "items": schema | {"required": [*schema["properties"]]},
            "minItems": 2,
            "maxItems": 2,
        }
    }
    way |= {"do_sample": True, "seed": 3, "top_k": 2, "retry_overruled": False, "max_new_tokens": 200}
    plain = safedecode.generate(*load(), "Hi", drafts=False, **way)
    plain_passes = len(evaluated)
    assert safedecode.generate(*load(), "Hi", **way).text == plain.text
    assert len(evaluated) - plain_passes < plain_passes


@pytest.mark.parametrize("change", ["in place", "through data", "by an adapter"])
def test_a_loaded_model_that_was_changed_keeps_no_cache(byte_tokenizer, change):
    model = tiny_architecture("llama")
    note_loaded(model)
    arguments = (byte_tokenizer, "A prompt that is cached.")
    way = {"max_new_tokens": 1, "logprobs": True}
    projection = model.model.layers[0].self_attn.v_proj
    if change == "by an adapter":
        from peft import LoraConfig

        model.add_adapter(LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.eval()
    before = safedecode.generate(model, *arguments, **way)
    if change == "in place":
        with torch.no_grad():
            projection.weight[1:2].mul_(30)
    elif change == "through data":
        projection.weight.data += 0.3
    else:
        model.disable_adapters()
    after = safedecode.generate(model, *arguments, **way)
    whole = safedecode.generate(model, *arguments, use_cache=False, **way)
    assert after.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-3)


def test_a_callers_own_model_keeps_no_cache(byte_tokenizer, evaluated):
    model = tiny_architecture("llama")
    sizes = [tokens_of((model, byte_tokenizer), "The same prompt.") for _ in range(2)]
    assert evaluated == sizes


def test_a_kept_cache_does_not_keep_its_model_alive(load):
    model, tokenizer = load()
    safedecode.generate(model, tokenizer, "Hi", max_new_tokens=2)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
