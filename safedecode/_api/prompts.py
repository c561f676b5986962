"""Prompts as callers give them, turned into token ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from safedecode._base import SafeDecodeError
from safedecode._chat import MAX_PROMPT_LENGTH, ChatFormat, Prompt, is_message, normalize_messages
from safedecode._chat.messages import MEDIA, parts_of, read_message
from safedecode._chat.plain_text import PlainText
from safedecode._core import Keywords
from safedecode._core.media import at_positions
from safedecode._vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]
# The part of a processor that reads each kind of media.
_PROCESSORS = {
    "image": ["image_processor"],
    "audio": ["audio_processor", "feature_extractor"],
    "video": ["video_processor"],
}
_REASONING = "reasoning_content"  # as the value of `continue_final_message`: the part that goes on


def is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and not (prompt and is_message(prompt[0]))


class Encoded(NamedTuple):
    tokens: list[int]
    media: Mapping[str, Any]  # the model's other inputs, such as `pixel_values`


def encode(
    tokenizer: Any,
    prompt: Any,
    template_options: Keywords | None = None,
    note: str = "",
    *,
    allow_control_tokens: bool = False,
) -> Encoded:
    """One prompt, as the model takes it. A `note` of ours follows the last thing that the user said."""
    options = template_options or {}
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if isinstance(prompt, RawText) or (isinstance(prompt, str) and not has_template):
        if any(value is not None for value in options.values()):
            raise SafeDecodeError("chat_template_kwargs would have no effect: this prompt goes through no template")
        return _encoded_raw(tokenizer, prompt, note)

    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if options.get("continue_final_message", True) and (reasoning := _unfinished_reasoning(given)):
        # As content, it is checked and kept from spelling control tokens like any other.
        given = [*given[:-1], {"role": "assistant", "content": reasoning}]
        options = {**options, "continue_final_message": _REASONING}
    vocabulary = Vocabulary.of(tokenizer)
    plain_text = PlainText(vocabulary, _typed_placeholders(tokenizer, options))
    messages: Messages = normalize_messages(
        given,
        None if options.get("chat_template") else vocabulary,
        list if allow_control_tokens else plain_text.marked,
    )
    if not has_template:
        raise SafeDecodeError("this tokenizer has no chat template, so the prompt must be a string")
    if note:
        messages = _with_note(messages, note)
    if not plain_text.has_marks:
        return _encoded_messages(tokenizer, messages, options)
    if not plain_text.is_needed(_rendered(tokenizer, messages, {**options, "tokenize": False})):
        return _encoded_messages(tokenizer, plain_text.unmarked(messages), options)
    return _without_marks(_encoded_messages(tokenizer, messages, options), plain_text)


class RawText(str):
    """A prompt to continue as it stands, though the model has a chat template."""

    tokens: Sequence[int] = ()  # if it was given as these, which encoding its text need not give back

    @classmethod
    def of_tokens(cls, tokens: Sequence[int], vocabulary: Vocabulary) -> Self:
        text = cls(vocabulary.join(tokens).decode(errors="replace"))
        text.tokens = tokens
        return text


def _unfinished_reasoning(messages: Any) -> str:
    """Returns the reasoning of the last turn, if that is the assistant's and holds nothing else."""
    if not isinstance(messages, list | tuple) or len(messages) < 2:
        return ""
    last = read_message(messages[-1])
    if last["role"] != "assistant" or last["content"] or "tool_calls" in last:
        return ""
    return str(last.get(_REASONING, ""))


def _encoded_raw(tokenizer: Any, prompt: str, note: str) -> Encoded:
    """A text that is continued as it stands, so the note comes before it. It gets no second BOS."""
    if isinstance(prompt, RawText) and prompt.tokens and not note:
        return Encoded([*prompt.tokens], {})
    bos = Vocabulary.of(tokenizer).template_variables.get("bos_token", "")
    own_bos = bos if prompt.startswith(bos) else ""
    text = prompt
    if note:
        text = f"{own_bos}{note}\n\n{prompt.removeprefix(own_bos)}"
    tokens = _tokenised(tokenizer, text, add_special_tokens=True).tokens
    if own_bos:
        bos_id = Vocabulary.of(tokenizer).encode(bos)[-1]
        adds_bos = Vocabulary.of(tokenizer).encode("", add_special_tokens=True)[:1] == [bos_id]
        if adds_bos:
            del tokens[0]
    return Encoded(tokens, {})


def _encoded_messages(tokenizer: Any, messages: Messages, options: Keywords) -> Encoded:
    if not _has_media(tokenizer, messages, options):
        return _tokenised(tokenizer, _rendered(tokenizer, messages, {**options, "tokenize": False}))
    inputs = _rendered(tokenizer, messages, {**options, "tokenize": True, "return_dict": True, "return_tensors": "pt"})
    media = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    return Encoded(inputs["input_ids"][0].tolist(), media)


