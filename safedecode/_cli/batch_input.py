"""The job that a row of `safedecode batch` asks for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safedecode._cli.input_rows import check_depth, read_conversation
from safedecode._cli.settings import DECODING_OPTIONS, GUIDE_OPTIONS, Settings, decoding_keywords, read_decoding
from safedecode._policy import OPTIONS, from_data, merge
from safedecode._policy.checks import require_known
from safedecode._policy.file_formats import whole

EXAMPLE_ROW = '{"prompt": "..."}'
_POLICY_KEYS = ("preset", *OPTIONS)
_KEYS = ("prompt", "messages", "id", *GUIDE_OPTIONS, *DECODING_OPTIONS, *_POLICY_KEYS)
_LIFTED_BY_NULL = ("schema", "tools")


@dataclass(frozen=True)
class Job:
    prompt: Any
    options: dict[str, Any]  # the policy, the schema and the tools, which may differ within a batch
    decoding: dict[str, Any]  # which may not
    seed: int | None  # the row's own


def read_job(row: Mapping[str, Any], settings: Settings) -> Job:
    """What a row asks for, on top of the flags. A null counts as left out, but lifts a schema or tools."""
    require_known("key", row, _KEYS)
    check_depth("the row", row)
    given = {key: whole(value) for key, value in row.items() if value is not None or key in _LIFTED_BY_NULL}
    policy = from_data({key: value for key, value in given.items() if key in _POLICY_KEYS}, folder=None)
    guide = dict(settings.guide)
    if "tools" in given and ("tools" in guide or not given["tools"]):  # the flags' choice was among other tools
        guide.pop("tool_choice", None)
    guide |= {key: value for key, value in given.items() if key in GUIDE_OPTIONS}
    if not isinstance(given.get("schema"), str | None):
        # As text, schemas are equal only if they mean the same: Python ignores key order, and takes 1 for true.
        guide["schema"] = json.dumps(given["schema"])
    decoding = read_decoding(given)
    return Job(
        settings.conversation(read_conversation(given)),
        {"policy": merge(settings.policy, policy), **guide},
        decoding_keywords(settings.decoding | decoding),
        decoding.get("seed"),
    )
