"""The markers and headers that divide a reply into reasoning, content and calls, and when one is only mentioned."""

import re
from typing import Literal, NamedTuple

from .words import TokenText, signs_of

ReplyPart = Literal["content", "reasoning", "call", "header"]
_Kind = Literal["reasoning", "reasoning end", "header", "call", "turn end"]

# In the text that markers are sought in, this noncharacter stands before a control token's name. So a marker that is
# a control token is matched by its id, and never by ordinary tokens that spell it.
CONTROL = "\uffff"
TAG = re.compile(r"<[^<>\[\]\s]+>|</?｜[^<>\n]+>|\[/?[A-Z_]+\]")
_INDENT = re.compile(r"(?<=\n)( {2,})")
_LONGEST_TOKEN = 256  # bytes
_TOKENS_KEPT = 2**15  # nearly all text is made of fewer tokens, which take about 15 MB
_LONGEST_HEADER = 160  # a channel, a tool's name and a content type take less


class Markers(NamedTuple):
    """One family's, as its template writes them, whitespace and all; "" where it has none."""

    reasoning_opener: str = ""
    reasoning_closer: str = ""
    content_opener: str = ""  # a family that has one begins each part of a reply with a header
    call_opener: str = ""
    call_closer: str = ""
    turn_end: str = ""


THINK = Markers("<think>\n", "\n</think>\n\n")  # Qwen's and DeepSeek's, which fine-tunes of every family are taught
KNOWN_REASONING = [
    THINK,
    Markers("<thinking>\n", "\n</thinking>\n\n"),
    Markers("<seed:think>", "</seed:think>\n"),
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<|channel>", "<channel|>"),  # Gemma
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markers(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        " to=functions.",
        "<|call|>",
    ),
]
KNOWN_CALLS = [
    Markers(call_opener=opener, call_closer=closer)
    for opener, closer in {
        "<tool_call>": "</tool_call>",  # Qwen, Hermes
        "<tool_calls>": "</tool_calls>",
        "<function_calls>": "</function_calls>",
        "<function_call>": "</function_call>",
        "<function=": "</function>",  # Llama 3
        "<|python_tag|>": "",
        "<|python_start|>": "<|python_end|>",  # Llama 4
        "[TOOL_CALLS]": "",  # Mistral
        "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",  # DeepSeek
        "<｜tool▁call▁begin｜>": "<｜tool▁call▁end｜>",
        "<｜DSML｜function_calls>": "</｜DSML｜function_calls>",
        "<start_function_call>": "<end_function_call>",  # Gemma
        "<|tool_call>": "<tool_call|>",
        "<|tool_call|>": "",  # Granite 3, Phi
        "<|tool_call_start|>": "<|tool_call_end|>",  # LFM
    }.items()
]
KNOWN_ENDS = [
    Markers(turn_end=end)
    for end in "<|im_end|> <|eot_id|> <|eom_id|> <|endoftext|> <|end_of_text|> <end_of_turn> <turn|>".split()
] + [Markers(turn_end="<｜end▁of▁sentence｜>")]
KNOWN = [*KNOWN_REASONING, *KNOWN_CALLS, *KNOWN_ENDS]


class Marker(NamedTuple):
    kind: _Kind
    text: str  # with `CONTROL` before each control token
    family: Markers
    is_own: bool  # the model's, rather than another family's that it may be imitating or only mentioning

    @property
    def length(self) -> int:
        return len(self.text) - self.text.count(CONTROL)


