"""Loads the model that the flags name. The weights come last, once everything else is known to be right."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from safedecode._api.answering import Batch, host_of
from safedecode._api.gguf_files import find_gguf
from safedecode._api.load import checked_options, load, read_template
from safedecode._api.prompts import encode
from safedecode._api.result import Result
from safedecode._base import EngineError, SafeDecodeError, first_line
from safedecode._core import request_of
from safedecode._core.host import check_prompt_length, check_request
from safedecode._vocabulary import Vocabulary
from .input_rows import plain_text
from .settings import Settings

_TOKEN_LENGTH = 8  # characters; about twice the usual
_TEMPLATE_TOKENS = 4096  # for a chat template's own text
_SHORT_CONTEXT = 16_384


def load_tokenizer(name: str) -> Any:
    if path := find_gguf(name):
        from safedecode._hosts.llama_cpp.tokenizer import GgufTokenizer, Weights

        return GgufTokenizer(Weights(path, vocabulary_only=True))
    return _transformers().load_tokenizer(name)


class Model:
    def __init__(self, settings: Settings, prompt: Any = None, *, answers_once: bool = False) -> None:
        """`prompt`, if there is only one, is checked before the weights load."""
        name = settings.model
        path = find_gguf(settings.model)
        options = checked_options(path, settings.loading)
        if path:  # its weights are only mapped, which takes no time
            if answers_once and (context := _room_for_one_reply(settings, prompt)):
                options = {"context": context, **options}
            self.network, self.tokenizer = load(path, **options)
            self.context_length: int | None = self.network.context_length
            self._check(settings, prompt)
            return
        template = read_template(options.get("chat_template"))
        loading = _transformers()
        from safedecode._hosts.transformers.architectures import context_length

        device = loading.find_device(options.get("device"))
        config = loading.load_config(name)
        self.tokenizer = loading.load_tokenizer(name, config, template)
        self.context_length = context_length(config)
        self._check(settings, prompt)
        packed = options.get("packed") is not False  # a command owns its model, and only runs it
        self.network = loading.load_model(name, config, device, options.get("dtype"), packed=packed)

    def check_prompt(self, prompt: Any, options: Mapping[str, Any]) -> None:
        most = self.context_length
        text = plain_text(prompt)
        # A huge prompt takes seconds and gigabytes to tokenise, and its start is enough to show that it is too long.
        is_huge = most and len(text) > most * _TOKEN_LENGTH
        if most and is_huge and len(Vocabulary.of(self.tokenizer).encode(text[: most * _TOKEN_LENGTH])) > most:
            raise SafeDecodeError(
                f"the prompt has {len(text):,} characters, but the model's context holds {most:,} tokens"
            )
        encoded = encode(self.tokenizer, prompt, allow_control_tokens=bool(options.get("allow_control_tokens")))
        check_prompt_length(len(encoded.tokens), most)

    def answer(
        self, prompts: list[Any], options: Mapping[str, Any], row_options: list[dict[str, Any]] | None = None
    ) -> list[Result]:
        with self.running():
            batch = Batch(host_of(self.network, self.tokenizer), prompts, options, row_options or [{}] * len(prompts))
            return [answer.result for answer in batch.answer()]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Tells a failure of the machine, such as a lack of memory, from a fault in the request."""
        try:
            yield
        except (NotImplementedError, RecursionError):
            raise
        except (MemoryError, RuntimeError) as error:  # torch has no class of its own for a CPU's lack of memory
            cause = first_line(error) or type(error).__name__
            advice = "if memory is short, try a shorter prompt, a smaller batch, or --dtype bfloat16"
            raise EngineError(f"the engine failed: {cause}; {advice}") from None

    def _check(self, settings: Settings, prompt: Any) -> None:
        """That the policy's entries match tokens, and that the budget can hold a valid reply."""
        options = {**settings.guide, "policy": settings.policy}
        if prompt is None and "tools" not in options:  # rows may bring the tools
            options.pop("tool_choice", None)
        check_request(request_of(options), Vocabulary.of(self.tokenizer), [], settings.options["max_new_tokens"])
        if prompt is not None:
            self.check_prompt(prompt, options)


def _room_for_one_reply(settings: Settings, prompt: Any) -> int | None:
    """Returns a context that is sure to hold a short prompt and its reply. The default takes gigabytes to clear."""
    schemas = request_of(settings.guide).schemas
    texts = [prompt, settings.guide.get("tools"), *(schema.json_schema for schema in schemas if schema)]
    size: int = len(json.dumps(texts, indent=4)) + _TEMPLATE_TOKENS + settings.options["max_new_tokens"]
    return size if size < _SHORT_CONTEXT else None


def _transformers() -> Any:
    """Its loader. Standard error is for what the user can act on. Download bars stay, where someone is watching."""
    # This comes first, since it says what to do if transformers is missing.
    from safedecode._hosts.transformers import loading  # isort: skip
    import transformers

    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return loading
