"""The shared flags, checked as far as they can be without a model, and before torch is imported."""

import functools
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict

from safedecode._base import PolicyError, SafeDecodeError, SchemaError, first_line
from safedecode._base.text_files import read_text
from safedecode._core import DecodeOptions, GuideKeywords, request_of
from safedecode._hosts.load_keywords import LoadKeywords
from safedecode._policy import Policy
from safedecode._policy.checks import Word, check_keywords, number, refuse, wanted, whole_number
from safedecode._policy.file_formats import JSON, MAX_FILE_LENGTH
from safedecode._policy.parse_errors import faults_in
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS
from .flags import PolicyLayer, merged, read_sources

GUIDE_OPTIONS = ("schema", "tools", "tool_choice", *GuideKeywords.__annotations__)
WHOLE_PROMPT = "prompt"  # as --source
_IMPORT_PATH = re.compile(r"(?!\s*[{\[]).+:[\w.]+")


class _DecodingFlags(TypedDict, total=False):
    """Where a command takes less than `generate` does."""

    max_new_tokens: Annotated[int, whole_number(1, 10**7)]
    temperature: Annotated[float, number(0, 100)]
    num_beams: Annotated[int, whole_number(1, 256)]
    seed: Annotated[int, whole_number(0)]
    stop: Annotated[Word | list[Word], wanted("some text, or a list of texts")]


DECODING_OPTIONS = (*_DecodingFlags.__annotations__, "do_sample", "top_p", "top_k", "min_p", "logprobs", "drafts")
DEFAULT_DECODING = DecodeOptions(max_new_tokens=DEFAULT_MAX_NEW_TOKENS)


@dataclass(frozen=True)
class Settings:
    model: str
    loading: dict[str, Any]  # the keywords of `load`
    system: str | None
    sources: tuple[PolicyLayer, ...]
    guide: dict[str, Any]  # those of `GUIDE_OPTIONS` that were given
    decoding: DecodeOptions
    default_penalty: Policy | None = None  # where it is that of an earlier version

    @classmethod
    def read(cls, flags: Mapping[str, Any], *, gives_json: bool) -> Self:
        if flags["logprobs"] and not gives_json:
            raise PolicyError("--logprobs would have no effect without --json")
        sources = read_sources(flags)
        decoding = read_decoding(flags)
        guide = _read_guide(flags)
        model = model_name(flags["model"], "config.json", "adapter_config.json")
        loading = {name: flags[name] for name in LoadKeywords.__annotations__}
        return cls(model, loading, flags["system"], sources, guide, decoding)

    @functools.cached_property
    def policy(self) -> Policy:
        return merged(self.sources)

    @property
    def seed(self) -> int | None:
        return self.decoding.seed

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `safedecode.generate`."""
        return {"policy": self.policy, **self.guide, **DEFAULT_DECODING.updated(self.decoding).keywords}

    def conversation(self, prompt: Any) -> Any:
        """The prompt, with the system message before it unless it has its own."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.system is None or messages[0].get("role") == "system":
            return prompt
        return [{"role": "system", "content": self.system}, *messages]


def read_decoding(values: Mapping[str, Any]) -> DecodeOptions:
    """Checks the decoding settings among `values`, and sets `do_sample` where they imply it."""
    given = {name: values[name] for name in DECODING_OPTIONS if values.get(name) is not None}
    options = DecodeOptions.of(given | check_keywords(_DecodingFlags, given))
    if options.do_sample is False and options.sampler_settings and options.temperature != 0:
        raise PolicyError(f"{options.sampler_settings[0]} is for sampling, but do_sample is off: give one of them")
    return options.with_implied_sampling()


def _read_guide(flags: Mapping[str, Any]) -> dict[str, Any]:
    guide = {name: flags[name] for name in GUIDE_OPTIONS if flags[name] is not None}
    if not guide:
        return guide
    if "source" in guide:
        if guide["source"] != WHOLE_PROMPT:
            refuse("--source", repr(WHOLE_PROMPT), guide["source"])
        guide["source"] = True
    names = {}
    for option in guide.keys() & {"schema", "tools"}:
        source = guide[option]
        if option == "schema" and _IMPORT_PATH.fullmatch(source) and not os.path.exists(source):
            names[option] = source
            guide[option] = _imported(source)
            continue
        if option == "schema" and source.endswith(".py"):
            raise SchemaError(f"--schema {source} names no class in that file: write it as in {source}:Invoice")
        is_text = source.lstrip().startswith(("{", "[")) or source in ("true", "false")
        names[option] = f"--{option}" if is_text else source
        text = source if is_text else read_text(Path(source), limit=MAX_FILE_LENGTH)
        with faults_in(names[option], text):
            value = JSON.parse(text)
        guide[option] = text if option == "schema" else value
    try:
        request_of(guide)
    except SchemaError as error:
        raise SchemaError(f"{' or '.join(sorted(names.values()))}: {error}") from None
    return guide


def _imported(name: str) -> object:
    """`module:Class`, from the working folder too. Only a flag can name one, and never a row or a request."""
    module, _, attribute = name.rpartition(":")
    sys.path[:0] = [] if os.getcwd() in sys.path else [os.getcwd()]
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py').replace('/', '.')}:{attribute}")
    except Exception as error:  # the user's own code runs here
        raise SchemaError(f"--schema {name}: {type(error).__name__}: {first_line(error)}") from None


def model_name(name: str, *wanted: str) -> str:
    """A GGUF, a name on the Hub, or a folder that holds one of the `wanted` files."""
    path = os.path.expanduser(name)
    if path.lower().endswith(".gguf") or (os.path.isdir(path) and any(Path(path).glob("*.gguf"))):
        return path
    if os.path.isdir(path):
        if not any(os.path.isfile(os.path.join(path, file)) for file in wanted):
            raise SafeDecodeError(f"{name} holds no model: it has no {wanted[0]}")
        return path
    name_on_hub = name.rstrip("/")
    is_path = name.startswith((".", "/", "~")) or name_on_hub.count("/") > 1 or "\\" in name or os.path.exists(path)
    if is_path or not name:
        raise SafeDecodeError(f"--model {name!r} is neither a folder nor a name such as openai-community/gpt2")
    return name_on_hub
