"""`wrap`: the same model, with a `generate` of its own."""

import copy
import inspect
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from transformers import GenerationMixin

from safedecode._errors import SafeDecodeError
from safedecode._hosts.transformers.call import BYPASSED, Call
from safedecode._hosts.transformers.processor import Step
from safedecode._request import Request, request_of
from safedecode._result import replayed, warn_of
from safedecode._rules import Rules
from safedecode._vocabulary import Vocabulary

Model = TypeVar("Model")
_BYPASSING_METHODS = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")


def wrap(model: Model, tokenizer: Any, policy: Any = None, **options: Any) -> Model:
    """A model that shares `model`'s weights, and whose `generate` penalises content only.

    `policy` (a `Policy` or a preset's name) and the options, `schema=` among them, are defaults for each call of
    `generate`, which takes the same keywords beside transformers' own. `model` and `tokenizer` are not changed.
    """
    if not callable(getattr(model, "generate", None)):
        raise SafeDecodeError(f"expected a transformers model that can generate, got {type(model).__name__}")
    earlier = _safe_generate_of(model)
    defaults = (earlier.defaults if earlier else request_of({})).updated({"policy": policy, **options})
    Rules.of(defaults.policy, Vocabulary.of(tokenizer))  # an entry that matches no token is refused now
    wrapped = _shallow_copy(model)
    own_generate = earlier.own_generate if earlier else vars(model).get("generate")
    vars(wrapped)["generate"] = SafeGenerate(wrapped, tokenizer, defaults, own_generate)
    vars(wrapped).update((name, _refuse_batching) for name in _BYPASSING_METHODS if hasattr(model, name))
    return wrapped


class SafeGenerate:
    """Takes and returns what transformers' `generate` does, and also takes safedecode's options."""

    def __init__(self, model: Any, tokenizer: Any, defaults: Request, own_generate: Callable[..., Any] | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.defaults = defaults
        self.own_generate = own_generate  # set on the instance before us, as a checkpoint's custom one is

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(type(processor) is Step for processor in keywords.get("logits_processor") or ()):
            return self.plain(*arguments, **keywords)  # an outer wrapper, around an adapter say, has taken over
        call = self.prepare(*arguments, **keywords)
        output = call.run()
        if call.is_guided:
            for row, (start, tokens) in enumerate(call.replies(output)):
                warn_of(replayed(start, tokens), row)
        return output

    def prepare(self, *arguments: Any, **keywords: Any) -> Call:
        named = dict(zip(self._positional_names(), arguments, strict=False)) if arguments else {}
        if len(named) < len(arguments) or named.keys() & keywords.keys():
            raise TypeError("generate() got too many positional arguments, or one of them as a keyword too")
        return Call(self._model, self.plain, Vocabulary.of(self._tokenizer), self.defaults, named | keywords)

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


def _safe_generate_of(model: Any) -> SafeGenerate | None:
    generate = getattr(model, "generate", None)
    return generate if isinstance(generate, SafeGenerate) else None


def _shallow_copy(model: Model) -> Model:
    # Not `copy.copy`: a compiled model and an adapter forward the hooks that it looks up to the model inside.
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    if isinstance(twin, torch.nn.Module):
        vars(twin)["_modules"] = copy.copy(twin._modules)
    return twin


def _refuse_batching(*arguments: Any, **keywords: Any) -> NoReturn:
    raise SafeDecodeError(BYPASSED)
