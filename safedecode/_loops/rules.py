"""The guard's options, made ready for one tokenizer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safedecode._base.forking import Shared
from safedecode._loops.wording import wording
from safedecode._policy import Policy, settle
from safedecode._reading import MODES, Mode
from safedecode._vocabulary import Vocabulary


class LoopRules(NamedTuple):
    guards: bool = True
    patience: float = 1
    closes_loops: bool = False
    exempt_texts: Sequence[bytes] = ()  # what may repeat without end, in lower case and longest first

    def exempts(self, text: bytes, size: int) -> bool:
        """Whether exempt entries make up the last `size` bytes of a text, but for spaces and signs."""
        text = text.decode(errors="ignore").lower().encode() if self.exempt_texts else b""
        entries = [entry for entry in self.exempt_texts if entry in text]
        if not entries:
            return False
        margin = len(entries[0])  # an entry may be cut at either end
        rest = whole = text[-size - 2 * margin :]
        for entry in entries:
            rest = rest.replace(entry, b" " * len(entry))
        return rest != whole and not wording(rest[margin:-margin].decode(errors="ignore"))


class GuardRules(Shared):
    def __init__(self, policy: Policy, vocabulary: Vocabulary, exempt_texts: Mapping[Mode, list[bytes]]) -> None:
        self.vocabulary = vocabulary
        self.modes: dict[Mode, LoopRules] = {}
        for mode in MODES:
            options = settle(policy, mode)
            closes = options["loop_exit"] == "close"
            self.modes[mode] = LoopRules(options["loop_guard"], options["loop_patience"], closes, exempt_texts[mode])
        self.guards = any(rules.guards for rules in self.modes.values())
