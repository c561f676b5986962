"""Sends a call to our decoding loop or to transformers' `generate`, and reads a checkpoint's settings."""

from typing import Any, Literal

from transformers import GenerationConfig

from safedecode._core import Job, Keywords, token_ids
from safedecode._core.decode_options import ONLY_IN_LOOP, SAMPLING_KEYWORDS
from safedecode._hosts.decoding.settings import LOOP_KEYWORDS, ModelDefaults
from safedecode._hosts.turn_ends import turn_ends
from safedecode._policy import NEUTRAL_PENALTIES, Policy, merge
from safedecode._vocabulary import Vocabulary
from .architectures import can_loop, can_share_passes, context_length
from .engine import input_device
from .hooks import is_stateless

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
# These bear only on how logits are computed.
_COMPUTING = ("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile")
_ROWS_ON_ACCELERATOR = 4  # our attention takes rows one by one, and there each call of a kernel costs time


# Our loop on one of our engines; our loop on logits from `generate`; or `generate` with our logits processor.
Route = Literal["engine", "driven", "generate"]


def route_of(model: Any, jobs: list[Job], keywords: Keywords) -> Route:
    """Chooses the quickest way that gives what `generate` would, and can revise a value if there is one."""
    settings = _configured(model) | dict(keywords)
    unknown = {name for name, value in settings.items() if not _is_known(name, value)}
    needs_loop = any(job.request.is_guided or job.start for job in jobs) or any(map(keywords.get, ONLY_IN_LOOP))
    if not unknown and not any(job.media for job in jobs) and can_loop(model):
        # Free text gains little from drafts, so where rows share passes badly, a padded batch is quicker.
        is_worth_it = needs_loop or any(job.stream for job in jobs) or _suits_rows(model, len(jobs))
        return "engine" if is_worth_it else "generate"
    if _has_only_stateless_processors(jobs, keywords):
        unknown.discard("logits_processor")
    can_be_driven = unknown <= set(_COMPUTING) and not model.config.is_encoder_decoder
    return "driven" if needs_loop and can_be_driven else "generate"


def computing_keywords(keywords: Keywords) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in (*_COMPUTING, "logits_processor")}


def defaults_of(model: Any, vocabulary: Vocabulary, *, has_media: bool) -> ModelDefaults:
    configured = {name: value for name, value in _configured(model).items() if name in LOOP_KEYWORDS}
    keywords = {"top_k": _USUAL_TOP_K, **configured, "eos_token_id": eos_ids_of_model(model, vocabulary)}
    return ModelDefaults(context_length(model.config), keywords, policy_of_model(model, transcribes=has_media))


def eos_ids_of_model(model: Any, vocabulary: Vocabulary) -> list[int]:
    """Returns the checkpoint's own endings, and then its template's."""
    own = token_ids("eos_token_id", model.generation_config.eos_token_id)
    own = own or token_ids("eos_token_id", vocabulary.eos_id)
    return [*sorted(own), *(turn_ends(vocabulary) - own)]


def policy_of_model(model: Any, *, transcribes: bool) -> Policy:
    """Returns the checkpoint's penalties. It often spells out a neutral one, which is no request to switch ours off."""
    named = {name: getattr(model.generation_config, name, None) for name in NEUTRAL_IN_CONFIG}
    own = Policy(**{name: value for name, value in named.items() if value != NEUTRAL_IN_CONFIG[name]})
    return merge(Policy.preset("faithful"), own) if transcribes else own


def sampling_of_model(model: Any) -> dict[str, Any]:
    """Returns what the checkpoint says of sampling. Where it asks for that, transformers' defaults fill the gaps."""
    configured = _configured(model)
    own = {name: configured[name] for name in ("do_sample", *SAMPLING_KEYWORDS) if name in configured}
    if not own.get("do_sample"):
        return own
    return {"temperature": 1.0, "top_k": _USUAL_TOP_K, "top_p": 1.0, "min_p": 0.0, **own}


def _has_only_stateless_processors(jobs: list[Job], keywords: Keywords) -> bool:
    """Whether the caller's processors can follow a row that goes back, and may pass for part of the model.

    They may go by a row's number or its padding, and the model's own log-probabilities are those before them.
    """
    processors = keywords.get("logits_processor") or ()
    return len(jobs) == 1 and not keywords.get("logprobs") and all(map(is_stateless, processors))


def _suits_rows(model: Any, count: int) -> bool:
    if count == 1:
        return True
    return can_share_passes(model) and (input_device(model).type == "cpu" or count <= _ROWS_ON_ACCELERATOR)


def _configured(model: Any) -> dict[str, Any]:
    """Returns the checkpoint's settings that bear on decoding."""
    names = (name for name in vars(GenerationConfig()) if name not in _NO_MATTER_IN_CONFIG)
    values = {name: getattr(model.generation_config, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _is_known(name: str, value: Any) -> bool:
    if value is None or name in LOOP_KEYWORDS or name in _NO_MATTER:
        return True
    return isinstance(value, int | float | str) and value in _NEUTRAL.get(name, ())
