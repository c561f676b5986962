"""Tells a marker that is used from one that is only mentioned, by the text before it and the text after."""

import re
from typing import NamedTuple

from safedecode._reading.markers import CONTROL, Marker

# A call goes on with perhaps a name, and then a bracket or another marker.
_CALL_GOES_ON = re.compile(rf"\s*(?:[\[{{<{CONTROL}]|\w[\w.:-]*\"?\n?[\[{{(<>{CONTROL}])").match
_CALL_MAY_GO_ON = re.compile(r"\s{0,8}(?:\w[\w.:-]{0,99}\"?\n?)?").fullmatch
_SENTENCE_GOES_ON = re.compile(r" [a-z(]|[,.;:)'\"`*]").match
_NEW_LINE = re.compile(r"\n\s*\w").match


class Placement(NamedTuple):
    begins_part: bool
    begins_line: bool
    in_sentence: bool

    @classmethod
    def of(cls, marker: Marker, before: str) -> "Placement":
        """`before` is the end of the text between the last marker and this."""
        begins_part = not before.strip()
        begins_line = begins_part or before.rstrip(" \t").endswith("\n")
        # A model's own call may follow its last word directly.
        return cls(begins_part, begins_line, not begins_line and (before[-1] in " \t\"'(*" or not marker.is_own))


class PendingOpener(NamedTuple):
    """An opener that has been obeyed, while the text after it may still show that it was a mention."""

    marker: Marker
    start: int
    in_sentence: bool
    text: str = ""  # since the opener

    @property
    def is_mention(self) -> bool | None:
        """None while it is too soon to tell."""
        text = self.text
        if self.marker.kind != "call":
            return None if text == " " else bool(_SENTENCE_GOES_ON(text))
        if _CALL_GOES_ON(text):
            return False
        return None if _CALL_MAY_GO_ON(text) else self.in_sentence or bool(_SENTENCE_GOES_ON(text) or _NEW_LINE(text))
