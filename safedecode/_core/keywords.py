"""The keywords of each way in, as types. Ours are also checked at run time by these annotations."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from safedecode._policy import Policy
from safedecode._policy.checks import wanted, whole_number
from safedecode._policy.policy import PolicyKeywords

PolicySource = Policy | str | Path | None
TokenCount = Annotated[int, whole_number(1)]
Seed = Annotated[int, whole_number(-(2**63), 2**64 - 1)]  # torch's range
StopList = Annotated[Sequence[Annotated[str, Field(min_length=1)]], wanted("a text or a list of texts, none empty")]


class GuideKeywords(TypedDict, total=False):
    """How the prompt is built, and how a schema or tools guide the reply."""

    schema_scope: Literal["reply", "block"] | None
    answer_tokens: TokenCount | None
    max_reasoning_tokens: Annotated[int, whole_number(0)] | None
    on_budget: Literal["close", "cut", "raise"] | None
    strict_schema: bool | None
    key_order: Literal["required", "schema", "any"] | None
    schema_in_prompt: Annotated[bool | Literal["auto"], wanted('true, false or "auto"')] | None
    retry_overruled: bool | None
    locale: str | None
    today: Annotated[datetime.date | str, wanted("a date, or one written as '2025-03-04'")] | None
    source: Annotated[str | bool | list[str], wanted("a text, a list with one for each prompt, or true")] | None
    parallel_tool_calls: bool | None
    keep_changed_calls: bool | None
    allow_control_tokens: bool | None


class RequestOptions(GuideKeywords, total=False):
    """What a `Request` keeps as it was given, since a later keyword may change how it is read."""

    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None


class RequestKeywords(PolicyKeywords, RequestOptions, total=False):
    """What every way in takes, beside `policy` and `schema`."""

    preset: str | None
    response_format: Mapping[str, Any] | None
    schemas: Sequence[object] | None


class WrapKeywords(RequestKeywords, total=False):
    schema: object


class TransformersKeywords(TypedDict, total=False):
    """Those of transformers' `generate` that bear on a `Result`. It checks them itself."""

    generation_config: Any
    max_new_tokens: int | None
    min_new_tokens: int | None
    max_length: int | None
    min_length: int | None
    max_time: float | None
    stop_strings: str | Sequence[str] | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    top_h: float | None
    min_p: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    assistant_model: Any
    num_assistant_tokens: int | None
    prompt_lookup_num_tokens: int | None
    max_matching_ngram_size: int | None
    assistant_early_exit: int | None
    bos_token_id: int | None
    pad_token_id: int | None
    eos_token_id: int | Sequence[int] | None
    decoder_start_token_id: int | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | Sequence[int] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    sequence_bias: Any
    encoder_repetition_penalty: float | None
    encoder_no_repeat_ngram_size: int | None
    exponential_decay_length_penalty: tuple[int, float] | None
    guidance_scale: float | None
    token_healing: bool | None
    renormalize_logits: bool | None
    remove_invalid_values: bool | None
    watermarking_config: Any
    logits_processor: Any
    stopping_criteria: Any
    prefix_allowed_tokens_fn: Callable[..., list[int]] | None
    streamer: Any
    use_cache: bool | None
    cache_implementation: str | None
    cache_config: Any
    prefill_chunk_size: int | None
    compile_config: Any
    disable_compile: bool | None
    synced_gpus: bool | None


class GenerateKeywords(RequestKeywords, TransformersKeywords, total=False):
    policy: PolicySource
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: bool | None
    drafts: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