class ReplyFormat:
    """The markers that count in one model's replies. `controls` names the control tokens among them."""

    def __init__(self, own: list[Markers], foreign: list[Markers], controls: dict[int, str]) -> None:
        self.controls = controls
        names = sorted(self.controls.values(), key=len, reverse=True)
        self._split_at_controls = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})").split
        thinking = next((family for family in own if family.reasoning_closer), Markers())
        self.reasoning_opener = thinking.reasoning_opener
        self.reasoning_closer = thinking.reasoning_closer
        self.first = own[0] if own else Markers()
        self.content_opener = self.first.content_opener
        markers = [
            Marker(kind, self.marked(text), family, family in own)
            for family in [*own, *foreign]
            for kind, text in _sought(family)
            if text
        ]
        self._markers = sorted(markers, key=lambda marker: (not marker.is_own, -marker.length))
        self._texts = tuple(marker.text for marker in markers)
        closers = [trimmed(text) for family in [*own, *foreign] for text in (family.call_closer, family.content_opener)]
        self.last_characters = frozenset(text[-1] for text in (*self._texts, *closers, *names, ">") if text)
        self.triggers = signs_of("".join(self.last_characters))
        # Where a call's arguments stand between tags: how the text ends at the start of one, and after the last.
        self.value_start = self.value_end = re.compile("(?!)")
        self.token_texts: dict[bytes, TokenText] = {}
        last = re.escape("".join(sorted(self.last_characters)))
        self._split_after_markers = re.compile(rf"[^{last}]*[{last}]|.+", re.DOTALL).findall

    def analyse(self, data: bytes) -> TokenText | None:
        """Describes a token's bytes, and keeps that in `token_texts`.

        Returns None for bytes that are no whole text, or more than a token.
        """
        try:
            token_text = TokenText(data.decode()) if 0 < len(data) <= _LONGEST_TOKEN else None
        except UnicodeDecodeError:
            return None
        if token_text:
            stretches = [
                part for text in self._split_after_markers(token_text.text) for part in _INDENT.split(text) if part
            ]
            token_text.stretches = tuple(map(TokenText, stretches)) if len(stretches) > 1 else ()
            if len(self.token_texts) >= _TOKENS_KEPT:
                self.token_texts.clear()
            self.token_texts[data] = token_text
        return token_text

    def marked(self, text: str) -> str:
        """A text as it would be sought, were it encoded by the tokenizer."""
        return "".join(CONTROL * (at % 2) + part for at, part in enumerate(self._split_at_controls(text)))

    def stretches(self, text: str, token: int | None) -> list[tuple[str, bool]]:
        """A token's text, cut wherever a marker may end, and whether each stretch is a control token.

        With no `token`, the name of a control token counts as that token.
        """
        if token is None:
            parts = enumerate(self._split_at_controls(text))
            return [each for at, part in parts for each in ([(part, True)] if at % 2 else self.stretches(part, -1))]
        if token in self.controls and (name := text.lstrip("\ufffd")):  # half a character may come before it
            return [*self.stretches(text.removesuffix(name), -1), (name, True)]
        return [(stretch, False) for stretch in self._split_after_markers(text)]

    def opened_reasoning(self, text: str) -> int:
        """The length of the reasoning opener that a text ends in, with the whitespace after it."""
        core = text.rstrip()
        marker = self.marker_at_end(self.marked(core))
        return marker.length + len(text) - len(core) if marker and marker.kind == "reasoning" else 0

    def begun_marker(self, text: str) -> int:
        """How many of a text's last characters may be the start of a marker. A control token comes whole."""
        starts = (marker[:size] for marker in self._texts if text[-1:] in marker for size in range(1, len(marker)))
        return max((len(start) for start in starts if text.endswith(start)), default=0)

    def marker_at_end(self, text: str) -> Marker | None:
        if not text.endswith(self._texts):
            return None
        return next(marker for marker in self._markers if text.endswith(marker.text))


def trimmed(marker: str) -> str:
    """A marker less the whitespace that a model may vary. It never ends in a letter, which a token might continue."""
    core = marker.strip()
    if core[-1:].isalnum() and not marker.endswith(core):
        return marker.lstrip()[: len(core) + 1]
    return re.sub(r"\w+\.?\Z", "", core)


def _sought(family: Markers) -> list[tuple[_Kind, str]]:
    call = trimmed(family.call_opener)
    header = TAG.match(family.content_opener)
    is_call_a_header = bool(family.content_opener) and not call.endswith(">")
    return [
        ("reasoning", trimmed(family.reasoning_opener)),
        ("reasoning end", trimmed(family.reasoning_closer)),
        ("header", header[0] if header else ""),
        ("header" if is_call_a_header else "call", call),
        ("turn end", trimmed(family.turn_end)),
    ]


