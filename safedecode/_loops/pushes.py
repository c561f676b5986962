"""When the guard pushes, how hard, and against what. `exits` turns that into tokens."""

import re
from typing import NamedTuple, Self

from safedecode._loops import cuts
from safedecode._loops.cuts import Border
from safedecode._loops.detector import SAMPLE, Loop, open_document
from safedecode._loops.evidence import Evidence
from safedecode._loops.json_moves import trace
from safedecode._reading import Reader, Zone

LONGEST_TOKEN = 64  # bytes of a text that a push looks at
_FIRST_STRENGTH = 12.0  # in logits: about what a model deep in a loop prefers it by
_DOUBLING = 32  # bytes that the loop goes on, for each doubling of the push
_MOST_DOUBLINGS = 9  # finite in float16, so the last legal token is never lost
_KNOWN = 3 * _DOUBLING  # after a rewind it is known where the discarded text leads, so the push starts this far on
_STUCK = 8 * _DOUBLING  # a model that is still in its loop this far on has no way out of its own
_ITEM_END = re.compile(rb'[^\s\w"]{0,3}"?[\s\]}]*(?=,)')


class Push(NamedTuple):
    """One step's push. It only ever lowers."""

    strength: float
    against: tuple[bytes, ...] = ()  # what the loop might write next
    closes: bool = False  # lead to the end of the structure or the reply, and not to other words
    depth: int = 0  # of the JSON container to end
    written: bytes = b""  # the end of the text, which may hold the first part of a closer


class Episode(NamedTuple):
    """A loop, from when the guard is sure of it until it has been left."""

    loop: Loop
    upcoming: bytes  # its next turn; empty if it has none that is exact
    openings: tuple[bytes, ...]  # how its sentences, lines or items begin
    overrun: int = 0  # in bytes
    is_rewound: bool = False
    is_relapse: bool = False

    @classmethod
    def in_place(cls, loop: Loop, evidence: Evidence, *, is_relapse: bool) -> Self:
        text = evidence.text
        upcoming = text[-loop.period :] if loop.period else b"\n" * text[-LONGEST_TOKEN:].isspace()
        sample = text[-max(loop.period + LONGEST_TOKEN, SAMPLE) :][max(loop.start - evidence.end, -len(text)) :]
        return cls(loop, upcoming, cuts.openings(sample, loop.border), is_relapse=is_relapse)

    @classmethod
    def after_rewind(cls, discarded: bytes, reader: Reader) -> Self:
        sample, depth = discarded[: 2 * SAMPLE], None
        if document := open_document(reader):
            # A cut between items falls in the token before their comma.
            depth = next(iter(trace(document.state, sample[:LONGEST_TOKEN]).comma_depths), 0)
        border = cuts.best_border(sample, 0)
        return cls(Loop(0, border, depth, 0), sample, cuts.openings(sample, border), _KNOWN, is_rewound=True)

    def after(self, piece: bytes, evidence: Evidence, reader: Reader, *, was_pushed: bool) -> Self | None:
        """The episode a token later, or None if that has left the loop."""
        upcoming, depth, document = self.upcoming, self.loop.depth, open_document(reader)
        if depth is not None and (document is None or len(document.state.stack) < depth):
            return None
        if upcoming and (upcoming * (len(piece) // len(upcoming) + 1)).startswith(piece):
            turned = len(piece) % len(upcoming)
            upcoming = upcoming[turned:] + upcoming[:turned]
        elif self.overrun > 2 * _STUCK:
            return None  # whatever goes on now is another loop, to be judged anew
        elif not piece.isspace():  # a blank changes nothing
            upcoming = b""
        # A turn that goes otherwise by itself has not been left while it has nothing new, as when a line grows.
        has_left = (self.upcoming and (was_pushed or document)) or not evidence.is_stale
        if has_left and not (upcoming or depth or self._is_closing(evidence.text, reader)):
            return None
        return self._replace(upcoming=upcoming, overrun=self.overrun + len(piece))

    def _is_closing(self, text: bytes, reader: Reader) -> bool:
        return cuts.overlap(text, closer_of(reader)) > 0

    def push(self, text: bytes, reader: Reader, *, closes: bool) -> Push | None:
        depth, document, upcoming = self.loop.depth, open_document(reader), self.upcoming
        strength = _FIRST_STRENGTH * 2 ** min(self.overrun / _DOUBLING, _MOST_DOUBLINGS)
        if depth:
            item_end = _ITEM_END.match(upcoming)
            return Push(strength, (item_end[0],) if item_end else (), depth=depth)
        if reader.partial or (document and (depth is None or (document.state.in_string and document.state.pending))):
            return None  # whole documents that repeat are left between two of them
        # A string that holds a loop is spoilt already, and reasoning that loops twice has no more to say.
        is_spoilt = not self.is_rewound if document else self.is_relapse and reader.part == "reasoning"
        closes = closes or is_spoilt or self.overrun > _STUCK
        is_blank, here = upcoming.isspace(), cuts.border(text, upcoming)
        least = min(self.loop.border, Border.SENTENCE if reader.zone is Zone.TEXT else Border.LINE)
        is_at_cut = self.is_rewound and self.overrun == _KNOWN and here > Border.NONE
        if not upcoming and here is Border.CHARACTER and least is Border.WORD:
            here = least  # with no turn to go by, any token may end a word
        if not (here >= least or is_at_cut or is_blank or (closes and self._is_closing(text, reader))):
            return None
        against = (upcoming * LONGEST_TOKEN if len(upcoming) < LONGEST_TOKEN else upcoming)[:LONGEST_TOKEN]
        openings = self.openings if here >= least and not is_blank else ()
        return Push(strength, (against, *openings), closes, written=text[-LONGEST_TOKEN:])


def closer_of(reader: Reader) -> bytes:
    """What closes the open fence, tool call or reasoning; empty if only the reply is left to end."""
    return (reader.closer or reader.to_content).strip().encode()
