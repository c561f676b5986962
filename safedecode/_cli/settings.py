"""The shared flags, checked as far as they can be without a model, and before torch is imported."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict

from safedecode._cli.policy_flags import read_policy
from safedecode._errors import PolicyError, SafeDecodeError, SchemaError
from safedecode._policy import Policy
from safedecode._policy.checks import check_keywords, number, whole_number
from safedecode._policy.file_formats import JSON, MAX_FILE_LENGTH, faults_in
from safedecode._policy.presets import DEFAULT_MAX_NEW_TOKENS
from safedecode._text_files import read_text

SCHEMA_OPTIONS = ("schema", "schema_scope", "answer_tokens", "on_budget", "strict_schema")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


class _Decoding(TypedDict, total=False):
    max_new_tokens: Annotated[int, whole_number(1, 10**7)]
    do_sample: bool
    temperature: Annotated[float, number(0, 100)]
    top_p: Annotated[float, number(0, 1)]
    top_k: Annotated[int, whole_number(0, 10**7)]
    min_p: Annotated[float, number(0, 1)]
    num_beams: Annotated[int, whole_number(1, 256)]
    seed: Annotated[int, whole_number(0)]


DECODING_OPTIONS = tuple(_Decoding.__annotations__)


@dataclass(frozen=True)
class Settings:
    model: str
    device: str | None
    dtype: str | None
    system: str | None
    policy: Policy
    schema_options: dict[str, Any]
    decoding: dict[str, Any]  # those of `DECODING_OPTIONS` that were given

    @classmethod
    def read(cls, flags: Mapping[str, Any]) -> Self:
        policy, decoding = read_policy(flags), read_decoding(flags)
        schema_options = {name: flags[name] for name in SCHEMA_OPTIONS if flags[name] is not None}
        if schema_options:
            _read_schema_options(schema_options)
        model = _model_name(flags["model"])
        return cls(model, flags["device"], flags["dtype"], flags["system"], policy, schema_options, decoding)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `safedecode.generate`."""
        return {"policy": self.policy, **self.schema_options, **decoding_keywords(self.decoding)}

    def conversation(self, prompt: Any) -> Any:
        """The prompt, with the system message before it unless it has its own."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.system is None or messages[0].get("role") == "system":
            return prompt
        return [{"role": "system", "content": self.system}, *messages]


def read_decoding(values: Mapping[str, Any]) -> dict[str, Any]:
    """The decoding settings among `values`, checked, with `do_sample` set where they imply it."""
    given = check_keywords(_Decoding, values)
    if given.get("temperature") == 0:
        if given.get("do_sample"):
            raise PolicyError("temperature 0 is greedy, but do_sample asks for sampling: give one of them")
        return given | {"do_sample": False}
    if sampling := [name for name in _SAMPLING if name in given]:
        if given.get("do_sample") is False:
            raise PolicyError(f"{sampling[0]} is for sampling, but do_sample is off: give one of them")
        return given | {"do_sample": True}
    return given


def decoding_keywords(decoding: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, as transformers takes them."""
    unused = ("seed", *(() if decoding.get("do_sample") else _SAMPLING))
    keywords = {name: value for name, value in decoding.items() if name not in unused}
    if keywords.get("temperature") == 0:  # a row asks to sample, where the flags say greedy
        del keywords["temperature"]
    return {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS} | keywords


def _read_schema_options(options: dict[str, Any]) -> None:
    from safedecode._request import request_of  # loads the schema engine

    source = options.get("schema", "")
    is_text = source.lstrip().startswith("{") or source in ("true", "false")
    name = "--schema" if is_text else source
    try:
        if "schema" in options:
            options["schema"] = source if is_text else read_text(Path(source), limit=MAX_FILE_LENGTH)
            with faults_in(name, options["schema"]):
                JSON.parse(options["schema"])
        request_of(options)
    except SchemaError as error:
        raise SchemaError(f"{name}: {error}") from None


def _model_name(name: str) -> str:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if not any(os.path.isfile(os.path.join(path, config)) for config in ("config.json", "adapter_config.json")):
            raise SafeDecodeError(f"{name} holds no model: it has no config.json")
        return path
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name or os.path.exists(path):
        raise SafeDecodeError(f"--model {name!r} is neither a folder nor a name such as openai-community/gpt2")
    return name
