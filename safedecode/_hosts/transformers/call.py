"""One call of transformers' `generate`: what it asks of each row, and the processors made for it alone."""

import contextlib
import copy
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from safedecode._base import SafeDecodeError
from safedecode._chat import Prompt, unpadded
from safedecode._core import Keywords, Observer, Reply, Rows, Rules, Sequence, Stream, Task
from safedecode._core.request import KEYWORDS, RUN_OPTIONS, Request, RunOptions
from safedecode._policy import merge
from safedecode._policy.checks import unknown_name
from safedecode._vocabulary import Vocabulary
from .hooks import AfterToken, CallerStops, LogprobRecorder, SeededSampling, VerifiedLength
from .processor import OTHER_TOKENIZER, Step
from .routing import NEUTRAL_IN_CONFIG, TAKEN_OVER, policy_of_model
from .settings import GenerationSettings

_TOKENIZER_KEYWORDS = ("tokenizer", "assistant_tokenizer")  # which `generate` takes without naming them
_LIMITS = (transformers.MaxLengthCriteria, transformers.MaxTimeCriteria, transformers.EosTokenCriteria)
BYPASSED = "continuous batching ignores logits processors, so safedecode would be bypassed: use generate() unpaged"
StopRows = Callable[[torch.Tensor], list[bool]]  # given the ids so far, whether each row is to stop


@dataclass
class Pass:
    """One run of transformers' `generate`. Its output is read only if need be: some models return more than ids."""

    output: Any
    read_replies: Callable[[list[list[int]]], Iterable[Reply]]
    pushed_rows: set[int]

    @functools.cached_property
    def replies(self) -> list[Reply]:
        """One for each returned row."""
        return list(self.read_replies(self.ids.tolist()))

    @property
    def ids(self) -> torch.Tensor:
        ids: torch.Tensor = self.output if isinstance(self.output, torch.Tensor) else self.output["sequences"]
        return ids


