"""The fields that all routes share, and the `Order` that they make. None can name a file, a URL or a module."""

import difflib
import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from safedecode._api.order import Order
from safedecode._base import PolicyError
from safedecode._core import DecodeOptions, GuideKeywords, Keywords, limits
from safedecode._policy import OPTIONS, Policy, checks, merge
from safedecode._policy.checks import wanted, whole_number
from .json_objects import Json, JsonObject
from .refusals import Refusal
from .samplers import SamplerFields, penalties_of, sampling_of
from .served import Served

_MOST_STOPS = 32
_MOST_TOOLS_CHARACTERS = 8 * limits.SCHEMA_CHARACTERS
AnyObject = Annotated[dict[str, Any], wanted("an object")]
TopCount = Annotated[int, whole_number(0, 20)]
StopTextsField = Annotated[str | list[str], wanted("a text or a list of texts")]


class SharedFields(SamplerFields, total=False):
    stream: bool
    min_tokens: Annotated[int, whole_number(0, 2**31 - 1)]
    seed: Annotated[int, whole_number(-(2**63))]
    skip_special_tokens: bool
    safedecode: AnyObject


_UNSUPPORTED = """audio functions function_call web_search_options grammar lora ignore_eos mirostat dynatemp_range
    n_probs n_indent use_beam_search stop_token_ids guided_json guided_regex guided_choice guided_grammar
    structured_outputs bad_words chat_template documents allowed_token_ids prompt_logprobs include_stop_str_in_output
    truncate_prompt_tokens schema background conversation container mcp_servers compaction""".split()
# Each of these is some route's own, and would be lost on the others.
_OF_SOME_ROUTES = """messages prompt input system instructions previous_response_id suffix echo tools json_schema
    response_format text output_config stop stop_sequences max_tokens max_completion_tokens max_output_tokens
    max_new_tokens n_predict logprobs top_logprobs chat_template_kwargs continue_final_message reasoning thinking
    reasoning_effort enable_thinking""".split()
_EMPTY: tuple[Any, ...] = (0, "", [], {})
# Fields that would change the reply, unless they have these values. Any that is not known cannot, and is passed over.
_NOT_HONOURED: dict[str, Any] = {
    **dict.fromkeys([*_UNSUPPORTED, *_OF_SOME_ROUTES], _EMPTY),
    **dict.fromkeys("top_n_sigma adaptive_target t_max_predict_ms".split(), (-1, 0)),
    **dict.fromkeys("n best_of tfs_z length_penalty num_beams add_generation_prompt".split(), (1,)),
    **dict.fromkeys("reasoning_budget_tokens thinking_budget_tokens thinking_token_budget".split(), (-1,)),
    "modalities": ([], ["text"]),
    "tool_choice": ("auto", "none"),
    "reasoning_format": ("auto", "none"),
    "verbosity": ("medium",),
}
_PASSED_OVER = """model user store metadata prediction dry_sequence_breakers mirostat_tau mirostat_eta
    parallel_tool_calls""".split()
OWN_OPTIONS = (*OPTIONS, *GuideKeywords.__annotations__, "policy", "preset")


def read_fields(body: Json, honoured: type, *read_apart: str) -> Json:
    """Checks the fields that a route's `TypedDict` names, and refuses any other that would change the reply.

    The route checks those that it reads apart by itself.
    """
    own = [*honoured.__annotations__, *read_apart]
    for name, value in body.items():
        if name in own or name in _PASSED_OVER or value is None:
            continue
        if name in _NOT_HONOURED:
            if value not in _NOT_HONOURED[name]:
                raise PolicyError(f"{name} would change the reply, and this server cannot honour it on this route")
        elif name in OWN_OPTIONS:
            raise PolicyError(f'{name} is an option of safedecode: give it as "safedecode": {{"{name}": ...}}')
        elif difflib.get_close_matches(name[:40], own, cutoff=0.9):
            raise Refusal(400, str(checks.unknown_name("field", name, own)), param=name)
    return checks.check_keywords(honoured, body)


def read_order(
    served: Served, fields: Json, of_route: Keywords, *, dry_counts: Literal["assistant", True] = "assistant"
) -> Order:
    """Lays a request over the server's defaults. `of_route` are keywords of `generate`, from the route's own fields.

    `dry_counts` is how much of the prompt a client's DRY covers: the model's earlier turns, as on llama-server.
    """
    own = {name: value for name, value in fields.get("safedecode", {}).items() if value is not None}
    checks.require_known("option", own, OWN_OPTIONS, "safedecode")
    presets = [Policy.preset(own.pop(name)) for name in ("preset", "policy") if name in own]
    penalties = penalties_of(fields)
    policy = limits.client_policy(penalties | {name: own.pop(name) for name in OPTIONS if name in own})
    reach = Policy(count_prompt=dry_counts) if "dry_multiplier" in penalties else None
    asked = {**of_route, **own}
    keywords = {**served.defaults, **asked, "policy": merge(reach, served.defaults.get("policy"), *presets, policy)}
    order = Order.of(served.host, keywords)
    order.refuse_idle(asked)
    return replace(
        order,
        request=replace(order.request, shows_controls=not fields.get("skip_special_tokens", True)),
        decoding=order.decoding.updated(sampling_of(fields)).updated(_run_of(fields)),
    )


def limit_keywords(fields: Json, *names: str) -> Json:
    """Reads the limit on tokens, which has several names. The last of them wins, and -1 is none."""
    keywords = {}
    for name in names:
        if fields.get(name) == 0:
            checks.refuse(name, "at least 1", 0)
        if fields.get(name, -1) > 0:
            keywords["max_new_tokens"] = fields[name]
    return keywords


def stop_keywords(fields: Json, name: str) -> Json:
    given = fields.get(name, [])
    stops = [given] if isinstance(given, str) else given
    if len(stops) > _MOST_STOPS or any(len(text) > limits.ENTRY_CHARACTERS for text in stops):
        checks.refuse(name, f"at most {_MOST_STOPS} texts of {limits.ENTRY_CHARACTERS} characters", given)
    return {"stop": [text for text in stops if text]} if stops else {}


def schema_keywords(path: str, schema: Json, messages: list[Json]) -> Json:
    """Takes a schema or a `response_format`. In a conversation, the model is told what it needs of it."""
    _check_size(path, schema, limits.SCHEMA_CHARACTERS)
    has_question = any(message.get("role") == "user" for message in messages)
    if has_question and schema != {"type": "json_object"}:
        return {"schema": schema, "schema_in_prompt": "auto"}
    return {"schema": schema}


def tool_keywords(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    """Takes tools and a choice in the shapes of chat."""
    if not tools and choice in (None, "auto", "none"):
        return {}
    _check_size("tools", tools, _MOST_TOOLS_CHARACTERS)
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def image_part(owner: JsonObject, key: str) -> Json:
    """Reads an image's URL. It must be a `data:` URL, since a processor would open a path or fetch any other."""
    url = owner.members.get(key)
    if not (isinstance(url, str) and url.startswith("data:image/")):
        owner.refuse(key, "a data: URL")
    return {"type": "image_url", "image_url": {"url": url}}


def _run_of(fields: Json) -> DecodeOptions:
    seed = fields.get("seed")
    return DecodeOptions(min_new_tokens=fields.get("min_tokens") or None, seed=None if seed == -1 else seed)


def _check_size(path: str, value: object, most: int) -> None:
    size = len(json.dumps(value, ensure_ascii=False))
    if size > most:
        raise PolicyError(f"{path} may have at most {most:,} characters, got {size:,}")
