"""Divides a prompt into turns, by the headers of one family."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from safedecode._reading.markers import CONTROL

ChatRole = Literal["system", "user", "assistant", "tool"]

_END_LENGTH = 400  # more than any template writes after a turn's text
_find_text = re.compile(r"\S").search
_TOOL_RESULT = re.compile(rf"\s*{CONTROL}?<(?:tool_response|tool_result|function_results)>")


class TurnHeader(NamedTuple):
    role: ChatRole
    pattern: str  # with no groups, and `CONTROL` before each control token
    after: tuple[ChatRole | None, ...] | None = None  # the only turns that it may follow; None stands for no turn


class TurnSpan(NamedTuple):
    role: ChatRole
    start: int
    end: int


class TurnFormat:
    """`ends` has a pattern for what follows the text of each role's turn, which is sure to be there if `is_learnt`.

    With `joins_replies`, the assistant's header also stands between the parts of one reply. `begins` is a lookahead
    that every header passes, for a quicker search.
    """

    def __init__(
        self,
        headers: Sequence[TurnHeader],
        ends: Mapping[ChatRole, str],
        *,
        joins_replies: bool = False,
        is_learnt: bool = False,
        begins: str = "",
    ) -> None:
        self._headers = list(headers)
        alternatives = "|".join(f"({header.pattern})" for header in headers) or "(?!)"
        self._any_header = re.compile(f"{begins}(?:{alternatives})")
        self._ends = {role: re.compile(rf"(?:{pattern})\s*+\Z") for role, pattern in ends.items() if pattern}
        self.joins_replies = joins_replies
        self._user_has_end = is_learnt and "user" in self._ends

    def first_header(self, text: str) -> re.Match[str] | None:
        return next((match for match in self._any_header.finditer(text) if not self._header_of(match).after), None)

    def split(self, text: str, start: int, first: ChatRole) -> list[TurnSpan]:
        """The turns from `start` on, less their headers and ends. The last is the open end; no other is blank."""
        turns: list[TurnSpan] = []
        role, is_headed = first, False
        for match in self._any_header.finditer(text, start):
            header = self._header_of(match)
            ending = self._ending(role, text, start, match.start())
            end = ending.start() if ending else match.start()
            is_blank = not _find_text(text, start, end)
            previous = role if is_headed and not is_blank else turns[-1].role if turns else None
            if header.after and previous not in header.after and not (is_headed and role in header.after):
                continue
            # A header of ordinary tokens, in the midst of a user's text, is the user's.
            if role == "user" and self._user_has_end and is_headed and not (ending or is_blank or CONTROL in match[0]):
                continue
            if self.joins_replies and role == header.role == "assistant":
                continue
            if not is_blank:
                turns.append(
                    TurnSpan("tool" if role == "user" and _TOOL_RESULT.match(text, start) else role, start, end)
                )
            role, start, is_headed = header.role, match.end(), True
        return [*turns, TurnSpan(role, start, len(text))]

    def without_end(self, role: ChatRole, text: str) -> str:
        ending = self._ending(role, text, 0, len(text))
        return text[: ending.start()] if ending else text

    def _ending(self, role: ChatRole, text: str, start: int, end: int) -> re.Match[str] | None:
        return self._ends[role].search(text, max(start, end - _END_LENGTH), end) if role in self._ends else None

    def _header_of(self, match: re.Match[str]) -> TurnHeader:
        return self._headers[(match.lastindex or 1) - 1]


_ROLE_NAMES: dict[ChatRole, str] = {
    "system": "system|developer",
    "user": "user|human|instruction",
    "assistant": "assistant|model|chatbot|response|ai|bot",
    "tool": r"tool|ipython|observation|functions\.[\w.-]+",
}
_KNOWN_END = (
    r"</s>|<\|(?:im_end|eot_id|eom_id|eot|end|endoftext|end_of_text|END_OF_TURN_TOKEN)\|>|<end_of_turn>|<turn\|>"
    r"|<｜end▁of▁sentence｜>"
)


def _known(headers: list[TurnHeader], *, joins_replies: bool = False) -> TurnFormat:
    """With no template to go by, a marker counts whether or not it is a control token."""
    either = [
        header._replace(pattern=re.sub(r"(?<!\?)(<|\\\[)", rf"{CONTROL}?\1", header.pattern)) for header in headers
    ]
    ends = dict.fromkeys(_ROLE_NAMES, rf"{CONTROL}?(?:{_KNOWN_END})")
    return TurnFormat(either, ends, joins_replies=joins_replies, begins=rf"(?=[{CONTROL}<\[])")


def _named(shape: str) -> list[TurnHeader]:
    return [TurnHeader(role, shape.replace("ROLE", f"(?i:{names})")) for role, names in _ROLE_NAMES.items()]


KNOWN_TURNS = [
    _known(_named(r"<\|im_start\|> ?ROLE\b(?:\n|<\|im_sep\|>)?")),
    _known(_named(r"(?:<start_of_turn>|<\|turn>)ROLE\b\n?")),
    _known(_named(r"<\|start\|>ROLE\b(?:<\|message\|>)?"), joins_replies=True),
    _known(_named(r"<\|start_(?:header_id|of_role)\|>ROLE<\|end_(?:header_id|of_role)\|>\n{0,2}")),
    _known(_named(r"<\|header_start\|>ROLE<\|header_end\|>\n{0,2}")),
    _known(_named(r"<[|｜]ROLE(?:_TOKEN)?[|｜]>\n?")),
    _known([TurnHeader("user", r"\[INST\]"), TurnHeader("assistant", r"\[/INST\]")]),
]
LABELLED_TURNS = TurnFormat(_named(r"(?:### ?)?ROLE:"), {}, begins="(?m:^)")
