"""The headers that divide a prompt into turns: a template's own, or those of a known family."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from safedecode._reading.markers import CONTROL, Markers
from .probes import Cutter, Probes

ChatRole = Literal["system", "user", "assistant", "tool"]

_END_LENGTH = 400  # more than any template writes after a turn's text
_find_text = re.compile(r"\S").search
_RESULT_OPENERS = ("<tool_response>", "<tool_result>", "<function_results>")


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
    that every header passes, for a quicker search. A user's turn is a tool's result if it begins with `result_opener`.
    """

    def __init__(
        self,
        headers: Sequence[TurnHeader],
        ends: Mapping[ChatRole, str],
        *,
        joins_replies: bool = False,
        is_learnt: bool = False,
        begins: str = "",
        result_opener: str = f"{CONTROL}?(?:{'|'.join(_RESULT_OPENERS)})",
    ) -> None:
        self._headers = list(headers)
        alternatives = "|".join(f"({header.pattern})" for header in headers) or "(?!)"
        self._any_header = re.compile(f"{begins}(?:{alternatives})")
        self._ends = {role: re.compile(rf"(?:{pattern})\s*+\Z") for role, pattern in ends.items() if pattern}
        self._result_opener = re.compile(rf"\s*(?:{result_opener})")
        self.joins_replies = joins_replies
        self._user_has_end = is_learnt and "user" in self._ends

    def first_header(self, text: str) -> re.Match[str] | None:
        return next((match for match in self._any_header.finditer(text) if not self._header_of(match).after), None)

    def split(self, text: str, start: int, first: ChatRole) -> list[TurnSpan]:
        """The turns from `start` on, less their headers and ends. The last is the open end; no other is blank."""
        turns: list[TurnSpan] = []
        role = first
        is_headed = False
        for match in self._any_header.finditer(text, start):
            header = self._header_of(match)
            ending = self._ending(role, text, start, match.start())
            end = ending.start() if ending else match.start()
            is_blank = not _find_text(text, start, end)
            previous = turns[-1].role if turns else None
            if is_headed and not is_blank:
                previous = role
            if header.after and previous not in header.after and not (is_headed and role in header.after):
                continue
            # A header of ordinary tokens, in the midst of a user's text, is the user's.
            if role == "user" and self._user_has_end and is_headed and not (ending or is_blank or CONTROL in match[0]):
                continue
            if self.joins_replies and role == header.role == "assistant":
                continue
            if not is_blank:
                is_result = role == "user" and self._result_opener.match(text, start)
                turns.append(TurnSpan("tool" if is_result else role, start, end))
            role = header.role
            start = match.end()
            is_headed = True
        return [*turns, TurnSpan(role, start, len(text))]

    def without_end(self, role: ChatRole, text: str) -> str:
        ending = self._ending(role, text, 0, len(text))
        return text[: ending.start()] if ending else text

    def _ending(self, role: ChatRole, text: str, start: int, end: int) -> re.Match[str] | None:
        return self._ends[role].search(text, max(start, end - _END_LENGTH), end) if role in self._ends else None

    def _header_of(self, match: re.Match[str]) -> TurnHeader:
        return self._headers[(match.lastindex or 1) - 1]


