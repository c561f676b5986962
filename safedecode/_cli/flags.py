"""The flags that commands share. The policy's are made from `Policy`'s fields, and read as a file's data would be."""

import contextlib
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import typer

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._hosts.load_keywords import CacheTypeName, FlashAttention
from safedecode._policy import OPTIONS, Policy, from_data, merge
from safedecode._policy.checks import TOKEN_ID, require_known
from safedecode._policy.file_formats import JSON, TOML
from safedecode._policy.files import ENTRY_OPTIONS, read_words
from safedecode._policy.parse_errors import ParseError
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS, PRESETS, load_layers

Command = TypeVar("Command", bound=Callable[..., Any])
PromptArgument = Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask; - reads standard input.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BatchSizeFlag = Annotated[
    int, typer.Option("--batch-size", metavar="N", min=1, max=4096, help="Rows that the model answers at once.")
]
DEFAULT_BATCH_SIZE = 8

_TYPES = typing.get_type_hints(Policy)
# How the options that hold several values are written. Each of these flags may be given many times.
_LIST_FORMS = {
    "exempt": ("ENTRY", "A word or phrase, @FILE for a word list, or a tag such as '{id = 13, share = 0.5}'."),
    "penalize": ("ENTRY", "Written as for --exempt."),
    "stopwords": ("WORD", "A word, or @FILE for a word list."),
    "logit_bias": ("TEXT=BIAS", "Or a tag such as '{id = 13, bias = -2}'."),
    "vary": ("POINTER[=TAKEN]", "Such as '/*/city', '/*/city=Paris' or '/*/city=@FILE'."),
    "protect": ("ROLE,...", "'none' protects nothing."),
    "languages": ("CODE,...", ""),
    "modes": ("MODE.OPTION=VALUE", "Such as json.frequency_penalty=0.2."),
}


def option_type(name: str) -> Any:
    """`float`, `int`, `bool`, `list[str]`, or `str` for one of a few words."""
    if name in _LIST_FORMS:
        return list[str]
    return next((kind for kind in (float, int, bool) if _TYPES[name] == kind | None), str)


def _flag(name: str, kind: Any, meaning: str, *aliases: str, **settings: Any) -> inspect.Parameter:
    flag = name.replace("_", "-")
    spelling = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
    option = typer.Option(spelling, *aliases, help=meaning, show_default=False, **settings)
    parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])
    return parameter if name == "model" else parameter.replace(default=None, annotation=Annotated[kind | None, option])


_MODEL_FLAG = _flag("model", str, "A name on the Hugging Face Hub, a folder, or a GGUF file.", "-m", metavar="NAME")


def _running_flags() -> Iterator[inspect.Parameter]:
    yield _flag("max_new_tokens", int, f"The reply's budget (default {DEFAULT_MAX_NEW_TOKENS}).", metavar="N")
    yield _flag("device", str, "cpu, cuda, cuda:1, mps... (default: an accelerator if any).", metavar="DEVICE")
    dtypes = Literal["auto", "float32", "float16", "bfloat16"]
    meaning = "float32, float16, bfloat16, or auto for the checkpoint's (default: float32 on a CPU, else auto)."
    yield _flag("dtype", dtypes, meaning, metavar="DTYPE")
    yield _flag("packed", bool, "On a CPU, pack the linear layers, which makes them faster (the default).")
    yield _flag("drafts", bool, "Verify several likely tokens in one pass (the default).")
    meaning = "A Jinja file to use in place of the model's chat template."
    yield _flag("chat_template", str, meaning, "--chat-template-file", metavar="FILE")
    yield from _gguf_flags()
    yield _flag("system", str, "A system message to put before the prompt.", metavar="TEXT")
    yield _flag("stop", list[str], "End the reply before this text. May be given many times.", metavar="TEXT")
    yield _flag("logprobs", bool, "Add the model's own log-probability of each token to the JSON.")


def _gguf_flags() -> Iterator[inspect.Parameter]:
    """Each also has llama-server's names."""
    yield _flag("threads", int, "For a GGUF: llama.cpp's threads.", metavar="N")
    yield _flag("context", int, "For a GGUF: tokens of cache, which its replies share.", "--ctx-size", metavar="N")
    yield _flag("slots", int, "For a GGUF: replies that are decoded at once (default 4).", "--parallel", metavar="N")
    yield _flag("gpu_layers", int, "For a GGUF: layers on the GPU (default: all).", "-ngl", metavar="N")
    meaning = "For a GGUF: the type of the cached {}, such as q8_0 (default f16)."
    yield _flag("cache_type_k", CacheTypeName, meaning.format("keys"), "-ctk", metavar="TYPE")
    yield _flag("cache_type_v", CacheTypeName, meaning.format("values"), "-ctv", metavar="TYPE")
    meaning = "For a GGUF: flash attention 'on', 'off' or 'auto' (the default)."
    yield _flag("flash_attn", FlashAttention, meaning, "-fa", metavar="WORD")
    yield _flag("cpu_moe", bool, "For a GGUF: keep all experts on the CPU.", "-cmoe")
    yield _flag(
        "n_cpu_moe", int, "For a GGUF: keep the experts of the first N layers on the CPU.", "-ncmoe", metavar="N"
    )


