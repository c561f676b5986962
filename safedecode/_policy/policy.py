"""`Policy`: every option, the defaults and presets, and how policies merge."""

from __future__ import annotations

import inspect
import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from safedecode._base import PolicyError
from safedecode._languages import LANGUAGES
from safedecode._reading import MODES, Mode
from . import checks, files
from .checks import LARGEST, FrozenMap, Positive, Signed, number, whole_number
from .parse_errors import faults_in

DEFAULT_MAX_NEW_TOKENS = 256  # for `generate` and the command line; transformers' own is 20

# docs/quality.md shows how the defaults and the presets were chosen.
# Where no penalty is set. A word that comes back is usually the topic, and a phrase that comes back is style:
# the word loses 1, or 2.9 where it would complete a phrase of three tokens that the reply has used before.
DEFAULT_PENALTY: dict[str, Any] = {"presence_penalty": 1.0, "dry_multiplier": 1.9, "dry_base": 1.0, "max_penalty": 2.9}
# What is left of it in tables, JSON and code, and just after any sign of working.
LIGHT_PENALTY: dict[str, Any] = {"presence_penalty": 0.25, "dry_multiplier": 0.0}

# Every preset has a bound, so that none grows with a long reply. Those that set no penalty have the default.
PRESETS: dict[str, dict[str, Any]] = {
    "chat": {"count_prompt": "assistant", "window": 1024},
    "creative": {
        "frequency_penalty": 0.3,
        "presence_penalty": 1.0,
        "dry_multiplier": 2.0,
        "max_penalty": 5.0,
        "count_prompt": "assistant",
        "window": 1024,
    },
    "technical": {"presence_penalty": 0.25, "dry_multiplier": 0.8, "dry_allowed_length": 3, "max_penalty": 2.0},
    "summary": {"presence_penalty": 0.5, "dry_multiplier": 2.4, "dry_base": 1.0, "max_penalty": 2.9},
    "code": {"presence_penalty": 0.25},
    "json": {"frequency_penalty": 0.1, "presence_penalty": 0.1, "max_penalty": 1.0},
    "agent": {"max_repeated_calls": 3},
    "faithful": {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "loop_exit": "close"},
}

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_LONGEST_NGRAM = 256