class TurnLearner:
    """A gap between two turns is the end of one and the header of the next.

    The header is the gap's shortest ending that stands in no gap before another role.
    """

    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._headers: list[TurnHeader] = []
        self._ends: defaultdict[ChatRole, set[str]] = defaultdict(set)

    def learn(self, probes: Probes, reply_start: str, family: Markers) -> None:
        to_user = probes.answer_to_user or ""
        to_answer = probes.user_to_answer or ""
        if not (to_user.strip() and reply_start.strip()):
            return
        assistant = self._divide(reply_start, "user", "assistant", [to_user])
        user = self._divide(to_user, "assistant", "user", [to_answer, probes.after_answer or ""])
        self._add_end("assistant", probes.after_answer or "")
        self._add_end("system", (probes.system_to_user or "").removesuffix(user))
        first = probes.start_to_user or ""
        if not self._cutter.tag.sub("", first.removesuffix(user)).strip():  # tags that stand before any first turn
            self._add_end("system", first.removesuffix(user))
        if not first.endswith(user) and (bare := self._cutter.common_end(first, user)).strip():
            self._headers.append(TurnHeader("user", r"(?:^|(?<=[\s>]))" + self._pattern(bare.lstrip(), []), (None,)))
        system = self._learn_system(probes.start_to_system or "", user, [to_user, to_answer])
        if probes.call_to_result is not None and probes.after_result is not None:
            others = [to_user, to_answer, system, probes.user_to_call or ""]
            gap = probes.call_to_result.rpartition(assistant)[2].rpartition(family.call_closer or assistant)[2]
            self._learn_result(gap, user, system, others)
            self._learn_after_result(probes.after_result, assistant, family, others)

    def turn_format(self, reasoning_closer: str) -> TurnFormat:
        headers = list(dict.fromkeys(self._headers))
        ends = {role: "|".join(sorted(patterns)) for role, patterns in self._ends.items()}
        joins_replies = any(re.search(header.pattern, reasoning_closer) for header in headers)
        opener = "|".join(map(self._cutter.pattern, _RESULT_OPENERS))
        return TurnFormat(headers, ends, joins_replies=joins_replies, is_learnt=True, result_opener=opener)

    def _learn_system(self, gap: str, user: str, others: list[str]) -> str:
        """Learns the system turn's header from the `gap` before its text, and returns it.

        The template's own instructions may follow the header, and hold tags that are no headers.
        """
        like_users = self._header_like(user, gap)
        header = like_users or self._cutter.distinct_end(gap, others)
        if not header:
            header = "" if "\n" in gap else gap
        if core := self._cutter.distinct_words(header, others):
            header = core + re.split(r"(?<=\n)(?!\n)", header.removeprefix(core))[0]
            is_anywhere = like_users or self._cutter.has_control(core) or self._ends["user"]
            self._headers.append(TurnHeader("system", self._pattern(header, others), None if is_anywhere else (None,)))
        return header

    def _learn_result(self, gap: str, user: str, system: str, others: list[str]) -> None:
        """Learns what comes before a tool's result: a header of its own, or a wrapper in a user's turn."""
        rest = (
            gap.rpartition(user)[2] if user in gap else self._header_like(user, gap) or self._header_like(system, gap)
        )
        new_tags = (tag for tag in self._cutter.tag.finditer(gap) if not any(tag[0] in other for other in others))
        header = rest or next((gap[tag.start() :] for tag in new_tags), "")
        if self._cutter.tag.search(header) and self._cutter.distinct_words(header, others):
            # First, since it may begin as the system's does.
            self._headers.insert(0, TurnHeader("tool", self._pattern(header, others), ("assistant", "tool")))
            before = gap.removesuffix(header)
            first_tag = self._cutter.tag.search(before)
            self._add_end("assistant", before[first_tag.start() :] if first_tag else "")

    def _header_like(self, header: str, gap: str) -> str:
        """The ending of a gap that begins with the same tag as another header."""
        tag = self._cutter.tag.match(header)
        return gap[gap.rindex(tag[0]) :] if tag and tag[0] in gap else ""

    def _learn_after_result(self, after: str, assistant: str, family: Markers, others: list[str]) -> None:
        if assistant.strip() in after:
            self._add_end("tool", after.partition(assistant.strip())[0])
            return
        for marker in filter(None, (family.reasoning_opener.strip(), family.reasoning_closer.strip())):
            after = after.partition(marker)[0]
        if self._cutter.distinct_end(after, others):  # the end of the results is all the header that the reply has
            self._divide(after, "tool", "assistant", others, after=("tool",))

    def _divide(
        self,
        gap: str,
        before: ChatRole,
        role: ChatRole,
        others: list[str],
        after: tuple[ChatRole | None, ...] | None = None,
    ) -> str:
        header = self._cutter.distinct_end(gap, others) or gap
        self._headers.append(TurnHeader(role, self._pattern(header, others), after))
        self._add_end(before, gap.removesuffix(header))
        return header

    def _add_end(self, role: ChatRole, text: str) -> None:
        """Adds a text, and each beginning of it that ends in a tag, to the ways in which a role's turn may end.

        Only a part of it may be written, as between two results in one turn.
        """
        text = text.replace("><", "> <")  # some write whitespace there in all turns but the last
        starts = [text[: tag.end()] for tag in self._cutter.tag.finditer(text)]
        self._ends[role] |= {self._cutter.pattern(start) for start in (*starts, text.rstrip()) if start.strip()}

    def _pattern(self, header: str, others: list[str]) -> str:
        """A regular expression for a header. What follows the part that tells the role is optional."""
        cutter = self._cutter
        body = header.rstrip()
        core = (cutter.tag.search(body) and cutter.distinct_words(body, others)) or body
        lead = core[: len(core) - len(core.lstrip())]
        start = re.escape(lead) + cutter.pattern(core.lstrip()) + (r"\b" if core[-1].isalnum() else "")
        rest = (cutter.pattern(body.removeprefix(core)), re.escape(header.removeprefix(body)))
        # SentencePiece puts a space after a control token.
        return start + "".join(f"(?: ?{pattern})?" for pattern in rest if pattern)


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
    """The turn format of a known family. With no template to go by, a marker need not be a control token."""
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
