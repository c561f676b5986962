"""The defaults and the named presets. docs/quality.md shows how they were chosen."""

from typing import Any

DEFAULT_MAX_NEW_TOKENS = 256  # for `generate` and the command line; transformers' own is 20

# Applies where no penalty is set. A word that comes back is usually the topic, and a phrase that comes back is style:
# the word loses 1, or 2.9 where it would complete a phrase of three tokens that the reply has used before.
DEFAULT_PENALTY: dict[str, Any] = {"presence_penalty": 1.0, "dry_multiplier": 1.9, "dry_base": 1.0, "max_penalty": 2.9}
# What is left of it in reasoning, steps, tables, JSON and code.
LIGHT_PENALTY: dict[str, Any] = {"presence_penalty": 0.25, "dry_multiplier": 0.0}

# Every preset has a bound, so that none grows with a long reply. Those that set no penalty have the default.
PRESETS: dict[str, dict[str, Any]] = {
    "chat": {"count_prompt": "assistant", "window": 1024},
    "creative": {
        "frequency_penalty": 0.3,
        "presence_penalty": 1.0,
        "dry_multiplier": 2.0,
        "max_penalty": 5.0,
        "count_prompt": "assistant",
        "window": 1024,
    },
    "technical": {"presence_penalty": 0.25, "dry_multiplier": 0.8, "dry_allowed_length": 3, "max_penalty": 2.0},
    "summary": {"presence_penalty": 0.5, "dry_multiplier": 2.4, "dry_base": 1.0, "max_penalty": 2.9},
    "code": {"presence_penalty": 0.25},
    "json": {"frequency_penalty": 0.1, "presence_penalty": 0.1, "max_penalty": 1.0},
    "agent": {"max_repeated_calls": 3},
    "faithful": {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "loop_exit": "close"},
}
