"""Options, presets and policy files."""

from safedecode._policy.checks import ROLES, Entry, unknown_name
from safedecode._policy.files import ENTRY_OPTIONS
from safedecode._policy.policy import (
    NEUTRAL_PENALTIES,
    OPTIONS,
    PENALTIES,
    Policy,
    PolicyKeywords,
    from_data,
    merge,
    settle,
    to_data,
)

__all__ = [
    "ENTRY_OPTIONS",
    "NEUTRAL_PENALTIES",
    "OPTIONS",
    "PENALTIES",
    "ROLES",
    "Entry",
    "Policy",
    "PolicyKeywords",
    "from_data",
    "merge",
    "settle",
    "to_data",
    "unknown_name",
]
