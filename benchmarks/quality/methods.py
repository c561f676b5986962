"""Every method and strength that the benchmark runs."""

import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import (
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    PreTrainedTokenizerBase,
    RepetitionPenaltyLogitsProcessor,
)

import safedecode
from . import peers
from .decoding import Processor
from .ours import Rewinding

OURS = "safedecode"


@dataclass(frozen=True)
class Setting:
    """A method at one strength. For safedecode, `options` are those of `Policy`, or name a preset."""

    method: str
    strength: str
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        return f"{self.method} {self.strength}".strip()

    @property
    def policy(self) -> "safedecode.Policy":
        options = self.options
        return safedecode.Policy.preset(options["preset"]) if "preset" in options else safedecode.Policy(**options)

    def fingerprint(self) -> str:
        """All that decides this setting's replies. Our defaults are in our source, so that is part of it."""
        return json.dumps(self.options, sort_keys=True) + (source_digest() if self.method == OURS else "")


def _additive(strength: float) -> dict[str, float]:
    return {"frequency_penalty": strength, "presence_penalty": strength}


NO_PENALTY = Setting("no penalty", "")
RIVAL = Setting("repetition_penalty", "1.05", {"repetition_penalty": 1.05})  # the peer to match on prose
PEERS = [
    Setting("repetition_penalty", "1.02", {"repetition_penalty": 1.02}),
    RIVAL,
    *(Setting("repetition_penalty", str(r), {"repetition_penalty": r}) for r in (1.1, 1.3)),
    Setting("no_repeat_ngram_size", "8", {"ngram": 8}),
    *(Setting("frequency + presence", f"{s} + {s}", _additive(s)) for s in (0.25, 0.5)),
    Setting("DRY", "0.8", {"dry": 0.8}),
    Setting("log-probability form", "2.0", {"logprob": 2.0}),
    Setting("exemption list", "1.1", {"repetition_penalty": 1.1, "exempt": True}),
]
DEFAULT = Setting(OURS, "default")
STRONG = Setting(OURS, "1.3 + 0.5 + 0.5", {"repetition_penalty": 1.3, **_additive(0.5)})


def preset(name: str) -> Setting:
    return Setting(OURS, f"preset {name}", {"preset": name})


@functools.cache
def source_digest() -> str:
    files = sorted(file for file in Path(safedecode.__file__).parent.rglob("*") if file.suffix in (".py", ".toml"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class Processors:
    """Makes a fresh processor for each prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._breakers = functools.cache(lambda: peers.dry_breakers(tokenizer))
        self._exempt = functools.cache(lambda: peers.exemption_list(tokenizer))

    def make(self, setting: Setting, prompt: tuple[int, ...], budget: int) -> Processor:
        if setting.method == OURS:
            return Rewinding(self._tokenizer, setting.policy, prompt, budget, [self._tokenizer.eos_token_id])
        options = setting.options
        steps: list[Processor] = []
        if "repetition_penalty" in options:
            steps.append(RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]))
        if "frequency_penalty" in options:
            frequency, presence = options["frequency_penalty"], options["presence_penalty"]
            steps.append(peers.FrequencyPresence(frequency, presence, len(prompt)))
        if "ngram" in options:
            steps.append(NoRepeatNGramLogitsProcessor(options["ngram"]))
        if "dry" in options:
            steps.append(peers.Dry(options["dry"], self._breakers()))
        if "logprob" in options:
            steps.append(peers.LogprobPenalty(options["logprob"]))
        chain = LogitsProcessorList(steps)
        return peers.Exempting(chain, self._exempt()) if "exempt" in options else chain
