"""Between a policy file and the keywords of `Policy`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safedecode._base.errors import PolicyError, SafeDecodeError
from safedecode._base.text_files import read_text, write_text
from safedecode._policy.checks import refuse, require_known
from safedecode._policy.file_entries import ENTRY_OPTIONS, read_entries, write_entries
from safedecode._policy.file_formats import faults_in, format_of, whole
from safedecode._policy.presets import PRESETS
from safedecode._reading import MODES

VERSION = 1
_HEADER = ("$schema", "version", "preset")


def read(path: Path) -> Any:
    file_format = format_of(path)
    try:
        text = read_text(path, limit=file_format.limit)
    except SafeDecodeError as error:
        raise PolicyError(str(error)) from None
    if not text.strip():
        raise PolicyError(f"{path} is empty; a policy that sets nothing still has version = {VERSION}")
    with faults_in(path, text):
        return file_format.parse(text)


def write(path: Path, data: Mapping[str, Any]) -> None:
    file_format = format_of(path)
    text = file_format.write({"version": VERSION, **data})
    if len(text) > file_format.limit:
        raise PolicyError(f"{path} would be longer than the {file_format.limit:,} characters that can be loaded")
    with faults_in(path):
        file_format.check_size(text)
    write_text(path, text)


def read_options(data: Any, known: Collection[str], folder: Path | None) -> tuple[str | None, dict[str, Any]]:
    """The preset that a parsed file names, and its other options as `Policy` takes them."""
    if not isinstance(data, Mapping):
        refuse("a policy", "a table of options", data)
    # First, since a later version may have keys that this one does not know.
    version = data.get("version", VERSION)
    if isinstance(version, bool) or version not in (VERSION, str(VERSION)):
        refuse("version", f"{VERSION}, the only format that this release reads", version)
    if mode := next((mode for mode in MODES if mode in data), None):
        raise PolicyError(f"unknown key {mode!r}; a section for one mode is called 'modes.{mode}'")
    require_known("key", data, [*_HEADER, *known])
    if data.get("preset") is not None:
        require_known("preset", [data["preset"]], PRESETS)
    options = _read_section({key: value for key, value in data.items() if key not in _HEADER}, "", folder)
    if isinstance(modes := options.get("modes"), Mapping):
        require_known("mode", modes, MODES, "modes")
        options["modes"] = {mode: _read_section(modes[mode], f"modes.{mode}.", folder) for mode in modes}
    return data.get("preset"), options


def _read_section(section: Any, prefix: str, folder: Path | None) -> Any:
    if not isinstance(section, Mapping):
        return {} if section is None else section
    return {
        name: read_entries(name, prefix + name, value, folder)
        if name in ENTRY_OPTIONS and value is not None
        else whole(value)
        for name, value in section.items()
    }


def write_value(name: str, value: Any) -> Any:
    if name in ENTRY_OPTIONS:
        return write_entries(name, value)
    if isinstance(value, Mapping):
        return {key: list(taken) for key, taken in value.items()}
    return list(value) if isinstance(value, tuple) else value
