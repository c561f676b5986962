"""A request's body, as prompts and the keywords of `generate`. Nothing in it can name a file, a URL or a module."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from safedecode._api.prompts import RawText
from safedecode._base import PolicyError
from safedecode._core import GuideKeywords, limits
from safedecode._policy import OPTIONS, Policy, checks, merge
from safedecode._policy.checks import number, wanted, whole_number
from safedecode._vocabulary import Vocabulary

MOST_CHOICES = 16
_MOST_STOPS = 32
_MOST_TOOLS_CHARACTERS = 8 * limits.SCHEMA_CHARACTERS
_Count = Annotated[int, whole_number(-1, 2**31 - 1)]  # llama-server's -1 means no limit
_Strength = Annotated[float, number(-100, 100)]
_PromptText = Annotated[str, wanted("a text, token ids, or a list of those")]
_TopCount = Annotated[int, whole_number(0, 20)]
_Object = Annotated[dict[str, Any], wanted("an object")]


class _Fields(TypedDict, total=False):
    stream: bool
    stream_options: _Object
    n: Annotated[int, whole_number(1, MOST_CHOICES)]
    max_tokens: _Count
    max_completion_tokens: _Count
    n_predict: _Count
    max_new_tokens: _Count
    min_tokens: Annotated[int, whole_number(0, 2**31 - 1)]
    temperature: Annotated[float, number(0, 100)]
    top_p: checks.Share
    min_p: checks.Share
    typical_p: checks.Share
    top_k: _Count
    seed: Annotated[int, whole_number(-(2**63))]
    stop: Annotated[str | list[str], wanted("a text or a list of texts")]
    logprobs: Annotated[bool | int, wanted("true, false or a number")]
    top_logprobs: _TopCount
    logit_bias: Annotated[dict[str, float | bool] | list[list[Any]], wanted("an object of token ids and numbers")]
    frequency_penalty: _Strength
    presence_penalty: _Strength
    repeat_penalty: _Strength
    repetition_penalty: _Strength
    repeat_last_n: _Count
    dry_multiplier: _Strength
    dry_base: _Strength
    dry_allowed_length: _Count
    dry_penalty_last_n: _Count
    tools: Annotated[list[dict[str, Any]], wanted("a list of objects")]
    tool_choice: Annotated[str | dict[str, Any], wanted("a word or an object")]
    parallel_tool_calls: bool
    response_format: _Object
    json_schema: _Object
    chat_template_kwargs: _Object
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"]
    safedecode: _Object


_UNSUPPORTED = """audio functions function_call web_search_options grammar lora samplers suffix echo ignore_eos mirostat
    xtc_probability dynatemp_range n_probs n_indent use_beam_search stop_token_ids guided_json guided_regex
    guided_choice guided_grammar structured_outputs bad_words chat_template documents continue_final_message
    allowed_token_ids prompt_logprobs include_stop_str_in_output truncate_prompt_tokens stop_sequences schema""".split()
_EMPTY: tuple[Any, ...] = (0, "", [], {})
# Fields that would change the reply, unless they have these values. Any that is not known cannot, and is passed over.
_NOT_HONOURED: dict[str, Any] = {
    **dict.fromkeys(_UNSUPPORTED, _EMPTY),
    **dict.fromkeys("top_n_sigma adaptive_target t_max_predict_ms".split(), (-1, 0)),
    **dict.fromkeys("best_of tfs_z length_penalty num_beams add_generation_prompt".split(), (1,)),
    "reasoning_budget_tokens": (-1,),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
}
_PASSED_OVER = "model user store metadata prediction dry_sequence_breakers mirostat_tau mirostat_eta".split()
_OWN_OPTIONS = (*OPTIONS, *GuideKeywords.__annotations__, "policy", "preset")
# Keywords of `apply_chat_template` itself. One of them is the template, which is a program.
_RESERVED = """self conversation messages tools documents chat_template add_generation_prompt continue_final_message
    tokenize padding truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs
    processor_kwargs load_audio_from_video source""".split()
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")


@dataclass(frozen=True)
class Order:
    """What a request asks for. There is a choice for each of `prompts`, of which `n` in a row are the same."""

    is_chat: bool
    prompts: list[Any]
    n: int
    options: dict[str, Any]
    streams: bool
    includes_usage: bool


def read_order(body: Any, defaults: Mapping[str, Any], vocabulary: Vocabulary, *, is_chat: bool) -> Order:
    """`defaults` are the keywords that the server's flags give."""
    if not isinstance(body, dict):
        raise PolicyError("the body must be a JSON object")
    _refuse_what_cannot_be_honoured(body, is_chat)
    fields, n = checks.check_keywords(_Fields, body), body.get("n") or 1
    prompts: list[Any] = [_messages(body.get("messages"))] if is_chat else _texts(body.get("prompt"), vocabulary)
    if len(prompts) * n > MOST_CHOICES:
        raise PolicyError(f"prompt and n may make at most {MOST_CHOICES} choices, got {len(prompts) * n:,}")
    own = {name: value for name, value in fields.get("safedecode", {}).items() if value is not None}
    checks.require_known("option", own, _OWN_OPTIONS, "safedecode")
    presets = [Policy.preset(own.pop(name)) for name in ("preset", "policy") if name in own]
    penalties = _penalties(fields)
    policy = limits.client_policy(penalties | {name: own.pop(name) for name in OPTIONS if name in own})
    options = {**defaults, **_decoding(fields), **_guide(fields, prompts[0] if is_chat else []), **own}
    options["policy"] = merge(_reach_of_dry(penalties, is_chat=is_chat), defaults["policy"], *presets, policy)
    if options.get("temperature") == 0:
        options = {name: value for name, value in options.items() if name not in _SAMPLING} | {"do_sample": False}
    if is_chat:
        options["chat_template_kwargs"] = _template_options(fields, vocabulary)
    includes_usage = bool(fields.get("stream_options", {}).get("include_usage"))
    repeated = [each for each in prompts for _ in range(n)]
    return Order(is_chat, repeated, n, options, fields.get("stream", False), includes_usage)


