"""Every method and strength that the benchmark runs."""

import copy
import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import outlines
import torch
from transformers import (
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
)

import safedecode

from . import peers
from .decoding import Processor
from .tasks import Task

OURS = "safedecode"
STRONG = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}


@dataclass(frozen=True)
class Setting:
    """A method at one strength. For safedecode, `options` are those of `Policy`, or name a preset."""

    method: str
    strength: str
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        return f"{self.method} {self.strength}".strip()

    def fingerprint(self) -> str:
        """All that decides this setting's replies. Our defaults are in our source, so that is part of it."""
        if self.method == OURS:
            return f"{_policy(self.options)!r} {source_digest()}"
        return json.dumps(self.options, sort_keys=True)


def _additive(strength: float) -> dict[str, float]:
    return {"frequency_penalty": strength, "presence_penalty": strength}


NO_PENALTY = Setting("no penalty", "")
DEFAULT = Setting(OURS, "default")
OURS_STRONG = Setting(OURS, "1.3 + 0.5 + 0.5", STRONG)
PEERS = [
    NO_PENALTY,
    *(Setting("repetition_penalty", str(r), {"repetition_penalty": r}) for r in (1.02, 1.05, 1.075, 1.1, 1.2, 1.3)),
    *(Setting("no_repeat_ngram_size", str(n), {"ngram": n}) for n in (32, 16, 8, 3)),
    *(Setting("frequency + presence", f"{s} + {s}", _additive(s)) for s in (0.1, 0.25, 0.5, 1.0)),
    *(Setting("DRY", str(m), {"dry": m}) for m in (0.002, 0.05, 0.8)),
    *(Setting("log-probability form", str(r), {"logprob": r}) for r in (1.3, 2.0, 4.0)),
    *(Setting("exemption list", str(r), {"repetition_penalty": r, "exempt": True}) for r in (1.1, 1.3)),
    Setting("exemption list", "1.3 + 0.5 + 0.5", {**STRONG, "exempt": True}),
]
GUARD_ONLY = Setting(OURS, "guard only", _additive(0.0))
WITH_DRY = Setting(OURS, "0.4 + 0.4, DRY 0.8", {**_additive(0.4), "dry_multiplier": 0.8})
OUR_CURVE = [GUARD_ONLY, DEFAULT, WITH_DRY, OURS_STRONG]
CANDIDATES = [
    NO_PENALTY,
    *(Setting(OURS, f"{s} + {s}", _additive(s)) for s in (0.0, 0.2, 0.4, 0.7)),
    Setting(OURS, "0.7 + 0.1", {"frequency_penalty": 0.7, "presence_penalty": 0.1}),
    Setting(OURS, "0.4 + 0.4, window 64", {**_additive(0.4), "window": 64}),
    WITH_DRY,
]
OUTLINES = [
    Setting("outlines", "", {"outlines": True}),
    *(Setting("outlines", f"+ {r}", {"outlines": True, "repetition_penalty": r}) for r in (1.1, 1.3)),
]
PRESETS_FOR_TASK = {
    "prose": ("chat", "creative", "technical", "summary"),
    "extraction": ("json",),
    "code": ("code",),
}


def settings_for(task: Task) -> list[Setting]:
    if task.schema:
        return [*OUTLINES, DEFAULT, OURS_STRONG]
    return [*PEERS, *OUR_CURVE, *_presets(task)]


def tuning_settings_for(task: Task) -> list[Setting]:
    return [*CANDIDATES, *_presets(task)]


def _presets(task: Task) -> list[Setting]:
    return [Setting(OURS, f"preset {name}", {"preset": name}) for name in PRESETS_FOR_TASK.get(task.name, ())]


def quick_settings_for(task: Task) -> list[Setting]:
    """Each peer at its greatest strength, and ours at its default and its greatest."""
    strongest = {setting.method: setting for setting in PEERS}.values()
    return settings_for(task) if task.schema else [*strongest, DEFAULT, OURS_STRONG]


@functools.cache
def source_digest() -> str:
    files = sorted(Path(safedecode.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _policy(options: dict[str, Any]) -> "safedecode.Policy":
    return safedecode.Policy.preset(options["preset"]) if "preset" in options else safedecode.Policy(**options)


class Processors:
    """Makes a fresh processor for each prompt of a task."""

    def __init__(self, task: Task, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._task, self._model, self._tokenizer = task, model, tokenizer
        self._breakers = peers.dry_breakers(tokenizer)
        self._exempt = peers.exemption_list(tokenizer)

    def make(self, setting: Setting, prompt_length: int) -> Processor:
        if setting.method == OURS:
            return self._ours(setting.options)
        options = setting.options
        steps: list[Processor] = []
        if "repetition_penalty" in options:
            steps.append(RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]))
        if "frequency_penalty" in options:
            frequency, presence = options["frequency_penalty"], options["presence_penalty"]
            steps.append(peers.FrequencyPresence(frequency, presence, prompt_length))
        if "ngram" in options:
            steps.append(NoRepeatNGramLogitsProcessor(options["ngram"]))
        if "dry" in options:
            steps.append(peers.Dry(options["dry"], self._breakers))
        if "logprob" in options:
            steps.append(peers.LogprobPenalty(options["logprob"]))
        if "outlines" in options:
            steps.append(self._outlines())
        chain = LogitsProcessorList(steps)
        return peers.Exempting(chain, self._exempt) if "exempt" in options else chain

    def _ours(self, options: dict[str, Any]) -> Processor:
        task = self._task
        schema = {"schema": task.schema, "max_new_tokens": task.budget} if task.schema else {}
        return safedecode.SafeLogitsProcessor(self._tokenizer, policy=_policy(options), **schema)

    def _outlines(self) -> Processor:
        processor = copy.copy(self._compiled_outlines)
        # Its mask kernel would spend a minute in torch.compile, to give the same mask.
        return torch.compiler.set_stance("force_eager")(lambda ids, scores: processor(ids, scores))

    @functools.cached_property
    def _compiled_outlines(self) -> Processor:
        # outlines changes the tokenizer that it is given.
        model = outlines.from_transformers(self._model, copy.deepcopy(self._tokenizer))
        return outlines.Generator(model, outlines.types.JsonSchema(self._task.schema)).logits_processor
