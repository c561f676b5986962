"""Which tokens are content, how often each has occurred, and its penalty."""

from safedecode._penalties.rules import PenaltyRules
from safedecode._penalties.state import PenaltyState

__all__ = ["PenaltyRules", "PenaltyState"]
