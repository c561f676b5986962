"""Sends a call to our decoding loop or to transformers' `generate`, and reads a checkpoint's settings."""

from typing import Any

from transformers import GenerationConfig

from safedecode._core import Job, Keywords, token_ids
from safedecode._hosts.decoding.settings import LOOP_KEYWORDS, SAMPLING_KEYWORDS, ModelDefaults
from safedecode._hosts.turn_ends import turn_ends
from safedecode._policy import NEUTRAL_PENALTIES, Policy
from safedecode._vocabulary import Vocabulary
from .architectures import can_loop, can_share_passes
from .engine import input_device

# transformers' own penalties, which we take over, with the values that switch them off.
TAKEN_OVER = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
# Some checkpoints also name penalties that only other engines read.
NEUTRAL_IN_CONFIG = TAKEN_OVER | NEUTRAL_PENALTIES
_USUAL_TOP_K = 50  # transformers' own
_NO_MATTER = ("pad_token_id", "bos_token_id")
# A checkpoint's `max_length` is mostly its context or transformers' old default, so only the caller's counts.
_NO_MATTER_IN_CONFIG = ("max_length", "transformers_version", "_from_model_config", *NEUTRAL_IN_CONFIG)
# The values at which a setting that the loop does not know asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "min_length": (0,),
    "use_cache": (True,),
    "cache_implementation": ("dynamic", "hybrid"),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
}
_ROWS_ON_ACCELERATOR = 4  # our attention takes rows one by one, and there each call of a kernel costs time


def takes_loop(model: Any, jobs: list[Job], keywords: Keywords) -> bool:
    """Whether the loop gives what `generate` would, and no later."""
    if not can_loop(model) or any(job.media for job in jobs):
        return False
    if not all(_is_known(name, value) for name, value in (_configured(model) | dict(keywords)).items()):
        return False
    if len(jobs) == 1 or any(job.request.is_guided or job.stream for job in jobs):
        return True
    # Free text gains little from drafts, so here a padded batch may be quicker.
    is_on_cpu = input_device(model).type == "cpu"
    return can_share_passes(model) and (is_on_cpu or len(jobs) <= _ROWS_ON_ACCELERATOR)


def defaults_of(model: Any, vocabulary: Vocabulary, context_length: int | None) -> ModelDefaults:
    configured = {name: value for name, value in _configured(model).items() if name in LOOP_KEYWORDS}
    keywords = {"top_k": _USUAL_TOP_K, **configured, "eos_token_id": eos_ids_of_model(model, vocabulary)}
    return ModelDefaults(context_length, keywords, policy_of_model(model))


def eos_ids_of_model(model: Any, vocabulary: Vocabulary) -> list[int]:
    """Returns the checkpoint's own endings, and then its template's."""
    own = token_ids("eos_token_id", model.generation_config.eos_token_id)
    own = own or token_ids("eos_token_id", vocabulary.eos_id)
    return [*sorted(own), *(turn_ends(vocabulary) - own)]


def policy_of_model(model: Any) -> Policy:
    """Checkpoints often spell out a neutral penalty, which is no request to switch our default off."""
    named = {name: getattr(model.generation_config, name, None) for name in NEUTRAL_IN_CONFIG}
    return Policy(**{name: value for name, value in named.items() if value != NEUTRAL_IN_CONFIG[name]})


def sampling_of_model(model: Any) -> dict[str, Any]:
    """Returns what the checkpoint says of sampling. Where it asks for that, transformers' defaults fill the gaps."""
    configured = _configured(model)
    own = {name: configured[name] for name in ("do_sample", *SAMPLING_KEYWORDS) if name in configured}
    if not own.get("do_sample"):
        return own
    return {"temperature": 1.0, "top_k": _USUAL_TOP_K, "top_p": 1.0, "min_p": 0.0, **own}


def _configured(model: Any) -> dict[str, Any]:
    """Returns the checkpoint's settings that bear on decoding."""
    names = (name for name in vars(GenerationConfig()) if name not in _NO_MATTER_IN_CONFIG)
    values = {name: getattr(model.generation_config, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _is_known(name: str, value: Any) -> bool:
    if value is None or name in LOOP_KEYWORDS or name in _NO_MATTER:
        return True
    return isinstance(value, int | float | str) and value in _NEUTRAL.get(name, ())
