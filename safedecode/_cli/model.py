"""Loads the model that the flags name. The weights come last, once everything else is known to be right."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jinja2
import torch
import transformers

from safedecode._cli.settings import Settings
from safedecode._errors import SafeDecodeError
from safedecode._hosts.transformers.call import Call
from safedecode._hosts.transformers.generate import encode, prepare
from safedecode._hosts.transformers.processor import SafeLogitsProcessor
from safedecode._result import Result


class Model:
    def __init__(self, settings: Settings, prompt: Any = None) -> None:
        """`prompt`, if there is only one, is checked before the weights load."""
        _quieten_libraries()
        device, self._name = _device(settings.device), settings.model
        with self._loading():
            self._config = transformers.AutoConfig.from_pretrained(self._name, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
        options = {**settings.schema_options, "max_new_tokens": settings.options["max_new_tokens"]}
        SafeLogitsProcessor(self.tokenizer, settings.policy, **options)
        if prompt is not None:
            self.check_prompt(prompt)
        dtype = settings.dtype or ("float32" if device.type == "cpu" else "auto")
        with self._loading():
            self.network = self._kind().from_pretrained(self._name, dtype=dtype, trust_remote_code=False).to(device)

    def check_prompt(self, prompt: Any) -> None:
        try:
            length = len(encode(self.tokenizer, prompt))
        except (jinja2.TemplateError, TypeError) as error:
            raise SafeDecodeError(f"the model's chat template refused the messages: {error}") from None
        if (most := self._context_length()) and length >= most:
            raise SafeDecodeError(f"the prompt has {length:,} tokens, but the model's context holds {most:,}")

    def prepare(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> Call:
        return prepare(self.network, self.tokenizer, prompts, options)

    @contextlib.contextmanager
    def running(self, seed: int | None) -> Iterator[None]:
        """Seeds sampling, and turns the failures that the user can mend into messages."""
        if seed is not None:
            torch.manual_seed(seed)
        try:
            yield
        except torch.OutOfMemoryError:
            raise OutOfMemory("out of memory: try a shorter prompt, a smaller batch, or --dtype bfloat16") from None
        except IndexError as error:
            if "index out of range in self" not in str(error) or not (most := self._context_length()):
                raise
            raise SafeDecodeError(f"prompt and reply outgrew the model's context of {most:,} tokens") from None

    def _context_length(self) -> int | None:
        config = self._config.get_text_config()
        is_stretched = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in (
            "yarn",
            "dynamic",
            "linear",
        )
        return None if is_stretched else getattr(config, "max_position_embeddings", None)

    def _kind(self) -> Any:
        if self._config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        if type(self._config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub, the file formats and each architecture raise kinds of their own
            raise SafeDecodeError(f"cannot load the model {self._name!r}: {_cause(error)}") from None


class OutOfMemory(SafeDecodeError):
    """No fault of the prompt's: the same one may fit another time."""


def result_data(result: Result) -> dict[str, Any]:
    """A result as JSON. What only a schema gives is left out where there was none."""
    data = {"text": result.text, "finish_reason": result.finish_reason}
    checked = {"valid": result.valid, "data": result.data, "forced": result.forced, "invalid_because": result.error}
    places = {"spans": [asdict(span) for span in result.spans], "loops": [asdict(loop) for loop in result.loops]}
    return {**data, **(checked if result.valid is not None else {}), **places}


def _cause(error: Exception) -> str:
    text = str(error)
    if "is not a local folder and is not a valid model identifier" in text:
        return "there is no such folder, and no such model on the Hub (if it is private, log in with `hf auth login`)"
    if "couldn't connect" in text or "offline" in text.lower():
        return "it is not in the local cache, and the Hub cannot be reached"
    return text.strip().partition("\n")[0][:300] or type(error).__name__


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
