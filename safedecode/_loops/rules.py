"""The guard's options, made ready for one tokenizer."""

from collections.abc import Mapping
from typing import NamedTuple

from safedecode._forking import Shared
from safedecode._policy import Policy, settle
from safedecode._reading import MODES, Mode
from safedecode._vocabulary import Vocabulary


class ModeRules(NamedTuple):
    guards: bool
    patience: float
    closes_loops: bool
    exempt_texts: list[bytes]  # what may repeat without end, in lower case and longest first


class GuardRules(Shared):
    def __init__(self, policy: Policy, vocabulary: Vocabulary, exempt_texts: Mapping[Mode, list[bytes]]) -> None:
        self.vocabulary = vocabulary
        self.modes: dict[Mode, ModeRules] = {}
        for mode in MODES:
            options = settle(policy, mode)
            closes = options["loop_exit"] == "close"
            self.modes[mode] = ModeRules(options["loop_guard"], options["loop_patience"], closes, exempt_texts[mode])
        self.guards = any(rules.guards for rules in self.modes.values())
