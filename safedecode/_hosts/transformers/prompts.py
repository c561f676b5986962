"""Prompts as callers give them, turned into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from safedecode._base.errors import SafeDecodeError
from safedecode._chat import MAX_PROMPT_LENGTH, is_message, normalize_messages
from safedecode._schema import Schema
from safedecode._vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]


def is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and not (prompt and is_message(prompt[0]))


def encode(
    tokenizer: Any, prompt: Any, template_options: Mapping[str, Any] | None = None, shown: Schema | None = None
) -> list[int]:
    """The tokens of one prompt. The schema that is `shown` follows the last thing that the user said."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if isinstance(prompt, str) and not has_template:
        if any(value is not None for value in (template_options or {}).values()):
            raise SafeDecodeError("this tokenizer has no chat template, so chat_template_kwargs would have no effect")
        # The text is continued as it stands, so nothing may follow it.
        text = f"{_instruction(shown)}\n\n{prompt}" if shown else prompt
    else:
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_learnt = not (template_options or {}).get("chat_template")
        messages = normalize_messages(given, Vocabulary.of(tokenizer) if is_learnt else None)
        if not has_template:
            raise SafeDecodeError("this tokenizer has no chat template, so the prompt must be a string")
        text = _rendered(tokenizer, _showing(messages, shown) if shown else messages, template_options or {})
    if len(text) > MAX_PROMPT_LENGTH:  # merely to tokenise it would take gigabytes
        raise SafeDecodeError(f"a prompt may have at most {MAX_PROMPT_LENGTH:,} characters, got {len(text):,}")
    tokens = Vocabulary.of(tokenizer).encode(text, add_special_tokens=not has_template)
    if not tokens:
        raise SafeDecodeError("the prompt is empty")
    return tokens


def _rendered(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    is_prefill = messages[-1]["role"] == "assistant"
    try:
        return str(
            tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not is_prefill,
                continue_final_message=is_prefill,
                **options,
            )
        )
    except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
        raise SafeDecodeError(f"the model's chat template refused the messages: {error}") from error


def _instruction(schema: Schema) -> str:
    wanted = "text that matches this regular expression" if schema.bare else "JSON that fits this JSON Schema"
    return f"Answer with {wanted}:\n{schema.json_schema}"


def _showing(messages: Messages, schema: Schema) -> Messages:
    """Not a system turn, which some templates refuse and others would put in place of their own."""
    at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    if at is None:
        raise SafeDecodeError("schema_in_prompt adds the schema to the user's last message, but there is none")
    content, added = messages[at].get("content") or "", f"\n\n{_instruction(schema)}"
    content = content + added if isinstance(content, str) else [*content, {"type": "text", "text": added}]
    return [*messages[:at], {**messages[at], "content": content}, *messages[at + 1 :]]
