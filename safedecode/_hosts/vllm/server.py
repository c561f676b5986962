"""What all the requests of one engine share: the model, the operator's policy, and the tokenizer's tables."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._chat import Prompt
from safedecode._core import Request, Rules, Sequence, Task, build_tables, limits
from safedecode._loops import Spared
from safedecode._policy import NEUTRAL_PENALTIES, Policy, checks, merge
from safedecode._policy.checks import Entry
from safedecode._policy.policy import PRESETS
from safedecode._vocabulary import Vocabulary
from . import admission
from .schemas import closable_schema, constraint_of, followed_schema, is_amid_free_text

SUPPORTED_RELEASES = ("0.35", "0.36")
POLICY_SETTING = "safedecode_policy"
_MEDIA_TOKENS = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]

# Under "vllm", so that the server's own handlers and log level apply.
logger = logging.getLogger("vllm.safedecode")


def check_version(version: str) -> None:
    if not any(re.match(rf"{re.escape(release)}(?!\d)", version) for release in SUPPORTED_RELEASES):
        needed = " or ".join(f"{release}.x" for release in SUPPORTED_RELEASES)
        raise SafeDecodeError(
            f"safedecode's plug-in needs vLLM {needed}, but {version} is installed, and the interface "
            "for logits processors changes between releases: install the vllm extra"
        )


class _LongPrompt(Prompt):
    """Counting is done token by token in Python, so of a long prompt only the end counts."""

    def turn_tokens(self) -> Iterator[tuple[bool, list[int], list[int]]]:
        turns = []
        tokens_left = limits.COUNTED_PROMPT_TOKENS
        for own, header, tokens in reversed(list(super().turn_tokens())):
            if tokens_left > 0:
                turns.append((own, header if len(tokens) < tokens_left else [], tokens[-tokens_left:]))
            tokens_left -= len(header) + len(tokens)
        return reversed(turns)


class Server:
    def __init__(self, vllm_config: Any, tokenizer: Any) -> None:
        if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
            raise SafeDecodeError("vLLM's Rust front end would not let safedecode check requests: use the Python one")
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise SafeDecodeError(
                f"safedecode needs a transformers tokenizer, got {type(tokenizer).__name__}: start vLLM with "
                "--tokenizer-mode hf and without --skip-tokenizer-init"
            )
        model = vllm_config.model_config
        self.vocabulary = Vocabulary.of(tokenizer)
        self.writes_log = _is_first_to_sample(getattr(vllm_config, "parallel_config", None))
        self._policy = _operator_policy(vllm_config.additional_config)
        self._max_length: int = model.max_model_len
        self._checkpoint_defaults: dict[str, Any] = model.get_diff_sampling_param()
        self._is_encoder_decoder: bool = model.is_encoder_decoder
        self._media_tokens = {getattr(model.hf_config, name, None) for name in _MEDIA_TOKENS} - {None}
        build_tables(Rules.of(self._policy, self.vocabulary))  # a bad entry stops the start-up, not a request

    @staticmethod
    def settings(params: Any) -> tuple[object, ...]:
        """All that `start` reads of a request. A seed is no part of it."""
        ending = (params.max_tokens, params.min_tokens, params.eos_token_id, params.stop_token_ids)
        return (params.extra_args, admission.native_penalties(params), params.structured_outputs, *ending)

    def start(self, params: Any, tokens: list[int]) -> Sequence:
        """The state of a request's reply before its first token."""
        vocabulary = self.vocabulary
        request = self._request(params, tokens)
        rules = self._rules(request.policy)
        prompt = _LongPrompt(vocabulary, [], tokens) if self._is_encoder_decoder else _LongPrompt(vocabulary, tokens)
        ending = Task(
            eos_ids=frozenset({params.eos_token_id, *(params.stop_token_ids or ())} - {None}),
            pad_id=vocabulary.pad_id,
            budget=min(params.max_tokens or self._max_length, self._max_length - len(tokens)),
            min_tokens=params.min_tokens,
            masks=False,
            guard_spares=_spared(params),
        )
        (task,) = request.tasks(ending)
        try:
            return Sequence(rules, prompt, _with_schema(task, params.structured_outputs))
        except Exception as error:  # vLLM has accepted the schema, and enforces it all the same
            logger.warning("safedecode: a request goes without the schema role and closing: %.300a", error)
            return Sequence(rules, prompt, task)

    def _rules(self, policy: Policy) -> Rules:
        """The front end could not try the entries. One that matches no token could change nothing, and is left out."""
        try:
            return Rules.of(policy, self.vocabulary)
        except PolicyError as error:
            logger.warning("safedecode: a request goes without the entries that match no token: %.300a", error)
            return Rules.of(admission.keeping_entries(policy, self._can_match), self.vocabulary)

    def _can_match(self, entry: Entry) -> bool:
        if isinstance(entry, int):
            return entry < len(self.vocabulary)
        return not isinstance(entry, str) or bool(self.vocabulary.spell(entry))

    def _request(self, params: Any, tokens: list[int]) -> Request:
        # vLLM fills a request with the checkpoint's penalties, which must not outrank the operator's.
        penalties = admission.taken_penalties(params)
        filled = {name: value for name, value in penalties.items() if value == self._checkpoint_defaults.get(name)}
        request = admission.read_request(params, {name: penalties[name] for name in penalties.keys() - filled})
        has_source = self._is_encoder_decoder or not self._media_tokens.isdisjoint(tokens)
        policy = merge("faithful" if has_source else None, Policy(**filled), self._policy, request.policy)
        if admission.native_penalties(params):  # it did not come through the front end, and vLLM applies these
            policy = merge(policy, Policy(**NEUTRAL_PENALTIES))
        return replace(request, policy=policy)


def _spared(params: Any) -> Spared:
    """What the guard leaves to run to `length`, since a client would take its `stop` for the model's own."""
    if admission.closes_loops_in_data(params):
        return "nothing"
    outputs = params.structured_outputs
    is_free_text = outputs is None or is_amid_free_text(outputs)
    return "data" if is_free_text else "answer"


def _with_schema(task: Task, outputs: Any) -> Task:
    if task.on_budget == "close":
        return replace(task, schema=closable_schema(outputs))
    constraint = constraint_of(outputs)
    if not constraint.is_embedded:
        return replace(task, schema=followed_schema(constraint))
    # With `answer_tokens`, the guide would open a block of its own, which the grammar has no place for.
    return task if task.answer_tokens else replace(task, schema=followed_schema(constraint), schema_scope="block")


def _is_first_to_sample(ranks: Any) -> bool:
    """Under tensor parallelism every rank follows every reply, unless they share the batch out."""
    return ranks is None or bool(ranks.enable_batch_sharded_sampling) or ranks.rank % ranks.tensor_parallel_size == 0


def _operator_policy(settings: object) -> Policy:
    settings = settings if isinstance(settings, dict) else {}
    for name in settings:
        if str(name).startswith(admission.SWITCH) and name != POLICY_SETTING:
            raise checks.unknown_name("setting", name, [POLICY_SETTING])
    source = settings.get(POLICY_SETTING)
    if source is None:
        return Policy()
    if not isinstance(source, str | os.PathLike):
        raise PolicyError(f"{POLICY_SETTING} must be the path of a policy file or the name of a preset, got {source!r}")
    return Policy.preset(source) if isinstance(source, str) and source in PRESETS else Policy.load(source)
