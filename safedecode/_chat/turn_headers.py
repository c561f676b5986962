"""Learns how each role's turn begins and ends, from the gaps of a template."""

import re
from collections import defaultdict

from safedecode._chat.cutting import Cutter
from safedecode._chat.probes import Gaps
from safedecode._chat.turns import ChatRole, TurnFormat, TurnHeader
from safedecode._reading.markers import Markers


class TurnLearner:
    """A gap between two turns is the end of one and the header of the next.

    The header is the gap's shortest ending that stands in no gap before another role.
    """

    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._headers: list[TurnHeader] = []
        self._ends: defaultdict[ChatRole, set[str]] = defaultdict(set)

    def learn(self, gaps: Gaps, reply_start: str, family: Markers) -> None:
        to_user, to_answer = gaps.answer_to_user or "", gaps.user_to_answer or ""
        if not (to_user.strip() and reply_start.strip()):
            return
        assistant = self._divide(reply_start, "user", "assistant", [to_user])
        user = self._divide(to_user, "assistant", "user", [to_answer, gaps.after_answer or ""])
        self._add_end("assistant", gaps.after_answer or "")
        self._add_end("system", (gaps.system_to_user or "").removesuffix(user))
        first = gaps.start_to_user or ""
        if not self._cutter.tag.sub("", first.removesuffix(user)).strip():  # tags that stand before any first turn
            self._add_end("system", first.removesuffix(user))
        if not first.endswith(user) and (bare := self._cutter.common_end(first, user)).strip():
            self._headers.append(TurnHeader("user", r"(?:^|(?<=[\s>]))" + self._pattern(bare.lstrip(), []), (None,)))
        system = self._learn_system(gaps.start_to_system or "", user, [to_user, to_answer])
        if gaps.call_to_result is not None and gaps.after_result is not None:
            others = [to_user, to_answer, system, gaps.user_to_call or ""]
            gap = gaps.call_to_result.rpartition(assistant)[2].rpartition(family.call_closer or assistant)[2]
            self._learn_result(gap, user, system, others)
            self._learn_after_result(gaps.after_result, assistant, family, others)

    def turn_format(self, reasoning_closer: str) -> TurnFormat:
        headers = list(dict.fromkeys(self._headers))
        ends = {role: "|".join(sorted(patterns)) for role, patterns in self._ends.items()}
        joins_replies = any(re.search(header.pattern, reasoning_closer) for header in headers)
        return TurnFormat(headers, ends, joins_replies=joins_replies, is_learnt=True)

    def _learn_system(self, gap: str, user: str, others: list[str]) -> str:
        """The template's own instructions may follow the header, and hold tags that are no headers."""
        like_users = self._header_like(user, gap)
        header = like_users or self._cutter.telling_end(gap, others) or gap * (gap.count("\n") == 0)
        if core := self._cutter.telling_words(header, others):
            header = core + re.split(r"(?<=\n)(?!\n)", header.removeprefix(core))[0]
            is_anywhere = like_users or self._cutter.has_control(core) or self._ends["user"]
            self._headers.append(TurnHeader("system", self._pattern(header, others), None if is_anywhere else (None,)))
        return header

    def _learn_result(self, gap: str, user: str, system: str, others: list[str]) -> None:
        """A result has a header of its own, or is wrapped in a user's turn."""
        rest = (
            gap.rpartition(user)[2] if user in gap else self._header_like(user, gap) or self._header_like(system, gap)
        )
        new_tags = (tag for tag in self._cutter.tag.finditer(gap) if not any(tag[0] in other for other in others))
        header = rest or next((gap[tag.start() :] for tag in new_tags), "")
        if self._cutter.tag.search(header) and self._cutter.telling_words(header, others):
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
        if self._cutter.telling_end(after, others):  # the end of the results is all the header that the reply has
            self._divide(after, "tool", "assistant", others, after=("tool",))

    def _divide(
        self,
        gap: str,
        before: ChatRole,
        role: ChatRole,
        others: list[str],
        after: tuple[ChatRole | None, ...] | None = None,
    ) -> str:
        header = self._cutter.telling_end(gap, others) or gap
        self._headers.append(TurnHeader(role, self._pattern(header, others), after))
        self._add_end(before, gap.removesuffix(header))
        return header

    def _add_end(self, role: ChatRole, text: str) -> None:
        """Only a part of it may be written, as between two results in one turn."""
        starts = [text[: tag.end()] for tag in self._cutter.tag.finditer(text)]
        self._ends[role] |= {self._cutter.pattern(start) for start in (*starts, text.rstrip()) if start.strip()}

    def _pattern(self, header: str, others: list[str]) -> str:
        """Once it has told the role, the rest of a header is taken if it is there."""
        cutter, body = self._cutter, header.rstrip()
        core = (cutter.tag.search(body) and cutter.telling_words(body, others)) or body
        lead = core[: len(core) - len(core.lstrip())]
        start = re.escape(lead) + cutter.pattern(core.lstrip()) + (r"\b" if core[-1].isalnum() else "")
        rest = (cutter.pattern(body.removeprefix(core)), re.escape(header.removeprefix(body)))
        # SentencePiece puts a space after a control token.
        return start + "".join(f"(?: ?{pattern})?" for pattern in rest if pattern)
