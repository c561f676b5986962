"""The markers of chat formats. To support another format, add its markers to the tables here."""

import re
from typing import Literal, NamedTuple

from safedecode._reading.listing import TOOL_CALL


class Marker(NamedTuple):
    """Every pattern ends in `>` or `]`: the reader looks for markers only after those."""

    kind: Literal["reasoning", "answer", "listing", "header", "turn"]
    pattern: str
    closer: str = ""  # the text that ends what the marker opens
    language: str | None = None


def _reasoning(opener: str, closer: str) -> list[Marker]:
    return [Marker("reasoning", re.escape(opener), closer), Marker("answer", re.escape(closer))]


def _tool_call(opener: str, closer: str = "") -> Marker:
    return Marker("listing", opener, closer, TOOL_CALL)


_HARMONY_HEADER = r"[^<]*(?:<\|(?:channel|constrain)\|>[^<]*)*<\|message\|>"
_MARKERS = [
    *_reasoning("<think>", "</think>"),  # Qwen, DeepSeek and most others
    *_reasoning("<thinking>", "</thinking>"),
    *_reasoning("<seed:think>", "</seed:think>"),
    *_reasoning("[THINK]", "[/THINK]"),  # Mistral
    *_reasoning("<|channel>", "<channel|>"),  # Gemma
    _tool_call("<tool_call>", "</tool_call>"),  # Qwen, Hermes
    _tool_call("<tool_calls>", "</tool_calls>"),
    _tool_call("<function_calls>", "</function_calls>"),
    _tool_call("<function_call>", "</function_call>"),
    _tool_call(r"<function=[^<>\s]+>", "</function>"),  # Llama 3
    _tool_call(r"<\|python_tag\|>"),
    _tool_call(r"\[TOOL_CALLS\]"),  # Mistral
    _tool_call("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),  # DeepSeek
    _tool_call("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    _tool_call("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    _tool_call("<start_function_call>", "<end_function_call>"),  # Gemma
    _tool_call(r"<\|tool_call>", "<tool_call|>"),
    # gpt-oss names a channel, and perhaps a recipient, in a header before each message.
    _tool_call(rf"(?:<\|channel\|>\w+ )?to={_HARMONY_HEADER}", "<|call|>"),
    Marker("reasoning", r"<\|channel\|>analysis<\|message\|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    Marker("answer", rf"<\|channel\|>{_HARMONY_HEADER}"),
    Marker("header", r"<\|(?:start|channel)\|>"),
    Marker("listing", r"(?:^|(?<=[\n>])) *<script[^<>]*>", "</script>", "javascript"),
    Marker("listing", r"(?:^|(?<=[\n>])) *<style[^<>]*>", "</style>", "css"),
    Marker("listing", r"(?:^|(?<=[\n>])) *<pre(?: [^<>]*)?>", "</pre>", "text"),
    Marker(
        "turn", r"<\|(?:im_end|eot_id|eom_id|endoftext|end_of_text)\|>|<end_of_turn>|<turn\|>|<｜end▁of▁sentence｜>"
    ),
]
_STRUCTURE = re.compile(
    r"think|tool|function|python_tag|channel|arg|call|DSML|escape|<\|(?:message|constrain|start|end|\")\|>", re.I
)
MARKER_LENGTH = 160
_ANY_MARKER = re.compile("|".join(rf"((?:{marker.pattern})\Z)" for marker in _MARKERS))


def marker_at_end(text: str) -> tuple[Marker, int] | None:
    """The marker that `text` ends in, and its length."""
    match = _ANY_MARKER.search(text)
    return (_MARKERS[match.lastindex - 1], len(match[0])) if match and match.lastindex else None


def is_in_reply(control_token: str) -> bool:
    """Whether a control token belongs to the structure of a reply, as `<think>` does and a pad does not."""
    return _STRUCTURE.search(control_token) is not None


class Turn(NamedTuple):
    own: bool  # written by the model
    start: int
    end: int


_TURN_HEADER = re.compile(
    r"""(?=[<\[])(?:
      (?:<\|im_start\|>|<start_of_turn>|<\|turn>|<\|start\|>) (\w+) (?:\n|<\|im_sep\|>)?
    | <\|start_(?:header_id|of_role)\|> (\w+) <\|end_(?:header_id|of_role)\|> \n{0,2}
    | <[|｜] (?i:(user|assistant|system|chatbot)(?:_token)?) [|｜]> \n?
    | \[(/?INST)\] | <\|(?:im_end|eot_id|endoftext|end_of_text|begin_of_text)\|> | </?s> | <end_of_turn> )""",
    re.VERBOSE,
)
_PLAIN_TURN_HEADER = re.compile(r"^(?:### ?)?(?i:(user|human|system|instruction|assistant|response|ai|bot)):", re.M)
_OWN_ROLES = frozenset(["assistant", "model", "chatbot", "/inst", "response", "ai", "bot"])


def split_turns(prompt: str, *, plain: bool = True) -> list[Turn]:
    """The turns of a prompt, less their headers. The last is the open end, which the reply continues.

    With `plain`, labels such as `User:` divide a prompt that has no chat markers.
    """
    headers = list(_TURN_HEADER.finditer(prompt))
    if plain and not any(header.lastindex for header in headers):
        headers = sorted([*headers, *_PLAIN_TURN_HEADER.finditer(prompt)], key=re.Match.start)
    turns, own, start = [], False, 0
    for header in headers:
        turns.append(Turn(own, start, header.start()))
        own, start = bool(header.lastindex) and header[header.lastindex or 0].lower() in _OWN_ROLES, header.end()
    return [*turns, Turn(own, start, len(prompt))]