def _option(default: object, meaning: str, *, per_mode: bool = True) -> Any:
    """`default` is what applies while the option is unset; `meaning` is its help text."""
    return field(default=None, metadata={"default": default, "help": meaning, "per_mode": per_mode})


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy:
    """Holds the options for penalties and the loop guard. It is frozen, and raises `PolicyError` for a bad value.

    Pass it as `policy=`, or pass its fields as keywords. An option left at None is unset, so an earlier policy or the
    default decides it.
    """

    repetition_penalty: Positive | None = _option(
        1.0, "Divides the positive score of repeated content and multiplies a negative one."
    )
    frequency_penalty: Signed | None = _option(0.0, "Subtracted once for each earlier occurrence.")
    presence_penalty: Signed | None = _option(0.0, "Subtracted once from content that has occurred.")
    repetition_form: Literal["logit", "logprob"] | None = _option(
        "logit", "What repetition_penalty scales: 'logit' or 'logprob'."
    )
    no_repeat_ngram_size: Annotated[int, whole_number(0, _LONGEST_NGRAM)] | None = _option(
        0, "Bans content that would repeat an n-gram of this many tokens; 0 is off."
    )
    dry_multiplier: Annotated[float, number(0, LARGEST)] | None = _option(
        0.0, "Strength of the DRY penalty on content that extends a repeat; 0 is off."
    )
    dry_base: Annotated[float, number(1, LARGEST)] | None = _option(1.75, "How fast DRY grows with a repeat's length.")
    dry_allowed_length: Annotated[int, whole_number(1)] | None = _option(
        2, "The shortest repeat, in tokens, that DRY penalises."
    )
    half_life: Positive | None = _option(None, "A count fades by half in this many tokens.", per_mode=False)
    max_penalty: Positive | None = _option(None, "The most that the penalties take from one token.")
    light_after_number: Annotated[int, whole_number(0)] | None = _option(
        10, "For about how many tokens a number is a sign of working; 0 is off.", per_mode=False
    )
    window: Annotated[int, whole_number(1)] | None = _option(
        None, "Only occurrences in this many last tokens count.", per_mode=False
    )
    count_prompt: checks.PromptCounting | None = _option(
        False, "Also count the whole prompt (true) or the model's own earlier turns ('assistant').", per_mode=False
    )
    exempt: checks.Exemptions | None = _option(
        (), "Token ids, words, phrases or patterns that are not penalised, or have a share waived."
    )
    penalize: checks.EntryList | None = _option(
        (), "Token ids, words, phrases or patterns that are penalised whatever their role."
    )
    vary: checks.Pointers | None = _option(
        (),
        "JSON pointers, with * for any index or key, whose values should differ; or the values already used at each.",
        per_mode=False,
    )
    protect: checks.Roles | None = _option(checks.ROLES, "The roles that are never penalised.")
    languages: checks.Languages | None = _option(
        LANGUAGES, "The languages whose function words are protected.", per_mode=False
    )
    stopwords: checks.WordList | None = _option(
        None, "Function words to use in place of the built-in lists.", per_mode=False
    )
    logit_bias: checks.Biases | None = _option(FrozenMap({}), "A bias for each token id or text; -inf bans.")
    mode: Literal["auto", Mode] | None = _option("auto", "'auto', or one mode for the whole reply.", per_mode=False)
    modes: Mapping[str, Policy | Mapping[str, Any]] | None = _option(
        FrozenMap({}), "Options that differ in prose, code or JSON.", per_mode=False
    )
    loop_guard: bool | None = _option(True, "Lead the model out of loops.")
    loop_patience: Positive | None = _option(1.0, "A factor on how much repetition the loop guard lets pass.")
    loop_exit: Literal["free", "close"] | None = _option(
        "free", "Leave a loop by the model's best other way ('free'), or by closing the structure or reply ('close')."
    )
    loop_rewind: bool | None = _option(True, "Rewind a loop, where the host can.", per_mode=False)
    max_repeated_calls: Annotated[int, whole_number(0)] | None = _option(
        0, "Penalise a tool call that was made this many times in a row with one result; 0 is off.", per_mode=False
    )

    def __new__(cls, **options: Any) -> Self:
        checks.require_known("option", options, OPTIONS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        vars(self).update(_checked(self.options))

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"

    @property
    def options(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}

    @classmethod
    def preset(cls, name: str) -> Policy:
        """One of `chat`, `creative`, `technical`, `summary`, `code`, `json`, `agent` and `faithful`."""
        checks.require_known("preset", [name], PRESETS)
        return cls(**PRESETS[name])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """The policy in a TOML, JSON or YAML file. A `PolicyError` names the file, the key and the cause."""
        return merge(*load_layers(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options that are set, in the format that the file's extension names."""
        files.write(Path(path), to_data(self))


OPTIONS: dict[str, Mapping[str, Any]] = {option.name: option.metadata for option in fields(Policy)}
NEUTRAL_PENALTIES = {name: OPTIONS[name]["default"] for name in PENALTIES}


def _explained(name: str) -> str:
    default = OPTIONS[name]["default"]
    meaning = OPTIONS[name]["help"] + (f" Default: {default!r}." if isinstance(default, float | int | str) else "")
    meaning += f" Where no penalty is set: {DEFAULT_PENALTY[name]!r}." if name in DEFAULT_PENALTY else ""
    return f"\n{name}\n{textwrap.fill(meaning, initial_indent='    ', subsequent_indent='    ')}"


Policy.__doc__ = f"{inspect.getdoc(Policy)}\n{''.join(map(_explained, OPTIONS))}"


def _checked(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    types = checks.annotations_of(Policy)
    return {
        name: _checked_modes(value) if name == "modes" else checks.check(types[name], prefix + name, value)
        for name, value in options.items()
    }


def _checked_modes(modes: Any) -> FrozenMap[str, Policy]:
    if not isinstance(modes, Mapping):
        checks.refuse("modes", "a mapping from 'prose', 'code' or 'json' to options", modes)
    checks.require_known("mode", modes, MODES, "modes")
    return FrozenMap({mode: _checked_section(f"modes.{mode}", modes[mode]) for mode in MODES if mode in modes})


def _checked_section(path: str, section: Any) -> Policy:
    options = section.options if isinstance(section, Policy) else section
    if not isinstance(options, Mapping):
        checks.refuse(path, "a mapping of options or a Policy", section)
    checks.require_known("option", options, OPTIONS, path)
    for name in options:
        if not OPTIONS[name]["per_mode"]:
            raise PolicyError(f"{path}.{name} holds for a whole reply and cannot differ by mode")
    return _assembled(_checked(options, f"{path}."))


def _assembled(checked: Mapping[str, Any]) -> Policy:
    """A policy of values that have been checked. To check a long word list again on every call would show."""
    policy = Policy.__new__(Policy)
    vars(policy).update(checked)
    return policy


def merge(*layers: Policy | str | Path | None) -> Policy:
    """Policies, presets by name or files, merged field by field, the later winning. So are the sections of `modes`."""
    options: dict[str, Any] = {}
    for layer in layers:
        if layer is None:
            continue
        if isinstance(layer, Path):
            layer = Policy.load(layer)
        if not isinstance(layer, Policy | str):
            checks.refuse("policy", "a Policy or the name of a preset, or the Path of a policy file", layer)
        later = (Policy.preset(layer) if isinstance(layer, str) else layer).options
        if "modes" in later and "modes" in options:
            sections = {mode: (options["modes"].get(mode), later["modes"].get(mode)) for mode in MODES}
            later["modes"] = FrozenMap({mode: merge(*both) for mode, both in sections.items() if any(both)})
        options |= later
    return _assembled(options)


def settle(policy: Policy, mode: Mode | None) -> dict[str, Any]:
    """The value of every option in one mode (None: in any that has no section), defaults filled in.

    "is_default" says whether the penalty is the default one, which any penalty that is set replaces whole.
    """
    options = merge(policy, policy.options.get("modes", {}).get(mode)).options
    is_default = not options.keys() & {*PENALTIES, "dry_multiplier"}
    unset = {name: option["default"] for name, option in OPTIONS.items()} | (DEFAULT_PENALTY if is_default else {})
    return unset | options | {"is_default": is_default}


def load_layers(path: Path) -> tuple[str | None, Policy]:
    """The preset that a policy file names, if any, and what it puts on top."""
    data = files.read(path)
    with faults_in(path):
        return _layers(data, path.parent)


def from_data(data: Mapping[str, Any], *, folder: Path | None) -> Policy:
    """The policy that a parsed file describes. Word lists are found from `folder`; with None, no file is opened."""
    return merge(*_layers(data, folder))


def _layers(data: Any, folder: Path | None) -> tuple[str | None, Policy]:
    preset, options = files.read_options(data, OPTIONS, folder)
    if preset is not None:
        checks.require_known("preset", [preset], PRESETS)
    return preset, Policy(**options)


def to_data(policy: Policy) -> dict[str, Any]:
    """The options that are set, as a file spells them."""
    return {
        name: {mode: to_data(value[mode]) for mode in value} if name == "modes" else files.write_value(name, value)
        for name, value in policy.options.items()
    }


class PolicyKeywords(TypedDict, total=False):
    """The fields of `Policy` as keywords, for type checkers, which cannot derive them. A test keeps the two equal."""

    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_form: Literal["logit", "logprob"] | None
    no_repeat_ngram_size: int | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    half_life: float | None
    max_penalty: float | None
    light_after_number: int | None
    window: int | None
    count_prompt: checks.PromptCounting | None
    exempt: checks.Exemptions | None
    penalize: checks.EntryList | None
    vary: checks.Pointers | None
    protect: checks.Roles | None
    languages: checks.Languages | None
    stopwords: checks.WordList | None
    logit_bias: checks.Biases | None
    mode: Literal["auto", Mode] | None
    modes: Mapping[str, Policy | Mapping[str, Any]] | None
    loop_guard: bool | None
    loop_patience: float | None
    loop_exit: Literal["free", "close"] | None
    loop_rewind: bool | None
    max_repeated_calls: int | None
