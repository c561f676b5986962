"""For tests only: lets the makers' CUDA wheel of vLLM run on a CPU, by standing in for its C++ attention."""

import os

import torch


def _store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    count, block_size, is_real = len(slot_mapping), key_cache.shape[2], slot_mapping >= 0
    slots = slot_mapping[is_real].long()
    key_cache[slots // block_size, :, slots % block_size] = key[:count][is_real]
    value_cache[slots // block_size, :, slots % block_size] = value[:count][is_real]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request], starts[request + 1]
        if start == end:
            continue
        blocks = block_table[request, : -(-length // block_size)].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1).reshape(output[start:end].shape)


def register():
    if not os.environ.get("VLLM_CPU_SHIM"):
        return
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    from vllm.model_executor.layers import utils
    from vllm.v1.attention.backends.cpu_attn import ops

    ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: torch.empty(0)
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    utils.check_cpu_sgl_kernel = lambda *_: False
