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
    """Loads a model and its tokenizer, and returns the pair for `generate` and `stream`.

    `name` is a GGUF file, a folder, or a repository on the Hugging Face Hub. `org/name:Q8_0` picks one of a
    repository's GGUF files. A GGUF runs on llama.cpp, and any other model on transformers. A transformers model that
    takes pictures or sounds comes with its processor in place of the tokenizer.

        model, tokenizer = safedecode.load("ibm-granite/granite-4.0-350m")
        model, tokenizer = safedecode.load("model.gguf", context=8192)

    For any model, `chat_template` is the path of a Jinja file to use in place of the model's own template.

    Keywords for a GGUF:

    - `slots`: how many replies are decoded at once, which is 4 by default.
    - `context`: the size in tokens of the cache that those replies share.
    - `threads`, `gpu_layers`, `cache_type_k`, `cache_type_v`, `flash_attn`, `cpu_moe` and `n_cpu_moe` mean what they do
      in llama-server.

    Keywords for a transformers model:

    - `device`: such as "cpu" or "cuda:1". The default is an accelerator, if there is one.
    - `dtype`: such as "bfloat16". The default is "float32" on a CPU, and the checkpoint's own elsewhere.
    - `packed`: True makes the model about twice as fast on an x86 CPU. It can then be run, but not saved, moved or
      trained.

    Raises `PolicyError` for a keyword that is unknown or belongs to the other engine, and `SafeDecodeError` if the
    model cannot be loaded.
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
