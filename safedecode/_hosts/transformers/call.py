"""One call of transformers' `generate`: what it asks for, and the processor made for it alone."""

import copy
import difflib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from safedecode._chat import Prompt, unpadded
from safedecode._errors import PolicyError, SafeDecodeError, SchemaError
from safedecode._hosts.transformers.processor import OTHER_TOKENIZER, Step
from safedecode._policy import NEUTRAL_PENALTIES, OPTIONS, Policy, merge, unknown_name
from safedecode._request import KEYWORDS, Request, token_ids
from safedecode._rows import Rows
from safedecode._rules import Rules
from safedecode._sequence import Sequence, Task
from safedecode._vocabulary import Vocabulary

# transformers' own penalties, which we take over, with the values that switch them off.
_TAKEN_OVER = {name: OPTIONS[name]["default"] for name in ("repetition_penalty", "no_repeat_ngram_size")}
# Some checkpoints also name penalties that only other engines read.
_NEUTRAL = _TAKEN_OVER | NEUTRAL_PENALTIES
_DEFAULT_BUDGET = 20
_MEDIA_INPUTS = ("pixel_values", "input_features", "input_values", "flattened_patches", "audio_values")
BYPASSED = "continuous batching ignores logits processors, so safedecode would be bypassed: use generate() unpaged"


