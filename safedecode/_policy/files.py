"""Policy files, and the plain data that they hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safedecode._errors import PolicyError, SafeDecodeError
from safedecode._policy import checks
from safedecode._policy.file_entries import MAX_FILE_BYTES, TAGS, MisplacedError, at, read_entries, write_entries
from safedecode._policy.file_formats import SyntaxFault, format_of, whole
from safedecode._policy.policy import OPTIONS, Policy, merge
from safedecode._reading import MODES
from safedecode._text_files import read_text, write_text

VERSION = 1
KEYS = ("version", "preset", *OPTIONS)


def load(path: Path) -> Policy:
    file_format = format_of(path)
    try:
        text = read_text(path, limit=MAX_FILE_BYTES)
        if not text.strip():
            raise PolicyError(f"{path} is empty; a policy that sets nothing still has version = {VERSION}")
        return from_data(file_format.parse(text), folder=path.parent)
    except SyntaxFault as fault:
        line, cause = fault.line, f"not valid {file_format.name}: {fault}{fault.excerpt(text)}"
    except MisplacedError as error:
        line, cause = file_format.line_of(text, error.keys), str(error)
    except SafeDecodeError as error:
        raise PolicyError(str(error)) from None
    raise PolicyError(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")


def save(policy: Policy, path: Path) -> None:
    write_text(path, format_of(path).write({"version": VERSION, **to_data(policy)}))


def from_data(data: Mapping[str, Any], *, folder: Path | None) -> Policy:
    """The policy that a parsed file describes. Word lists are found from `folder`; with None, no file is opened."""
    with at():
        if not isinstance(data, Mapping):
            checks.refuse("a policy", "a table of options", data)
    with at("version"):
        # First, since a later version may have keys that this one does not know.
        version = data.get("version", VERSION)
        if isinstance(version, bool) or version not in (VERSION, str(VERSION)):
            checks.refuse("version", f"{VERSION}, the only format that this release reads", version)
    with at("preset"):
        preset = None if data.get("preset") is None else Policy.preset(data["preset"])
    options = {key: value for key, value in data.items() if key not in ("$schema", "version", "preset")}
    return merge(preset, *(_read_option(name, value, folder) for name, value in options.items()))


def _read_option(name: str, value: Any, folder: Path | None) -> Policy:
    with at(name):
        if name in MODES:
            raise PolicyError(f"unknown key {name!r}; a section for one mode is called 'modes.{name}'")
        if name not in OPTIONS:
            raise checks.unknown_name("key", name, KEYS)
        if name == "modes" and isinstance(value, Mapping):
            value = {mode: _read_section(mode, section, folder) for mode, section in value.items()}
        return Policy(**{name: _read_value(name, value, folder)})


def _read_value(name: str, value: Any, folder: Path | None) -> Any:
    return read_entries(name, value, folder) if name in TAGS and value is not None else whole(value)


def _read_section(mode: str, section: Any, folder: Path | None) -> Policy:
    with at(mode):
        section = {} if section is None else section
        Policy(modes={mode: {} if isinstance(section, Mapping) else section})
        options: dict[str, Any] = {}
        for name, value in section.items():
            with at(name):
                options[name] = _read_value(name, value, folder)
                Policy(modes={mode: {name: options[name]}})  # one at a time, so that a fault has a line
        return Policy(**options)


def to_data(policy: Policy) -> dict[str, Any]:
    """The options that are set, as a file spells them."""
    return {name: _write_option(name, value) for name, value in policy.options.items()}


def _write_option(name: str, value: Any) -> Any:
    if name == "modes":
        return {mode: to_data(section) for mode, section in value.items()}
    if name in TAGS:
        return write_entries(name, value)
    return list(value) if isinstance(value, tuple) else value
