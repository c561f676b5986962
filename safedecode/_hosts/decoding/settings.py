"""The keywords that the decoding loop honours, checked and laid over a model's own settings."""

import math
from dataclasses import dataclass, field, fields

from safedecode._core import DecodeOptions, Keywords, RunOptions, token_ids
from safedecode._core.decode_options import DECODE_KEYWORDS
from safedecode._core.request import derived_seed
from safedecode._policy import Policy
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS

LOOP_KEYWORDS = (*DECODE_KEYWORDS, "eos_token_id", "suppress_tokens")


@dataclass(frozen=True)
class Sampling:
    """How to sample. Each default leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    temperature_last: bool = False


@dataclass(frozen=True)
class ModelDefaults:
    """What a checkpoint says of its own decoding. A caller's keywords go on top."""

    context_length: int | None
    keywords: Keywords  # some of `LOOP_KEYWORDS`
    policy: Policy = field(default_factory=Policy)


@dataclass(frozen=True)
class LoopSettings:
    """How the replies of one call are decoded."""

    run: RunOptions
    context_length: int | None
    policy: Policy  # the model's, under each request's own
    eos_ids: frozenset[int]
    suppressed: frozenset[int]
    max_new_tokens: int
    min_new_tokens: int
    max_time: float
    sampling: Sampling | None  # None is greedy
    drafts: bool


def read_settings(keywords: Keywords, defaults: ModelDefaults) -> LoopSettings:
    """Lays a caller's options over the model's. As in transformers, None switches a setting off."""
    merged = {**defaults.keywords, **keywords}
    options = DecodeOptions.of(merged)
    return LoopSettings(
        run=RunOptions.within(options),
        context_length=defaults.context_length,
        policy=defaults.policy,
        eos_ids=eos_ids_of(keywords, defaults),
        suppressed=token_ids("suppress_tokens", merged.get("suppress_tokens")),
        max_new_tokens=options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS,
        min_new_tokens=options.min_new_tokens or 0,
        max_time=math.inf if options.max_time is None else options.max_time,
        sampling=_sampling(options),
        drafts=options.drafts is not False,
    )


def eos_ids_of(keywords: Keywords, defaults: ModelDefaults) -> frozenset[int]:
    given = token_ids("eos_token_id", keywords.get("eos_token_id"))
    return given or token_ids("eos_token_id", defaults.keywords.get("eos_token_id"))


def seed_of_row(seed: int | None, row: int) -> int | None:
    """Gives each row of a call a seed of its own. The first row's reply is the one that it would get alone."""
    if seed is None or row == 0:
        return seed
    return derived_seed(seed, row)


def _sampling(options: DecodeOptions) -> Sampling | None:
    if not options.samples:
        return None
    given = options.keywords
    return Sampling(**{each.name: given[each.name] for each in fields(Sampling) if given.get(each.name) is not None})
