"""Finds the GGUF that a name stands for: a file, one of a folder's, or one of a repository's on the Hub."""

import contextlib
import os
import re
from pathlib import Path

from safedecode._base import SafeDecodeError, first_line
from safedecode._base.text_files import describe

_USUAL_QUANTISATION = "Q4_K_M"
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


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
