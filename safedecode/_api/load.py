"""`load`: a model and its tokenizer, from a GGUF file, a folder or a name on the Hub."""

import os
from pathlib import Path
from typing import Any, Unpack, cast

import jinja2

from safedecode._base import PolicyError
from safedecode._base.text_files import read_text
from safedecode._chat.template import parse_template
from safedecode._hosts.load_keywords import GgufKeywords, LoadKeywords, TorchKeywords
from safedecode._policy import checks
from .gguf_files import find_gguf

_LONGEST_TEMPLATE = 1_000_000  # characters


def load(name: str | os.PathLike[str], **options: Unpack[LoadKeywords]) -> tuple[Any, Any]:
    """Loads a model and its tokenizer, for `generate` and `stream`. `chat_template` is a file to use for its own.

    A GGUF runs on llama.cpp: give its file, or a folder or repository that holds it, as `org/name` or `org/name:Q8_0`.
    Up to `slots` replies are decoded at once, and share `context` tokens of cache. `threads`, `gpu_layers`,
    `cache_type_k`, `cache_type_v`, `flash_attn`, `cpu_moe` and `n_cpu_moe` are llama-server's.

    Any other model runs on transformers, with `device` and `dtype`; one that takes pictures or sounds comes with its
    processor in place of the tokenizer. `packed=True` makes it about twice as fast on an x86 CPU, after which it can be
    run but neither saved, moved nor trained.
    """
    name = os.path.expanduser(name)
    path = find_gguf(name)
    given = checked_options(path, options)
    template = read_template(given.get("chat_template"))
    if path:
        from safedecode._hosts.llama_cpp.model import GgufModel

        model = GgufModel(path, given, template)
        return model, model.tokenizer
    from safedecode._hosts.transformers import loading

    device = loading.find_device(given.get("device"))
    config = loading.load_config(name)
    network = loading.load_model(name, config, device, given.get("dtype"), packed=bool(given.get("packed")))
    return network, loading.load_tokenizer(name, config, template)


def checked_options(gguf: Path | None, options: Any) -> LoadKeywords:
    """Returns the options that are set, and refuses those of the other engine."""
    checks.require_known("option", options, LoadKeywords.__annotations__)
    given = checks.check_keywords(LoadKeywords, options)
    for name in given:
        if gguf and name in TorchKeywords.__annotations__:
            raise PolicyError(f"{name} is only for a transformers model")
        if not gguf and name in GgufKeywords.__annotations__:
            raise PolicyError(f"{name} is only for a GGUF")
    return cast("LoadKeywords", given)


def read_template(file: str | Path | None) -> str | None:
    """Reads a chat template's file, if one is given, and checks that it is one."""
    if file is None:
        return None
    source = read_text(Path(file).expanduser(), limit=_LONGEST_TEMPLATE)
    try:
        parse_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise PolicyError(f"{file}, line {error.lineno}: this is no Jinja template: {error.message}") from None
    if "messages" not in source:
        raise PolicyError(f"{file} is no chat template, since it does not use the messages")
    return source
