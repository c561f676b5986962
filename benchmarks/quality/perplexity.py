"""How surprised a larger model is by replies."""

import math
from pathlib import Path

import torch
from tqdm import tqdm

from .replies import Cache, Reply, cached_model, cached_tokenizer, digest, prompt_ids
from .tasks import LARGE, Case, Task


def perplexity(task: Task, replies: list[Reply], folder: Path) -> float:
    """Over all the replies' tokens, each given its prompt. A loop is unsurprising, so lower is not better."""
    cache = Cache(folder / "perplexity.jsonl")
    keyed = {digest(LARGE, c.turns, r.text): (c, r) for c, r in zip(task.cases, replies, strict=True)}
    if missing := [key for key in keyed if key not in cache.values]:
        for key in tqdm(missing, desc="perplexity", unit="reply", leave=False):
            cache.update({key: _surprise(*keyed[key])})
    nats, tokens = map(sum, zip(*(cache.values[key] for key in keyed), strict=True))
    return math.exp(nats / tokens)


@torch.inference_mode()
def _surprise(case: Case, reply: Reply) -> tuple[float, int]:
    tokenizer = cached_tokenizer(LARGE)
    tokens = tokenizer.encode(reply.text, add_special_tokens=False)
    ids = torch.tensor([[*prompt_ids(case, tokenizer), *tokens]])
    logits = cached_model(LARGE)(ids, use_cache=False, logits_to_keep=len(tokens) + 1).logits[0, :-1]
    targets = torch.tensor(tokens, dtype=torch.long)
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item(), len(tokens)
