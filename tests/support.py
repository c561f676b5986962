"""Tokenizers, models and data that many tests share."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("SAFEDECODE_SHARED", ROOT.parent / "shared"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRONG = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}
_HUB_TOKENIZERS = {"smollm2": SMOLLM2, "gpt2": "openai-community/gpt2", "t5": "google/flan-t5-small"}


def shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name} from the shared data folder (SAFEDECODE_SHARED)")
    return SHARED / name


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


@functools.cache
def load_tokenizer(name):
    source = _HUB_TOKENIZERS.get(name) or shared_path(f"tokenizers/{name}")
    return AutoTokenizer.from_pretrained(source, padding_side="left")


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
