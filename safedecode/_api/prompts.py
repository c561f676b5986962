"""Prompts as callers give them, turned into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from safedecode._base.errors import SafeDecodeError
from safedecode._chat import MAX_PROMPT_LENGTH, is_message, normalize_messages
from safedecode._schema import Schema
from safedecode._schema.changes import all_hints
from safedecode._vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]


def is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and not (prompt and is_message(prompt[0]))


def encode(tokenizer: Any, prompt: Any, template_options: Mapping[str, Any] | None = None, note: str = "") -> list[int]:
    """The tokens of one prompt. A `note` of ours follows the last thing that the user said."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if isinstance(prompt, RawText) or (isinstance(prompt, str) and not has_template):
        if any(value is not None for value in (template_options or {}).values()):
            raise SafeDecodeError(
                "this prompt goes through no chat template, so chat_template_kwargs would have no effect"
            )
        # The text is continued as it stands, so nothing may follow it.
        text, has_template = f"{note}\n\n{prompt}" if note else prompt, False
    else:
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_learnt = not (template_options or {}).get("chat_template")
        messages = normalize_messages(given, Vocabulary.of(tokenizer) if is_learnt else None)
        if not has_template:
            raise SafeDecodeError("this tokenizer has no chat template, so the prompt must be a string")
        text = _rendered(tokenizer, _with_note(messages, note) if note else messages, template_options or {})
    if len(text) > MAX_PROMPT_LENGTH:  # merely to tokenise it would take gigabytes
        raise SafeDecodeError(f"a prompt may have at most {MAX_PROMPT_LENGTH:,} characters, got {len(text):,}")
    tokens = Vocabulary.of(tokenizer).encode(text, add_special_tokens=not has_template)
    if not tokens:
        raise SafeDecodeError("the prompt is empty")
    return tokens


class RawText(str):
    """A prompt to continue as it stands, though the model has a chat template."""


def describe(schema: Schema) -> str:
    """For `schema_in_prompt`."""
    wanted = "text that matches this regular expression" if schema.bare else "JSON that fits this JSON Schema"
    return "\n".join([f"Answer with {wanted}:", schema.json_schema, *all_hints(schema)])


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
    except Exception as error:  # a template is a program, and may fail in any way
        raise SafeDecodeError(f"the model's chat template refused the messages: {error}") from error


def _with_note(messages: Messages, note: str) -> Messages:
    """Not a system turn, which some templates refuse and others would put in place of their own."""
    at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    if at is None:
        raise SafeDecodeError("schema_in_prompt adds the schema to the user's last message, but there is none")
    content, added = messages[at].get("content") or "", f"\n\n{note}"
    content = content + added if isinstance(content, str) else [*content, {"type": "text", "text": added}]
    return [*messages[:at], {**messages[at], "content": content}, *messages[at + 1 :]]
