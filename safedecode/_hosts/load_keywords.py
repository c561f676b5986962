"""The keywords of `load`, for each engine. They are checked by these annotations, before an engine is imported."""

from pathlib import Path
from typing import Annotated, Literal, TypedDict

from safedecode._policy.checks import wanted, whole_number

CacheTypeName = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
FlashAttention = Literal["on", "off", "auto"]


class GgufKeywords(TypedDict, total=False):
    threads: Annotated[int, whole_number(1, 512)] | None
    context: Annotated[int, whole_number(16, 2**24)] | None
    slots: Annotated[int, whole_number(1, 64)] | None
    gpu_layers: Annotated[int, whole_number(-1, 10_000)] | None
    cache_type_k: CacheTypeName | None
    cache_type_v: CacheTypeName | None
    flash_attn: FlashAttention | None
    cpu_moe: bool | None
    n_cpu_moe: Annotated[int, whole_number(0, 1_000)] | None


class TorchKeywords(TypedDict, total=False):
    device: str | None
    dtype: str | None
    packed: bool | None


class LoadKeywords(GgufKeywords, TorchKeywords, total=False):
    chat_template: Annotated[str | Path, wanted("the path of a file")] | None
