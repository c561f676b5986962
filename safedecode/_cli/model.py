"""Loads the model that the flags name. The weights come last, once everything else is known to be right."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

from safedecode._api.answering import Batch, host_of
from safedecode._api.prompts import encode
from safedecode._api.result import Result
from safedecode._base.errors import SafeDecodeError
from safedecode._cli.input_rows import plain_text
from safedecode._cli.messages import first_line
from safedecode._cli.settings import Settings
from safedecode._hosts.transformers.host import context_length
from safedecode._hosts.transformers.processor import SafeLogitsProcessor
from safedecode._vocabulary import Vocabulary

_TOKEN_LENGTH = 8  # characters; about twice the usual


class DeviceError(SafeDecodeError):
    """No fault of the prompt's: the same one may be answered another time."""


class OutOfMemory(DeviceError):
    """A smaller batch may fit."""


def load_tokenizer(name: str) -> Any:
    _quieten_libraries()
    with _loading(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


class Model:
    def __init__(self, settings: Settings, prompt: Any = None) -> None:
        """`prompt`, if there is only one, is checked before the weights load."""
        _quieten_libraries()
        device, name = _device(settings.device), settings.model
        with _loading(name):
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.tokenizer = load_tokenizer(name)
        options = {**settings.guide, "max_new_tokens": settings.options["max_new_tokens"]}
        for name in ("schema_in_prompt", "retry_overruled"):  # a processor builds no prompt
            options.pop(name, None)
        if prompt is None and "tools" not in options:  # rows may bring the tools
            options.pop("tool_choice", None)
        SafeLogitsProcessor(self.tokenizer, settings.policy, **options)
        if prompt is not None:
            self.check_prompt(prompt)
        dtype = settings.dtype or ("float32" if device.type == "cpu" else "auto")
        with _loading(name):
            self.network = self._kind().from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)

    def check_prompt(self, prompt: Any) -> None:
        most, text = self._context_length(), plain_text(prompt)
        # A huge prompt takes seconds and gigabytes to tokenise, and its start is enough to show that it is too long.
        is_huge = most and len(text) > most * _TOKEN_LENGTH
        if most and is_huge and len(Vocabulary.of(self.tokenizer).encode(text[: most * _TOKEN_LENGTH])) > most:
            raise SafeDecodeError(
                f"the prompt has {len(text):,} characters, but the model's context holds {most:,} tokens"
            )
        length = len(encode(self.tokenizer, prompt))
        if most and length >= most:
            raise SafeDecodeError(f"the prompt has {length:,} tokens, but the model's context holds {most:,}")

    def answer(
        self, prompts: Sequence[Any], options: Mapping[str, Any], row_options: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Result]:
        with self.running():
            batch = Batch(host_of(self.network, self.tokenizer), prompts, options, row_options or [{}] * len(prompts))
            return [answer.result for answer in batch.answer()]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Turns the failures that the user can mend into messages."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            text = str(error).lower()  # only CUDA has a class for it
            if (
                isinstance(error, MemoryError | torch.OutOfMemoryError)
                or "out of memory" in text
                or "allocate memory" in text
            ):
                raise OutOfMemory("out of memory: try a shorter prompt, a smaller batch, or --dtype bfloat16") from None
            if f"{self.network.device.type} error" in text:
                raise DeviceError(f"the device failed: {first_line(error)}") from None
            raise
        except IndexError as error:
            if "index out of range in self" not in str(error) or not (most := self._context_length()):
                raise
            raise SafeDecodeError(f"prompt and reply outgrew the model's context of {most:,} tokens") from None

    def _context_length(self) -> int | None:
        return context_length(self._config)

    def _kind(self) -> Any:
        if self._config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        if type(self._config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, the file formats and each architecture raise kinds of their own
        raise SafeDecodeError(f"cannot load the model {name!r}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    text = str(error)
    if "is not a local folder and is not a valid model identifier" in text:
        return "there is no such folder, and no such model on the Hub (if it is private, log in with `hf auth login`)"
    if "couldn't connect" in text or "offline" in text.lower():
        return "it is not in the local cache, and the Hub cannot be reached"
    return first_line(error) or type(error).__name__


def _device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")  # type: ignore[return-value]
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise SafeDecodeError(f"--device {name!r} cannot be used: {_cause(error):.120}") from None
    return torch.device(str(name))


def _quieten_libraries() -> None:
    """Standard error is for what the user can act on. Download bars stay, where someone is watching."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