def _typed_placeholders(tokenizer: Any, options: Keywords) -> list[str]:
    """Those of a processor's placeholders that its template does not write, so that the caller has to."""
    source = options.get("chat_template") or str(getattr(tokenizer, "chat_template", ""))
    placeholders = []
    for kind, readers in _PROCESSORS.items():
        name = getattr(tokenizer, f"{kind}_token", None)
        is_read = any(getattr(tokenizer, reader, None) for reader in readers)
        if name and is_read and kind not in source.lower():
            placeholders.append(str(name))
    return placeholders


def _without_marks(encoded: Encoded, plain_text: PlainText) -> Encoded:
    """Takes the marks out of the tokens, and out of any input that has an entry for each token."""
    kept = plain_text.unmarked_tokens(encoded.tokens)
    positions = [position for position, _ in kept]
    media = at_positions(encoded.media, len(encoded.tokens), positions)
    return Encoded([token for _, token in kept], media)


def _tokenised(tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> Encoded:
    if len(text) > MAX_PROMPT_LENGTH:  # merely to tokenise it would take gigabytes
        raise SafeDecodeError(f"a prompt may have at most {MAX_PROMPT_LENGTH:,} characters, got {len(text):,}")
    if not (tokens := Vocabulary.of(tokenizer).encode(text, add_special_tokens=add_special_tokens)):
        raise SafeDecodeError("the prompt is empty")
    return Encoded(tokens, {})


def _has_media(tokenizer: Any, messages: Messages, options: Keywords) -> bool:
    """Refuses a part that would not reach the model: a template passes over those that it does not know."""
    kinds = {str(part["type"]) for part in parts_of(messages)}
    for kind in sorted(kinds & _PROCESSORS.keys()):
        if not any(getattr(tokenizer, name, None) for name in _PROCESSORS[kind]):
            raise SafeDecodeError(
                f"a message has a part of the type {kind!r}, which needs a transformers model that takes {kind}, "
                "and its processor in place of the tokenizer"
            )
    source = options.get("chat_template") or str(tokenizer.chat_template)
    for part in parts_of([message for message in messages if message["role"] != "tool"]):
        if part["type"] not in ("text", *MEDIA) and not re.search(rf"['\"]{re.escape(str(part['type']))}['\"]", source):
            raise SafeDecodeError(f"the model's chat template has no place for this part of a message: {part!r:.80}")
    return not kinds.isdisjoint(MEDIA)


def _rendered(tokenizer: Any, messages: Messages, options: Keywords) -> Any:
    continues = options.get("continue_final_message", messages[-1]["role"] == "assistant")
    if continues == _REASONING:
        return _rendered_in_reasoning(tokenizer, messages, options)
    switches = {"add_generation_prompt": not continues, "continue_final_message": continues}
    try:
        return tokenizer.apply_chat_template(messages, **{**switches, **options})
    except Exception as error:  # a template is a program, and may fail in any way
        refuser = "processor" if options["tokenize"] else "chat template"
        raise SafeDecodeError(f"the model's {refuser} refused the messages: {error!s:.500}") from error


def _rendered_in_reasoning(tokenizer: Any, messages: Messages, options: Keywords) -> str:
    """Renders a prompt whose last message is open reasoning. A template would close that, or leave it out."""
    if options["tokenize"]:
        raise SafeDecodeError("unfinished reasoning cannot be continued in a conversation with pictures or sounds")
    head: str = _rendered(tokenizer, messages[:-1], {**options, "continue_final_message": False})
    vocabulary = Vocabulary.of(tokenizer)
    opener, _ = ChatFormat.of(vocabulary).reasoning_markers
    # The template may itself have opened the reasoning, or have written an empty one.
    if opener.strip() in Prompt(vocabulary, _tokenised(tokenizer, head).tokens).open_end:
        head = head.rpartition(opener.strip())[0]
        opener = opener.lstrip()
    return f"{head}{opener}{read_message(messages[-1])['content']}"


def _with_note(messages: Messages, note: str) -> Messages:
    """Not a system turn, which some templates refuse and others would put in place of their own."""
    at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    if at is None:
        raise SafeDecodeError("schema_in_prompt adds the schema to the user's last message, but there is none")
    content = messages[at].get("content") or ""
    added = f"\n\n{note}"
    content = content + added if isinstance(content, str) else [*content, {"type": "text", "text": added}]
    return [*messages[:at], {**messages[at], "content": content}, *messages[at + 1 :]]
