"""Tiny random GGUF models with a token for each byte: byte-level or SentencePiece, dense, windowed or hybrid."""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from harness.vocabularies import BYTE_TOKENS

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WIDTH = 32


def write_tiny_gguf(
    path: Path,
    *,
    sentencepiece: bool = False,
    hybrid: bool = False,
    window: int = 0,
    follows: dict[str, list[str]] | None = None,
    amend: Callable[[gguf.GGUFWriter, dict[str, np.ndarray]], object] | None = None,
) -> Path:
    """With `follows`, the model is a table: each named token is followed by those, the likeliest first.

    `amend` may add metadata, or change the tensors, before the file is written.
    """
    writer = gguf.GGUFWriter(path, "lfm2" if hybrid else "gemma3" if window else "llama")
    names = _add_vocabulary(writer, sentencepiece)
    width = 64 if follows else WIDTH
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    layers = 6 if window else 2  # of Gemma's layers, every sixth has no window
    writer.add_block_count(layers)
    writer.add_feed_forward_length(width)
    writer.add_head_count(2)
    writer.add_head_count_kv([0, 2] if hybrid else 2)
    writer.add_layer_norm_rms_eps(1e-5)
    if hybrid:
        writer.add_shortconv_l_cache(3)
    if window:
        writer.add_sliding_window(window)
    generator = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return generator.normal(0, 0 if follows else 0.3, shape).astype(np.float32)

    embeddings, head = random(len(names), width), random(len(names), width)
    if follows:
        embeddings[:, -1] = 1
        for at, (name, choices) in enumerate(follows.items()):
            embeddings[names.index(name)] = np.eye(width)[at]
            head[[names.index(choice) for choice in choices], at] = 4 - 0.6 * np.arange(len(choices))
    tensors = {"token_embd": embeddings, "output": head, "token_embd_norm" if hybrid else "output_norm": np.ones(width)}
    for layer in range(layers):
        matrices = ["ffn_gate", "ffn_up", "ffn_down"]
        own = {"attn_norm": np.ones(width), "ffn_norm": np.ones(width)}
        if hybrid and not layer:
            own |= {"shortconv.conv": random(width, 3), "shortconv.in_proj": random(3 * width, width)}
            matrices += ["shortconv.out_proj"]
        else:
            matrices += ["attn_q", "attn_k", "attn_v", "attn_output"]
            own |= dict.fromkeys(["attn_q_norm", "attn_k_norm"] * bool(hybrid or window), np.ones(width // 2))
            own |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"] * bool(window), np.ones(width))
        own |= {name: random(width, width) for name in matrices}
        tensors |= {f"blk.{layer}.{name}": values for name, values in own.items()}
    if amend:
        amend(writer, tensors)
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer: gguf.GGUFWriter, sentencepiece: bool) -> list[str]:
    kinds = gguf.TokenType
    if sentencepiece:
        texts = ["▁", "▁a", *map(chr, range(33, 127))]
        groups = {kinds.UNKNOWN: ["<unk>"], kinds.BYTE: BYTE_TOKENS, kinds.NORMAL: texts}
    else:
        groups = {kinds.NORMAL: [*gguf.vocab.bytes_to_unicode().values(), "Ġa"]}
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges(["Ġ a"])
    groups = {kinds.CONTROL: CONTROLS, kinds.USER_DEFINED: MARKERS, **groups}
    names = [name for group in groups.values() for name in group]
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_token_list(names)
    writer.add_token_types([kind for kind, group in groups.items() for _ in group])
    writer.add_token_scores([0.0] * len(names))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(sentencepiece)
    writer.add_chat_template(TEMPLATE)
    return names
