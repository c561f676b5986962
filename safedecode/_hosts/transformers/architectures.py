"""Which models the decoding loop can run, and on which engine.

An architecture is listed only once a test shows that its engine gives the logits of a plain forward pass: with a
cache that was cut and copied, with drafts, and beside other rows. On one that is not, either could be silently wrong.
"""

from typing import Any

import torch
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache

# Tokens meet only in ordinary attention, which transformers lets us replace. So rows can share a pass.
SHARING = frozenset(
    """
    apertus cohere cohere2 ernie4_5 exaone4 gemma gemma3 gemma3_text gemma4 gemma4_text glm4 glm4_moe gpt2 gpt_neox
    granite granitemoe granitemoehybrid llama ministral mistral mixtral olmo2 olmo3 olmoe phi phi3 qwen2 qwen3
    qwen3_moe seed_oss smollm3 starcoder2
    """.split()
)
# These run one row at a time, on transformers' own cache and attention.
SINGLE = frozenset(
    """
    bloom deepseek_v3 gemma2 gpt_oss idefics3 lfm2 lfm2_moe llava ministral3 mistral3 opt qwen2_moe qwen3_5
    qwen3_5_moe_text qwen3_5_text qwen3_next smolvlm stablelm
    """.split()
)
# Under these, a token's position is encoded by the length of its pass, so a cached one may be out of date.
_SHIFTING_ROPES = ("'dynamic'", "'longrope'")
_STRETCHED_ROPE = ("yarn", "dynamic", "linear")  # under these the context is longer than the config says
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def can_loop(model: Any) -> bool:
    """Whether the model is a listed architecture, as transformers wrote it."""
    kind = type(model)
    if not kind.__module__.startswith("transformers.models.") or kind.generate is not GenerationMixin.generate:
        return False
    if model.config.model_type not in SHARING | SINGLE or model.training or _is_steered(model):
        return False
    # The ranks that hold parts of a model must all make the same passes, and drafts go by each one's clock.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    is_causal = getattr(config, "is_causal", True) and not is_bidirectional
    return is_causal and not any(name in rope for name in _SHIFTING_ROPES)


def _is_steered(model: Any) -> bool:
    """Whether a caller's hook may change what the model computes. It would take a draft's last token for the reply's.

    A hook that sees only the tokens, or their embeddings, is taken for an observer.
    """
    embeddings = model.get_input_embeddings()
    hooks = [*model._forward_hooks.values()]
    for module in model.modules():
        if module is not model and module is not embeddings:
            hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


def can_share_passes(model: Any) -> bool:
    """Whether its attention can be replaced. A `forward` set on a module, as accelerate's is, would pass ours by."""
    if model.config.model_type not in SHARING:
        return False
    is_patched = any("forward" in vars(module) or module._compiled_call_impl for module in model.modules())
    return not is_patched and not is_recurrent(model)


def is_recurrent(model: Any) -> bool:
    """Whether any layer keeps a state other than each token's key and value."""
    layers = DynamicCache(config=model.config).layers
    return any(type(layer).__name__ not in _PLAIN_LAYERS for layer in layers)


def context_length(config: Any) -> int | None:
    config = config.get_text_config()
    is_stretched = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in _STRETCHED_ROPE
    return None if is_stretched else getattr(config, "max_position_embeddings", None)
