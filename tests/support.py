"""Tokenizers, models and data that many tests share."""

import contextlib
import functools
import os
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import safedecode
from harness.replay import STRONG as STRONG
from harness.replay import chat_text
from harness.replay import read_rows as read_rows
from harness.vocabularies import as_sentencepiece, with_chatml_controls_only
from safedecode._vocabulary import Vocabulary

with contextlib.suppress(ImportError):  # the core's tests also run on a Python that torch is not built for
    import torch

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("SAFEDECODE_SHARED", ROOT.parent / "shared"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HUB_TOKENIZERS = {"smollm2": SMOLLM2, "gpt2": "openai-community/gpt2", "t5": "google/flan-t5-small"}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name} from the shared data folder (SAFEDECODE_SHARED)")
    return SHARED / name


@functools.cache
def load_tokenizer(name):
    if name == "sentencepiece":
        return as_sentencepiece(load_tokenizer("smollm2"))
    if name == "multilingual":
        return with_chatml_controls_only("HuggingFaceTB/SmolLM3-3B")
    return AutoTokenizer.from_pretrained(_HUB_TOKENIZERS[name], padding_side="left")


@functools.cache
def real_model(name=SMOLLM2):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def tiny_llama(tokenizer, seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return LlamaForCausalLM(config).eval()


def scripted_model(tokenizer, scores_after):
    """A model whose own scores are `scores_after(ids, scores)`, so that no processor of the caller's is involved."""
    model = tiny_llama(tokenizer)
    model.generation_config.use_cache = False  # so that each pass sees whole rows

    def script(module, arguments, keywords, output):
        output.logits = scores_after(keywords["input_ids"], output.logits[:, -1])[:, None]

    model.register_forward_hook(script, with_kwargs=True)
    return model


def encode(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def token(tokenizer, text):
    """The first token of `text` in mid-reply."""
    return Vocabulary.of(tokenizer).spell(text)[0]


def scores_after(tokenizer, reply, prompt="Go on.", *, chat=True, scores=None, **options):
    """The scores of the token after `reply`, from a row of ones."""
    processor = safedecode.SafeLogitsProcessor(tokenizer, **options)
    row = encode(tokenizer, chat_text(tokenizer, prompt) if chat else prompt)
    scores = torch.ones(1, len(tokenizer)) if scores is None else scores
    processor(torch.tensor([row], dtype=torch.long), scores)
    row += reply if isinstance(reply, list) else encode(tokenizer, reply)
    return processor(torch.tensor([row], dtype=torch.long), scores)[0]


def loss(tokenizer, reply, then, prompt="Go on.", **options):
    """What the first token of `then` loses after `reply`. With no options, that is its count."""
    has_penalty = any(name.endswith("_penalty") or name == "policy" for name in options)
    options = options if has_penalty else {"frequency_penalty": 1.0, **options}
    return 1 - scores_after(tokenizer, reply, prompt, **options)[token(tokenizer, then)].item()


def repetitive(model, tokenizer):
    """Make a random model choose among a few words, so that there is something to penalise."""
    head = model.get_output_embeddings()
    favourites = torch.zeros(head.out_features)
    favourites[[token(tokenizer, word) for word in (" rose", " water", " stone", " river", " light", " the", ".")]] = 30
    head.bias = torch.nn.Parameter(favourites)
    return model
