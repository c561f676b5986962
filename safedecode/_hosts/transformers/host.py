"""transformers as a `Host`: jobs go to the decoding loop, or else become a call of the model's own `generate`."""

import warnings
from collections.abc import Callable
from typing import Any

from safedecode._base import PolicyError
from safedecode._core import DecodeOptions, Job, Keywords, Reply, Request, RunOptions
from safedecode._core.decode_options import ONLY_IN_LOOP
from safedecode._core.host import check_prompt_length
from safedecode._core.limits import WORK_EARNED_PER_ROW
from safedecode._hosts.decoding.settings import read_settings, seed_of_row
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS
from safedecode._schema import WorkLimit
from safedecode._vocabulary import Vocabulary, text_tokenizer
from .architectures import context_length
from .call import Call
from .driven import Driver
from .inputs import batched, pad_of, stackable
from .rewinding import run_rewinding, run_scripts
from .routing import Route, computing_keywords, defaults_of, eos_ids_of_model, route_of, sampling_of_model
from .schedulers import keeps_cache, scheduler_for
from .settings import DRAFTING, GenerationSettings
from .wrap import SafeGenerate

_UNRETURNED = ("output_scores", "output_logits", "output_attentions", "output_hidden_states", "return_dict_in_generate")
_BEAM_SEARCH = {"length_penalty": 1, "early_stopping": False}  # with the values at which they change nothing


class TransformersHost:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        # Not through `wrap`, whose copy of the model would lose the static cache and what was compiled for it.
        self._safe = SafeGenerate.of(model, tokenizer)
        self._model = model
        self.tokenizer = tokenizer

    @property
    def context_length(self) -> int | None:
        return context_length(self._model.config)

    @property
    def own_sampling(self) -> dict[str, Any]:
        return sampling_of_model(self._model)

    def eos_ids(self, options: DecodeOptions) -> frozenset[int]:
        keywords = options.engine_keywords
        if _names_endings(keywords):
            return GenerationSettings(self._model, keywords, None).eos_ids
        return frozenset(eos_ids_of_model(self._model, Vocabulary.of(self.tokenizer)))

    def request(self, options: DecodeOptions) -> Request:
        return self._safe.request_of(options.engine_keywords)

    def shares_passes(self, jobs: list[Job], options: DecodeOptions) -> bool:
        return self._route(jobs, options.keywords) == "engine" and keeps_cache(self._model)

    def decode(self, jobs: list[Job], options: DecodeOptions, after_token: Callable[[], None] | None) -> list[Reply]:
        model = self._model
        model_samples = bool(GenerationSettings(model, options.keywords, None)["do_sample"])
        settled = options.settled(model_samples=model_samples).keywords
        route = self._route(jobs, settled)
        if route == "generate":
            self._check_for_generate(jobs, settled)
            settled.pop("drafts", None)
            return self._generate(jobs, settled, after_token)
        vocabulary = Vocabulary.of(self.tokenizer)
        defaults = defaults_of(model, vocabulary, has_media=any(job.media for job in jobs))
        settings = read_settings(settled, defaults)
        if route == "engine":
            return scheduler_for(model).decode(jobs, vocabulary, settings, after_token)
        driver = Driver(model, self._safe.plain, vocabulary, computing_keywords(settled))
        return driver.decode(jobs, settings, after_token)

    def _route(self, jobs: list[Job], keywords: Keywords) -> Route:
        return "generate" if self._safe.own_generate else route_of(self._model, jobs, keywords)

    def _check_for_generate(self, jobs: list[Job], keywords: Keywords) -> None:
        for name in ONLY_IN_LOOP:
            if name in keywords:
                raise PolicyError(f"{name} cannot be honoured with this model and these options")
        context_length = None if self._model.config.is_encoder_decoder else self.context_length
        for job in jobs:
            check_prompt_length(len(job.tokens), context_length)
        asked = ["drafts"] if keywords.get("drafts") else []
        for options in (job.request.options for job in jobs if job.script is None):
            names = ["retry_overruled"] if options.get("source") else ["retry_overruled", "locale", "today"]
            asked += filter(options.get, names)
        if asked:
            warnings.warn(f"{asked[0]} has no effect with this model and these options", stacklevel=2)

    def _generate(self, jobs: list[Job], keywords: Keywords, after_token: Callable[[], None] | None) -> list[Reply]:
        """Answers with the model's own `generate`, in as few calls as the jobs allow."""
        if len(groups := stackable(jobs)) > 1:
            replies: dict[int, Reply] = {}
            for rows in groups:
                seeded = {**keywords, "seed": seed_of_row(RunOptions.of(keywords).seed, rows[0])}
                decoded = self._generate([jobs[at] for at in rows], seeded, after_token)
                replies.update(zip(rows, decoded, strict=True))
            return [replies[at] for at in range(len(jobs))]
        return self._generate_stacked(jobs, keywords, after_token)

    def _generate_stacked(
        self, jobs: list[Job], keywords: Keywords, after_token: Callable[[], None] | None
    ) -> list[Reply]:
        if jobs[0].script is not None:
            has_beams = GenerationSettings(self._model, keywords, None).has_beams
            return run_scripts(self._call(jobs, _one_by_one(keywords), after_token), jobs, normalises=has_beams)
        call = self._call(jobs, keywords, after_token)
        if jobs[0].stream and keywords.get("streamer") is not None:
            raise PolicyError("streamer would have no effect in a stream")
        if jobs[0].stream and call.settings.has_beams:
            raise PolicyError("beams have no reply until they end, so a stream needs num_beams=1")
        call.stream = jobs[0].stream
        call.observer = None if call.settings.branches else jobs[0].observer
        with WorkLimit(jobs[0].step_work + WORK_EARNED_PER_ROW * call.settings.budget(len(jobs[0].tokens))):
            replies = run_rewinding(call).replies
        if call.options.logprobs and call.settings.branches:
            # Which beam or draft wins is known only at the end, so its tokens are scored by writing them once more.
            pairs = zip(jobs, replies, strict=True)
            scripts = [Job(job.tokens, job.request, job.media, script=reply.tokens) for job, reply in pairs]
            scored = self._generate(scripts, keywords, after_token)
            return [reply._replace(logprobs=again.logprobs) for reply, again in zip(replies, scored, strict=True)]
        return replies

    def _call(self, jobs: list[Job], keywords: Keywords, after_token: Callable[[], None] | None) -> Call:
        model = self._model
        vocabulary = Vocabulary.of(self.tokenizer)
        theirs = _less_idle_keywords(GenerationSettings(model, keywords, None))
        pad = pad_of(vocabulary)
        unset = GenerationSettings(model, {"generation_config": theirs.get("generation_config")}, None)
        if unset["pad_token_id"] is None:
            theirs.setdefault("pad_token_id", pad)
        endings = eos_ids_of_model(model, vocabulary)
        if not _names_endings(theirs) and unset.eos_ids != set(endings):
            theirs["eos_token_id"] = endings
        # A checkpoint's `max_length` is mostly its context or transformers' old default, so only the caller's counts.
        has_length = theirs.get("max_length") or getattr(theirs.get("generation_config"), "max_length", None)
        if unset["max_new_tokens"] is None and not has_length:
            theirs.setdefault("max_new_tokens", _default_budget(model, max(len(job.tokens) for job in jobs)))
        if theirs.get("stop_strings") or unset["stop_strings"] or theirs.get("token_healing"):
            theirs.setdefault("tokenizer", text_tokenizer(self.tokenizer))
        call = self._safe.call({**batched(model, jobs, pad), **theirs}, [job.request for job in jobs], has_result=True)
        call.after_token = after_token
        return call


