"""The front end's part: reads a request's three penalties and its `vllm_xargs` (`extra_args` in-process).

A `ValueError` here is the client's HTTP 400, and the engine never sees the request.
"""

import difflib
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

from safedecode._base import PolicyError, SchemaError
from safedecode._core import KEYWORDS, Request, limits, request_of
from safedecode._policy import NEUTRAL_PENALTIES, OPTIONS, PENALTIES, Policy, checks, merge
from safedecode._policy.checks import Entry
from safedecode._schema import TooMuchWorkError, WorkLimit
from .schemas import closable_schema

SWITCH = "safedecode"
_ON_LOOP = "on_loop"
_TAKEN_OVER = "safedecode_penalties"
_ACCEPTED = (*OPTIONS, "policy", "on_budget", _ON_LOOP, "answer_tokens", "max_reasoning_tokens", SWITCH)
_FLAGS = ("loop_guard", "loop_rewind", "count_prompt", SWITCH)
_TOKEN_LISTS = ("exempt", "penalize", "logit_bias")
_IN_THE_REQUEST = "give it in the request itself, where vLLM's own grammar and parser see to it"
_WHY_NOT = {
    **dict.fromkeys(("tools", "tool_choice", "parallel_tool_calls"), _IN_THE_REQUEST),
    "keep_changed_calls": "its own parser makes the calls",
    "allow_control_tokens": "the prompt is tokenised before a plug-in sees the request",
    "key_order": "its own grammar decides the order of keys",
    "schema_in_prompt": "the prompt is built before a plug-in sees the request",
    **dict.fromkeys(("retry_overruled", "locale", "today"), "a plug-in cannot go back to write a value again"),
    "source": "a plug-in cannot add to the response",
}


def is_opted_out(params: Any) -> bool:
    switch = _decoded(SWITCH, (params.extra_args or {}).get(SWITCH, True))
    if not isinstance(switch, bool):
        checks.refuse(SWITCH, "true or false (options stand beside it in vllm_xargs)", switch)
    return not switch


def closes_loops_in_data(params: Any) -> bool:
    """Whether the client lets the guard end a value, a call or code, though the response cannot say that it did."""
    return bool((params.extra_args or {}).get(_ON_LOOP) == "close")


def native_penalties(params: Any) -> dict[str, Any]:
    """Those that vLLM itself would apply, as the request now stands."""
    return {name: value for name in PENALTIES if (value := getattr(params, name)) != NEUTRAL_PENALTIES[name]}


def taken_penalties(params: Any) -> dict[str, Any]:
    taken = (params.extra_args or {}).get(_TAKEN_OVER, {})
    if not (isinstance(taken, dict) and taken.keys() <= NEUTRAL_PENALTIES.keys()):
        raise PolicyError(f"{_TAKEN_OVER} is the plug-in's own, and not for a request to set")
    return taken


def take_over_penalties(params: Any) -> None:
    """Leave vLLM's penalties neutral. In-process `params` is the caller's own object, and may come again."""
    if native := native_penalties(params):
        params.extra_args = {**(params.extra_args or {}), _TAKEN_OVER: taken_penalties(params) | native}
        for name in native:
            setattr(params, name, NEUTRAL_PENALTIES[name])


def give_back_penalties(params: Any) -> None:
    if taken := taken_penalties(params):
        for name, value in (taken | native_penalties(params)).items():
            setattr(params, name, value)
        params.extra_args = {name: value for name, value in params.extra_args.items() if name != _TAKEN_OVER}


def read_request(params: Any, penalties: Mapping[str, Any]) -> Request:
    """A named preset, then `penalties`, then the other options, the later winning."""
    arguments = params.extra_args or {}
    if len(arguments) > limits.ARGUMENTS:
        raise PolicyError(f"vllm_xargs may have at most {limits.ARGUMENTS} keys, got {len(arguments):,}")
    given = {name: value for name, value in arguments.items() if _is_ours(name)}
    limits.check_size(given)
    given = {name: _decoded(name, value) for name, value in given.items() if name != SWITCH and value is not None}
    checks.check(Literal["cut", "close"], _ON_LOOP, given.pop(_ON_LOOP, "cut"))
    preset = Policy.preset(given.pop("policy")) if "policy" in given else None
    own = limits.client_policy({name: given.pop(name) for name in OPTIONS if name in given})
    if own.loop_rewind:
        raise PolicyError("loop_rewind cannot be true in vLLM, which cannot rewind")
    checks.check(Literal["cut", "close"], "on_budget", given.setdefault("on_budget", "cut"))
    return request_of({"policy": merge(preset, Policy(**penalties), own), **given})


def keeping_entries(policy: Policy, keeps: Callable[[Entry], bool]) -> Policy:
    """The policy with only some of the entries that name tokens."""
    kept = policy.options
    for name in kept.keys() & _TOKEN_LISTS:
        if isinstance(entries := kept[name], Mapping):
            kept[name] = {entry: value for entry, value in entries.items() if keeps(entry)}
        else:
            kept[name] = list(filter(keeps, entries))
    if "modes" in kept:
        kept["modes"] = {mode: keeping_entries(section, keeps) for mode, section in kept["modes"].items()}
    return Policy(**kept)


def _is_ours(name: object) -> bool:
    """Other plug-ins share `vllm_xargs`, so an unknown name is an error only if it looks meant for us."""
    if name in _ACCEPTED or name == _TAKEN_OVER or not isinstance(name, str):
        return name in _ACCEPTED
    if name == "preset":
        raise PolicyError("a request names a preset with 'policy'; 'preset' is how a file does")
    if name in KEYWORDS or name in _WHY_NOT:
        why = _WHY_NOT.get(name, "its own grammar enforces response_format")
        raise PolicyError(f"{name} is no option in vLLM: {why}")
    if name.startswith(SWITCH) or difflib.get_close_matches(name[:100], _ACCEPTED, n=1, cutoff=0.8):
        raise checks.unknown_name("option", name, _ACCEPTED)
    return False


def _decoded(name: str, value: Any) -> Any:
    """`vllm_xargs` turns true into 1, and carries what is nested only as JSON text."""
    if name in _FLAGS and isinstance(value, int | float) and value in (0, 1):
        return bool(value)
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{name} is not valid JSON: {error}") from None


def admit(params: Any) -> None:
    """Check a request, then take over its penalties. vLLM gives this no tokenizer, so what needs one has to wait."""
    if is_opted_out(params):
        give_back_penalties(params)
        return
    request = read_request(params, taken_penalties(params) | native_penalties(params))
    if request.options["on_budget"] == "close":
        try:
            with WorkLimit(limits.PREPARATION_WORK):
                closable_schema(params.structured_outputs)
        except TooMuchWorkError as error:
            raise SchemaError(f'on_budget="close": {error}') from None
    take_over_penalties(params)
