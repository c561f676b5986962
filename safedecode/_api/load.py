"""`load`: a model and its tokenizer, from a GGUF file, a folder or a name on the Hub."""

import contextlib
import os
import re
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from safedecode._base import PolicyError, SafeDecodeError, first_line
from safedecode._base.text_files import describe
from safedecode._policy import checks

_USUAL_QUANTISATION = "Q4_K_M"
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


class GgufKeywords(TypedDict, total=False):
    threads: Annotated[int, checks.whole_number(1, 512)] | None
    context: Annotated[int, checks.whole_number(16, 2**24)] | None
    slots: Annotated[int, checks.whole_number(1, 64)] | None
    gpu_layers: Annotated[int, checks.whole_number(-1, 10_000)] | None


class LoadKeywords(GgufKeywords, total=False):
    device: str | None
    dtype: str | None


def load(name: str | os.PathLike[str], **options: Unpack[LoadKeywords]) -> tuple[Any, Any]:
    """A model and its tokenizer, for `generate` and `stream`.

    A GGUF runs on llama.cpp: give its file, or a folder or repository that holds it, as `org/name` or `org/name:Q8_0`.
    Up to `slots` replies are decoded at once, and share `context` tokens of cache; `threads` and `gpu_layers` are
    llama.cpp's. Any other model runs on transformers, with `device` and `dtype`; one that takes pictures or sounds
    comes with its processor in place of the tokenizer.
    """
    name = os.path.expanduser(name)
    path = find_gguf(name)
    given = checked_options(path, options)
    if path:
        from safedecode._hosts.llama_cpp.model import GgufModel

        model = GgufModel(path, *map(given.get, GgufKeywords.__annotations__))
        return model, model.tokenizer
    from safedecode._hosts.transformers import loading

    device, config = loading.find_device(given.get("device")), loading.load_config(name)
    return loading.load_model(name, config, device, given.get("dtype")), loading.load_tokenizer(name, config)


def checked_options(gguf: Path | None, options: Any) -> dict[str, Any]:
    checks.require_known("option", options, LoadKeywords.__annotations__)
    given = checks.check_keywords(LoadKeywords, options)
    if misplaced := [name for name in given if (name in GgufKeywords.__annotations__) != bool(gguf)]:
        raise PolicyError(f"{misplaced[0]} is only for {'a transformers model' if gguf else 'a GGUF'}")
    return given


def find_gguf(name: str) -> Path | None:
    """The file, downloaded if need be; None for a model in transformers' format."""
    path = Path(name)
    if path.is_dir():
        chosen = _choose([each.name for each in path.iterdir()], name, "")
        return path / chosen if chosen else None
    remote = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:[:/](.+))?", name)
    is_gguf = name.lower().endswith(".gguf")
    if os.path.exists(path) or (is_gguf and not (remote and remote[2])):
        try:
            path.stat()
        except OSError as error:
            raise SafeDecodeError(f"cannot load {name}: {describe(error)}") from None
        return path
    return _download(remote[1], remote[2] or "") if remote else None


def _download(repository: str, wanted: str) -> Path | None:
    import huggingface_hub as hub

    files: list[str] = []
    try:
        files = hub.list_repo_files(repository)
    except Exception:  # offline, or no such repository: transformers has the words for both
        with contextlib.suppress(Exception):
            cached = Path(hub.snapshot_download(repository, local_files_only=True))
            files = [each.relative_to(cached).as_posix() for each in cached.rglob("*")]
    if not (chosen := _choose(files, repository, wanted)):
        return None
    parts = sorted(file for file in files if _PART.sub("", file) == _PART.sub("", chosen))
    try:
        return min(Path(hub.hf_hub_download(repository, part)) for part in parts)
    except Exception as error:
        raise SafeDecodeError(f"cannot download {chosen} from {repository}: {first_line(error)}") from None


def _choose(files: list[str], place: str, wanted: str) -> str | None:
    """Of a model in several parts, the first. A projector for images is no model."""
    ggufs = [file for file in sorted(files) if file.lower().endswith(".gguf") and "mmproj" not in file.lower()]
    ggufs = [file for file in ggufs if not (part := _PART.search(file)) or int(part[0]) == -1]
    if not wanted and (not ggufs or any(file.endswith(".safetensors") for file in files)):
        return None
    named = re.compile(rf"(?<![a-z0-9]){re.escape(wanted or _USUAL_QUANTISATION)}(?!\w)", re.IGNORECASE)
    matches = ggufs if len(ggufs) == 1 and not wanted else list(filter(named.search, ggufs))
    if len(matches) != 1:
        raise SafeDecodeError(f"name one GGUF of {place}, which holds {', '.join(matches or ggufs) or 'none'}")
    return matches[0]