def _names_endings(keywords: Keywords) -> bool:
    """Whether the caller has said which tokens end a reply."""
    in_config = getattr(keywords.get("generation_config"), "eos_token_id", None)
    return keywords.get("eos_token_id") is not None or in_config is not None


def _one_by_one(keywords: Keywords) -> dict[str, Any]:
    """Keywords under which `generate` can be made to write given tokens."""
    endings = ("streamer", "stop_strings", "stopping_criteria", "max_time")
    kept = {name: value for name, value in keywords.items() if name not in (*DRAFTING, *_BEAM_SEARCH, *endings)}
    return kept | {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "prompt_lookup_num_tokens": None}


def _default_budget(model: Any, prompt_length: int) -> int:
    positions = None if model.config.is_encoder_decoder else getattr(model.config, "max_position_embeddings", None)
    tokens_left = (positions or 0) - prompt_length
    return int(min(tokens_left, DEFAULT_MAX_NEW_TOKENS)) if tokens_left > 0 else DEFAULT_MAX_NEW_TOKENS


def _less_idle_keywords(settings: GenerationSettings) -> dict[str, Any]:
    """Warns of those that would have no effect."""
    given = {name: value for name, value in settings.keywords.items() if value is not None}
    if (settings["num_return_sequences"] or 1) > 1:
        raise PolicyError("num_return_sequences must be 1, for one result a prompt: repeat the prompt instead")
    cure = "since a Result does not hold it: pass logprobs=True, or call wrap(model, tokenizer).generate"
    idle = {name: cure for name in _UNRETURNED if given.get(name)}
    # Whoever writes `num_beams=1` beside them knows that they rest.
    if not settings.has_beams and "num_beams" not in given:
        for name, neutral in _BEAM_SEARCH.items():
            if given.get(name, neutral) != neutral:
                idle[name] = "without num_beams above 1"
    for name, cure in idle.items():
        warnings.warn(f"{name} has no effect {cure}", stacklevel=2)
    return {name: value for name, value in settings.keywords.items() if name not in idle}
