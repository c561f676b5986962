"""The header that some families write before each part of a reply, such as `<|channel|>final<|message|>`."""

import re
from typing import NamedTuple

from safedecode._reading.markers import TAG, Markers, ReplyPart, trimmed

_LONGEST = 160  # a channel, a tool's name and a content type take less
_FIRST = re.compile(rf"\s*({TAG.pattern}|\w*\W?)")
_LAST = re.compile(rf"(?:{TAG.pattern}|.)\Z", re.DOTALL)


class Header(NamedTuple):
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
        family, ending = self.family, self.endings[0]
        reasons = family.reasoning_opener and (self.text + ending).endswith(family.reasoning_opener)
        return ending + (family.reasoning_closer + family.content_opener if reasons else "")

    @property
    def announced(self) -> ReplyPart | None:
        """The part that follows, once the header is whole."""
        family, text = self.family, self.text
        if not text.strip() or not text.endswith(self._terminator):
            return None
        is_call = trimmed(family.call_opener) in text and not text.endswith(trimmed(family.content_opener))
        return "call" if is_call else "content"

    @property
    def is_plausible(self) -> bool:
        """False once the text shows that the model wrote no header here."""
        family, text, lead = self.family, self.text.lstrip(), self.lead.strip()
        if lead.startswith(text):
            return len(self.text) <= _LONGEST
        text = text.removeprefix(lead).lstrip()
        openers = [opener for opener in (family.reasoning_opener, family.content_opener, family.call_opener) if opener]
        firsts = [match[1] for match in map(_FIRST.match, openers) if match]
        # Where a bare name may stand in the header, anything may begin it.
        begins_well = not TAG.search(family.content_opener) or any(
            text.startswith(first) or first.startswith(text) for first in firsts
        )
        return begins_well and "\n" not in text and len(text) <= _LONGEST

    @property
    def _terminator(self) -> str:
        last = _LAST.search(trimmed(self.family.content_opener))
        return last[0] if last else ""
