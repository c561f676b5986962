"""A policy made ready for one tokenizer."""

import functools
from collections.abc import Callable

from safedecode._base.forking import Shared
from safedecode._loops import GuardRules
from safedecode._penalties import PenaltyRules
from safedecode._policy import Policy, settle
from safedecode._vocabulary import Vocabulary

_KEPT_POLICIES = 32


class Rules(Shared):
    def __init__(self, policy: Policy, vocabulary: Vocabulary) -> None:
        self.policy = policy
        self.vocabulary = vocabulary
        self.penalties = PenaltyRules(policy, vocabulary)
        exempt_texts = {mode: rules.exempt_texts for mode, rules in self.penalties.modes.items()}
        self.guard = GuardRules(policy, vocabulary, exempt_texts)
        prose = settle(policy, "prose")
        self.rewinds: bool = self.guard.guards and prose["loop_rewind"]
        self.max_repeated_calls: int = prose["max_repeated_calls"]
        self.ends_loops: bool = prose["loop_exit"] == "close"

    @staticmethod
    def of(policy: Policy, vocabulary: Vocabulary) -> "Rules":
        return vocabulary.table(_recent_rules)(policy)


def _recent_rules(vocabulary: Vocabulary) -> Callable[[Policy], Rules]:
    return functools.lru_cache(maxsize=_KEPT_POLICIES)(lambda policy: Rules(policy, vocabulary))
