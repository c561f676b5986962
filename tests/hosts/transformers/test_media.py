"""Pictures and sounds in messages."""

import base64
import copy
import datetime
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import safedecode
from safedecode import SafeDecodeError
from safedecode._cli import main
from safedecode._vocabulary import Vocabulary
from tests.hosts.decoding.scripted import saying
from tests.hosts.transformers.test_architectures import GROUPED, SMALL, special_ids
from tests.hosts.transformers.test_rewinding import Looper

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ {'image': '<image>', 'audio': '<|audio_bos|><|AUDIO|><|audio_eos|>', 'text': part.text}[part.type] }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHORT = {"max_new_tokens": 3, "logprobs": True}


def with_tokens(tokenizer, *names):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": list(names)})
    return tokenizer


@pytest.fixture(scope="module")
def seeing(tokenizer):
    torch.manual_seed(0)
    tokenizer = with_tokens(tokenizer, "<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", num_additional_image_tokens=1, chat_template=TEMPLATE
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**GROUPED, **special_ids(tokenizer), initializer_range=0.5),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return transformers.LlavaForConditionalGeneration(config).eval(), processor


def asking(*parts, text="What is it?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def square(colour):
    return {"type": "image", "image": Image.new("RGB", (8, 8), colour)}


def test_every_way_to_give_a_picture_reaches_the_model(seeing, tmp_path):
    square("red")["image"].save(path := tmp_path / "red.png")
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    red, green = (safedecode.generate(*seeing, asking(square(each)), **SHORT).logprobs for each in ("red", "green"))
    assert red != green
    for part in (
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_image", "image_url": url},
    ):
        assert safedecode.generate(*seeing, asking(part), **SHORT).logprobs == red
    assert [*safedecode.stream(*seeing, asking(square("red")), **SHORT)][-1].result.logprobs == red
    assert safedecode.explain(*seeing, asking(square("red")), **SHORT).result.logprobs == red


def test_a_batch_gives_each_row_its_own_pictures(seeing):
    prompts = [asking(square("red")), "No picture.", asking(square("green"), square("blue"), text="And these two?")]
    alone = [safedecode.generate(*seeing, prompt, **SHORT) for prompt in prompts]
    for one, batched in zip(alone, safedecode.generate(*seeing, prompts, **SHORT), strict=True):
        assert (batched.token_ids, batched.logprobs) == (one.token_ids, pytest.approx(one.logprobs, abs=1e-4))


def test_pictures_go_with_schemas_and_rewinding(seeing):
    prompts = [asking(square("red")), asking(square("green"), text="And what is this one?")]
    assert all(result.valid for result in safedecode.generate(*seeing, prompts, schema=list[int], max_new_tokens=9))
    looping = {"logits_processor": [Looper(seeing[1].tokenizer)], "max_new_tokens": 300}
    assert safedecode.generate(*seeing, prompts[0], **looping).discarded


@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        ({"type": "audio", "audio": "speech.wav"}, "model that takes audio"),
        ({"type": "file", "file": {"file_id": "1"}}, "no place for this part"),
        ({"type": "image"}, "needs its image"),
        ({"type": "image", "path": "missing.png"}, "missing.png"),
    ],
)
def test_a_part_that_cannot_reach_the_model_is_an_error(seeing, part, complaint):
    with pytest.raises(SafeDecodeError, match=complaint):
        safedecode.generate(*seeing, asking(part))


def test_a_picture_needs_the_processor(seeing):
    tokenizer = copy.deepcopy(seeing[1].tokenizer)
    tokenizer.chat_template = TEMPLATE
    with pytest.raises(SafeDecodeError, match="its processor in place of the tokenizer"):
        safedecode.generate(seeing[0], tokenizer, asking(square("red")))


def test_rows_of_batch_name_local_files(seeing, tmp_path):
    for each in seeing:
        each.save_pretrained(tmp_path / "model")
    square("red")["image"].save(path := tmp_path / "red.png")
    rows = [{"messages": asking({"type": "image", "url": url})} for url in (str(path), "https://example.invalid/a.png")]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model", tmp_path / "model", "-o", tmp_path / "out.jsonl", "--max-new-tokens", 3]
    assert main(["batch", *map(str, [source, *flags])]) == 1
    local, remote = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert local["text"] == safedecode.generate(*seeing, asking(square("red")), max_new_tokens=3).text
    assert "a local file" in remote["error"]


def test_a_sound_reaches_the_model(tokenizer, tmp_path):
    torch.manual_seed(0)
    tokenizer = with_tokens(tokenizer, "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    processor = transformers.Qwen2AudioProcessor(features, tokenizer, chat_template=TEMPLATE)
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    config = transformers.Qwen2AudioConfig(
        audio_config=sizes | {"num_mel_bins": 8, "max_source_positions": 50},
        text_config={**GROUPED, **special_ids(tokenizer), "model_type": "qwen2"},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    model = transformers.Qwen2AudioForConditionalGeneration(config).eval()
    tone = np.sin(np.arange(8000, dtype=np.float32))
    soundfile.write(path := tmp_path / "tone.wav", tone, 16_000, "FLOAT")
    parts = [
        {"type": "audio", "audio": tone},
        {"type": "audio", "path": path},
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(path.read_bytes()).decode(), "format": "wav"}},
        {"type": "audio", "audio": tone * 0},
    ]
    try:
        *tones, silence = (safedecode.generate(model, processor, asking(part), **SHORT).logprobs for part in parts)
    except safedecode.SafeDecodeError as error:
        if "requires the librosa library" in str(error):
            pytest.skip("this version of transformers reads sound files with librosa")
        raise
    assert tones[0] == tones[1] == tones[2] != silence


def test_a_value_is_converted_in_a_reply_to_a_picture(seeing):
    model, processor = seeing
    scores_after = saying(Vocabulary.of(processor), '"12/25/2024"', '"2024-12-25"')
    pictures = []

    def say(ids, scores):
        return torch.from_numpy(scores_after(ids[0].tolist()))[None]

    say.stateless = True
    with model.model.vision_tower.register_forward_hook(lambda *_: pictures.append(1)):
        result = safedecode.generate(*seeing, asking(square("red")), schema=datetime.date, logits_processor=[say])
    assert (result.data, result.changes) == (datetime.date(2024, 12, 25), ())
    assert len(pictures) == 2  # it is seen again when the reply goes back
