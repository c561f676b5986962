"""From the policy's flags to a `Policy`, by way of the data that a file would hold."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safedecode._base.errors import PolicyError
from safedecode._cli.flags import option_type
from safedecode._policy import OPTIONS, Policy, from_data, merge
from safedecode._policy.checks import require_known
from safedecode._policy.file_formats import JSON, TOKEN_ID, TOML, ParseError
from safedecode._policy.files import ENTRY_OPTIONS, read_words
from safedecode._policy.policy import PRESETS, load_layers

_TABLE = re.compile(r"""\{\s*(?:(?P<json>"\w+"\s*:)|[\w.]+\s*=)""")
_TRUTHS = {"true": True, "false": False}


class PolicyLayer(NamedTuple):
    """What one `--policy` names."""

    name: str
    preset: Policy | str | None
    on_top: Policy | None


def read_sources(flags: Mapping[str, Any]) -> tuple[PolicyLayer, ...]:
    """Each `--policy`, and last the flags of single options."""
    data = {name: _read_flag(name, flags[name]) for name in OPTIONS if flags[name] not in (None, [])}
    return (*map(_read_source, flags["policy"] or ()), PolicyLayer("flags", None, from_data(data, folder=Path())))


def merged(sources: Iterable[PolicyLayer]) -> Policy:
    return merge(*(layer for source in sources for layer in (source.preset, source.on_top)))


def _read_source(name: str) -> PolicyLayer:
    if name.isalnum() and not Path(name).is_file():
        require_known("preset", [name], PRESETS)
        return PolicyLayer(name, name, None)
    return PolicyLayer(name, *load_layers(Path(name)))


def _read_flag(name: str, value: Any) -> Any:
    if not isinstance(value, list):
        return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value
    if name in ENTRY_OPTIONS:
        return [_read_entry(name, text) for text in value]
    if name == "modes":
        return _read_modes(value)
    if name == "vary":
        return _read_pointers(value)
    return [] if value == ["none"] else re.findall(r"[^,\s]+", ",".join(value))


def _read_entry(name: str, text: str) -> Any:
    if table := _read_table(name, text):
        return table
    if name == "logit_bias":
        word, _, bias = text.rpartition("=")
        if not word:
            raise PolicyError(f"--logit-bias takes TEXT=BIAS, such as delve=-5, got {text!r:.80}")
        entry = _read_entry("exempt", word)
        return {"text": entry, "bias": _number(bias)} if isinstance(entry, str) else _with_bias(entry, bias)
    if text.startswith("@") and len(text) > 1:
        return {"file": str(Path(text[1:]).expanduser())}
    # A number is handed on as one, to be refused as ambiguous.
    return int(text) if TOKEN_ID.fullmatch(text) and name != "stopwords" else text


def _with_bias(entry: Any, bias: str) -> Any:
    return entry | {"bias": _number(bias)} if isinstance(entry, dict) else entry


def _read_table(name: str, text: str) -> Any:
    """An inline table of TOML or an object of JSON; None for any other text."""
    if not (start := _TABLE.match(text)):
        return None
    try:
        return JSON.parse(text) if start["json"] else TOML.parse(f"value = {text}")["value"]
    except ParseError as fault:
        raise PolicyError(f"--{name.replace('_', '-')}: {text!r:.80} is {fault}") from None


def _read_pointers(texts: list[str]) -> Any:
    taken: dict[str, list[str]] = {}
    for text in texts:
        pointer, has_value, value = text.partition("=")
        values = read_words(Path(value[1:]).expanduser()) if re.match("@.", value) else [value] if has_value else []
        taken.setdefault(pointer, []).extend(values)
    return taken if any(taken.values()) else list(taken)


def _read_modes(settings: list[str]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    lists: dict[tuple[str, str], list[str]] = {}
    for setting in settings:
        if table := _read_table("modes", setting):
            sections |= table
            continue
        if not (parts := re.fullmatch(r"(\w+)\.([\w-]+)=(.*)", setting, re.DOTALL)):
            raise PolicyError(f"--modes takes the likes of json.frequency_penalty=0.2, got {setting!r:.80}")
        mode, name, value = parts[1], parts[2].replace("-", "_"), _number(parts[3])
        if name in OPTIONS and option_type(name) == list[str]:
            value = lists[mode, name] = [*lists.get((mode, name), ()), parts[3]]
        if isinstance(sections.setdefault(mode, {}), dict):
            sections[mode][name] = _read_flag(name, value)
    return sections


def _number(text: str) -> Any:
    """The number that a text spells; failing that the text, which the option's own check will judge."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
