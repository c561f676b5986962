"""Sampling and penalties, under OpenAI's names and llama-server's."""

from typing import Annotated, Any, TypedDict

from safedecode._core import DecodeOptions
from safedecode._policy import checks
from safedecode._policy.checks import number, wanted, whole_number
from .json_objects import Json

Count = Annotated[int, whole_number(-1, 2**31 - 1)]  # llama-server's -1 means no limit
_Strength = Annotated[float, number(-100, 100)]
_USUAL_ORDER = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "tfs_z", "top_p", "min_p", "xtc", "temperature")
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "nucleus": "top_p", "temp": "temperature"}
# For each of llama-server's samplers: our option, and the value that switches it off.
_SWITCHES = {
    "top_k": ("top_k", 0),
    "typ_p": ("typical_p", 1.0),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "temperature": ("temperature", 1.0),
}
_LONGEST_ID = 20  # digits


class SamplerFields(TypedDict, total=False):
    temperature: Annotated[float, number(0, 100)]
    top_p: checks.Share
    min_p: checks.Share
    typical_p: checks.Share
    top_k: Count
    xtc_probability: checks.Share
    xtc_threshold: checks.Share
    samplers: Annotated[str | list[str], wanted("a list of names")]
    logit_bias: Annotated[dict[str, float | bool] | list[list[Any]], wanted("an object of token ids and numbers")]
    frequency_penalty: _Strength
    presence_penalty: _Strength
    repeat_penalty: _Strength
    repetition_penalty: _Strength
    repeat_last_n: Count
    dry_multiplier: _Strength
    dry_base: _Strength
    dry_allowed_length: Count
    dry_penalty_last_n: Count


def sampling_of(fields: Json) -> DecodeOptions:
    """Reads the sampler's settings. Any of them asks for samples, unless the temperature is 0."""
    chain = _chain(fields)
    given: Json = {name: max(fields[name], 0) for name, _ in _SWITCHES.values() if name in fields}
    if fields.get("xtc_probability") and "xtc" in chain:
        given |= {name: fields[name] for name in ("xtc_probability", "xtc_threshold") if name in fields}
    for sampler, (name, off) in _SWITCHES.items():
        if sampler not in chain:
            given[name] = off
    if fields.get("samplers"):
        given["temperature_last"] = True
    return DecodeOptions(**given).with_implied_sampling()


def penalties_of(fields: Json) -> Json:
    """Returns options of a policy. Clients send neutral values unasked, so those leave the server's policy on."""
    chain = _chain(fields)
    counting = _counting_penalties(fields) if "penalties" in chain else {}
    dry = _dry(fields) if "dry" in chain else {}
    options = counting | dry
    # We have one window for both.
    window = fields.get("dry_penalty_last_n" if dry and not counting else "repeat_last_n", -1)
    if window > 0:
        options["window"] = window
    if biases := fields.get("logit_bias"):
        pairs = biases.items() if isinstance(biases, dict) else biases
        options["logit_bias"] = [_bias(pair) for pair in pairs]
    return options


def _chain(fields: Json) -> list[str]:
    """Returns the samplers that are on. A client may leave some out, but cannot change their order."""
    given = fields.get("samplers") or _USUAL_ORDER
    names = given.split(";") if isinstance(given, str) else given
    chain = [_ALIASES.get(name, name) for name in names]
    if chain != [name for name in _USUAL_ORDER if name in chain]:
        checks.refuse("samplers", f"some of these, in this order: {', '.join(_USUAL_ORDER)}", given)
    return chain


def _counting_penalties(fields: Json) -> Json:
    if fields.get("repeat_last_n") == 0:
        return {}
    options = {name: fields[name] for name in ("frequency_penalty", "presence_penalty") if fields.get(name)}
    for name in ("repetition_penalty", "repeat_penalty"):
        if fields.get(name, 1) != 1:
            options["repetition_penalty"] = fields[name]
    return options


def _dry(fields: Json) -> Json:
    if not fields.get("dry_multiplier") or fields.get("dry_penalty_last_n") == 0:
        return {}
    return {name: fields[name] for name in ("dry_multiplier", "dry_base", "dry_allowed_length") if name in fields}


def _bias(pair: Any) -> Json:
    """Returns one entry of `logit_bias`, as a policy file spells it."""
    if len(pair) != 2:
        checks.refuse("logit_bias", "a list of pairs", pair)
    key, bias = pair
    if bias is False or bias == -100:
        bias = float("-inf")
    if str(key).isdecimal() and len(str(key)) < _LONGEST_ID:
        return {"id": int(key), "bias": bias}
    return {"text": key, "bias": bias}
