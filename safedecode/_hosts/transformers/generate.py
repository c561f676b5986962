"""`generate`: prompts in, results out."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch

from safedecode._errors import PolicyError, SafeDecodeError
from safedecode._hosts.transformers.call import Call
from safedecode._hosts.transformers.wrap import SafeGenerate, wrap
from safedecode._policy.presets import DEFAULT_MAX_NEW_TOKENS
from safedecode._result import Result, read_result
from safedecode._vocabulary import Vocabulary, text_tokenizer

Messages = Sequence[Mapping[str, Any]]


@overload
def generate(model: Any, tokenizer: Any, prompt: str | Messages, **options: Any) -> Result: ...
@overload
def generate(model: Any, tokenizer: Any, prompt: Sequence[str | Messages], **options: Any) -> list[Result]: ...
def generate(model: Any, tokenizer: Any, prompt: Any, **options: Any) -> Result | list[Result]:
    """Answer a prompt, which is a string or a list of messages; a list of prompts is one batch and gives a list.

    Takes the keywords of `wrap` and of transformers' `generate`. A string is a user's turn if the tokenizer has
    a chat template, and is continued as it stands if not. A last message by the assistant is continued too.
    """
    is_batch = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], Mapping))
    if is_batch and not prompt:
        return []
    call = prepare(model, tokenizer, prompt if is_batch else [prompt], options)
    if (call.setting("num_return_sequences") or 1) > 1:
        raise PolicyError("num_return_sequences must be 1, for one result a prompt: repeat the prompt instead")
    results = [read_result(start, tokens) for start, tokens in call.replies(call.run())]
    return results if is_batch else results[0]


def prepare(model: Any, tokenizer: Any, prompts: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """The call that answers `prompts`."""
    safe: SafeGenerate = wrap(model, tokenizer).generate
    options = dict(options)
    template_options = {"tools": options.pop("tools", None), **(options.pop("chat_template_kwargs", None) or {})}
    rows = [encode(tokenizer, prompt, template_options) for prompt in prompts]
    vocabulary = Vocabulary.of(tokenizer)
    pad = next((token for token in (vocabulary.pad_id, vocabulary.eos_id) if token is not None), 0)
    side = "right" if model.config.is_encoder_decoder else "left"

    def padded(values: list[list[int]], filler: int) -> torch.Tensor:
        tensors = [torch.tensor(row, device=model.device) for row in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, filler, side)

    configs = (options.get("generation_config"), model.generation_config)
    defaults = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, "pad_token_id": pad, "eos_token_id": vocabulary.eos_id}
    for name, value in defaults.items():
        is_set = any(getattr(config, name, None) is not None for config in configs)
        if not is_set and not (name == "max_new_tokens" and "max_length" in options):
            options.setdefault(name, value)
    if options.get("stop_strings"):
        options.setdefault("tokenizer", text_tokenizer(tokenizer))
    inputs = {"input_ids": padded(rows, pad), "attention_mask": padded([[1] * len(row) for row in rows], 0)}
    return safe.prepare(**inputs, **options)


def encode(tokenizer: Any, prompt: Any, template_options: Mapping[str, Any] | None = None) -> list[int]:
    """The tokens of one prompt."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if isinstance(prompt, str) and not has_template:
        text = prompt
    else:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _checked(prompt)
        if not has_template:
            raise SafeDecodeError("this tokenizer has no chat template, so the prompt must be a string")
        is_prefill = messages[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            **(template_options or {}),
        )
    tokens = Vocabulary.of(tokenizer).encode(text, add_special_tokens=not has_template)
    if not tokens:
        raise SafeDecodeError("the prompt is empty")
    return tokens


def _checked(prompt: Any) -> list[Mapping[str, Any]]:
    if not isinstance(prompt, list | tuple) or not prompt:
        raise SafeDecodeError(f"a prompt must be a string or a list of messages, got {prompt!r:.80}")
    for message in prompt:
        if not isinstance(message, Mapping) or "role" not in message or not message.keys() & {"content", "tool_calls"}:
            raise SafeDecodeError(f"each message needs a 'role' and a 'content', got {message!r:.80}")
    return list(prompt)
