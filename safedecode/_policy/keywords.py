"""The fields of `Policy` as keywords, for type checkers, which cannot derive them. A test keeps the two equal."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from safedecode._policy import values
from safedecode._policy.policy import Policy
from safedecode._reading import Mode


class PolicyKeywords(TypedDict, total=False):
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_form: Literal["logit", "logprob"] | None
    no_repeat_ngram_size: int | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    half_life: float | None
    max_penalty: float | None
    window: int | None
    count_prompt: values.PromptCounting | None
    exempt: values.Exemptions | None
    penalize: values.EntryList | None
    vary: values.Pointers | None
    protect: values.Roles | None
    languages: values.Languages | None
    stopwords: values.WordList | None
    logit_bias: values.Biases | None
    mode: Literal["auto", Mode] | None
    modes: Mapping[str, Policy | Mapping[str, Any]] | None
    loop_guard: bool | None
    loop_patience: float | None
    loop_exit: Literal["free", "close"] | None
    loop_rewind: bool | None
    max_repeated_calls: int | None
