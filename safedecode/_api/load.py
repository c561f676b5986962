"""`load`: a model and its tokenizer, from a GGUF file, a folder or a name on the Hub."""

import os
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from safedecode._base import PolicyError
from safedecode._policy import checks
from .gguf_files import find_gguf


class GgufKeywords(TypedDict, total=False):
    threads: Annotated[int, checks.whole_number(1, 512)] | None
    context: Annotated[int, checks.whole_number(16, 2**24)] | None
    slots: Annotated[int, checks.whole_number(1, 64)] | None
    gpu_layers: Annotated[int, checks.whole_number(-1, 10_000)] | None


class LoadKeywords(GgufKeywords, total=False):
    device: str | None
    dtype: str | None
    packed: bool | None


def load(name: str | os.PathLike[str], **options: Unpack[LoadKeywords]) -> tuple[Any, Any]:
    """A model and its tokenizer, for `generate` and `stream`.

    A GGUF runs on llama.cpp: give its file, or a folder or repository that holds it, as `org/name` or `org/name:Q8_0`.
    Up to `slots` replies are decoded at once, and share `context` tokens of cache; `threads` and `gpu_layers` are
    llama.cpp's. Any other model runs on transformers, with `device` and `dtype`; one that takes pictures or sounds
    comes with its processor in place of the tokenizer. `packed=True` makes it about twice as fast on an x86 CPU, after
    which it can be run but neither saved, moved nor trained.
    """
    name = os.path.expanduser(name)
    path = find_gguf(name)
    given = checked_options(path, options)
    if path:
        from safedecode._hosts.llama_cpp.model import GgufModel

        model = GgufModel(path, **given)
        return model, model.tokenizer
    from safedecode._hosts.transformers import loading

    device = loading.find_device(given.get("device"))
    config = loading.load_config(name)
    network = loading.load_model(name, config, device, given.get("dtype"), packed=given.get("packed", False))
    return network, loading.load_tokenizer(name, config)


def checked_options(gguf: Path | None, options: Any) -> dict[str, Any]:
    checks.require_known("option", options, LoadKeywords.__annotations__)
    given = checks.check_keywords(LoadKeywords, options)
    if misplaced := [name for name in given if (name in GgufKeywords.__annotations__) != bool(gguf)]:
        raise PolicyError(f"{misplaced[0]} is only for {'a transformers model' if gguf else 'a GGUF'}")
    return given
