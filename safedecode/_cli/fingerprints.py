"""The fingerprint in each row that `batch` writes, by which a later run knows whether it may go on.

It is three digests, joined by hyphens: of the input, of the settings, and of the model's files and context. Up to
version 0.2 it had only the first two, and such an output goes on with those.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safedecode._api.gguf_files import find_gguf, parts_of_model
from safedecode._api.load import read_template
from safedecode._policy import Policy, to_data
from safedecode._schema import Schema
from .input_rows import Line
from .settings import Settings

_MODEL_FILES = (".safetensors", ".bin", ".jinja", ".model", "config.json", "tokenizer.json")  # how their names end
_BLOCKS = 256  # that are read of a large file, evenly spread: to read all would take as long as a small batch
_BLOCK_SIZE = 2**16
# A fingerprint holds a preset's values, not its name. These are the first release's, with which its results go on.
_EARLIER_PRESETS: dict[object, Policy] = {
    "chat": Policy(repetition_penalty=1.1, frequency_penalty=0.2, count_prompt="assistant", window=1024),
    "creative": Policy(
        repetition_penalty=1.05, frequency_penalty=0.3, presence_penalty=0.3, count_prompt="assistant", window=1024
    ),
    "technical": Policy(repetition_penalty=1.15, window=256),
    "summary": Policy(repetition_penalty=1.1, frequency_penalty=0.2),
    "code": Policy(repetition_penalty=1.05),
    "json": Policy(frequency_penalty=0.1, presence_penalty=0.1),
    "faithful": Policy(repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0, loop_exit="close"),
}


def fingerprints(lines: Iterable[Line], settings: Settings) -> dict[str, Settings]:
    """Each one that this command may go on from, with the settings for that. The first is for a new output.

    How the input was saved, the device, and how the model's folder is spelt play no part.
    """
    source = input_digest(lines)
    model = _model_digest(settings)
    found = {f"{source}-{options}-{model}": settings for options in _settings_digests(settings)}
    earlier = tuple(each._replace(preset=_EARLIER_PRESETS.get(each.preset, each.preset)) for each in settings.sources)
    for version in (settings, replace(settings, sources=earlier)):
        for options in _settings_digests(version):
            found.setdefault(f"{source}-{options}", version)
    return found


def difference(written: str, own: Iterable[str]) -> str:
    """In words, why a written fingerprint is none of this command's."""
    parts = written.split("-")
    known = [fingerprint.split("-") for fingerprint in own]
    if all(each[0] != parts[0] for each in known):
        return "it is the output of different input, or of another --prompt or --source"
    if all(each[:2] != parts[:2] for each in known):
        return "it was made with another model or other options"
    return "the model's files have changed since it was made, or it was made with another --context, cache or template"


def input_digest(lines: Iterable[Line]) -> str:
    return _digest(line.text for line in lines)


def _settings_digests(settings: Settings) -> Iterator[str]:
    """One for each way to spell the model."""
    rest = [settings.system, to_data(settings.policy), settings.decoding.keywords, settings.guide]
    for model in _spellings(settings.model):
        yield _digest([json.dumps([model, *rest], sort_keys=True, default=_class_name)])


def _model_digest(settings: Settings) -> str:
    contents = [_content_digest(file) for file in _model_files(settings.model)]
    # These count only where they are given, so that an output from before they existed keeps its fingerprint.
    contents += [f"{name}={kind}" for name in ("cache_type_k", "cache_type_v") if (kind := settings.loading.get(name))]
    if template := read_template(settings.loading.get("chat_template")):
        contents.append(template)
    return _digest([str(settings.loading.get("context")), *contents])


def _model_files(name: str) -> list[Path]:
    """There are none for a transformers model on the Hub, whose files may not be here yet."""
    if gguf := find_gguf(name):
        return [gguf.with_name(part) for part in parts_of_model(gguf.name, os.listdir(gguf.parent))]
    if not os.path.isdir(name):
        return []
    return sorted(file for file in Path(name).iterdir() if file.name.endswith(_MODEL_FILES) and file.is_file())


def _content_digest(path: Path) -> str:
    """Of a file's size and its bytes, or a sample of them. A copy has the same, though its date differs."""
    size = path.stat().st_size
    digest = hashlib.blake2b(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(size // _BLOCKS, _BLOCK_SIZE)):
            file.seek(start)
            digest.update(file.read(_BLOCK_SIZE))
    return digest.hexdigest()


def _class_name(kind: Any) -> list[str]:
    return [repr(kind).partition(" at 0x")[0], Schema.parse(kind).json_schema]


def _spellings(model: str) -> list[str]:
    if not os.path.exists(model):
        return [model]
    paths = [os.path.normpath(model), os.path.abspath(model), os.path.realpath(model)]
    if os.path.splitdrive(paths[1])[0] == os.path.splitdrive(os.getcwd())[0]:
        paths += [os.path.relpath(model), os.path.join(os.curdir, os.path.relpath(model))]
    return [*paths, *(path + end for path in paths for end in (os.sep, "/")), model]


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\n")
    return digest.hexdigest()