def _sampling_flags() -> Iterator[inspect.Parameter]:
    yield _flag("do_sample", bool, "Sample (default: as the checkpoint says, or if a flag below asks).")
    yield _flag("temperature", float, "0 is greedy.", metavar="X")
    yield _flag("top_p", float, "Sample from the likeliest tokens with this much probability.", metavar="X")
    yield _flag("top_k", int, "Sample from this many tokens.", metavar="N")
    yield _flag("min_p", float, "Sample from tokens with this share of the top probability.", metavar="X")
    yield _flag("num_beams", int, "Beam search, with this many beams.", metavar="N")
    yield _flag("seed", int, "Makes sampling repeatable.", metavar="N")


def _policy_flags() -> Iterator[inspect.Parameter]:
    meaning = f"A policy file, or a preset: {', '.join(PRESETS)}. A later one, and any flag, overrides it."
    yield _flag("policy", list[str], meaning, "--preset", metavar="FILE|PRESET")
    for name, option in OPTIONS.items():
        kind = option_type(name)
        metavar, form = _LIST_FORMS.get(name, ({float: "X", int: "N"}.get(kind, "WORD"), ""))
        yield _flag(name, kind, f"{option['help']} {form}".strip(), metavar=None if kind is bool else metavar)


def _guide_flags() -> Iterator[inspect.Parameter]:
    yield _flag("schema", str, "A JSON Schema's file or text, or a type such as invoices:Invoice.", metavar="SCHEMA")
    meaning = "'reply' (the default), or 'block' for prose and then a JSON block."
    yield _flag("schema_scope", str, meaning, metavar="WORD")
    yield _flag("answer_tokens", int, "End the reasoning when only this many tokens are left.", metavar="N")
    yield _flag("max_reasoning_tokens", int, "End the reasoning after this many tokens.", metavar="N")
    meaning = "When the document does not fit: 'close' (the default), 'cut' or 'raise'."
    yield _flag("on_budget", str, meaning, metavar="WORD")
    yield _flag("strict_schema", bool, "Refuse a schema that decoding cannot fully enforce.")
    meaning = "Which keys keep the schema's order: 'required' ones (the default), all ('schema'), or none ('any')."
    yield _flag("key_order", str, meaning, metavar="WORD")
    yield _flag("schema_in_prompt", bool, "Show the model the schema and its descriptions.")
    yield _flag("retry_overruled", bool, "Write a value again that the model spelt in another way (the default).")
    yield _flag(
        "locale", str, "How the text writes dates and numbers, such as en_GB for the day first.", metavar="LOCALE"
    )
    yield _flag("today", str, "The date from which 'tomorrow' or 'March 4' counts.", metavar="YYYY-MM-DD")
    meaning = "Report as ungrounded the values that are not in the 'prompt', or for batch in this column."
    yield _flag("source", str, meaning, metavar="prompt|COLUMN")
    yield _flag("tools", str, "A JSON list of OpenAI-style tools: a file, or its text.", metavar="FILE|JSON")
    yield _flag("tool_choice", str, "'auto' (the default), 'required', 'none', or a tool's name.", metavar="WORD")
    yield _flag("parallel_tool_calls", bool, "Allow several calls in one reply (the default).")
    yield _flag("keep_changed_calls", bool, "Leave calls with a changed value in tool_calls.")
    yield _flag("allow_control_tokens", bool, "Let a user's or a tool's text spell control tokens, such as <|im_end|>.")


def with_model_flags(command: Command, *, but: Collection[str] = ()) -> Command:
    """Give a command that runs a model the shared flags."""
    flags = [_MODEL_FLAG, *_guide_flags(), *_running_flags(), *_sampling_flags(), *_policy_flags()]
    return _with_flags(command, [flag for flag in flags if flag.name not in but])


def with_serving_flags(command: Command) -> Command:
    """A request brings its own schema, tools and messages."""
    of_guides = ("schema", "tools", "tool_choice", "parallel_tool_calls", "key_order", "schema_in_prompt", "source")
    return with_model_flags(command, but=(*of_guides, "system", "logprobs", "num_beams"))


def with_tokenizer_flags(command: Command) -> Command:
    return _with_flags(command, [_MODEL_FLAG, *_policy_flags()])


