"""Options, presets and policy files."""

from safedecode._policy.checks import unknown_name
from safedecode._policy.file_entries import ENTRY_OPTIONS
from safedecode._policy.keywords import PolicyKeywords
from safedecode._policy.names import ROLES
from safedecode._policy.policy import NEUTRAL_PENALTIES, OPTIONS, PENALTIES, Policy, from_data, merge, settle, to_data
from safedecode._policy.values import Entry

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