class Call:
    """`keywords` are transformers' and ours together; `run` passes on only transformers'."""

    def __init__(
        self,
        model: Any,
        generate: Callable[..., Any],
        vocabulary: Vocabulary,
        defaults: Request,
        keywords: dict[str, Any],
    ) -> None:
        self._model = model
        self._generate = generate
        self.vocabulary = vocabulary
        self._keywords = {name: value for name, value in keywords.items() if name not in KEYWORDS}
        self._check_keywords()
        ours = {name: value for name, value in keywords.items() if name in KEYWORDS}
        request = defaults.updated(self._penalties_of_passed_config()).updated(ours)
        self._rules = Rules.of(merge(*self._policies_of_model(), request.policy), vocabulary)
        self._request = request
        self.is_guided = request.is_guided
        self._prompts = self._read_prompts()
        if request.is_per_row and len(request.schemas) != len(self._prompts):
            raise SchemaError(
                f"schemas= has {len(request.schemas)} entries, but the batch has {len(self._prompts)} rows"
            )
        self.step = Step(list(self._groups()))

    def setting(self, name: str) -> Any:
        """A generation setting, from the keywords, else the passed config, else the model's."""
        configs = (self._keywords.get("generation_config"), self._model.generation_config)
        values = (self._keywords.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    def run(self) -> Any:
        keywords = dict(self._keywords)
        keywords["logits_processor"] = LogitsProcessorList([*(keywords.get("logits_processor") or ()), self.step])
        switches = {name: off for name, off in _TAKEN_OVER.items() if self.setting(name) not in (None, off)}
        if switches and keywords.get("generation_config") is not None:
            keywords["generation_config"] = copy.deepcopy(keywords["generation_config"])
            vars(keywords["generation_config"]).update(switches)
        else:
            keywords |= switches
        try:
            output = self._generate(**keywords)
        except ValueError as error:
            if "`model_kwargs` are not used" in str(error):
                raise PolicyError(f"unknown option: {error}") from None
            raise
        if not self.step.groups[0].prompts:
            raise SafeDecodeError("this way of decoding never called its logits processors, so safedecode was bypassed")
        return output

    def replies(self, output: Any) -> Iterator[tuple[Sequence, list[int]]]:
        """For each returned row, its sequence before the first token, and the tokens that followed."""
        rows = (output if isinstance(output, torch.Tensor) else output["sequences"]).tolist()
        groups = self.step.groups
        for at, row in enumerate(rows):
            yield groups[at * len(groups) // len(rows)].split(row)

    def _check_keywords(self) -> None:
        known = vars(GenerationConfig())
        for name in self._keywords:
            if name not in known and difflib.get_close_matches(name, KEYWORDS, n=1, cutoff=0.8):
                raise unknown_name("option", name, KEYWORDS)
        if self.setting("cache_implementation") == "paged":
            raise SafeDecodeError(BYPASSED)
        if self._keywords.get("assistant_tokenizer") is not None:
            raise SafeDecodeError(OTHER_TOKENIZER)
        if any(isinstance(processor, Step) for processor in self._keywords.get("logits_processor") or ()):
            raise SafeDecodeError("a SafeLogitsProcessor on a wrapped model would penalise twice: use one or the other")

    def _policies_of_model(self) -> Iterator[Policy]:
        has_media = any(name.startswith(_MEDIA_INPUTS) and value is not None for name, value in self._keywords.items())
        if has_media or self._model.config.is_encoder_decoder:
            yield Policy.preset("faithful")
        yield Policy(**{name: self._checkpoint_value(name) for name in _NEUTRAL})

    def _checkpoint_value(self, name: str) -> Any:
        """Checkpoints often spell out the neutral value, which is no request to switch our default off."""
        value = getattr(self._model.generation_config, name, None)
        return None if value == _NEUTRAL[name] else value

    def _penalties_of_passed_config(self) -> dict[str, Any]:
        """Pipelines pass a copy of the model's own config, so only what differs from that is the caller's word."""
        passed = vars(self._keywords.get("generation_config") or GenerationConfig())
        own = {name: getattr(self._model.generation_config, name, None) or _TAKEN_OVER.get(name) for name in _NEUTRAL}
        return {
            name: value for name, value in passed.items() if name in KEYWORDS and value not in (None, own.get(name))
        }

    @functools.cached_property
    def _ids(self) -> torch.Tensor | None:
        candidates = (self._keywords.get("inputs"), self._keywords.get("input_ids"))
        return next((ids for ids in candidates if torch.is_tensor(ids) and not ids.is_floating_point()), None)

    def _read_prompts(self) -> list[list[int]]:
        """The tokens of each input row, less its pads; none where the input is embeddings or media."""
        if self._ids is None:
            inputs = (value for value in self._keywords.values() if torch.is_tensor(value) and value.ndim > 1)
            return [[]] * len(next(inputs, [None]))
        mask = self._keywords.get("attention_mask")
        if mask is None or mask.ndim != 2:
            return [unpadded(row, self._pad_id) for row in self._ids.tolist()]
        # With a cache, the mask also covers the tokens that are no longer passed.
        kept = mask[:, mask.shape[1] - self._ids.shape[1] :].tolist()
        return [list(itertools.compress(*pair)) for pair in zip(self._ids.tolist(), kept, strict=True)]

    @property
    def _pad_id(self) -> int | None:
        pads = token_ids("pad_token_id", self.setting("pad_token_id")) if self.setting("pad_token_id") != -1 else ()
        return min(pads, default=self.vocabulary.pad_id)

    def _groups(self) -> Iterator[Rows]:
        """One group for each input row, since its prompt or schema may not show in the ids that a step sees."""
        if self._ids is None and not self._request.is_per_row:
            yield Rows(functools.partial(self._start, 0), None)  # Whisper drops rows as their audio runs out
        else:
            yield from (Rows(functools.partial(self._start, row), None) for row in range(len(self._prompts)))

    def _start(self, row: int, seen: list[int]) -> Sequence:
        is_encoder_decoder = self._model.config.is_encoder_decoder
        prompt = Prompt(self.vocabulary, self._prompts[row], seen if is_encoder_decoder else None)
        length = len(seen)
        if not is_encoder_decoder and (embeddings := self._keywords.get("inputs_embeds")) is not None:
            length = embeddings.shape[1]
        eos = self.setting("eos_token_id")
        ending = Task(
            eos_ids=token_ids("eos_token_id", eos),
            pad_id=self._pad_id,
            budget=self._budget(length),
            min_tokens=self.setting("min_new_tokens") or max((self.setting("min_length") or 0) - length, 0),
        )
        return Sequence(self._rules, prompt, self._request.tasks(ending)[row if self._request.is_per_row else 0])

    def _budget(self, prompt_length: int) -> int:
        budget = self.setting("max_new_tokens")
        if budget is None:
            most = self.setting("max_length")
            budget = _DEFAULT_BUDGET if most is None else most - prompt_length
        return int(budget)
