"""The keywords that the decoding loop honours, checked and laid over a model's own settings."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypedDict

from safedecode._core import Keywords, RunOptions, TokenCount, token_ids
from safedecode._core.request import RUN_OPTIONS, derived_seed
from safedecode._policy import Policy, checks
from safedecode._policy.checks import number, whole_number
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS


class LoopKeywords(TypedDict, total=False):
    """All but `drafts` are transformers' keywords, with the same meaning."""

    max_new_tokens: TokenCount
    min_new_tokens: Annotated[int, whole_number(0)]
    max_time: Annotated[float, number(0, 1e9)]
    do_sample: bool
    temperature: Annotated[float, number(0, 1e9)]
    top_k: Annotated[int, whole_number(0, 2**31 - 1)]
    typical_p: Annotated[float, number(0, 1)]
    top_p: Annotated[float, number(0, 1)]
    min_p: Annotated[float, number(0, 1)]
    drafts: bool


LOOP_KEYWORDS = (*LoopKeywords.__annotations__, *RUN_OPTIONS, "top_logprobs", "eos_token_id", "suppress_tokens")


@dataclass(frozen=True)
class Sampling:
    """How to sample. Each default leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0


SAMPLING_KEYWORDS = tuple(each.name for each in fields(Sampling))
# Values that ask for nothing but greedy decoding, or that clients send unasked.
_HARMLESS_WHEN_GREEDY = {"temperature": (0, 1), "top_k": (0, 1), "typical_p": (1,), "top_p": (1,), "min_p": (0,)}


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
    """Checks the keywords, and lays them over the model's. As in transformers, None switches a setting off."""
    merged = {**defaults.keywords, **keywords}
    given = checks.check_keywords(LoopKeywords, merged)
    return LoopSettings(
        run=RunOptions.of(keywords),
        context_length=defaults.context_length,
        policy=defaults.policy,
        eos_ids=eos_ids_of(keywords, defaults),
        suppressed=token_ids("suppress_tokens", merged.get("suppress_tokens")),
        max_new_tokens=given.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS),
        min_new_tokens=given.get("min_new_tokens", 0),
        max_time=given.get("max_time", math.inf),
        sampling=_sampling(given),
        drafts=given.get("drafts", True),
    )


def eos_ids_of(keywords: Keywords, defaults: ModelDefaults) -> frozenset[int]:
    given = token_ids("eos_token_id", keywords.get("eos_token_id"))
    return given or token_ids("eos_token_id", defaults.keywords.get("eos_token_id"))


def settle_sampling(keywords: Keywords, *, model_samples: bool) -> dict[str, Any]:
    """Returns the keywords, less those of sampling where decoding is greedy. A temperature of 0 makes it so.

    Warns of one that would have mattered, unless the caller asked for greedy decoding and so knows that it rests.
    """
    asked = keywords.get("do_sample")
    is_frozen = keywords.get("temperature") == 0
    if not is_frozen and (asked or (asked is None and model_samples)):
        return dict(keywords)
    if asked is None and not is_frozen:
        for name, harmless in _HARMLESS_WHEN_GREEDY.items():
            if keywords.get(name) not in (None, *harmless):
                warnings.warn(f"{name} has no effect without do_sample=True", stacklevel=2)
    settled = {name: value for name, value in keywords.items() if name not in SAMPLING_KEYWORDS}
    if is_frozen:
        settled["do_sample"] = False
    return settled


def seed_of_row(seed: int | None, row: int) -> int | None:
    """Gives each row of a call a seed of its own. The first row's reply is the one that it would get alone."""
    if seed is None or row == 0:
        return seed
    return derived_seed(seed, row)


def _sampling(given: Mapping[str, Any]) -> Sampling | None:
    if not given.get("do_sample") or given.get("temperature") == 0:
        return None
    return Sampling(**{name: given[name] for name in SAMPLING_KEYWORDS if name in given})
