"""Options, presets and policy files."""

from safedecode._policy.checks import LANGUAGES, ROLES, Entry, unknown_name
from safedecode._policy.policy import NEUTRAL_PENALTIES, OPTIONS, PENALTIES, Policy, merge, settle

__all__ = [
    "LANGUAGES",
    "NEUTRAL_PENALTIES",
    "OPTIONS",
    "PENALTIES",
    "ROLES",
    "Entry",
    "Policy",
    "merge",
    "settle",
    "unknown_name",
]