def _refuse_what_cannot_be_honoured(body: dict[str, Any], is_chat: bool) -> None:
    known = [*_Fields.__annotations__, *_NOT_HONOURED, *_PASSED_OVER, "messages", "prompt"]
    other_route = ("prompt",) if is_chat else ("tools", "chat_template_kwargs", "messages")
    for name, value in body.items():
        if (value and name in other_route) or value not in (None, *_NOT_HONOURED.get(name, [value])):
            raise PolicyError(f"{name} would change the reply, and this server cannot honour it")
        if name in _OWN_OPTIONS and name not in known:
            raise PolicyError(f'{name} is an option of safedecode: give it as "safedecode": {{"{name}": ...}}')
        if name not in known and difflib.get_close_matches(name[:40], _Fields.__annotations__, cutoff=0.9):
            raise checks.unknown_name("field", name, _Fields.__annotations__)


def _messages(messages: Any) -> list[Any]:
    """A processor would open whatever else a part names."""
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        checks.refuse("messages", "a list of objects", messages)
    for content in (message.get("content") for message in messages):
        if not isinstance(content, str | list | None):
            checks.refuse("each content in messages", "a text or a list of parts", content)
        for at, part in enumerate(parts := content if isinstance(content, list) else []):
            kind = part.get("type") if isinstance(part, dict) else "text" if isinstance(part, str) else None
            if kind == "image_url":
                url = image.get("url") if isinstance(image := part.get(kind), dict) else image
                if not (isinstance(url, str) and url.startswith("data:image/")):
                    checks.refuse("each image_url in messages", "a data: URL", url)
                parts[at] = {"type": kind, kind: {"url": url}}
            elif kind not in ("text", "input_text", "output_text", "refusal", "thinking"):
                checks.refuse("the type of each part in messages", "text or image_url", kind)
    return messages


def _texts(prompt: Any, vocabulary: Vocabulary) -> list[RawText]:
    is_one = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
    texts = []
    for each in [prompt] if is_one else prompt[: MOST_CHOICES + 1]:
        if isinstance(each, list) and all(type(token) is int and 0 <= token < len(vocabulary) for token in each):
            text = RawText(vocabulary.join(each).decode(errors="replace"))
            text.tokens = each
        else:
            text = RawText(checks.check(_PromptText, "prompt", each))
        texts.append(text)
    return texts


