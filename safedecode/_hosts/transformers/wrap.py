"""`wrap`: the same model, with a `generate` of its own."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar, Unpack

import torch
from transformers import GenerationMixin

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._core import PolicySource, Rules, WrapKeywords, warn_of_document, warn_of_loop
from safedecode._core.request import KEYWORDS, Request, RunOptions, request_of
from safedecode._vocabulary import Vocabulary
from .call import BYPASSED, Call, options_of_config
from .processor import Step
from .rewinding import run_rewinding
from .settings import GenerationSettings

ModelT = TypeVar("ModelT")
_BYPASSING_METHODS = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")


def wrap(model: ModelT, tokenizer: Any, policy: PolicySource = None, **options: Unpack[WrapKeywords]) -> ModelT:
    """Returns a transformers model whose `generate` applies safedecode's penalties, loop guard, schemas and tools.

    The new model has the same class as `model` and shares its weights, so it goes wherever `model` does, such as into a
    pipeline. `model` and `tokenizer` are not changed.

        safe = safedecode.wrap(model, tokenizer, repetition_penalty=1.2)
        ids = safe.generate(**inputs, max_new_tokens=100, schema=Invoice)

    `policy` is a `Policy`, the name of a preset, or the `Path` of a policy file. The other options are those that
    `safedecode.generate` has for repetition, structured output and tools. They are defaults for each call of the new
    `generate`, which takes the same keywords, `seed` and `stop` beside transformers' own. It is given token ids, so
    it refuses `schema_in_prompt`, `retry_overruled`, `locale`, `today` and `source`.

    Only token ids come back, so a reply with changes is reported by a `SchemaWarning`, a `BudgetWarning` or a
    `LoopWarning`. Raises `PolicyError` for a bad option, and `SafeDecodeError` for a GGUF model.
    """
    earlier = SafeGenerate.of(model, tokenizer)
    defaults = earlier.defaults.updated({"policy": policy, **options})
    Rules.of(defaults.policy, Vocabulary.of(tokenizer))  # an entry that matches no token is refused now
    wrapped = _shallow_copy(model)
    vars(wrapped)["generate"] = SafeGenerate(wrapped, tokenizer, defaults, earlier.own_generate)
    vars(wrapped).update((name, _refuse_batching) for name in _BYPASSING_METHODS if hasattr(model, name))
    for name, method in vars(model).items():
        # accelerate binds `to` and its like to the model that it dispatches, which they would return.
        if inspect.isfunction(method) and hasattr(torch.nn.Module, name):
            vars(wrapped)[name] = functools.partial(_returning_twin, method, model, wrapped)
        elif isinstance(method, functools.partial) and method.func is _returning_twin:
            vars(wrapped)[name] = functools.partial(_returning_twin, *method.args[:2], wrapped)
    return wrapped


class SafeGenerate:
    """Takes and returns what transformers' `generate` does, and also takes safedecode's options."""

    def __init__(self, model: Any, tokenizer: Any, defaults: Request, own_generate: Callable[..., Any] | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.defaults = defaults
        self.own_generate = own_generate  # set on the instance before us, as a checkpoint's custom one is

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> Self:
        """For the model itself, with its defaults if it has been wrapped."""
        generate = getattr(model, "generate", None)
        if hasattr(type(model), "safedecode_host"):
            raise SafeDecodeError("wrap is for transformers models: pass a GGUF to safedecode.generate or stream")
        if not callable(generate):
            raise SafeDecodeError(f"expected a transformers model that can generate, got {type(model).__name__}")
        if isinstance(generate, SafeGenerate):
            return cls(model, tokenizer, generate.defaults, generate.own_generate)
        return cls(model, tokenizer, request_of({}), vars(model).get("generate"))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(type(processor) is Step for processor in keywords.get("logits_processor") or ()):
            return self.plain(*arguments, **keywords)  # an outer wrapper, around an adapter say, has taken over
        named = dict(zip(self._positional_names(), arguments, strict=False)) if arguments else {}
        if len(named) < len(arguments) or named.keys() & keywords.keys():
            raise TypeError("generate() got too many positional arguments, or one of them as a keyword too")
        theirs = named | keywords
        ours = {name: theirs.pop(name) for name in KEYWORDS if name in theirs}
        request = self.request_of(theirs).updated(ours)
        request.refuse_prompt_options()
        call = self.call(theirs, [request], has_result=False)
        done = run_rewinding(call)
        if call.settings.is_segmented and not request.is_guided:  # a replay of the joined segments is not what ran
            for row in sorted(done.pushed_rows):
                warn_of_loop(row)
        elif request.is_guided or done.pushed_rows:
            for row, reply in enumerate(done.replies):
                if request.is_guided or call.settings.branches or row in done.pushed_rows:
                    outcome = reply.before_stop().outcome()
                    if outcome.loops:
                        warn_of_loop(row, outcome.changes, reply.start.discarded.decode(errors="replace"))
                    warn_of_document(row, outcome.guide, has_looped=bool(outcome.loops))
        return done.output

    def request_of(self, keywords: Mapping[str, Any]) -> Request:
        """The defaults, under whatever of ours a passed config holds."""
        return self.defaults.updated(options_of_config(keywords.get("generation_config"), self._model))

    def call(self, keywords: Mapping[str, Any], requests: list[Request], *, has_result: bool) -> Call:
        """`keywords` are transformers' and those of `RunOptions`, unless the model's own `generate` names one."""
        theirs = dict(keywords)
        own = inspect.signature(self.plain).parameters
        options = RunOptions.of({name: theirs.pop(name) for name in RunOptions._fields if name in theirs.keys() - own})
        if options.logprobs and not has_result:
            raise PolicyError("logprobs needs a Result to hold them: use safedecode.generate, or output_logits=True")
        generate = self.plain
        if GenerationSettings(self._model, theirs, None)["token_healing"] and not self.own_generate:
            # Healing calls `self.generate` for the prompt's last token, which is no part of the reply.
            unwrapped = _shallow_copy(self._model)
            vars(unwrapped).pop("generate", None)
            generate = unwrapped.generate
        return Call(self._model, generate, Vocabulary.of(self._tokenizer), theirs, requests, options)

    @property
    def plain(self) -> Any:
        """The `generate` that ours hides."""
        kind = type(self._model)
        if self.own_generate:
            return self.own_generate
        if hasattr(kind, "generate"):
            return types.MethodType(kind.generate, self._model)
        return kind.__getattr__(self._model, "generate")  # a compiled model forwards it to the one inside

    def _positional_names(self) -> list[str]:
        """Whisper has its own order of arguments; an adapter just passes them on."""
        for generate in (self.plain, GenerationMixin().generate):
            parameters = inspect.signature(generate).parameters.values()
            if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
                break
        return names


def _shallow_copy(model: ModelT) -> ModelT:
    # Not `copy.copy`: a compiled model and an adapter forward the hooks that it looks up to the model inside.
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    if isinstance(twin, torch.nn.Module):
        vars(twin)["_modules"] = copy.copy(twin._modules)
    return twin


def _returning_twin(method: Callable[..., Any], model: Any, twin: Any, /, *arguments: Any, **keywords: Any) -> Any:
    returned = method(*arguments, **keywords)
    return twin if returned is model else returned


def _refuse_batching(*arguments: Any, **keywords: Any) -> NoReturn:
    raise SafeDecodeError(BYPASSED)
