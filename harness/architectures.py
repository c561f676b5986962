"""Tiny random models of transformers' architectures, with a window that a test's rows outgrow."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

WIDTH = 300
_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "sliding_window": 6,
    "use_sliding_window": True,
    "max_window_layers": 2,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "rotary_dim": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 8,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": WIDTH,
    "global_head_dim": 16,
}
_MIXED = {"layer_types": ["full_attention", "sliding_attention"] * 2}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_OWN = {
    "gemma3_text": _MIXED,
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
}


# Models that take pictures, with the architecture of their text.
_TEXT_OF = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "qwen3_5": "qwen3_5_text",
    "mistral3": "mistral",
    "llava": "llama",
    "idefics3": "llama",
    "smolvlm": "llama",
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "depth": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_heads": 4,
    "head_dim": 8,
    "out_hidden_size": 32,
    "image_size": 16,
    "patch_size": 4,
}


def tiny_architecture(name, **changes):
    """A model with every size that its config has made small."""
    torch.manual_seed(0)
    if name not in _TEXT_OF:
        return AutoModelForCausalLM.from_config(_text_config(name, changes), dtype=torch.float32).eval()
    parts = {"text_config": _text_config(_TEXT_OF[name], {}).to_dict()}
    if vision := AutoConfig.for_model(name).vision_config:
        usual = vision.to_dict()
        parts["vision_config"] = usual | {key: value for key, value in _VISION.items() if key in usual}
    config = AutoConfig.for_model(name, **parts | changes)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


def _text_config(name, changes):
    usual = AutoConfig.for_model(name)
    known = {*usual.to_dict(), *usual.attribute_map}
    sizes = {key: value for key, value in _SMALL.items() if key in known}
    ids = {"vocab_size": WIDTH, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(name, **sizes | ids | _OWN.get(name, {}) | changes)