class Call:
    """`keywords` are transformers' own. `requests` has one for each input row, or one for all."""

    def __init__(
        self,
        model: Any,
        generate: Callable[..., Any],
        vocabulary: Vocabulary,
        keywords: Keywords,
        requests: list[Request],
        options: RunOptions,
    ) -> None:
        self.model = model
        self._generate = generate
        self.vocabulary = vocabulary
        self.options = options
        self.settings = GenerationSettings(model, keywords, vocabulary.pad_id)
        self._refuse_bypasses()
        self._prompts = self.settings.prompts()
        # Whisper drops rows as their audio runs out, so rows with no tokens to tell them apart share one request.
        is_one = len(requests) == 1 and (self.settings.ids_keyword or requests[0].is_per_row)
        self.requests = requests[0].for_rows(len(self._prompts)) if is_one else requests
        of_model = policy_of_model(model, transcribes=self.settings.has_media or self.settings.is_encoder_decoder)
        self.rules = [Rules.of(merge(of_model, request.policy), vocabulary) for request in self.requests]
        self.guards = True
        self.rewinds = False  # whether a row that loops will be rewound
        self.after_token: Callable[[], None] | None = None
        self.stream: Stream | None = None
        self.observer: Observer | None = None
        self._sampling = None if options.seed is None else SeededSampling(options.seed)
        self._verified: VerifiedLength | None = None
        self._began = time.monotonic()

    def step(self) -> Step:
        """One group for each input row, since its prompt or schema may not show in the ids that a step sees."""
        starts = (functools.partial(self._start, row) for row in range(len(self.requests)))
        return Step([Rows(start, are_beams=self.settings.has_beams) for start in starts], self.observer)

    def run(
        self, step: Step, changes: Keywords | None = None, processors: Iterable[Any] = (), stops: StopRows | None = None
    ) -> Pass:
        """Generate, with `changes` to the caller's keywords, more processors, and a say in which rows stop."""
        keywords = self._with_settings({**self._switches(), **(changes or {})})
        settings = GenerationSettings(self.model, keywords, self.vocabulary.pad_id)
        recorder = None
        caller_stops = CallerStops()
        processors = [*(keywords.get("logits_processor") or ()), step, *processors]
        if self.options.logprobs and not settings.branches:
            has_guidance = settings["guidance_scale"] not in (None, 1)
            recorder = LogprobRecorder(self.options.top_logprobs, has_guidance=has_guidance)
            processors.insert(0, recorder.read_scores)
        processors += [self._sampling.begin] if self._sampling else []
        keywords["logits_processor"] = transformers.LogitsProcessorList(processors)
        criteria = self._watched_criteria(caller_stops)
        if self.stream and settings.branches:
            keywords["streamer"] = self._verified = VerifiedLength()
        if stops or recorder or self._sampling or self.options.stop or self.stream or self.after_token:
            criteria.insert(0, AfterToken(functools.partial(self._after_token, step, recorder, stops)))
        if criteria:
            keywords["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        with recorder.attached(self.model) if recorder else contextlib.nullcontext():
            output = self._generate_once(keywords)
        if not step.groups[0].prompts:
            raise SafeDecodeError("this way of decoding never called its logits processors, so safedecode was bypassed")
        step.record_overrides()
        is_late = self.seconds_left is not None and self.seconds_left <= 0
        read_replies = functools.partial(self._replies, step, recorder, caller_stops, is_late)
        return Pass(output, read_replies, step.pushed_rows)

    @property
    def seconds_left(self) -> float | None:
        for criterion in self.settings["stopping_criteria"] or ():
            if isinstance(criterion, transformers.MaxTimeCriteria):
                return float(criterion.initial_timestamp + criterion.max_time - time.time())
        most = self.settings["max_time"]
        return None if most is None else float(self._began + most - time.monotonic())

    def _generate_once(self, keywords: dict[str, Any]) -> Any:
        try:
            return self._generate(**keywords)
        except ValueError:
            # Only the model knows what it takes, so a keyword is unknown once the model has refused it too.
            self._refuse_unknown(keywords)
            raise
        finally:
            if self._sampling:
                self._sampling.end()

    def _refuse_unknown(self, keywords: Keywords) -> None:
        """Raises for the first keyword that is neither a setting of `generate` nor an input of the model."""
        known = [*KEYWORDS, *RUN_OPTIONS, *vars(transformers.GenerationConfig())]
        own = inspect.signature(transformers.GenerationMixin.generate).parameters
        overriding = inspect.signature(self._generate).parameters
        for name in keywords:
            if name in (*known, *own, *overriding, *_TOKENIZER_KEYWORDS):
                continue
            try:
                self.model._validate_model_kwargs({name: keywords[name]})
            except ValueError:
                raise unknown_name("option", name, known) from None

    def _watched_criteria(self, stops: CallerStops) -> list[Any]:
        """transformers knows its limits and EOS by their types, so those stay as they are."""
        given = [*(self.settings["stopping_criteria"] or ())]
        texts = self.settings["stop_strings"]
        if texts and (tokenizer := self.settings.keywords.get("tokenizer")):
            given.append(transformers.StopStringCriteria(tokenizer, texts))  # a twin of the one that it makes itself
        return [each if isinstance(each, _LIMITS) else stops.watching(each) for each in given]

    def _after_token(
        self, step: Step, recorder: LogprobRecorder | None, stops: StopRows | None, input_ids: torch.Tensor
    ) -> list[bool] | None:
        if self._sampling:
            self._sampling.end()
        if self._verified and (input_ids.shape[1] > self._verified.length or not step.sequences):
            return None
        if recorder:
            recorder.record(input_ids)
        ended = [False] * len(input_ids)
        if step.sequences and (self.options.stop or self.stream):  # else the next step is soon enough to read the ids
            ended = [sequence.is_over for sequence in step.follow(input_ids)]
        if self.stream:
            step.feed(self.stream)
        stopped = [any(pair) for pair in zip(ended, stops(input_ids), strict=True)] if stops else ended
        if self.stream and stopped == ended:  # else it is about to be rewound
            self.stream.show(step.sequences[0].settled_length)
        if self.after_token:
            self.after_token()
        return stopped

    def _replies(
        self,
        step: Step,
        recorder: LogprobRecorder | None,
        stops: CallerStops,
        is_late: bool,
        rows: list[list[int]],
    ) -> Iterator[Reply]:
        recorded = recorder.rows() if recorder else [None] * len(rows)
        for at, (row, logprobs) in enumerate(zip(rows, recorded, strict=True)):
            length = stops.length(row)
            reply = step.groups[at * len(step.groups) // len(rows)].reply(row[:length])
            is_full = len(reply.ids) + reply.start.length >= (reply.start.task.budget or 0)
            is_forced = is_full and self.settings["forced_eos_token_id"] is not None
            if is_forced or (reply.eos is None and (is_full or (is_late and length is None))):
                reply = reply._replace(ending="limit")
            prompt = self._prompts[at * len(self._prompts) // len(rows)]
            logprobs = logprobs and logprobs[: len(reply.tokens)]
            yield reply._replace(prompt_tokens=len(prompt), logprobs=logprobs)

    def _switches(self) -> dict[str, Any]:
        return {name: off for name, off in TAKEN_OVER.items() if self.settings[name] not in (None, off)}

    def _with_settings(self, changes: Keywords) -> dict[str, Any]:
        """transformers wants its settings in a passed config or in keywords, but not in both."""
        keywords = dict(self.settings.keywords)
        config = keywords.get("generation_config")
        if config is not None and changes:
            config = keywords["generation_config"] = copy.deepcopy(config)
        for name, value in changes.items():
            is_setting = hasattr(config, name) and name not in keywords and value is not None
            (vars(config) if is_setting else keywords)[name] = value
        return keywords

    def _refuse_bypasses(self) -> None:
        settings = self.settings
        if settings["cache_implementation"] == "paged":
            raise SafeDecodeError(BYPASSED)
        if settings["assistant_tokenizer"] is not None:
            raise SafeDecodeError(OTHER_TOKENIZER)
        if any(isinstance(processor, Step) for processor in settings["logits_processor"] or ()):
            raise SafeDecodeError("a SafeLogitsProcessor on a wrapped model would penalise twice: use one or the other")

    def _start(self, row: int, seen: list[int]) -> Sequence:
        settings = self.settings
        if settings.is_encoder_decoder:
            prompt = Prompt(self.vocabulary, self._prompts[row], seen)
        else:  # healing writes the prompt anew
            tokens = unpadded(seen, settings.pad_id) if settings["token_healing"] else self._prompts[row]
            prompt = Prompt(self.vocabulary, tokens)
        ending = Task(
            eos_ids=settings.eos_ids,
            pad_id=settings.pad_id,
            budget=settings.budget(len(seen)),
            min_tokens=settings.min_tokens(len(seen)),
            stop=self.options.stop,
            rewinds=self.rewinds and self.rules[row].rewinds and not self.stream,
        )
        start = Sequence(self.rules[row], prompt, self.requests[row].tasks(ending)[0])
        start.guard = start.guard if self.guards else None
        if self.stream:
            self.stream.begin(start)
        return start


def options_of_config(config: Any, model: Any) -> dict[str, Any]:
    """Ours, in a passed config. Pipelines pass a copy of the model's own, so only what differs is the caller's word."""
    own = {name: getattr(model.generation_config, name, None) or TAKEN_OVER.get(name) for name in NEUTRAL_IN_CONFIG}
    passed = vars(config) if config is not None else {}
    return {name: value for name, value in passed.items() if name in KEYWORDS and value not in (None, own.get(name))}
