"""The defaults and the named presets. docs/quality.md shows how they were chosen."""

from typing import Any

DEFAULT_MAX_NEW_TOKENS = 256  # for `generate` and the command line; transformers' own is 20

# Applies where no penalty is set. A word that comes back is usually the topic, and a phrase that comes back is style.
DEFAULT_PENALTY: dict[str, Any] = {
    "presence_penalty": 1.0,
    "dry_multiplier": 1.9,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "max_penalty": 2.9,
}

PRESETS: dict[str, dict[str, Any]] = {
    "chat": {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "count_prompt": "assistant", "window": 1024},
    "creative": {
        "repetition_penalty": 1.05,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.3,
        "count_prompt": "assistant",
        "window": 1024,
    },
    "technical": {"repetition_penalty": 1.15, "window": 256},
    "summary": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "code": {"repetition_penalty": 1.05},
    "json": {"frequency_penalty": 0.1, "presence_penalty": 0.1},
    "agent": {"max_repeated_calls": 3},
    "faithful": {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "loop_exit": "close"},
}