def _with_flags(command: Command, flags: list[inspect.Parameter]) -> Command:
    """They arrive in the command's `**flags`, as None where they were not given."""
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    parameters = [*own, *flags]
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Fail now, rather than after the model has run. An input of None is standard input."""
    if path.is_dir():
        raise SafeDecodeError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise SafeDecodeError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SafeDecodeError(f"cannot write {path}: permission denied")
    for source in inputs:
        with contextlib.suppress(OSError, AttributeError):  # one of them is not there, so they differ
            if os.path.samestat(os.stat(source or sys.stdin.fileno()), path.stat()):
                raise SafeDecodeError(f"{path} is the input: the output needs a file of its own")


_TABLE = re.compile(r"""\{\s*(?:(?P<json>"\w+"\s*:)|[\w.]+\s*=)""")
_TRUTHS = {"true": True, "false": False}


class PolicyLayer(NamedTuple):
    """What one `--policy` names."""

    name: str
    preset: Policy | str | None
    on_top: Policy | None


def read_sources(flags: Mapping[str, Any]) -> tuple[PolicyLayer, ...]:
    """Each `--policy`, and last the flags of single options."""
    data = {name: _read_flag(name, flags[name]) for name in OPTIONS if flags[name] not in (None, [])}
    return (*map(_read_source, flags["policy"] or ()), PolicyLayer("flags", None, from_data(data, folder=Path())))


def merged(sources: Iterable[PolicyLayer]) -> Policy:
    return merge(*(layer for source in sources for layer in (source.preset, source.on_top)))


def _read_source(name: str) -> PolicyLayer:
    if name.isalnum() and not Path(name).is_file():
        require_known("preset", [name], PRESETS)
        return PolicyLayer(name, name, None)
    return PolicyLayer(name, *load_layers(Path(name)))


def _read_flag(name: str, value: Any) -> Any:
    if not isinstance(value, list):
        return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value
    if name in ENTRY_OPTIONS:
        return [_read_entry(name, text) for text in value]
    if name == "modes":
        return _read_modes(value)
    if name == "vary":
        return _read_pointers(value)
    return [] if value == ["none"] else re.findall(r"[^,\s]+", ",".join(value))


def _read_entry(name: str, text: str) -> Any:
    if table := _read_table(name, text):
        return table
    if name == "logit_bias":
        word, _, bias = text.rpartition("=")
        if not word:
            raise PolicyError(f"--logit-bias takes TEXT=BIAS, such as delve=-5, got {text!r:.80}")
        entry = _read_entry("exempt", word)
        entry = {"text": entry} if isinstance(entry, str) else entry
        return entry | {"bias": _number(bias)} if isinstance(entry, dict) else entry
    if text.startswith("@") and len(text) > 1:
        return {"file": str(Path(text[1:]).expanduser())}
    # A number is handed on as one, to be refused as ambiguous.
    return int(text) if TOKEN_ID.fullmatch(text) and name != "stopwords" else text


def _read_table(name: str, text: str) -> Any:
    """An inline table of TOML or an object of JSON; None for any other text."""
    if not (start := _TABLE.match(text)):
        return None
    try:
        return JSON.parse(text) if start["json"] else TOML.parse(f"value = {text}")["value"]
    except ParseError as fault:
        raise PolicyError(f"--{name.replace('_', '-')}: {text!r:.80} is {fault}") from None


def _read_pointers(texts: list[str]) -> Any:
    taken: dict[str, list[str]] = {}
    for text in texts:
        pointer, has_value, value = text.partition("=")
        values = taken.setdefault(pointer, [])
        if re.match("@.", value):
            values.extend(read_words(Path(value[1:]).expanduser()))
        elif has_value:
            values.append(value)
    return taken if any(taken.values()) else list(taken)


def _read_modes(settings: list[str]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    lists: dict[tuple[str, str], list[str]] = {}
    for setting in settings:
        if table := _read_table("modes", setting):
            sections |= table
            continue
        if not (parts := re.fullmatch(r"(\w+)\.([\w-]+)=(.*)", setting, re.DOTALL)):
            raise PolicyError(f"--modes takes the likes of json.frequency_penalty=0.2, got {setting!r:.80}")
        mode = parts[1]
        name = parts[2].replace("-", "_")
        value = _number(parts[3])
        if name in OPTIONS and option_type(name) == list[str]:
            value = lists[mode, name] = [*lists.get((mode, name), ()), parts[3]]
        if isinstance(sections.setdefault(mode, {}), dict):
            sections[mode][name] = _read_flag(name, value)
    return sections


def _number(text: str) -> Any:
    """The number that a text spells; failing that the text, which the option's own check will judge."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
