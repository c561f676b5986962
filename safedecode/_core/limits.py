"""What a server's client may ask for, since every other request waits meanwhile.

The limits count sizes and steps of work, never time: under tensor parallelism, every rank has to decide alike.
"""

import json
from collections.abc import Iterator
from typing import Any

from safedecode._base import PolicyError
from safedecode._policy import Policy, checks, from_data
from safedecode._policy.checks import Entry
from safedecode._policy.files import ENTRY_OPTIONS

ARGUMENTS = 100
OPTION_CHARACTERS = 16_000  # all of a request's options, as JSON
ENTRIES = 256  # in all of its lists together
ENTRY_CHARACTERS = 100
SCHEMA_CHARACTERS = 64_000
PATTERN_CHARACTERS = 256  # of a regex to close, which `re` compiles uncounted
SHORTEST_DOCUMENT_BYTES = 2_000  # near the budget, every step checks an ending that may be this long
COUNTED_PROMPT_TOKENS = 4_096

# In the units of `WorkLimit`. The hardest of JSONSchemaBench's 300 real schemas takes 860,000 to read.
PREPARATION_WORK = 1_500_000
# What a reply starts with. Its schema is read again in the engine, where less may be cached.
REPLY_WORK = 2 * PREPARATION_WORK
WORK_EARNED_PER_ROW = 1_000  # at each step; some thirty times what a token usually costs


def client_policy(options: dict[str, Any]) -> Policy:
    """As in a policy file, but with no patterns and no word lists from files."""
    check_size(options)
    json.loads(json.dumps(options), object_hook=_refuse_pattern)
    policy = from_data(options, folder=None)
    if len(entries := list(_entries(policy))) > ENTRIES:
        raise PolicyError(f"a request's lists may hold {ENTRIES} entries in all, got {len(entries):,}")
    for name, entry in entries:
        if isinstance(entry, str) and len(entry) > ENTRY_CHARACTERS:
            checks.refuse(f"each entry of {name}", f"at most {ENTRY_CHARACTERS} characters long", entry)
    return policy


def check_size(given: dict[str, Any]) -> None:
    try:
        size = len(json.dumps(given, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise PolicyError(f"options travel to the engine as plain data, as in a policy file: {error}") from None
    if size > OPTION_CHARACTERS:
        raise PolicyError(f"a request's options may have at most {OPTION_CHARACTERS:,} characters, got {size:,}")


def _refuse_pattern(table: dict[str, Any]) -> None:
    """Before it is compiled, which can itself take seconds. And a harmless one is still tried on every token."""
    if isinstance(table.get("pattern"), str):
        raise PolicyError(f"a request cannot give a pattern, got {table['pattern']!r:.80}; the server's policy can")


def _entries(policy: Policy) -> Iterator[tuple[str, Entry]]:
    options = policy.options
    yield from ((name, entry) for name in ENTRY_OPTIONS for entry in options.get(name, ()))
    for section in options.get("modes", {}).values():
        yield from _entries(section)
