"""Loads a transformers model by its name or folder, with errors that say what to do."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from safedecode._base import SafeDecodeError, first_line
from .packing import pack
from .schedulers import note_loaded


def load_config(name: str) -> Any:
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str, config: Any = None, template: str | None = None) -> Any:
    """Loads the tokenizer, or the processor if the config is that of a model which takes more than text."""
    tokenizer = _tokenizer_or_processor(name, config)
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def _tokenizer_or_processor(name: str, config: Any) -> Any:
    with _loading(name):
        if config is not None and _takes_media(config):
            try:
                return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            except (ImportError, OSError, ValueError) as error:
                warnings.warn(f"{name} will take text only: {first_line(error)}", stacklevel=2)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, config: Any, device: torch.device, dtype: str | None, *, packed: bool) -> Any:
    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif _takes_media(config):
        kind = transformers.AutoModelForMultimodalLM
    dtype = dtype or ("float32" if device.type == "cpu" else "auto")
    with _loading(name):
        model = kind.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
    if packed:
        pack(model)
    note_loaded(model)
    return model


def _takes_media(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def find_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise SafeDecodeError(f"the device {name!r} cannot be used: {_cause(error):.120}") from None
    return torch.device(str(name))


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
