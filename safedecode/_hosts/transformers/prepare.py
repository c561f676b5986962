"""The call of transformers' `generate` that answers some prompts, for the functions that return a `Result`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from safedecode._base.errors import PolicyError
from safedecode._core.request import KEYWORDS, Request
from safedecode._hosts.transformers.call import Call
from safedecode._hosts.transformers.prompts import encode
from safedecode._hosts.transformers.settings import DRAFTING, GenerationSettings
from safedecode._hosts.transformers.wrap import SafeGenerate, wrap
from safedecode._policy.presets import DEFAULT_MAX_NEW_TOKENS
from safedecode._vocabulary import Vocabulary, text_tokenizer

_UNRETURNED = ("output_scores", "output_logits", "output_attentions", "output_hidden_states", "return_dict_in_generate")
# With the values at which they change nothing. A temperature of 0 is how other libraries ask for greedy decoding.
_SAMPLING = {"temperature": (0, 1), "top_k": (0, 1), "top_p": (1,), "min_p": (0,), "typical_p": (1,)}
_BEAM_SEARCH = {"length_penalty": (1,), "early_stopping": (False,)}


def prepare(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Any],
    options: Mapping[str, Any],
    row_options: Sequence[Mapping[str, Any]] = (),
) -> Call:
    safe: SafeGenerate = wrap(model, tokenizer).generate
    vocabulary = Vocabulary.of(tokenizer)
    theirs = {name: value for name, value in options.items() if name not in KEYWORDS}
    template_options = theirs.pop("chat_template_kwargs", None) or {}
    _refuse_idle_keywords(GenerationSettings(model, theirs, None))
    ours = {name: value for name, value in options.items() if name in KEYWORDS}
    request = safe.request_of(theirs).updated(ours)
    requests = request.for_rows(len(prompts))
    if row_options:
        requests = [request.updated(own) for request, own in zip(requests, row_options, strict=True)]
    rows = [_encoded(tokenizer, *pair, template_options) for pair in zip(prompts, requests, strict=True)]
    pad = next((token for token in (vocabulary.pad_id, vocabulary.eos_id) if token is not None), 0)
    unset = GenerationSettings(model, {"generation_config": theirs.get("generation_config")}, None)
    for name, value in {"pad_token_id": pad, "eos_token_id": vocabulary.eos_id}.items():
        if unset[name] is None:
            theirs.setdefault(name, value)
    # A checkpoint's `max_length` is mostly its context or transformers' old default, so only the caller's counts.
    has_length = theirs.get("max_length") or getattr(theirs.get("generation_config"), "max_length", None)
    if unset["max_new_tokens"] is None and not has_length:
        theirs.setdefault("max_new_tokens", _default_budget(model, max(map(len, rows))))
    if theirs.get("stop_strings") or unset["stop_strings"] or theirs.get("token_healing"):
        theirs.setdefault("tokenizer", text_tokenizer(tokenizer))
    return safe.call({**batched(model, rows, pad), **theirs}, requests, returns_results=True)


def one_by_one(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under which `generate` can take dictation."""
    endings = ("streamer", "stop", "stop_strings", "stopping_criteria", "max_time")
    kept = {name: value for name, value in options.items() if name not in (*DRAFTING, *_BEAM_SEARCH, *endings)}
    return kept | {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "prompt_lookup_num_tokens": None}


def batched(model: Any, rows: list[list[int]], pad: int) -> dict[str, torch.Tensor]:
    # The weights of an offloaded model are on no device, and its hooks move the inputs to where they are needed.
    device = "cpu" if model.device.type == "meta" else model.device
    side = "right" if model.config.is_encoder_decoder else "left"

    def padded(values: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in values], True, filler, side).to(device)

    return {"input_ids": padded(rows, pad), "attention_mask": padded([[1] * len(row) for row in rows], 0)}


def _encoded(tokenizer: Any, prompt: Any, request: Request, template_options: Mapping[str, Any]) -> list[int]:
    shown = request.schemas[0] if request.options.get("schema_in_prompt") else None
    if request.toolset:
        template_options = {**template_options, "tools": request.toolset.for_template(Vocabulary.of(tokenizer))}
    return encode(tokenizer, prompt, template_options, shown)


def _default_budget(model: Any, prompt_length: int) -> int:
    positions = None if model.config.is_encoder_decoder else getattr(model.config, "max_position_embeddings", None)
    room = (positions or 0) - prompt_length
    return int(min(room, DEFAULT_MAX_NEW_TOKENS)) if room > 0 else DEFAULT_MAX_NEW_TOKENS


def _refuse_idle_keywords(settings: GenerationSettings) -> None:
    given = {name: value for name, value in settings.keywords.items() if value is not None}
    if (settings["num_return_sequences"] or 1) > 1:
        raise PolicyError("num_return_sequences must be 1, for one result a prompt: repeat the prompt instead")
    for name in _UNRETURNED:
        if given.get(name):
            raise PolicyError(
                f"{name} would have no effect, since a Result does not hold it: pass logprobs=True, "
                "or call wrap(model, tokenizer).generate"
            )
    # Whoever writes `do_sample=False` or `num_beams=1` beside them knows that they rest.
    for switch, neutral, is_on, cure in (
        ("do_sample", _SAMPLING, settings["do_sample"], "do_sample=True"),
        ("num_beams", _BEAM_SEARCH, settings.has_beams, "num_beams above 1"),
    ):
        for name in neutral.keys() & given.keys():
            if not is_on and switch not in given and given[name] not in neutral[name]:
                raise PolicyError(f"{name} would have no effect without {cure}")
