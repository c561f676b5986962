"""Options, presets and policy files."""

from .policy import NEUTRAL_PENALTIES, OPTIONS, PENALTIES, Policy, from_data, merge, settle, to_data

__all__ = ["NEUTRAL_PENALTIES", "OPTIONS", "PENALTIES", "Policy", "from_data", "merge", "settle", "to_data"]
