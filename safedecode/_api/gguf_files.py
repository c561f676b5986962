"""Finds the GGUF that a name stands for: a file, one of a folder's, or one of a repository's on the Hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from safedecode._base import SafeDecodeError, first_line
from safedecode._base.text_files import describe

_USUAL_QUANTISATIONS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order
# In the names of files that go with a model: its importance matrix, and draft models. "MTP" in capitals is a model's.
_COMPANIONS = ("imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
_PART = re.compile(r"-(\d{5})(?=-of-\d{5}\.gguf$)")


def find_gguf(name: str) -> Path | None:
    """The file, downloaded if need be; None for a model in transformers' format."""
    path = Path(name)
    if path.is_dir():
        return _in_folder(path)
    remote = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:[:/](.+))?", name)
    is_gguf = name.lower().endswith(".gguf")
    if os.path.exists(path) or (is_gguf and not (remote and remote[2])):
        try:
            path.stat()
        except OSError as error:
            raise SafeDecodeError(f"cannot load {name}: {describe(error)}") from None
        return path
    return _on_hub(remote[1], remote[2] or "") if remote else None


def parts_of_model(chosen: str, files: Iterable[str]) -> list[str]:
    """Those of the files that belong to the same model, in order. Most models have only one."""
    return sorted(file for file in files if _PART.sub("", file) == _PART.sub("", chosen))


def _in_folder(folder: Path) -> Path | None:
    """A folder may hold unrelated models, so there the first is not taken for granted."""
    candidates = _candidates([each.name for each in folder.iterdir()], str(folder), "")
    if len(candidates) > 1:
        raise _not_one(str(folder), candidates)
    return folder / candidates[0] if candidates else None


def _on_hub(repository: str, wanted: str) -> Path | None:
    import huggingface_hub as hub

    try:
        files = hub.list_repo_files(repository)
    except Exception:  # offline, or no such repository: transformers has the words for both
        return _in_cache(repository, wanted)
    candidates = _candidates(files, repository, wanted)
    if not candidates:
        return None
    try:
        return min(Path(hub.hf_hub_download(repository, part)) for part in parts_of_model(candidates[0], files))
    except Exception as error:
        raise SafeDecodeError(f"cannot download {candidates[0]} from {repository}: {first_line(error)}") from None


def _in_cache(repository: str, wanted: str) -> Path | None:
    """Chooses among the files that have been downloaded, each from its latest snapshot.

    `snapshot_download` would refuse a snapshot that lacks the repository's other quantisations.
    """
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    cached: dict[str, Path] = {}
    for snapshot in sorted(snapshots.glob("*"), key=os.path.getmtime):
        cached |= {file.relative_to(snapshot).as_posix(): file for file in snapshot.rglob("*") if file.is_file()}
    if wanted and not cached:
        raise SafeDecodeError(f"cannot list the files of {repository} on the Hub, and none of them is in the cache")
    candidates = _candidates(list(cached), repository, wanted)
    return cached[candidates[0]] if candidates else None


def _candidates(files: list[str], place: str, wanted: str) -> list[str]:
    """The GGUFs that fit best, of which llama.cpp would take the first. There are none for transformers' format."""
    ggufs = [file for file in sorted(files) if _begins_model(file)]
    if wanted in ggufs:
        return [wanted]
    # Some models have "imatrix" in their own name.
    models = [file for file in ggufs if not _is_companion(file)] or ggufs
    if wanted:
        if matches := _with_tag(models, wanted):
            return matches
        raise _not_one(place, models)
    if any(file.endswith(".safetensors") for file in files):
        return []
    for quantisation in _USUAL_QUANTISATIONS:
        if matches := _with_tag(models, quantisation):
            return matches
    return models


def _begins_model(file: str) -> bool:
    """Whether it is a GGUF or its first part. A projector for images is no model."""
    name = PurePosixPath(file).name.lower()
    part = _PART.search(name)
    is_later_part = part is not None and int(part[1]) != 1
    return name.endswith(".gguf") and "mmproj" not in name and not is_later_part


def _is_companion(file: str) -> bool:
    return any(word in PurePosixPath(file).name for word in _COMPANIONS)


def _with_tag(files: list[str], tag: str) -> list[str]:
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return [file for file in files if pattern.search(file)]


def _not_one(place: str, files: list[str]) -> SafeDecodeError:
    return SafeDecodeError(f"name one GGUF of {place}, which holds {', '.join(files) or 'none'}")
