"""`Policy`: every option, validated and frozen, and how policies merge."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from safedecode._errors import PolicyError
from safedecode._policy import checks
from safedecode._policy.checks import LARGEST, Entry, FrozenMap
from safedecode._policy.presets import DEFAULT_PENALTY, PRESETS
from safedecode._reading import MODES, Mode

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


def _option(check: checks.Check, default: object, meaning: str, *, per_mode: bool = True) -> Any:
    """`default` is what applies while the option is unset; `meaning` is its help text."""
    return field(default=None, metadata={"check": check, "default": default, "help": meaning, "per_mode": per_mode})


def _check_modes(option: str, value: Any) -> FrozenMap[str, Policy]:
    if not isinstance(value, Mapping):
        checks.refuse(option, "a mapping from 'prose', 'code' or 'json' to options", value)
    return FrozenMap((mode, _check_override(mode, override)) for mode, override in value.items())


def _check_override(mode: Any, override: Any) -> Policy:
    if mode not in MODES:
        raise PolicyError(f"modes: {checks.unknown_name('mode', mode, MODES)}")
    options = override.options if isinstance(override, Policy) else override
    if not isinstance(options, Mapping):
        checks.refuse(f"modes[{mode!r}]", "a mapping of options or a Policy", override)
    try:
        _check_names(options)
        for name in options:
            if not OPTIONS[name]["per_mode"]:
                raise PolicyError(f"{name} holds for a whole reply and cannot differ by mode")
        return Policy(**options)
    except PolicyError as error:
        raise PolicyError(f"modes[{mode!r}]: {error}") from None


def _check_names(options: Mapping[Any, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            raise checks.unknown_name("option", name, OPTIONS)


_signed = checks.Number(-LARGEST, LARGEST)


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy:
    """How repetition is penalised. An option left at `None` is unset: an earlier policy or the default decides."""

    repetition_penalty: float | None = _option(
        checks.positive, 1.0, "Divides the positive score of repeated content and multiplies a negative one."
    )
    frequency_penalty: float | None = _option(_signed, 0.0, "Subtracted once for each earlier occurrence.")
    presence_penalty: float | None = _option(_signed, 0.0, "Subtracted once from content that has occurred.")
    repetition_form: Literal["logit", "logprob"] | None = _option(
        checks.Choice("logit", "logprob"), "logit", "What repetition_penalty scales: 'logit' or 'logprob'."
    )
    no_repeat_ngram_size: int | None = _option(
        checks.Integer(0, 256), 0, "Bans content that would repeat an n-gram of this many tokens; 0 is off."
    )
    dry_multiplier: float | None = _option(
        checks.Number(0, LARGEST), 0.0, "Strength of the DRY penalty on content that extends a repeat; 0 is off."
    )
    dry_base: float | None = _option(checks.Number(1, LARGEST), 1.75, "How fast DRY grows with a repeat's length.")
    dry_allowed_length: int | None = _option(checks.Integer(1), 2, "The shortest repeat, in tokens, that DRY taxes.")
    half_life: float | None = _option(
        checks.positive, None, "A count fades by half in this many tokens.", per_mode=False
    )
    max_penalty: float | None = _option(checks.positive, None, "The most that the penalties take from one token.")
    window: int | None = _option(
        checks.Integer(1), None, "Only occurrences in this many last tokens count.", per_mode=False
    )
    count_prompt: bool | Literal["assistant"] | None = _option(
        checks.Choice(False, True, "assistant"),
        False,
        "Also count the whole prompt (true) or the model's own earlier turns ('assistant').",
        per_mode=False,
    )
    exempt: Collection[Entry] | Mapping[Entry, float] | None = _option(
        checks.exemptions, (), "Token ids, words, phrases or patterns that pay nothing, or have a share waived."
    )
    penalize: Collection[Entry] | None = _option(
        checks.entries, (), "Token ids, words, phrases or patterns that pay whatever their role."
    )
    vary: Collection[str] | Mapping[str, Collection[str]] | None = _option(
        checks.pointers,
        (),
        "JSON pointers, with * for any index or key, whose values should differ; or the values already taken at each.",
        per_mode=False,
    )
    protect: Collection[str] | None = _option(checks.Names("role", checks.ROLES), checks.ROLES, "The spared roles.")
    languages: Collection[str] | None = _option(
        checks.Names("language", checks.LANGUAGES),
        checks.LANGUAGES,
        "The languages whose function words are spared.",
        per_mode=False,
    )
    stopwords: Collection[str] | None = _option(
        checks.words, None, "Function words to use in place of the built-in lists.", per_mode=False
    )
    logit_bias: Mapping[Entry, float] | None = _option(
        checks.biases, FrozenMap(()), "A bias for each token id or text; -inf bans."
    )
    mode: Literal["auto"] | Mode | None = _option(
        checks.Choice("auto", *MODES), "auto", "'auto', or one mode for the whole reply.", per_mode=False
    )
    modes: Mapping[str, Policy | Mapping[str, Any]] | None = _option(
        _check_modes, FrozenMap(()), "Options that differ in prose, code or JSON.", per_mode=False
    )
    loop_guard: bool | None = _option(checks.Choice(True, False), True, "Lead the model out of loops.")
    loop_patience: float | None = _option(
        checks.positive, 1.0, "A factor on how much repetition the loop guard lets pass."
    )
    loop_exit: Literal["free", "close"] | None = _option(
        checks.Choice("free", "close"),
        "free",
        "Leave a loop by the model's best other way ('free'), or by closing the structure or reply ('close').",
    )
    loop_rewind: bool | None = _option(
        checks.Choice(True, False), True, "Take a loop back, where the host can.", per_mode=False
    )
    max_repeated_calls: int | None = _option(
        checks.Integer(0),
        0,
        "Push against a tool call that was made this many times running with one result; 0 is off.",
        per_mode=False,
    )

    def __new__(cls, **options: Any) -> Self:
        _check_names(options)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            object.__setattr__(self, name, OPTIONS[name]["check"](name, value))

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"

    @property
    def options(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}

    @classmethod
    def preset(cls, name: str) -> Policy:
        """One of `chat`, `creative`, `technical`, `summary`, `code`, `json` and `faithful`."""
        if not isinstance(name, str) or name not in PRESETS:
            raise checks.unknown_name("preset", name, PRESETS)
        return cls(**PRESETS[name])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """The policy in a TOML, JSON or YAML file. A `PolicyError` names the file, the line and the cause."""
        from safedecode._policy import files

        return files.load(Path(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the options that are set, in the format that the file's extension names."""
        from safedecode._policy import files

        files.save(self, Path(path))


OPTIONS: dict[str, Mapping[str, Any]] = {option.name: option.metadata for option in fields(Policy)}
NEUTRAL_PENALTIES = {name: OPTIONS[name]["default"] for name in PENALTIES}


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
            sections = {**options["modes"], **later["modes"]}
            later["modes"] = {mode: merge(options["modes"].get(mode), sections[mode]) for mode in sections}
        options |= later
    merged = Policy()
    # Each value has been checked, and checking a long word list on every call would show.
    for name, value in options.items():
        object.__setattr__(merged, name, _check_modes(name, value) if name == "modes" else value)
    return merged


def settle(policy: Policy, mode: Mode | None) -> dict[str, Any]:
    """The value of every option in one mode (None: in any that has no section), defaults filled in."""
    options = merge(policy, policy.options.get("modes", {}).get(mode)).options
    if not options.keys() & PENALTIES:
        options = DEFAULT_PENALTY | options
    return {name: option["default"] for name, option in OPTIONS.items()} | options