_FIRST = re.compile(rf"\s*({TAG.pattern}|\w*\W?)")
_LAST = re.compile(rf"(?:{TAG.pattern}|.)\Z", re.DOTALL)


class Header(NamedTuple):
    """What some families write before each part of a reply, such as `<|channel|>final<|message|>`."""

    family: Markers
    start: int
    text: str = ""
    lead: str = ""  # what is still to come of the marker that began it, as "assistant" is after `<|end|><|start|>`
    may_reason: bool = True

    def plus(self, text: str) -> "Header":
        return self._replace(text=self.text + text)

    @property
    def endings(self) -> tuple[str, ...]:
        """The texts that may complete it as its template would: to content first, then to reasoning."""
        family = self.family
        openers = (family.content_opener, family.reasoning_opener * self.may_reason)
        whole = (self.lead + opener for opener in openers if opener)
        return tuple(way[len(self.text) :] for way in whole if way.startswith(self.text)) or (self._terminator,)

    @property
    def to_content(self) -> str:
        family = self.family
        ending = self.endings[0]
        reasons = family.reasoning_opener and (self.text + ending).endswith(family.reasoning_opener)
        return ending + (family.reasoning_closer + family.content_opener if reasons else "")

    @property
    def announced(self) -> ReplyPart | None:
        """The part that follows, once the header is whole."""
        family = self.family
        text = self.text
        if not text.strip() or not text.endswith(self._terminator):
            return None
        is_call = trimmed(family.call_opener) in text and not text.endswith(trimmed(family.content_opener))
        return "call" if is_call else "content"

    @property
    def is_plausible(self) -> bool:
        """Whether this may still be a header. False once the text shows that the model wrote none here."""
        family = self.family
        text = self.text.lstrip()
        lead = self.lead.strip()
        if lead.startswith(text):
            return len(self.text) <= _LONGEST_HEADER
        text = text.removeprefix(lead).lstrip()
        openers = [opener for opener in (family.reasoning_opener, family.content_opener, family.call_opener) if opener]
        firsts = [match[1] for match in map(_FIRST.match, openers) if match]
        # Where a bare name may stand in the header, anything may begin it.
        begins_well = not TAG.search(family.content_opener) or any(
            text.startswith(first) or first.startswith(text) for first in firsts
        )
        return begins_well and "\n" not in text and len(text) <= _LONGEST_HEADER

    @property
    def _terminator(self) -> str:
        last = _LAST.search(trimmed(self.family.content_opener))
        return last[0] if last else ""


# A call goes on with perhaps a name, and then a bracket or another marker.
_CALL_GOES_ON = re.compile(rf"\s*(?:[\[{{<{CONTROL}]|\w[\w.:-]*\"?\n?[\[{{(<>{CONTROL}])").match
_CALL_MAY_GO_ON = re.compile(r"\s{0,8}(?:\w[\w.:-]{0,99}\"?\n?)?").fullmatch
_SENTENCE_GOES_ON = re.compile(r" [a-z(]|[,.;:)'\"`*]").match
_NEW_LINE = re.compile(r"\n\s*\w").match


class PendingOpener(NamedTuple):
    """An opener that has been obeyed, while the text after it may still show that it was a mention."""

    marker: Marker
    start: int
    in_sentence: bool
    text: str = ""  # since the opener

    @property
    def is_mention(self) -> bool | None:
        """Whether the text after the marker shows that it was only mentioned. None while it is too soon to tell."""
        text = self.text
        if self.marker.kind != "call":
            return None if text == " " else bool(_SENTENCE_GOES_ON(text))
        if _CALL_GOES_ON(text):
            return False
        return None if _CALL_MAY_GO_ON(text) else self.in_sentence or bool(_SENTENCE_GOES_ON(text) or _NEW_LINE(text))