def _decoding(fields: dict[str, Any]) -> dict[str, Any]:
    options = {name: max(fields[name], 0) for name in _SAMPLING if name in fields}
    if 0 < options.get("temperature", 1) < 1e-5:  # as good as greedy, and scores would overflow
        options["temperature"] = 0
    options |= {"do_sample": True} if options else {}
    for name in ("n_predict", "max_new_tokens", "max_tokens", "max_completion_tokens"):
        if fields.get(name) == 0:
            checks.refuse(name, "at least 1", 0)
        options |= {"max_new_tokens": fields[name]} if fields.get(name, -1) > 0 else {}
    options |= {"min_new_tokens": fields["min_tokens"]} if fields.get("min_tokens") else {}
    options |= {"seed": fields["seed"]} if fields.get("seed", -1) != -1 else {}
    stops = [stop] if isinstance(stop := fields.get("stop", []), str) else stop
    if len(stops) > _MOST_STOPS or any(len(text) > limits.ENTRY_CHARACTERS for text in stops):
        checks.refuse("stop", f"at most {_MOST_STOPS} texts of {limits.ENTRY_CHARACTERS} characters", stop)
    options |= {"stop": [text for text in stops if text]} if stops else {}
    if (logprobs := fields.get("logprobs", bool(fields.get("top_logprobs")))) is not False:
        top = fields.get("top_logprobs", 0) if logprobs is True else logprobs
        options |= {"logprobs": True, "top_logprobs": checks.check(_TopCount, "logprobs", top)}
    return options


def _penalties(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients send the neutral values unasked, so those do not switch the server's own policy off."""
    given = {name: fields[name] for name in ("frequency_penalty", "presence_penalty") if fields.get(name)}
    for name in ("repetition_penalty", "repeat_penalty"):
        given |= {"repetition_penalty": fields[name]} if fields.get(name, 1) != 1 else {}
    window = fields.get("repeat_last_n", -1)
    given = given if window else {}
    if fields.get("dry_multiplier") and (dry_window := fields.get("dry_penalty_last_n", -1)):
        window = window if given else dry_window  # we have one window for both
        given |= {name: fields[name] for name in ("dry_multiplier", "dry_base", "dry_allowed_length") if name in fields}
    given |= {"window": window} if window > 0 else {}
    if biases := fields.get("logit_bias"):
        pairs = biases.items() if isinstance(biases, dict) else [(*pair, None, None)[:2] for pair in biases]
        given["logit_bias"] = [
            ({"id": int(str(key))} if str(key).isdecimal() and len(str(key)) < 20 else {"text": key})
            | {"bias": float("-inf") if bias is False or bias == -100 else bias}
            for key, bias in pairs
        ]
    return given


def _reach_of_dry(penalties: dict[str, Any], *, is_chat: bool) -> Policy | None:
    """Makes a client's DRY cover the model's earlier turns, as llama-server's does, or all of a raw prompt."""
    if "dry_multiplier" not in penalties:
        return None
    return Policy(count_prompt="assistant" if is_chat else True)


def _guide(fields: dict[str, Any], messages: list[Any]) -> dict[str, Any]:
    options, kind = {}, (fields.get("response_format") or {"type": "text"}).get("type")
    checks.check(Literal["text", "json_object", "json_schema"], "response_format.type", kind)
    schemas = [fields[name] for name in ("json_schema", "response_format")[: 1 + (kind != "text")] if name in fields]
    if kind == "json_schema" and not any(isinstance(schemas[-1].get(key), dict) for key in ("json_schema", "schema")):
        checks.refuse("response_format.json_schema", "an object with a schema", schemas[-1].get("json_schema"))
    if len(schemas) > 1:
        raise PolicyError("give response_format or json_schema, not both")
    if schemas:
        is_shown = schemas[0] != {"type": "json_object"} and any(message.get("role") == "user" for message in messages)
        options = {"schema": schemas[0], "schema_in_prompt": "auto" if is_shown else False}
    if fields.get("tools") or fields.get("tool_choice") not in (None, "auto", "none"):
        options |= {name: fields[name] for name in ("tools", "tool_choice", "parallel_tool_calls") if name in fields}
    for name, most in {"schema": limits.SCHEMA_CHARACTERS, "tools": _MOST_TOOLS_CHARACTERS}.items():
        if (size := len(json.dumps(options.get(name), ensure_ascii=False))) > most:
            raise PolicyError(f"the {name} may have at most {most:,} characters, got {size:,}")
    return options


def _template_options(fields: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    given: dict[str, Any] = fields.get("chat_template_kwargs", {})
    source = "".join(vocabulary.templates.values())
    if reserved := [name for name in given if name in _RESERVED]:
        raise PolicyError(f"chat_template_kwargs may hold the template's own variables, and {reserved[0]} is none")
    if effort := fields.get("reasoning_effort"):
        asked = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        given = {name: value for name, value in asked.items() if name in source} | given
    return given
