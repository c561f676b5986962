"""Which tokens are content, how often each has occurred, and its penalty."""

from .rules import PenaltyRules
from .state import PenaltyState

__all__ = ["PenaltyRules", "PenaltyState"]
